//! The demo: the other commands in turn, on a simulated fleet.

use std::path::Path;

use serde::Serialize;

use crate::dataflow::RunSummary;
use crate::error::{Error, Result};
use crate::model::Model;
use crate::pipeline::Layers;
use crate::progress::Progress;
use crate::simulate::{Fleet, PIPELINE, RESULTS, Score, score};
use crate::train::TrainReport;

/// Marks a folder whose files a later demo may replace.
const MARK: &str = ".undrift-demo";
/// The report, in the working folder, if nothing else is kept.
const LONE_REPORT: &str = "undrift-demo.html";

#[derive(Serialize)]
pub struct Demo {
    pub fleet: Fleet,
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
    let (folder, fleet) = (out.unwrap_or(scratch.path()), Fleet::DEMO);
    let overwrite = overwrite || folder.join(MARK).exists();
    fleet.write(folder, overwrite, progress)?;
    let mut pipeline = Layers::read(&folder.join(PIPELINE))?.resolve()?;
    pipeline.output.overwrite = overwrite;
    let train = crate::train::train(&pipeline, progress)?;
    let run = crate::dataflow::run(&pipeline, &Default::default(), progress)?;
    crate::files::replace(&folder.join(MARK), |_| Ok(()))?;
    let score = score(folder, &folder.join(RESULTS).join("corrected"), &Model::load(pipeline.model()?)?)?;
    let page = out.is_none().then_some(Path::new(LONE_REPORT));
    let report = match crate::report::of_run(&folder.join(RESULTS), page, &[], progress) {
        // The working folder was not asked for, and may be closed to us.
        Err(error) if out.is_none() => {
            progress.warn("report", &error.to_string());
            None
        }
        written => Some(written?.report),
    };
    Ok(Demo { fleet, train, run, score, report, folder: out.map(|folder| folder.display().to_string()) })
}
