//! What healthy behaviour looks like.
//!
//! Rows are [screened](screen) and folded into a [summary] of the stretch so far. At a few
//! lengths, the [stages](Stage), that summary is one measurement of the calibration: healthy
//! summaries obey [relations](relation) whose error was measured on held-out reference data. So
//! the evidence never grows as if rows were independent.
//!
//! Where it pays, a group also has a [network], whose evidence is a second measurement.
//!
//! Columns are numbered with the channels first, then the actions and trusted channels, which
//! are both called inputs here.

pub mod breaks;
pub mod coupling;
pub mod discrepancy;
pub mod features;
pub mod jumps;
pub mod network;
pub mod norms;
pub mod novelty;
pub mod residual;
pub mod screen;
pub mod summary;

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::calibration::Drift;
use crate::numeric::{Matrix, Vector};
use crate::tuning::Tuning;
use features::FeatureLayout;

/// A value for each column. One is needed every few rows, so it is seldom allocated.
pub type ByColumn = smallvec::SmallVec<[f64; 32]>;

/// A start says little. From this share of a whole episode on, a segment is telling.
pub const TELLING_SHARE: f64 = 0.25;

#[derive(Clone, Serialize, Deserialize)]
pub struct ObservationModel {
    pub norms: norms::ColumnNorms,
    pub channels: usize,
    pub openings: Schedule,
    pub windows: Schedule,
    /// The reference's episodes were cut into many segments, so any segment is like an opening.
    pub seamless: bool,
    pub groups: Vec<Group>,
    /// The usual time from the start of one episode to the start of the next.
    pub spacing: f64,
    pub breaks: breaks::Breaks,
    pub coupling: Option<coupling::Coupling>,
}

/// The lengths, in rows, at which a segment is measured. The last one ends it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Schedule {
    pub lengths: Vec<usize>,
    pub novelty: Vec<novelty::Novelty>,
}

/// Machines often start an episode in a set way, which only an opening can rely on.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum SegmentStart {
    /// The segment starts with its episode.
    Opening,
    /// The segment starts anywhere: after a jump, a pause or a full segment.
    Window,
}

impl ObservationModel {
    /// The length of a whole opening, in rows.
    pub fn whole_episode(&self) -> f64 {
        self.openings.lengths.last().map_or(1.0, |&length| length as f64)
    }

    pub fn schedule(&self, start: SegmentStart) -> &Schedule {
        match start {
            SegmentStart::Opening => &self.openings,
            SegmentStart::Window => &self.windows,
        }
    }
}

/// Channels that are judged jointly. Groups are small, so cost grows linearly with channels.
#[derive(Clone, Serialize, Deserialize)]
pub struct Group {
    /// The group's channels, then the inputs.
    pub columns: Vec<usize>,
    pub layout: FeatureLayout,
    /// For each channel, whether its gain may differ from one.
    pub free_gain: Vec<bool>,
    /// Those that may are all the same.
    pub shares_gain: bool,
    /// Each channel's level as guessed from steps and inputs, as weights on the features.
    pub hint: Matrix,
    pub openings: Vec<Stage>,
    pub windows: Vec<Stage>,
    pub discrepancy: discrepancy::Discrepancy,
    /// The relations' errors are padded, to be safe in deciding. Intervals take this share of the
    /// variance that follows from them.
    pub unpadded: f64,
    pub jumps: Vec<jumps::JumpTest>,
    pub nonlinear: Option<network::CalibratedNetwork>,
    /// Those in force. The model hands them out.
    #[serde(skip)]
    pub tuning: Arc<Tuning>,
}

impl Group {
    pub fn channels(&self) -> &[usize] {
        &self.columns[..self.layout.channels]
    }

    /// Of a value for each of the model's columns, the group's own.
    #[inline(always)]
    pub fn pick(&self, all: &[f64]) -> impl Iterator<Item = f64> + Clone {
        self.columns.iter().map(|&column| all[column])
    }

    pub fn stages(&self, start: SegmentStart) -> &[Stage] {
        match start {
            SegmentStart::Opening => &self.openings,
            SegmentStart::Window => &self.windows,
        }
    }
}

/// What is known about healthy segments of one length.
#[derive(Clone, Serialize, Deserialize)]
pub struct Stage {
    /// The share of a whole opening that this length is; zero for a window, which is not remembered.
    pub share: f64,
    /// Rival descriptions of the summary. The last uses neither memory nor modes.
    pub relations: Vec<residual::ResidualModel>,
    /// Each feature's reference mean and deviation, which stand in for it when it is missing.
    pub usual: Vector,
    pub spread: Vector,
    /// The size of the passing oddities that each channel shows by itself.
    pub transient: Vec<Drift>,
}

impl Stage {
    pub fn is_window(&self) -> bool {
        self.share == 0.0
    }
}
