//! Joins one channel's anchors. Between two visits the bias crept evenly, or also leapt at one of
//! the steps that the rows show: back to zero, or anywhere.

use serde::{Deserialize, Serialize};

use crate::calibration::{Drift, JUMP_SIZE};
use crate::estimate::anchor_filter::{JUMPED, RATE, REPAIRED, UNSEEN};
use crate::estimate::readout::AnchorPrior;
use crate::numeric::{log_normal, softmax};
use crate::observation::breaks::BreakStep;

/// A course with a smaller share is dropped.
const UNLIKELY: f64 = 0.02;
/// A step in the middle of regular rows is this much less often a sensor's than one at a break.
const UNBROKEN: f64 = 0.1;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Visit {
    pub row: u64,
    pub age: f64,
    /// What the anchors up to this one say.
    pub found: AnchorPrior,
    /// It says nothing of the time before it.
    pub resets: bool,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct CandidateJump {
    pub row: u64,
    pub age: f64,
    pub step: BreakStep,
    pub at_break: bool,
}

/// One way from a visit to the next: straight to `before`, then from `after` straight on.
#[derive(Clone, Copy)]
struct Trajectory {
    share: f64,
    leap: Option<CandidateJump>,
    before: f64,
    after: f64,
    end: f64,
}

/// The time from one visit to the next, or to the end of the log.
struct VisitInterval {
    from: Visit,
    until: f64,
    /// What the next visit found, if it speaks of this time.
    found: Option<AnchorPrior>,
    courses: Vec<Trajectory>,
}

pub struct Interpolation(Vec<VisitInterval>);

fn bias(anchor_prior: AnchorPrior) -> f64 {
    anchor_prior.mean.map_or(0.0, |drift| drift.bias)
}

impl Interpolation {
    /// `leaps` are by rising row, and the log ends at the age `end`.
    pub fn new(visits: &[Visit], leaps: &[CandidateJump], end: f64) -> Self {
        // Before the first visit, the sensor is taken to have begun right.
        let unknown = AnchorPrior { is_fact: true, mean: None, deviation: JUMP_SIZE, rate: [0.0, RATE] };
        let start = visits.first().filter(|first| first.row > 0 && !first.resets).map(|_| Visit {
            row: 0,
            age: 0.0,
            found: unknown,
            resets: true,
        });
        let visits: Vec<Visit> = start.into_iter().chain(visits.iter().copied()).collect();
        let span = |(index, &from): (usize, &Visit)| {
            let next = visits.get(index + 1);
            let up_to = |row: u64| leaps.partition_point(|leap| leap.row <= row);
            let leaps = &leaps[up_to(from.row)..up_to(next.map_or(u64::MAX, |next| next.row.max(from.row)))];
            let (until, found) = (
                next.map_or(end, |next| next.age).max(from.age),
                next.filter(|next| !next.resets).map(|next| next.found),
            );
            let mut span = VisitInterval { from, until, found, courses: Vec::new() };
            span.weigh(leaps, next.filter(|next| next.resets).map(|next| next.row));
            span
        };
        Self(visits.iter().enumerate().map(span).collect())
    }

    /// The rows at which the bias may leap.
    pub fn cuts(&self) -> Vec<u64> {
        let of = |span: &VisitInterval| {
            span.courses.iter().filter_map(|course| Some(course.leap?.row)).chain([span.from.row]).collect::<Vec<_>>()
        };
        self.0.iter().flat_map(of).collect()
    }

    pub fn at(&self, row: u64, age: f64) -> Option<AnchorPrior> {
        Some(self.0[..self.0.partition_point(|span| span.from.row <= row)].last()?.at(row, age))
    }
}

impl VisitInterval {
    /// Where creep alone takes the bias in so much time, and the variance of that.
    fn crept(&self, time: f64) -> (f64, f64) {
        let ([rate, doubt], time) = (self.from.found.rate, time.max(0.0));
        let crept = self.from.found.mean.map_or(0.0, |_| rate) * time.min(RATE.recip());
        (crept, (doubt * doubt + RATE * RATE) * time * time)
    }

    /// `reset_row` is the row of the reset that ends the span, if one does.
    fn weigh(&mut self, leaps: &[CandidateJump], reset_row: Option<u64>) {
        let (start, time) = (bias(self.from.found), self.until - self.from.age);
        let noise = self.found.map_or(0.0, |found| found.deviation.bias.powi(2)) + 1e-6;
        let start_variance = self.from.found.deviation.bias.powi(2).min(RATE);
        // The chance of what the next visit found, given a forecast of it, and where the course ends.
        let arrive = |mean: f64, variance: f64| match self.found {
            Some(found) => {
                let (apart, unseen) = (bias(found) - mean, (UNSEEN * time).clamp(1e-3, 0.3));
                let density = (1.0 - unseen) * log_normal(apart, variance + noise).exp()
                    + unseen * log_normal(apart, JUMP_SIZE.bias.powi(2) + apart * apart).exp();
                (density.ln(), bias(found))
            }
            None => (0.0, mean),
        };
        let (crept, variance) = self.crept(time);
        let (share, end) = arrive(start + crept, start_variance + variance);
        self.courses.push(Trajectory { share, leap: None, before: end, after: end, end });
        // Regular rows step in many ways, so such a step is the sensor's only if a visit bears it out.
        for &leap in leaps.iter().filter(|leap| leap.at_break || self.found.is_some() || reset_row == Some(leap.row)) {
            let (step, (early, early_variance), (late, late_variance)) =
                (leap.step, self.crept(leap.age - self.from.age), self.crept(self.until - leap.age));
            let against = step.log_density(0.0, 0.0) - if leap.at_break { 0.0 } else { UNBROKEN.ln() };
            let (before, variance) = (start + early, start_variance + early_variance);
            let (share, end) = arrive(late, late_variance);
            let shown = variance / (variance + step.doubt(step.size).powi(2));
            let chance = if reset_row == Some(leap.row) { 1e3 } else { REPAIRED };
            let share = share + chance.ln() + step.log_density(-before, variance) - against;
            self.courses.push(Trajectory {
                share,
                leap: Some(leap),
                before: before - shown * (step.size + before),
                after: 0.0,
                end,
            });
            let whole = variance + late_variance + step.doubt(step.size).powi(2);
            let (share, end) = arrive(before + step.size + late, whole);
            // A step needs to be beyond the process's own only if no visit bears it out.
            let size = if self.found.is_some() {
                log_normal(step.size, JUMP_SIZE.bias.powi(2) + 0.25 * step.size.powi(2))
            } else {
                step.log_jump_density()
            };
            let rest = (end - before - step.size - late) / whole;
            let (before, after) = (before + rest * variance, end - late - rest * late_variance);
            self.courses.push(Trajectory {
                share: share + JUMPED.ln() + size - against,
                leap: Some(leap),
                before,
                after,
                end,
            });
        }
        let mut shares: Vec<f64> = self.courses.iter().map(|course| course.share).collect();
        softmax(&mut shares);
        let best = shares.iter().copied().fold(0.0, f64::max);
        let total: f64 = shares.iter().filter(|&&share| share >= UNLIKELY * best).sum();
        self.courses.iter_mut().zip(shares).for_each(|(course, share)| course.share = share / total);
        self.courses.retain(|course| course.share * total >= 0.99 * UNLIKELY * best);
    }

    fn at(&self, row: u64, age: f64) -> AnchorPrior {
        let (from, time) = (self.from, (self.until - self.from.age).max(1e-9));
        let line = |(first, start): (f64, f64), (last, end): (f64, f64)| {
            start + (end - start) * ((age - first) / (last - first).max(1e-9)).clamp(0.0, 1.0)
        };
        let of = |course: &Trajectory| match course.leap {
            Some(leap) if row < leap.row => line((from.age, bias(from.found)), (leap.age, course.before)),
            Some(leap) => line((leap.age, course.after), (self.until, course.end)),
            None => line((from.age, bias(from.found)), (self.until, course.end)),
        };
        let mean: f64 = self.courses.iter().map(|course| course.share * of(course)).sum();
        let apart: f64 = self.courses.iter().map(|course| course.share * (of(course) - mean).powi(2)).sum();
        let (gain, last) = (
            |anchor_prior: AnchorPrior| anchor_prior.mean.map_or(0.0, |drift| drift.log_gain),
            self.found.unwrap_or(from.found),
        );
        let log_gain = line((from.age, gain(from.found)), (self.until, gain(last)));
        // The doubt of a bridge between the two visits, or of a walk from the first.
        let (gone, left) = ((age - from.age).clamp(0.0, time), (self.until - age).clamp(0.0, time));
        let free = if self.found.is_some() { gone * left / time } else { gone };
        let moved =
            if self.found.is_some() { (bias(last) - bias(from.found)).powi(2) * free / time / 4.0 } else { 0.0 };
        let ends = from.found.deviation.zip(last.deviation, |first, last| line((from.age, first), (self.until, last)));
        let deviation = Drift { bias: (ends.bias.powi(2) + apart + moved + (RATE * free).powi(2)).sqrt(), ..ends };
        // Between two visits that found it right, a sensor is left alone unless it surely leapt. Such a leap rests
        // on the rows alone, so it is judged like any other departure.
        let is_fact = from.found.mean.or(last.mean).is_some();
        let off = is_fact && (mean != 0.0 || log_gain != 0.0) || mean * mean > 4.0 * apart + 0.01;
        AnchorPrior { is_fact, mean: off.then_some(Drift { bias: mean, log_gain }), deviation, rate: [0.0; 2] }
    }
}
