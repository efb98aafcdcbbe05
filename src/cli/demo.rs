//! The demo: the other commands in turn, on a simulated fleet.

use std::path::Path;

use serde::Serialize;

use undrift_core::error::{Error, Result};
use undrift_core::model::Model;
use undrift_engine::pipeline::layers::SettingsLayers;
use undrift_engine::summary::RunSummary;
use undrift_runtime::progress::Progress;
use undrift_tools::simulate::score::{Score, score};
use undrift_tools::simulate::{PIPELINE, RESULTS, SimulatedFleet};
use undrift_tools::train::report::TrainReport;

/// Marks a folder whose files a later demo may replace.
const MARK: &str = ".undrift-demo";
/// The report, in the working folder, if nothing else is kept.
const LONE_REPORT: &str = "undrift-demo.html";

#[derive(Serialize)]
pub struct Demo {
    pub fleet: SimulatedFleet,
    pub train: TrainReport,
    pub run: RunSummary,
    pub score: Score,
    /// Where the files were kept, if they were.
    pub folder: Option<String>,
    /// `None` if it could not be written.
    pub report: Option<String>,
}

pub fn demo(out: Option<&Path>, overwrite: bool, progress: &Progress) -> Result<Demo> {
    let scratch = tempfile::tempdir().map_err(|cause| Error::writing(&std::env::temp_dir(), cause))?;
    let folder = out.unwrap_or(scratch.path());
    let fleet = SimulatedFleet::DEMO;
    let overwrite = overwrite || folder.join(MARK).exists();
    fleet.write(folder, overwrite, progress)?;
    let mut pipeline = SettingsLayers::read(&folder.join(PIPELINE))?.resolve()?;
    pipeline.output.overwrite = overwrite;
    let train = undrift_tools::train::train(&pipeline, progress)?;
    let run = undrift_engine::job::run(&pipeline, &Default::default(), progress)?;
    undrift_core::files::replace(&folder.join(MARK), |_| Ok(()))?;
    let score = score(folder, &folder.join(RESULTS).join("corrected"), &Model::load(pipeline.model()?)?)?;
    let page = out.is_none().then_some(Path::new(LONE_REPORT));
    let report = match undrift_tools::report::run::of_run(&folder.join(RESULTS), page, &[], progress) {
        // The user did not ask for a file in the working folder, which may be read-only.
        Err(error) if out.is_none() => {
            progress.warn("report", &error.to_string());
            None
        }
        written => Some(written?.report),
    };
    Ok(Demo { fleet, train, run, score, report, folder: out.map(|folder| folder.display().to_string()) })
}
