//! What the alarms about drift, suspects and a changed machine say.

use super::alarms::{Alarm, AlarmKind, IncidentChange};
use super::decider::Decider;
use super::onset;
use super::setup::Setup;
use super::tracker::Tracker;
use crate::decision::Cause;
use crate::estimate::marginal::Marginal;
use crate::text::{listed, short};

/// A reading this many times larger or smaller than expected is likelier in another unit than drifted.
const OTHER_UNIT: f64 = 8.0;

/// `moved` is `None` once the machine is as it was.
pub fn process_change(setup: &Setup, moved: Option<&[usize]>) -> String {
    let Some(moved) = moved else { return "The machine behaves like the reference again.".to_owned() };
    let names = Vec::from_iter(moved.iter().map(|&column| setup.model.name(column)));
    let which = if names.is_empty() { String::new() } else { format!(" What moved: {}.", listed(&names)) };
    format!(
        "The machine behaves unlike anything in the reference, so its values pass through.{which} Check the process; if this is its new normal, train again with logs that include it."
    )
}

/// All that is known of one channel now.
pub struct SensorView<'a> {
    pub setup: &'a Setup,
    pub tracker: &'a Tracker,
    pub decider: &'a Decider,
    pub channel: usize,
    pub marginal: &'a Marginal,
    /// An anchor has just been used for it.
    pub is_anchored: bool,
}

impl SensorView<'_> {
    fn name(&self) -> &str {
        self.setup.model.name(self.channel)
    }

    fn in_units(&self, sigmas: f64) -> f64 {
        let norms = &self.setup.observation().norms;
        norms.mean[self.channel] + sigmas * norms.sigma[self.channel]
    }

    /// The latest reading in sigmas, or the reference's mean if there has been none.
    fn reading(&self) -> f64 {
        Some(self.tracker.screen.reading[self.channel]).filter(|&reading| reading != f64::MAX).unwrap_or(0.0)
    }

    /// Such as "3.1 too high at its present reading of 50.7".
    fn error(&self) -> String {
        let drift = self.marginal.mean();
        let sigma = self.setup.observation().norms.sigma[self.channel];
        let reading = self.reading();
        let error = (reading - drift.undone(reading)) * sigma;
        let side = if error > 0.0 { "high" } else { "low" };
        let shown = self.setup.model.special_values().written(self.channel, self.in_units(reading));
        let now = format!("{} too {side} at its present reading of {}", short(error.abs()), short(shown));
        if error.abs() > self.setup.tolerance(self.channel) {
            return now;
        }
        let worst = drift.bias.abs() + drift.log_gain.exp_m1().abs() * self.setup.tuning().working_range;
        format!("{now}, and up to {} off within its working range", short(worst * sigma))
    }

    /// The reading over what the other columns imply, if that looks like a change of unit; rounded near a power of ten.
    fn unit_factor(&self) -> Option<f64> {
        let (index, place) = self.setup.places[self.channel]?;
        let observation = self.setup.observation();
        let healthy = &self.setup.model.baseline().groups[index];
        let expected = self.in_units(healthy.expected(&observation.groups[index], &self.tracker.screen, place));
        let factor = self.in_units(self.reading()) / expected;
        let is_clear = expected.abs() > 0.5 * observation.norms.sigma[self.channel] && factor > 0.0;
        let power = factor.log10();
        let rounded = if (power - power.round()).abs() < 0.05 { 10f64.powf(power.round()) } else { factor };
        (is_clear && power.abs() > OTHER_UNIT.log10()).then_some(rounded)
    }

    fn disputing_twin(&self) -> Option<&str> {
        let Self { setup, tracker, decider, channel, .. } = *self;
        let twin = setup.model.cards()[channel].twin?;
        decider.twins_disagree(setup, tracker, channel, 1.0, 0.5).then(|| setup.model.name(twin))
    }

    pub fn alarm(&self, kind: AlarmKind, change: IncidentChange, message: String) -> Alarm {
        let bias = Some(self.setup.bias(self.channel, self.marginal));
        Alarm {
            bias,
            gain: Some(self.setup.gain(self.marginal)),
            ..change.alarm(
                kind,
                Some(self.name()),
                onset::of_departure(self.setup, self.tracker, self.decider, self.channel),
                message,
            )
        }
    }
}

pub fn drift(sensor: &SensorView<'_>, change @ IncidentChange { raised, .. }: IncidentChange) -> Alarm {
    let name = sensor.name();
    if let Some(mix) = sensor.tracker.mix(sensor.channel) {
        return change.alarm(AlarmKind::Drift, Some(name), sensor.tracker.segment_began(), mix.complaint(name));
    }
    let tolerance = short(sensor.setup.tolerance(sensor.channel));
    let message = match () {
        () if raised => format!(
            "{name} reads {}, past its tolerance of {tolerance}. Recalibrate or replace the sensor.",
            sensor.error()
        ),
        () if sensor.decider.cause(sensor.channel).is_suspect() => {
            format!("{name} can no longer be shown to be the sensor's fault.")
        }
        () => format!("{name} no longer shows a bias past its tolerance of {tolerance}."),
    };
    sensor.alarm(AlarmKind::Drift, change, message)
}

pub fn suspect(sensor: &SensorView<'_>, change @ IncidentChange { raised, .. }: IncidentChange) -> Alarm {
    let name = sensor.name();
    let message = match sensor.unit_factor() {
        _ if !raised && sensor.is_anchored => format!("{name} has been settled by an anchor."),
        _ if !raised && sensor.decider.moved.is_some() => format!("{name} is part of a change of the machine."),
        _ if !raised && sensor.decider.holds_off(sensor.setup, sensor.channel) => {
            format!("{name} is now held to have drifted.")
        }
        _ if !raised && sensor.decider.cause(sensor.channel).is_suspect() => {
            format!("{name} is back within its tolerance, or part of a change of the machine.")
        }
        _ if !raised => format!("{name} no longer departs from the other channels."),
        _ if let Some(twin) = sensor.disputing_twin() => format!(
            "{name} and {twin} measure the same quantity and disagree, and nothing shows which is wrong. Their values pass through. Check either, and answer with an anchor."
        ),
        Some(factor) => format!(
            "{name} reads about {} times what the other channels imply, as after a change of unit. Its values pass through. Convert them at the source, or train again in the new unit.",
            short(factor)
        ),
        None => {
            let why = match sensor.decider.cause(sensor.channel) {
                Cause::Uncorroborated => "the other channels do not show that the quantity itself is unchanged",
                _ => "more has changed, or by more, than drift usually explains",
            };
            format!(
                "{name} may read {}, but {why}. Its values pass through. Check the machine and the sensor, and answer with the anchor `confirmed` or `not_drift`.",
                sensor.error()
            )
        }
    };
    sensor.alarm(AlarmKind::Suspect, change, message)
}
