//! What `train` saves and `run` loads.

pub mod domains;
mod features;
pub mod file;
pub mod reporting;
pub mod roles;
pub mod sentinels;
pub mod special_values;
pub mod warm_start;

use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::decision::baseline::Baseline;
use crate::error::Error;
use crate::observation::ObservationModel;
use crate::tuning::Tuning;
use reporting::ReportingStats;
use roles::{EpisodeLimits, Roles, TimeKind};
use special_values::SpecialValues;
use warm_start::WarmStart;

/// What was learned from healthy logs. Clones share their contents.
#[derive(Clone)]
pub struct Model {
    contents: Arc<ModelContents>,
    /// The stored one, or else what the rest implies.
    baseline: Arc<Baseline>,
    /// The stored constants, with any overrides.
    tuning: Arc<Tuning>,
    file: Arc<file::ModelBytes>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct ModelContents {
    pub roles: Roles,
    pub time_kind: TimeKind,
    /// The input settings that `run` takes over, as JSON; or nothing.
    pub reading: String,
    pub quirks: SpecialValues,
    /// Where episodes end in logs that have no episode column.
    pub cuts: EpisodeLimits,
    pub cards: Vec<ChannelCard>,
    pub observation: ObservationModel,
    pub warm_start: WarmStart,
    /// Format version 1 has none.
    #[serde(default)]
    pub baseline: Option<Baseline>,
    #[serde(default)]
    pub tuning: Tuning,
    #[serde(default)]
    pub habits: ReportingStats,
    /// Of the columns for which the reference stated one.
    #[serde(default)]
    pub units: BTreeMap<String, String>,
}

/// What `train` found out about one channel.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct ChannelCard {
    pub regulated: bool,
    pub offset_only: bool,
    pub redundant: bool,
    /// Whether the mode `auto` corrects it.
    pub corrects: bool,
    /// The error that validation put on its healthy values, in sigmas, if it could be validated.
    pub harm: Option<f64>,
    pub caveat: Option<Caveat>,
}

/// Why a channel cannot be vouched for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Caveat {
    Constant,
    CopyOf(String),
    Unrelated,
    TooLittleData,
}

impl ChannelCard {
    pub fn caveat_in_words(&self) -> Option<String> {
        Some(match &self.caveat {
            Some(Caveat::Constant) => "constant in the reference, so it is passed through".to_owned(),
            Some(Caveat::CopyOf(original)) => format!("a copy of {original}, so it is passed through"),
            Some(Caveat::TooLittleData) => {
                "too little data, so it is passed through; train on more healthy episodes".to_owned()
            }
            Some(Caveat::Unrelated) => {
                "related to nothing, so only its own usual level is evidence, and a departure from that is only suspect"
                    .to_owned()
            }
            None if !self.corrects => {
                "correcting it did harm on held-out healthy logs, so it is only monitored".to_owned()
            }
            None => return None,
        })
    }
}

impl ModelContents {
    /// Of plain logs, and before any run.
    pub fn new(roles: &Roles, cuts: EpisodeLimits, cards: Vec<ChannelCard>, observation: ObservationModel) -> Self {
        let (time_kind, reading, quirks, warm_start, baseline, tuning) = Default::default();

        Self {
            roles: roles.clone(),
            time_kind,
            reading,
            quirks,
            cuts,
            cards,
            observation,
            warm_start,
            baseline,
            tuning,
            habits: ReportingStats::default(),
            units: BTreeMap::new(),
        }
    }
}

impl Model {
    fn from_file((contents, file): (ModelContents, file::ModelBytes)) -> Self {
        let mut baseline = contents.baseline.clone().unwrap_or_else(|| Baseline::implied_by(&contents.observation));
        // Where an angle is laid out on a line depends on its drift, so no value of it is out of range.
        for angle in &contents.quirks.angles {
            baseline.columns[angle.column].low = f64::MIN;
            baseline.columns[angle.column].high = f64::MAX;
        }
        let tuning = contents.tuning.clone();
        Self { contents: Arc::new(contents), file: file.into(), baseline: baseline.into(), tuning: Arc::default() }
            .tuned(tuning)
    }

    /// The same model with other constants in force. What it stores stays as it is.
    #[doc(hidden)]
    pub fn tuned(mut self, tuning: Tuning) -> Self {
        if tuning != *self.tuning || self.observation().groups.iter().any(|group| *group.tuning != tuning) {
            self.tuning = tuning.into();
            for group in &mut Arc::make_mut(&mut self.contents).observation.groups {
                group.tuning = self.tuning.clone();
            }
        }
        self
    }

