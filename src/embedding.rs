//! What the Python package calls. It is released together with that package, and is no part of the API.

use std::path::Path;

use arrow_array::RecordBatchReader;
use arrow_ipc::writer::StreamWriter;
use serde_json::{Value, json};

pub use undrift_core::corrector::control::{ControlLoop, CorrectedObservation};
use undrift_core::error::{Error, Result};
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

/// A pipeline file, overridden by each of the `settings` in turn, which are JSON.
fn pipeline(file: Option<&Path>, settings: &[String]) -> Result<Pipeline> {
    let mut layers = SettingsLayers::load(file)?;
    for json in settings {
        layers.merge(&undrift_core::settings_text::from_json(json)?, "the settings")?;
    }
    layers.resolve()
}

impl Default for Job {
    fn default() -> Self {
        Self { halt: Halt::default(), progress: Progress::collecting() }
    }
}

impl Job {
    /// Makes the work end soon, with an error.
    pub fn interrupt(&self) {
        self.halt.fail(Error::failure("the work was interrupted."));
    }

    /// The notes and warnings since the last call, as the lines of `--log json`.
    pub fn take_log(&self) -> Vec<String> {
        self.progress.take_collected()
    }

    /// Writes a table to an Arrow IPC file, since every input is read more than once.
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

    /// Returns what `undrift train --json` prints.
    pub fn train(&self, file: Option<&Path>, settings: &[String]) -> Result<String> {
        self.attend(|| Ok(json!(undrift_tools::train::train(&pipeline(file, settings)?, &self.progress)?)))
    }

    /// Returns what `undrift run --json` prints.
    pub fn run(&self, file: Option<&Path>, settings: &[String]) -> Result<String> {
        self.attend(|| Ok(json!(undrift_engine::job::run(&pipeline(file, settings)?, &self.halt, &self.progress)?)))
    }

    /// Returns what `undrift report --json` prints.
    pub fn report(&self, folder: &Path, file: Option<&Path>, devices: &[String]) -> Result<String> {
        self.attend(|| Ok(json!(undrift_tools::report::run::of_run(folder, file, devices, &self.progress)?)))
    }

    fn attend(&self, work: impl FnOnce() -> Result<Value>) -> Result<String> {
        interrupt::interruptible(&self.halt, work).map(|result| result.to_string())
    }
}
