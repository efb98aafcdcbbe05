//! The model's sentinels, valid ranges, angles and indicators of being off, from the settings and the findings.

use super::detection::Finding;
use undrift_core::model::roles::Roles;
use undrift_core::model::special_values::{Angle, OffIndicator, SpecialValues, Validity};
use undrift_formats::settings::input::InputSettings;
use undrift_train::replay::{ReferenceEpisode, values_of};

/// The circular mean, and the mean resultant length, which is 1 if all angles agree and near 0 if they are uniform.
fn circular_mean(angles: impl Iterator<Item = f64>, turn: f64) -> (f64, f64) {
    let mut sine = 0.0;
    let mut cosine = 0.0;
    let mut count = 0.0;
    let scale = std::f64::consts::TAU / turn;
    for angle in angles.filter(|angle| angle.is_finite()) {
        (sine, cosine, count) = (sine + libm::sin(scale * angle), cosine + libm::cos(scale * angle), count + 1.0);
    }
    (libm::atan2(sine, cosine) / scale, libm::hypot(sine, cosine) / f64::max(count, 1.0))
}

/// `read` are the roles that the episodes were read with, and `kept` those of the model.
pub fn collect(
    episodes: &[ReferenceEpisode<'_>],
    read: &Roles,
    kept: &Roles,
    settings: &InputSettings,
    findings: &[Finding],
) -> SpecialValues {
    let mut special = SpecialValues::default();
    // For each angle, its place in the episodes' rows and what is valid there.
    let mut sources: Vec<(usize, Validity)> = Vec::new();
    for (column, name) in kept.values().enumerate().filter(|(_, name)| !kept.peer_columns().contains(name)) {
        let mut validity = settings.validity(name);
        let own_findings = findings.iter().filter(|finding| finding.column == *name);
        validity.missing.extend(own_findings.clone().flat_map(|finding| &finding.sentinels));
        for bound in own_findings.filter_map(|finding| finding.bound) {
            *if bound < 0.0 { &mut validity.min } else { &mut validity.max } = Some(bound);
        }
        if validity != Validity::default() {
            special.validities.push((column, validity.clone()));
        }
        let signs = findings.iter().flat_map(|finding| &finding.off_signs).filter(|(sign, _)| sign == name);
        special.off_signs.extend(signs.map(|&(_, below)| OffIndicator { column, below }));
        let spotted = findings.iter().filter(|one| one.column == *name && one.applied).find_map(|one| one.turn);
        let turn = settings.columns.get(name).and_then(|own| own.angle).or(spotted).filter(|&turn| turn > 0.0);
        let Some((turn, place)) = turn.zip(read.values().position(|other| other == name)) else { continue };
        let source = (place, validity);
        let values = |(place, validity): &(usize, Validity)| {
            let valid = |value: f64| if validity.excludes(value) { f64::NAN } else { value };
            Vec::from_iter(values_of(episodes, *place).map(valid))
        };
        let own = values(&source);
        let (centre, mut closest) = circular_mean(own.iter().copied(), turn);
        let low = if own.iter().any(|&value| value < 0.0) { -0.5 * turn } else { 0.0 };
        let mut follows = None;
        for (leader, other) in special.angles.iter().zip(&sources).filter(|(leader, _)| leader.turn == turn) {
            let (lead, closeness) = circular_mean(own.iter().zip(values(other)).map(|(own, other)| own - other), turn);
            if closeness > closest {
                (follows, closest) = (Some((leader.column, lead)), closeness);
            }
        }
        let centre = low + (centre - low).rem_euclid(turn);
        special.angles.push(Angle { column, turn, low, centre, follows, has_gain: false });
        sources.push(source);
    }
    special
}