    #[inline(always)]
    #[doc(hidden)]
    pub fn tuning(&self) -> &Tuning {
        &self.tuning
    }

    #[inline(always)]
    #[doc(hidden)]
    pub fn baseline(&self) -> &Baseline {
        &self.baseline
    }

    /// Reads a file that `undrift train` wrote.
    ///
    /// # Errors
    /// If the file is missing, damaged, no model, or from a newer release.
    pub fn load(path: impl AsRef<Path>) -> Result<Self, Error> {
        file::read(path.as_ref()).map(Self::from_file)
    }

    /// The values that a row holds, in order: the channels, the actions, the trusted channels.
    pub fn columns(&self) -> Vec<&str> {
        self.roles().values().map(String::as_str).collect()
    }

    /// The sensors that may drift. They are the first of [`Model::columns`].
    pub fn channels(&self) -> &[String] {
        &self.roles().channels
    }

    /// Identifies the file's contents; the `corrections` table repeats it.
    pub fn hash(&self) -> &str {
        &self.file.hash
    }

    #[doc(hidden)]
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, Error> {
        file::decode(bytes.to_vec(), "the saved model").map(Self::from_file)
    }

    #[doc(hidden)]
    pub fn bytes(&self) -> &[u8] {
        &self.file.bytes
    }

    /// A model that has no file, and so no bytes and no hash.
    #[doc(hidden)]
    pub fn unsaved(contents: ModelContents) -> Self {
        Self::from_file((contents, file::ModelBytes::default()))
    }

    #[doc(hidden)]
    pub fn save(contents: ModelContents, path: &Path) -> Result<Self, Error> {
        let file = file::encode(&contents)?;
        let model = Self::from_file((contents, file));
        model.copy_to(path).map(|()| model)
    }

    /// Writes a copy that holds this experience in place of its own.
    #[doc(hidden)]
    pub fn save_with(&self, warm_start: WarmStart, path: &Path) -> Result<Self, Error> {
        Self::save(ModelContents { warm_start, ..ModelContents::clone(&self.contents) }, path)
    }

    #[doc(hidden)]
    pub fn warm_start(&self) -> &WarmStart {
        &self.contents.warm_start
    }

    #[doc(hidden)]
    pub fn roles(&self) -> &Roles {
        &self.contents.roles
    }

    #[doc(hidden)]
    pub fn time_kind(&self) -> TimeKind {
        self.contents.time_kind
    }

    #[doc(hidden)]
    pub fn reading(&self) -> &str {
        &self.contents.reading
    }

    #[inline(always)]
    #[doc(hidden)]
    pub fn quirks(&self) -> &SpecialValues {
        &self.contents.quirks
    }

    #[doc(hidden)]
    pub fn habits(&self) -> &ReportingStats {
        &self.contents.habits
    }

    #[doc(hidden)]
    pub fn units(&self) -> &BTreeMap<String, String> {
        &self.contents.units
    }

    /// Whether the two differ at most in what runs have learned.
    #[doc(hidden)]
    pub fn has_training_of(&self, other: &Self) -> bool {
        let training = |model: &Self| {
            let ModelContents {
                roles,
                time_kind,
                reading: _,
                quirks,
                cuts,
                cards,
                observation,
                warm_start: _,
                baseline,
                tuning,
                habits: _,
                units: _,
            } = &*model.contents;
            postcard::to_stdvec(&(roles, time_kind, quirks, cuts, cards, observation, baseline, tuning)).ok()
        };
        self.hash() == other.hash() || training(self) == training(other)
    }

    #[doc(hidden)]
    pub fn copy_to(&self, path: &Path) -> Result<(), Error> {
        crate::files::replace(path, |file| file.write_all(self.bytes()))
    }

    #[doc(hidden)]
    pub fn cuts(&self) -> EpisodeLimits {
        self.contents.cuts
    }

    #[doc(hidden)]
    pub fn cards(&self) -> &[ChannelCard] {
        &self.contents.cards
    }

    #[inline(always)]
    #[doc(hidden)]
    pub fn observation(&self) -> &ObservationModel {
        &self.contents.observation
    }

    #[doc(hidden)]
    pub fn name(&self, column: usize) -> &str {
        self.roles().values().nth(column).map_or("", String::as_str)
    }
}

impl std::fmt::Debug for Model {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Model").field("hash", &self.hash()).field("columns", &self.columns()).finish()
    }
}
