//! What `train` saves and `run` loads.

pub mod contents;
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

use crate::decision::baseline::Baseline;
use crate::error::Error;
use crate::observation::ObservationModel;
use crate::tuning::Tuning;
use contents::{ChannelCard, ModelContents};
use reporting::ReportingStats;
use roles::{EpisodeLimits, Roles, TimeKind};
use special_values::SpecialValues;
use warm_start::WarmStart;

/// What was learned from healthy logs. Clones share their contents.
#[derive(Clone)]
pub struct Model {
    contents: Arc<ModelContents>,
    /// The stored baseline, or for a model of version 1 the one that its observation model implies.
    baseline: Arc<Baseline>,
    /// The stored constants, with any overrides.
    tuning: Arc<Tuning>,
    file: Arc<file::ModelBytes>,
}

impl Model {
    fn from_file((contents, file): (ModelContents, file::ModelBytes)) -> Self {
        let mut baseline = contents.baseline.clone().unwrap_or_else(|| Baseline::implied_by(&contents.observation));
        // How an angle is unwrapped depends on its drift, so no value of it is out of range.
        for angle in &contents.special_values.angles {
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

    /// Writes a copy with this warm start in place of its own.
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
    pub fn input_settings(&self) -> &str {
        &self.contents.reading
    }

    #[inline(always)]
    #[doc(hidden)]
    pub fn special_values(&self) -> &SpecialValues {
        &self.contents.special_values
    }

    #[doc(hidden)]
    pub fn reporting(&self) -> &ReportingStats {
        &self.contents.reporting
    }

    #[doc(hidden)]
    pub fn units(&self) -> &BTreeMap<String, String> {
        &self.contents.units
    }

    /// Whether the two differ at most in what runs have learned.
    #[doc(hidden)]
    pub fn has_training_of(&self, other: &Self) -> bool {
        self.hash() == other.hash() || self.contents.trained_bytes() == other.contents.trained_bytes()
    }

    #[doc(hidden)]
    pub fn copy_to(&self, path: &Path) -> Result<(), Error> {
        crate::files::replace(path, |file| file.write_all(self.bytes()))
    }

    #[doc(hidden)]
    pub fn episode_limits(&self) -> EpisodeLimits {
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
