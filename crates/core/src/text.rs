//! Wording that messages share.

/// A number to three significant digits.
pub fn short(value: f64) -> String {
    let magnitude = if value == 0.0 { 0.0 } else { value.abs().log10().floor() };
    if (-4.0..9.0).contains(&magnitude) {
        format!("{value:.*}", (2.0 - magnitude).max(0.0) as usize)
    } else {
        format!("{value:.2e}")
    }
}

/// A length of time, in the largest unit of which it has two.
pub fn duration(seconds: f64) -> String {
    let units = [(86_400.0, "days"), (3600.0, "hours"), (60.0, "minutes")];
    let (length, unit) = units.into_iter().find(|(length, _)| seconds >= 2.0 * length).unwrap_or((1.0, "seconds"));
    format!("{} {unit}", short(seconds / length))
}

/// The known name that `name` most likely misspells.
pub fn nearest<'a>(name: &str, known: &'a [impl AsRef<str>]) -> Option<&'a str> {
    let likeness = |other: &str| strsim::jaro_winkler(&name.to_lowercase(), &other.to_lowercase());
    let similar = known.iter().map(AsRef::as_ref).filter(|other| likeness(other) > 0.75);
    similar.max_by(|a, b| likeness(a).total_cmp(&likeness(b)))
}

/// Says that there is no `thing` of this name, and suggests the nearest name or lists the known ones.
pub fn unknown_name(thing: &str, name: &str, known: &[impl AsRef<str>]) -> String {
    match nearest(name, known) {
        Some(meant) => format!("there is no {thing} `{name}`. Did you mean `{meant}`?"),
        None => format!("there is no {thing} `{name}`. There are: {}.", listed(known)),
    }
}

/// The first names of a list, and how many more there are.
pub fn listed(names: &[impl AsRef<str>]) -> String {
    const SHOWN: usize = 16;
    let shown = names.iter().take(SHOWN).map(AsRef::as_ref).collect::<Vec<_>>().join(", ");
    if names.len() > SHOWN { format!("{shown} and {} more", names.len() - SHOWN) } else { shown }
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Escapes the control characters in a user's text, so that it cannot steer a terminal.
pub fn printable(text: &str) -> String {
    let escape = |c: char| if c.is_control() && c != '\n' { c.escape_default().collect() } else { vec![c] };
    text.chars().flat_map(escape).collect()
}
