//! The likelihood of the blind channels' offsets `b`, from the places where a segment's rows were.
//!
//! A reading `y` is at the true position `x = (y − b) / gain`. Evidence counts once for each place, however many rows
//! are spent there. With `F` the region's reach, `ℓ` its length and `λ` its leeway, the factors are:
//!
//! ```text
//! start     the density of the reference's first positions, at x
//! visit     F(x)^support                                  for each cell of size 2ℓ
//! contact   stray + (1 − stray) max(0, F(x) − F(x + λ u)) / usual_edge       for each cell and direction u in which the plant was blocked
//! stall     1 − (1 − floor) exp(−|x − shown|² / 2ℓ²)      shown the truth, the policy would have moved on
//! ```
//!
//! Contacts and stalls near one another form an *impasse*. A new obstacle there would explain them all, so together
//! they give `p + (1 − p) Π factors`, where `p` is the probability of an obstacle at `x`.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::observation::dynamics::region::{Position, Region, Stay, squared_distance};
use crate::tuning::Tuning;

/// An impasse, and an obstacle, reach this many lengths from their centre.
const IMPASSE_LENGTHS: f64 = 3.0;
/// Visits count once for each cell of this many lengths.
const VISIT_LENGTHS: f64 = 2.0;
/// A path is pinned if a shift to either side, by half its offset or at least by `VISIT_LENGTHS`, lowers the sum of its log
/// reaches by this much.
const PINNED: f64 = 3.0;
/// Limits on what one segment keeps, which bound the time for a row.
const MOST_VISITS: usize = 128;
const MOST_SETBACKS: usize = 128;

#[derive(Clone, Serialize, Deserialize)]
enum Setback {
    Contact { reading: Vec<f64>, direction: Vec<f64> },
    Stall { reading: Vec<f64>, shown: Vec<f64> },
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Impasse {
    /// The reading at which it began.
    pub reading: Vec<f64>,
    setbacks: Vec<Setback>,
}

/// Something that has blocked this device where the reference had no limit.
#[derive(Clone, Serialize, Deserialize)]
pub struct Obstacle {
    pub position: Vec<f64>,
    pub probability: f64,
}

/// How much of a segment's evidence has been weighed.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct EvidenceCount {
    visits: usize,
    /// For each impasse.
    setbacks: Vec<usize>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Places {
    /// `None` unless the segment began with its episode.
    pub start: Option<Vec<f64>>,
    visits: Vec<Vec<f64>>,
    pub impasses: Vec<Impasse>,
    /// The cells that have been counted, and the cells with a rounded direction.
    counted: Vec<Vec<i32>>,
    pub has_paused: bool,
    stay: Stay,
    /// These three are of the present stay. The last is what the policy was shown at its first stall.
    is_blocked: bool,
    is_parked: bool,
    first_shown: Option<Vec<f64>>,
}

impl Places {
    pub fn count(&self) -> EvidenceCount {
        let setbacks = self.impasses.iter().map(|impasse| impasse.setbacks.len()).collect();
        EvidenceCount { visits: self.visits.len(), setbacks }
    }

    pub fn has_contact(&self) -> bool {
        self.impasses.iter().flat_map(|impasse| &impasse.setbacks).any(|one| matches!(one, Setback::Contact { .. }))
    }

    fn is_new(&mut self, side: f64, reading: &[f64], direction: &[f64]) -> bool {
        let cell = reading.iter().map(|value| (value / side).floor() as i32);
        let key: SmallVec<[i32; 16]> = cell.chain(direction.iter().map(|along| along.round() as i32)).collect();
        // The latest cell is the likeliest.
        let is_new = !self.counted.iter().rev().any(|counted| counted[..] == key[..]);
        if is_new {
            self.counted.push(key.into_vec());
        }
        is_new
    }

