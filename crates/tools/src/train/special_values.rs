//! The model's sentinels, ranges, angles and signs of being off, from the settings and from what was spotted.

use super::detection::Finding;
use undrift_core::model::roles::Roles;
use undrift_core::model::special_values::{Angle, OffIndicator, SpecialValues, Validity};
use undrift_formats::settings::input::InputSettings;
use undrift_train::replay::ReferenceEpisode;

/// The circular mean, and how closely the angles gather round it, from 0 to 1.
fn gathering(angles: impl Iterator<Item = f64>, turn: f64) -> (f64, f64) {
    let (mut sine, mut cosine, mut count, scale) = (0.0, 0.0, 0.0, std::f64::consts::TAU / turn);
    for angle in angles.filter(|angle| angle.is_finite()) {
        (sine, cosine, count) = (sine + libm::sin(scale * angle), cosine + libm::cos(scale * angle), count + 1.0);
    }
    (libm::atan2(sine, cosine) / scale, libm::hypot(sine, cosine) / f64::max(count, 1.0))
}

/// `read` are the roles that the episodes were read with, and `kept` those of the model.
pub fn quirks(
    episodes: &[ReferenceEpisode<'_>],
    [read, kept]: [&Roles; 2],
    settings: &InputSettings,
    findings: &[Finding],
) -> SpecialValues {
    let mut quirks = SpecialValues::default();
    // For each angle, its place in the episodes' rows and what is valid there.
    let mut sources: Vec<(usize, Validity)> = Vec::new();
    for (column, name) in kept.values().enumerate().filter(|(_, name)| !kept.peer_columns().contains(name)) {
        let mut validity = settings.validity(name);
        validity
            .missing
            .extend(findings.iter().filter(|finding| finding.column == *name).flat_map(|finding| &finding.sentinels));
        for bound in findings.iter().filter(|finding| finding.column == *name).filter_map(|finding| finding.bound) {
            *if bound < 0.0 { &mut validity.min } else { &mut validity.max } = Some(bound);
        }
        quirks.validities.extend((validity != Validity::default()).then(|| (column, validity.clone())));
        let signs = findings.iter().flat_map(|finding| &finding.off_signs).filter(|(sign, _)| sign == name);
        quirks.off_signs.extend(signs.map(|&(_, below)| OffIndicator { column, below }));
        let spotted = findings.iter().filter(|one| one.column == *name && one.applied).find_map(|one| one.turn);
        let turn = settings.columns.get(name).and_then(|own| own.angle).or(spotted).filter(|&turn| turn > 0.0);
        let Some((turn, place)) = turn.zip(read.values().position(|other| other == name)) else { continue };
        let source = (place, validity);
        let values = |(place, validity): &(usize, Validity)| {
            let values = episodes.iter().flat_map(|episode| episode.rows().map(|row| row[*place]));
            Vec::from_iter(values.map(|value| if validity.excludes(value) { f64::NAN } else { value }))
        };
        let own = values(&source);
        let (centre, mut closest) = gathering(own.iter().copied(), turn);
        let low = if own.iter().any(|&value| value < 0.0) { -0.5 * turn } else { 0.0 };
        let mut follows = None;
        for (leader, other) in quirks.angles.iter().zip(&sources).filter(|(leader, _)| leader.turn == turn) {
            let (lead, closeness) = gathering(own.iter().zip(values(other)).map(|(own, other)| own - other), turn);
            if closeness > closest {
                (follows, closest) = (Some((leader.column, lead)), closeness);
            }
        }
        quirks.angles.push(Angle { column, turn, low, centre: low + (centre - low).rem_euclid(turn), follows });
        sources.push(source);
    }
    quirks
}
