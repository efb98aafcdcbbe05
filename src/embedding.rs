//! What the Python package calls. It is released together with that, and is no part of the API.

use std::path::Path;

use arrow::array::RecordBatchReader;
use arrow::ipc::writer::StreamWriter;
use serde_json::{Value, json};

pub use undrift_core::corrector::control::ControlLoop;
use undrift_core::error::{Error, Result};
use undrift_core::model::Model;
use undrift_engine::pipeline::Pipeline;
use undrift_engine::pipeline::layers::SettingsLayers;
use undrift_runtime::halt::Halt;
use undrift_runtime::interrupt;
use undrift_runtime::progress::Progress;

/// One piece of long work, which another thread may end.
pub struct Job {
    halt: Halt,
    progress: Progress,
}

/// A pipeline file, and settings as JSON that beat it and one another in turn.
pub type JobSettings<'a> = (Option<&'a Path>, &'a [String]);

fn pipeline((file, settings): JobSettings<'_>) -> Result<Pipeline> {
    let mut layers = SettingsLayers::load(file)?;
    settings
        .iter()
        .try_for_each(|settings| layers.merge(&undrift_core::settings_text::from_json(settings)?, "the settings"))?;
    layers.resolve()
}

impl Default for Job {
    fn default() -> Self {
        Self { halt: Halt::default(), progress: Progress::collecting() }
    }
}

impl Job {
    /// The work soon ends with an error.
    pub fn interrupt(&self) {
        self.halt.fail(Error::failure("the work was interrupted."));
    }

    /// The notes and warnings since the last call, as the lines of `--log json`.
    pub fn take_log(&self) -> Vec<String> {
        self.progress.take_collected()
    }

    /// Makes an input of a table, since every input is read more than once.
    pub fn spool(&self, table: impl RecordBatchReader, path: &Path) -> Result<()> {
        let unwritable = |cause: &dyn std::fmt::Display| Error::writing(path, cause);
        let file = std::fs::File::create(path).map_err(|cause| unwritable(&cause))?;
        let mut writer = StreamWriter::try_new_buffered(file, &table.schema()).map_err(|cause| unwritable(&cause))?;
        for batch in table {
            self.halt.check()?;
            writer.write(&batch?).map_err(|cause| unwritable(&cause))?;
        }
        let file = writer.into_inner().map_err(|cause| unwritable(&cause))?;
        undrift_core::files::close_buffered(file).map_err(|cause| unwritable(&cause))
    }

    /// Each of these returns what its command prints with `--json`.
    pub fn train(&self, settings: JobSettings<'_>) -> Result<String> {
        self.attend(|| Ok(json!(undrift_tools::train::train(&pipeline(settings)?, &self.progress)?)))
    }

    /// See [`Job::train`].
    pub fn run(&self, settings: JobSettings<'_>) -> Result<String> {
        self.attend(|| Ok(json!(undrift_engine::job::run(&pipeline(settings)?, &self.halt, &self.progress)?)))
    }

    /// See [`Job::train`].
    pub fn report(&self, folder: &Path, file: Option<&Path>, devices: &[String]) -> Result<String> {
        self.attend(|| Ok(json!(undrift_tools::report::run::of_run(folder, file, devices, &self.progress)?)))
    }

    fn attend(&self, work: impl FnOnce() -> Result<Value>) -> Result<String> {
        interrupt::heeding(&self.halt, work).map(|result| result.to_string())
    }
}

/// Whether the arguments are at fault, and not the data or the machine.
pub fn is_usage(error: &Error) -> bool {
    error.is_usage()
}

/// The names of its actions.
pub fn actions(model: &Model) -> &[String] {
    &model.roles().actions
}

/// As its file holds it.
pub fn model_bytes(model: &Model) -> &[u8] {
    model.bytes()
}

/// From [`model_bytes`].
pub fn model_from(bytes: &[u8]) -> Result<Model> {
    Model::from_bytes(bytes)
}

/// Replaces the file in one step.
pub fn save_model(model: &Model, path: &Path) -> Result<()> {
    model.copy_to(path)
}