    pub fn visit(&mut self, region: &Region, reading: &[f64]) {
        if self.stay.moves(reading, region.length) {
            (self.is_blocked, self.is_parked, self.first_shown) = (false, false, None);
        }
        if self.visits.len() < MOST_VISITS && self.is_new(VISIT_LENGTHS * region.length, reading, &[]) {
            self.visits.push(reading.to_vec());
        }
    }

    /// Returns whether the contact is new evidence.
    pub fn contact(&mut self, region: &Region, reading: &[f64], direction: Vec<f64>) -> bool {
        self.is_blocked = true;
        let is_new = !self.is_full() && self.is_new(region.length, reading, &direction);
        if is_new {
            self.add(region, reading, Setback::Contact { reading: reading.to_vec(), direction });
        }
        is_new
    }

    /// Whether the plant has stayed for longer than healthy ones do. If it is neither blocked nor corrected, that is a mere
    /// pause. A pause must last twice as long, and counts only if the user `presumes` drift.
    pub fn is_stalled(&mut self, region: &Region, is_corrected: bool, presumes: bool) -> bool {
        let is_pause = !self.is_blocked && !is_corrected;
        let is_overdue = self.stay.rows > region.patience * if is_pause { 2 } else { 1 };
        self.has_paused |= is_overdue && is_pause;
        is_overdue && (presumes || !is_pause) && (self.is_blocked || !self.is_parked) && !self.is_full()
    }

    /// Adds a stall, and returns true. But a plant that is not blocked, and stays whatever its policy is shown, is parked:
    /// then the stalls of this stay are taken back.
    pub fn stall(&mut self, region: &Region, reading: &[f64], shown: &[f64]) -> bool {
        self.stay.rows = 0;
        let is_near = |one: &[f64], other: &[f64]| squared_distance(one, other) < (2.0 * region.length).powi(2);
        let first_shown = self.first_shown.get_or_insert_with(|| shown.to_vec());
        self.is_parked = !self.is_blocked && !is_near(first_shown, shown);
        if self.is_parked {
            let is_here = |one: &Setback| matches!(one, Setback::Stall { reading: at, .. } if is_near(at, reading));
            self.impasses.iter_mut().for_each(|impasse| impasse.setbacks.retain(|one| !is_here(one)));
            self.impasses.retain(|impasse| !impasse.setbacks.is_empty());
        } else {
            self.add(region, reading, Setback::Stall { reading: reading.to_vec(), shown: shown.to_vec() });
        }
        !self.is_parked
    }

    fn is_full(&self) -> bool {
        self.impasses.iter().map(|impasse| impasse.setbacks.len()).sum::<usize>() == MOST_SETBACKS
    }

    fn add(&mut self, region: &Region, reading: &[f64], setback: Setback) {
        match self.impasses.iter_mut().rfind(|impasse| is_within_reach(region, &impasse.reading, reading)) {
            Some(impasse) => impasse.setbacks.push(setback),
            None => self.impasses.push(Impasse { reading: reading.to_vec(), setbacks: vec![setback] }),
        }
    }
}

pub fn is_within_reach(region: &Region, centre: &[f64], position: &[f64]) -> bool {
    squared_distance(centre, position) < (IMPASSE_LENGTHS * region.length).powi(2)
}

pub struct PlaceLikelihood<'a> {
    pub region: &'a Region,
    pub places: &'a Places,
    pub obstacles: &'a [Obstacle],
    pub gains: &'a [f64],
    pub tuning: &'a Tuning,
    /// The power on each visit's reach.
    pub support: f64,
    /// The prior probability of an obstacle where none is known.
    pub new_obstacle: f64,
}

