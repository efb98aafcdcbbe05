//! The papers' experiments: a frozen controller acts on what each method makes of drifted readings.
//!
//! The [plan] lists [contenders] and scenarios of [drift](drifts). Each pair is [run](rollout) on the same
//! seeds, reduced to [figures], and written as a [page] with [plots].

mod baselines;
mod contenders;
mod drifts;
mod figures;
mod page;
mod papers;
mod plan;
mod plots;
mod recurrent;
mod rollout;

use std::path::Path;

use rayon::prelude::*;
use serde::Serialize;

use crate::simulate::loops::Plant;
use crate::simulate::loops::maze::Maze;
use crate::simulate::loops::tanks::Tanks;
use contenders::{Contender, TrainedMethods, Training};
use drifts::Scenario;
use figures::{ExperimentMetrics, Runs};
use plan::{NONE, ORACLE, PlanEntry, ResultTable};
use undrift_core::error::{Error, Result};
use undrift_engine::pipeline::Pipeline;
use undrift_runtime::progress::Progress;

const DEVICES: u64 = 8;

#[derive(Serialize)]
pub struct ResultRow {
    pub plant: &'static str,
    pub table: ResultTable,
    pub method: &'static str,
    pub variant: &'static str,
    #[serde(flatten)]
    pub figures: ExperimentMetrics,
}

#[derive(Serialize)]
pub struct Experiments {
    pub seed: u64,
    pub devices: u64,
    /// Of each device.
    pub episodes: usize,
    pub rows: Vec<ResultRow>,
    pub files: Vec<String>,
    /// The tables, in Markdown.
    #[serde(skip)]
    pub page: String,
}

pub fn experiments(
    folder: &Path,
    episodes: usize,
    seed: u64,
    pipeline: &Pipeline,
    progress: &Progress,
) -> Result<Experiments> {
    std::fs::create_dir_all(folder).map_err(|cause| Error::writing(folder, cause))?;
    undrift_core::files::check_replaceable(
        &folder.join("README.md"),
        b"`undrift evaluate --experiments` wrote",
        "page",
    )?;
    let rows = pipeline.run.in_parallel(|| -> Result<Vec<ResultRow>> {
        let all = [plan::methods(), plan::scenarios(), plan::ablations()].concat();
        progress.begin("Trying methods in the maze", None);
        let mut rows = on_plant::<Maze>(&all, episodes, seed, pipeline)?;
        progress.begin("Trying methods on the tanks", None);
        rows.extend(on_plant::<Tanks>(&plan::methods(), episodes, seed, pipeline)?);
        Ok(rows)
    })?;
    let mut results = Experiments { seed, devices: DEVICES, episodes, rows, files: Vec::new(), page: String::new() };
    results.page = page::write(&results);
    for (name, text) in [
        ("README.md", results.page.clone()),
        ("errors.svg", plots::errors(&results)?),
        ("returns.svg", plots::returns(&results)?),
    ] {
        undrift_core::files::replace(&folder.join(name), |file| std::io::Write::write_all(file, text.as_bytes()))?;
        results.files.push(folder.join(name).display().to_string());
    }
    Ok(results)
}

fn without_repeats<T: PartialEq>(all: impl Iterator<Item = T>) -> Vec<T> {
    all.fold(Vec::new(), |mut kept, one| {
        kept.extend((!kept.contains(&one)).then_some(one));
        kept
    })
}

fn on_plant<P: Plant>(
    entries: &[PlanEntry],
    episodes: usize,
    seed: u64,
    pipeline: &Pipeline,
) -> Result<Vec<ResultRow>> {
    let trainings: Vec<Training> = without_repeats(entries.iter().map(|entry| entry.contender.training()));
    let learned = TrainedMethods::new::<P>(&trainings, pipeline, seed)?;
    let pairs = without_repeats(
        entries.iter().flat_map(|entry| [entry.contender, NONE, ORACLE].map(|contender| (contender, entry.scenario))),
    );
    let run = |&(contender, scenario): &(Contender, Scenario)| -> Result<Runs> {
        let device = |number: u64| {
            let seed = undrift_core::numeric::stable_hash(&number.to_le_bytes(), seed);
            let (mut estimator, drifts) =
                (learned.estimator(contender, seed)?, scenario.device(P::CHANNELS.len(), episodes, seed));
            Ok(drifts
                .iter()
                .zip(0..)
                .map(|(drift, number)| rollout::episode::<P>(&mut *estimator, drift, learned.norms(), seed ^ number))
                .collect())
        };
        (0..DEVICES).into_par_iter().map(device).collect()
    };
    let runs: Vec<Runs> = pairs.iter().map(run).collect::<Result<_>>()?;
    let bound_factor = rollout::bound_factor::<P>(learned.norms());
    let row = |&PlanEntry { table, method, variant, contender, scenario }: &PlanEntry| {
        let of =
            |contender: Contender| &runs[pairs.iter().position(|&pair| pair == (contender, scenario)).unwrap_or(0)];
        ResultRow {
            plant: P::NAME,
            table,
            method,
            variant,
            figures: ExperimentMetrics::new(of(contender), [of(NONE), of(ORACLE)], bound_factor),
        }
    };
    Ok(entries.iter().map(row).collect())
}
