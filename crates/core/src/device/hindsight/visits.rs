//! Interpolates one channel's bias between visits, which are the times of its anchors. The bias either ramped
//! evenly, or also jumped at one of the steps that the rows show: back to zero, or to any value.

use serde::{Deserialize, Serialize};

use crate::calibration::{Drift, JUMP_SIZE};
use crate::estimate::anchor_filter::{JUMPED, RATE, REPAIRED, UNSEEN};
use crate::estimate::marginal::Slope;
use crate::estimate::readout::AnchorPrior;
use crate::numeric::{log_normal, softmax};
use crate::observation::breaks::BreakStep;

/// A trajectory is dropped if its probability is below this share of the likeliest one's.
const UNLIKELY: f64 = 0.02;
/// A step in the middle of regular rows is this much less often a sensor's than one at a break.
const UNBROKEN: f64 = 0.1;
/// The factor on the rows' variance between two visits. A drift that both missed must have come and gone again.
const BETWEEN_VISITS: f64 = 8.0;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Visit {
    pub row: u64,
    pub age: f64,
    /// What the anchors up to this one say.
    pub found: AnchorPrior,
    /// The sensor was reset, so the visit says nothing about the time before it.
    pub resets: bool,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct CandidateJump {
    pub row: u64,
    pub age: f64,
    pub step: BreakStep,
    pub at_break: bool,
}

/// One path of the bias between two visits: a line to `before`, the jump, and a line from `after` to `end`.
#[derive(Clone, Copy)]
struct Trajectory {
    share: f64,
    jump: Option<CandidateJump>,
    is_repair: bool,
    before: f64,
    after: f64,
    end: f64,
}

/// The time from one visit to the next, or to the end of the log.
struct VisitInterval {
    from: Visit,
    until: f64,
    /// What the next visit found, unless that was a reset.
    found: Option<AnchorPrior>,
    trajectories: Vec<Trajectory>,
    row_variance: f64,
}

pub struct Interpolation(Vec<VisitInterval>);

pub fn bias(anchor_prior: AnchorPrior) -> f64 {
    anchor_prior.mean.map_or(0.0, |drift| drift.bias)
}

impl Interpolation {
    /// `jumps` are by rising row, and the log ends at the age `end`.
    pub fn new(visits: &[Visit], jumps: &[CandidateJump], end: f64) -> Self {
        // Before the first visit, the sensor is taken to have begun right.
        let slope = Slope { mean: 0.0, std_dev: RATE };
        let unknown = AnchorPrior { fact: None, row_variance: 0.0, mean: None, std_dev: JUMP_SIZE, slope };
        let needs_start = visits.first().is_some_and(|first| first.row > 0 && !first.resets);
        let start = needs_start.then_some(Visit { row: 0, age: 0.0, found: unknown, resets: true });
        let visits: Vec<Visit> = start.into_iter().chain(visits.iter().copied()).collect();
        // One visit may find the rows wrong by chance. If more do, the highest variance holds for the whole log.
        let doubts =
            Vec::from_iter(visits.iter().map(|visit| visit.found.row_variance).filter(|&variance| variance > 0.0));
        let row_variance =
            if doubts.len() >= visits.len().min(2) { doubts.into_iter().fold(0.0, f64::max) } else { 0.0 };
        let interval = |(index, &from): (usize, &Visit)| {
            let next = visits.get(index + 1);
            let up_to = |row: u64| jumps.partition_point(|jump| jump.row <= row);
            let jumps = &jumps[up_to(from.row)..up_to(next.map_or(u64::MAX, |next| next.row.max(from.row)))];
            let until = next.map_or(end, |next| next.age).max(from.age);
            let found = next.filter(|next| !next.resets).map(|next| next.found);
            let row_variance = row_variance * if found.is_some() { BETWEEN_VISITS } else { 1.0 };
            let mut interval = VisitInterval { from, until, found, trajectories: Vec::new(), row_variance };
            interval.weigh(jumps, next.filter(|next| next.resets).map(|next| next.row));
            interval
        };
        Self(visits.iter().enumerate().map(interval).collect())
    }

    /// The rows at which the bias may jump, in no order.
    pub fn cuts(&self) -> Vec<u64> {
        let trajectories = self.0.iter().flat_map(|interval| &interval.trajectories);
        let jumps = trajectories.filter_map(|trajectory| Some(trajectory.jump?.row));
        jumps.chain(self.0.iter().map(|interval| interval.from.row)).collect()
    }

    pub fn at(&self, row: u64, age: f64) -> Option<AnchorPrior> {
        Some(self.0[..self.0.partition_point(|interval| interval.from.row <= row)].last()?.at(row, age))
    }
}

impl VisitInterval {
    /// The mean and the variance of how far a ramp alone moves the bias in this time.
    fn ramp(&self, time: f64) -> (f64, f64) {
        let Slope { mean: rate, std_dev } = self.from.found.slope;
        let time = time.max(0.0);
        let mean = self.from.found.mean.map_or(0.0, |_| rate) * time.min(RATE.recip());
        (mean, (std_dev * std_dev + RATE * RATE) * time * time)
    }

    /// Lists the trajectories with their probabilities. `reset_row` is the row of a reset that ends the interval.
    fn weigh(&mut self, jumps: &[CandidateJump], reset_row: Option<u64>) {
        let start = bias(self.from.found);
        let time = self.until - self.from.age;
        let noise = self.found.map_or(0.0, |found| found.std_dev.bias.powi(2)) + 1e-6;
        let start_variance = self.from.found.std_dev.bias.powi(2).min(RATE);
        // The log density of what the next visit found, given a forecast of it, and where the trajectory ends.
        let arrive = |mean: f64, variance: f64| match self.found {
            Some(found) => {
                let apart = bias(found) - mean;
                let unseen = (UNSEEN * time).clamp(1e-3, 0.3);
                let density = (1.0 - unseen) * log_normal(apart, variance + noise).exp()
                    + unseen * log_normal(apart, JUMP_SIZE.bias.powi(2) + apart * apart).exp();
                (density.ln(), bias(found))
            }
            None => (0.0, mean),
        };
        let (ramp, variance) = self.ramp(time);
        let (share, end) = arrive(start + ramp, start_variance + variance);
        self.trajectories.push(Trajectory { share, jump: None, is_repair: false, before: end, after: end, end });
        // Regular rows step in many ways, so such a step is the sensor's only if a visit bears it out.
        for &jump in jumps.iter().filter(|jump| jump.at_break || self.found.is_some() || reset_row == Some(jump.row)) {
            let step = jump.step;
            let (early, early_variance) = self.ramp(jump.age - self.from.age);
            let (late, late_variance) = self.ramp(self.until - jump.age);
            let against = step.log_process_density() - if jump.at_break { 0.0 } else { UNBROKEN.ln() };
            let (before, variance) = (start + early, start_variance + early_variance);
            let (share, end) = arrive(late, late_variance);
            let shown = variance / (variance + step.std_dev(step.size).powi(2));
            let prior = if reset_row == Some(jump.row) { 1e3 } else { REPAIRED };
            let share = share + prior.ln() + step.log_density(-before, variance) - against;
            let repaired_from = before - shown * (step.size + before);
            self.trajectories.push(Trajectory {
                share,
                jump: Some(jump),
                is_repair: true,
                before: repaired_from,
                after: 0.0,
                end,
            });
            let whole = variance + late_variance + step.std_dev(step.size).powi(2);
            let (share, end) = arrive(before + step.size + late, whole);
            // A step needs to be beyond the process's own only if no visit bears it out.
            let size = if self.found.is_some() {
                log_normal(step.size, JUMP_SIZE.bias.powi(2) + 0.25 * step.size.powi(2))
            } else {
                step.log_jump_density()
            };
            let rest = (end - before - step.size - late) / whole;
            let (before, after) = (before + rest * variance, end - late - rest * late_variance);
            let share = share + JUMPED.ln() + size - against;
            self.trajectories.push(Trajectory { share, jump: Some(jump), is_repair: false, before, after, end });
        }
        let mut shares: Vec<f64> = self.trajectories.iter().map(|trajectory| trajectory.share).collect();
        softmax(&mut shares);
        let best = shares.iter().copied().fold(0.0, f64::max);
        let total: f64 = shares.iter().filter(|&&share| share >= UNLIKELY * best).sum();
        self.trajectories.iter_mut().zip(shares).for_each(|(trajectory, share)| trajectory.share = share / total);
        self.trajectories.retain(|trajectory| trajectory.share * total >= 0.99 * UNLIKELY * best);
    }

    fn at(&self, row: u64, age: f64) -> AnchorPrior {
        let from = self.from;
        let time = (self.until - from.age).max(1e-9);
        let line = |(first, start): (f64, f64), (last, end): (f64, f64)| {
            start + (end - start) * ((age - first) / (last - first).max(1e-9)).clamp(0.0, 1.0)
        };
        let of = |trajectory: &Trajectory| match trajectory.jump {
            Some(jump) if row < jump.row => line((from.age, bias(from.found)), (jump.age, trajectory.before)),
            Some(jump) => line((jump.age, trajectory.after), (self.until, trajectory.end)),
            None => line((from.age, bias(from.found)), (self.until, trajectory.end)),
        };
        let mean: f64 = self.trajectories.iter().map(|trajectory| trajectory.share * of(trajectory)).sum();
        let apart: f64 =
            self.trajectories.iter().map(|trajectory| trajectory.share * (of(trajectory) - mean).powi(2)).sum();
        let gain = |anchor_prior: AnchorPrior| anchor_prior.mean.map_or(1.0, |drift| drift.log_gain.exp());
        let last = self.found.unwrap_or(from.found);
        // A gain about zero moves the bias in proportion, so both are interpolated on a linear scale.
        let log_gain = line((from.age, gain(from.found)), (self.until, gain(last))).ln();
        // The variance of a bridge between the two visits, or of a random walk from the first.
        let (gone, left) = ((age - from.age).clamp(0.0, time), (self.until - age).clamp(0.0, time));
        let free = if self.found.is_some() { gone * left / time } else { gone };
        let moved =
            if self.found.is_some() { (bias(last) - bias(from.found)).powi(2) * free / time / 4.0 } else { 0.0 };
        let ends = from.found.std_dev.zip(last.std_dev, |first, last| line((from.age, first), (self.until, last)));
        let std_dev = Drift { bias: (ends.bias.powi(2) + apart + moved + (RATE * free).powi(2)).sqrt(), ..ends };
        // Between two visits that found it healthy, a sensor is left alone unless it surely jumped. Such a jump rests
        // on the rows alone, so it is judged like any other departure.
        let is_fact = from.found.mean.or(last.mean).is_some();
        let off = is_fact && (mean != 0.0 || log_gain != 0.0) || mean * mean > 4.0 * apart + 0.01;
        // The same holds for a jump that no later visit has checked.
        let checked = |trajectory: &Trajectory| match trajectory.jump {
            Some(jump) if self.found.is_none() && !trajectory.is_repair && row >= jump.row => trajectory.before,
            _ => of(trajectory),
        };
        let bias = self.trajectories.iter().map(|trajectory| trajectory.share * checked(trajectory)).sum();
        let fact = (off && is_fact).then_some(Drift { bias, log_gain });
        let mean = off.then_some(Drift { bias: mean, log_gain });
        AnchorPrior { fact, row_variance: self.row_variance, mean, std_dev, slope: Slope::default() }
    }
}