impl PlaceLikelihood<'_> {
    #[inline(always)]
    pub fn position(&self, reading: &[f64], offsets: &[f64]) -> Position {
        let mut position = Position::from_slice(reading);
        position.iter_mut().zip(offsets).zip(self.gains).for_each(|((at, offset), gain)| *at = (*at - offset) / gain);
        position
    }

    /// The logarithm of all factors.
    pub fn total(&self, offsets: &[f64]) -> f64 {
        let start = self.places.start.as_ref();
        start.map_or(0.0, |reading| self.region.log_start(&self.position(reading, offsets)))
            + self.since(&EvidenceCount::default(), offsets)
    }

    /// What the visits and setbacks after the `weighed` ones add to [`PlaceLikelihood::total`].
    pub fn since(&self, weighed: &EvidenceCount, offsets: &[f64]) -> f64 {
        let visits = if self.support > 0.0 { &self.places.visits[weighed.visits..] } else { &[] };
        let reach = |reading: &Vec<f64>| self.region.reach(&self.position(reading, offsets));
        // Taking products first saves most of the logarithms.
        let visits: f64 = visits.chunks(16).map(|some| some.iter().map(reach).product::<f64>().ln()).sum();
        let of_impasse = |(index, impasse): (usize, &Impasse)| {
            let (old, new) = impasse.setbacks.split_at(weighed.setbacks.get(index).copied().unwrap_or(0));
            if new.is_empty() {
                return 0.0;
            }
            let obstacle = self.obstacle(impasse, offsets);
            let before = (1.0 - obstacle) * self.setbacks(old, offsets);
            ((obstacle + before * self.setbacks(new, offsets)) / (obstacle + before)).ln()
        };
        self.support * visits + self.places.impasses.iter().enumerate().map(of_impasse).sum::<f64>()
    }

    fn reaches(&self, offsets: &[f64]) -> impl Iterator<Item = f64> {
        self.places.visits.iter().map(move |reading| self.region.reach(&self.position(reading, offsets)))
    }

    pub fn mean_reach(&self, offsets: &[f64]) -> f64 {
        self.reaches(offsets).sum::<f64>() / self.places.visits.len() as f64
    }

    /// Whether the path fits the region clearly better with these offsets than with others along this axis.
    pub fn pins(&self, offsets: &[f64], axis: usize) -> bool {
        let shift = (0.5 * offsets[axis].abs()).max(VISIT_LENGTHS * self.region.length);
        let [below, at, above] = [-shift, 0.0, shift].map(|shift| {
            let mut offsets = Position::from_slice(offsets);
            offsets[axis] += shift;
            self.reaches(&offsets).map(f64::ln).sum::<f64>()
        });
        below.max(above) < at - PINNED
    }

    /// The posterior probability that an obstacle caused an impasse, given the offsets.
    pub fn blame_on_obstacle(&self, impasse: &Impasse, offsets: &[f64]) -> f64 {
        let obstacle = self.obstacle(impasse, offsets);
        obstacle / (obstacle + (1.0 - obstacle) * self.setbacks(&impasse.setbacks, offsets))
    }

    /// The prior probability of an obstacle at an impasse.
    fn obstacle(&self, impasse: &Impasse, offsets: &[f64]) -> f64 {
        let position = self.position(&impasse.reading, offsets);
        let near = self.obstacles.iter().filter(|known| is_within_reach(self.region, &known.position, &position));
        near.map(|known| known.probability).fold(self.new_obstacle, f64::max)
    }

    fn setbacks(&self, setbacks: &[Setback], offsets: &[f64]) -> f64 {
        let Self { region, tuning, .. } = self;
        let factor = |setback: &Setback| match setback {
            Setback::Contact { reading, direction } => {
                let edge = region.edge(&self.position(reading, offsets), direction);
                let stray = region.stray_contacts.max(tuning.stray_contacts);
                stray + (1.0 - stray) * edge / tuning.usual_edge
            }
            Setback::Stall { reading, shown } => {
                let error = squared_distance(&self.position(reading, offsets), shown) / region.length.powi(2);
                1.0 - (1.0 - tuning.stall_floor) * (-0.5 * error).exp()
            }
        };
        setbacks.iter().map(factor).product()
    }
}
