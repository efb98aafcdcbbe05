//! The estimator's tuning constants. A model stores those that it was trained with, and the settings
//! under `tuning` override them for an experiment. Sizes are in sigmas, and `docs/method.md` has the formulas.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::error::{Error, Result};
use crate::text::unknown_name;

/// Values by the names of [`Tuning`]'s fields.
pub type TuningOverrides = BTreeMap<String, f64>;

/// Declares the struct and its defaults together, so that each constant is written once.
macro_rules! tuning {
    ($($(#[$doc:meta])+ $name:ident = $default:expr,)+) => {
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
        #[serde(default)]
        pub struct Tuning {
            $($(#[$doc])+ pub $name: f64,)+
        }

        impl Default for Tuning {
            fn default() -> Self {
                Self { $($name: $default,)+ }
            }
        }
    };
}

tuning! {
    // The decision between sensor and machine.

    /// The cost of erasing a change of the machine over that of leaving drift, times the prior odds of such a change.
    loss_ratio = 2.0,
    /// Added to the logarithm of that when related channels depart the same way.
    common_cause = 2.0,
    /// The variance of a real change of a quantity, beyond that of its healthy moving mean.
    change_variance = 0.1,
    /// The squared Mahalanobis distance of the corrected levels at which a correction is held back, over its healthy 95% point.
    most_distance = 2.0,
    /// The same for a channel's texture, in healthy standard deviations.
    most_texture = 4.3,
    /// The same for how far a corrected row lies beyond the reference's range.
    most_excess = 0.6,
    /// The same for the size of a bias, and of a log gain.
    most_bias = 12.0,
    /// See `most_bias`.
    most_log_gain = 2.0,
    /// The factor on the limits of distance and range where all sensors are known to drift.
    lenience = 3.0,
    /// The factor there on the limit of texture.
    texture_lenience = 1.5,
    /// Departures that begin within so many episodes of one another have one cause, and so are not two failed sensors.
    same_onset = 0.25,
    /// A correction begins at once below this risk.
    clear_risk = 0.05,
    /// Otherwise it waits until `∫ (error / tolerance)² / √risk dt` reaches this.
    evidence_needed = 48.0,
    /// A correction raises the `drift` alarm once that has reached this.
    alarm_evidence = 16.0,
    /// An error of more than so many tolerances counts there as no larger, so that one wild spell proves little.
    most_tolerances = 3.0,
    /// A correction outlives a spell of high risk, unchanged, for this share of the time that it has stood.
    grace_share = 0.25,
    /// And for this many episodes at most.
    most_grace = 2.0,
    /// A correction that is in force stays until its expected loss is this many times that of withholding it.
    hysteresis = 2.0,
    /// The log odds of a changed machine rise by this much if its recent rows have all been unexplained.
    doubt_weight = 10.0,
    /// Recent means over about so many episodes.
    doubt_episodes = 12.0,
    /// Each departure that nothing vouches for counts as this share of an unexplained one.
    uncorroborated_doubt = 0.33,
    /// The scatter of single rows at which a correction is held back, in healthy standard deviations.
    most_scatter = 2.8,
    /// The machine has changed when no drift brings the squared distance below this multiple of its healthy 95% point.
    changed_distance = 8.0,
    /// Or when two channels' textures are this many healthy standard deviations out.
    changed_texture = 7.0,
    /// Or when three channels depart by this much at once, where that is not known of the sensors.
    changed_bias = 4.0,
    /// Or when three columns of one row lie this far beyond the reference's range.
    changed_excess = 2.0,
    /// The prior log odds against all of a fleet's sensors changing again and again.
    recurrence_bar = 6.0,
    /// A bias has changed between episodes if it moved by this much.
    recurrence_step = 0.1,

    // The prior.

    /// The chance that some channel is off in a device's first episode.
    first_jump_chance = 0.1,
    /// The sizes of jumps have a power-law tail: each class is four times the last, and this much rarer.
    size_class_rarity = 8.0,
    /// The largest such class.
    largest_size_class = 99.0,
    /// A transient of class k is as rare as a jump of class k to this power.
    transient_exponent = 2.0,
    /// How many episodes a ramp may have gone on before it is proposed.
    ramp_backdating = 2.0,
    /// The share of a ramp's usual slope by which the slope itself moves per episode.
    ramp_bend = 0.12,
    /// How much a faulty channel moves per episode, as a share of a redrawn calibration. It lets a wrong first estimate be undone.
    settling = 0.02,
    /// The same for a device whose sensors are all off and steady.
    steady_settling = 0.01,
    /// After a step in mid-episode: the prior weight that the process made it.
    step_by_process = 0.45,
    /// That the sensor jumped.
    step_by_jump = 0.25,
    /// That all sensors took new calibrations.
    step_by_redraw = 0.01,
    /// That the sensor was put right, if the step cancels a known bias.
    step_by_repair = 2.0,
    /// How many earlier calibrations a device may return to.
    calibrations_kept = 4.0,
    /// The share of a calibration's precision that counts when the device returns to it. Were it all, each return would confirm the first estimate.
    recalled = 0.3,
    /// A new device is given hypotheses for at most this many channels that its cohort's devices arrived with off.
    most_arrivals = 3.0,
    /// The chance that a supplied forecast is wrong altogether.
    forecast_misleads = 0.1,
    /// The time between episodes is unusual beyond this factor.
    unusual_gap = 2.0,
    /// The fleet counts for at most this many times the pseudo-counts, so that a device can differ from it.
    fleet_worth = 30.0,
    /// No transition becomes rarer than this share of its pseudo-count, so a long-quiet fleet is still followed.
    safety_share = 0.1,

    // The likelihood.

    /// The factor on the log penalty of a Gauss-Newton step that has not converged.
    unconverged_penalty = 1.0,
    /// The least scale of the Student-t noise: a residual that happens to be small must not sharpen the evidence.
    least_noise = 1.0,
    /// The share of a hypothesis's variance that is reported while a network is heard.
    network_variance = 0.65,
    /// An opening goes on as a window if it is this likely to have begun late.
    late_start = 0.7,
    /// Nothing is learned from a segment whose novelty is above this.
    most_novelty = 1.0,
    /// Nor from the first rows of one that lie this far beyond the reference, as a squared distance.
    strange_start = 15.0,
    /// The model error for each standard deviation that the inputs run beyond the reference.
    extrapolation_error = 0.15,
    /// A channel is no evidence after so many looks at which its steps and its spread had parted.
    broken_looks = 6.0,
    /// More steps than this in one episode are no calibration's.
    most_jumps = 2.0,
    /// After a step, the first look comes after one part in so many of an episode, since a process often steps back.
    patience = 40.0,

    // The model's discrepancy.

    /// The factor on the standard errors by which a drift must stand out from the discrepancy.
    discrepancy_bar = 1.0,
    /// A slow drift counts as no larger than this.
    largest_slow = 1.5,
    /// The most that a fleet's faults raise the prior odds of drift over discrepancy.
    most_prior_odds = 150.0,
    /// The share of one episode's error variance that a device's first episode adds to its intervals.
    youth = 1.0,
    /// The share of the discrepancy's variance that passes for drift when no channel is healthy.
    dense_variance = 1.0,
    /// A drift that hides in a departure which is put down to the discrepancy has this share of its square as variance.
    hidden_share = 0.5,

    // Anchors.

    /// The chance that an anchor finds what a hypothesis did not foresee.
    anchor_unforeseen = 0.02,
    /// With more channels off than this, a hypothesis holds all to be off.
    most_faults = 6.0,
    /// One to put a jump down to the unit's own normal where an anchor has settled the sensor; zero not to.
    anchored_baseline = 1.0,
    /// One to believe a leap across a break in the rows while the level bears it out; zero not to.
    leaps = 1.0,
    /// One to follow each anchored channel by its anchors alone, beside the hypotheses; zero not to.
    track = 1.0,

    // What is applied and reported.

    /// A correction begins above this probability of drift.
    begins_at = 0.8,
    /// It ends below this one. Where the sensor is known to drift, it also begins above this one.
    ends_at = 0.5,
    /// Nor does it begin for a drift below this, or a fifth of the tolerance if that is less.
    least_drift = 0.1,
    /// A sensor with less gain than this is dead, and correcting it would pass off its noise as data.
    weakest_gain = 0.2,
    /// A gain above this is at the edge of what the filter can fit, and so no estimate.
    strongest_gain = 15.0,
    /// One to wait for a second value before a healthy channel is corrected; zero not to.
    hasty = 1.0,
    /// An alarm is raised above this probability that the tolerance is passed.
    alarm_at = 0.7,
    /// It clears below this one.
    alarm_clears_at = 0.25,
    /// How many looks an alarm takes, unless one is a good look.
    alarm_looks = 2.0,
    /// The tolerance holds for readings within this many sigmas of the reference's mean.
    working_range = 2.0,
}

impl Tuning {
    pub fn with(&self, overrides: &TuningOverrides) -> Result<Self> {
        let Ok(Value::Object(mut values)) = serde_json::to_value(self) else { return Ok(self.clone()) };
        for (name, &value) in overrides {
            if !values.contains_key(name) {
                let known = Vec::from_iter(values.keys().cloned());
                return Err(Error::usage(format!(
                    "settings under `tuning`: {}",
                    unknown_name("constant", name, &known)
                )));
            }
            if !(value >= 0.0 && value.is_finite()) {
                return Err(Error::usage(format!("the setting `tuning.{name}` must be a number, zero or more.")));
            }
            values.insert(name.clone(), value.into());
        }
        serde_json::from_value(values.into()).map_err(|cause| Error::from_panic(&cause.to_string()))
    }
}
