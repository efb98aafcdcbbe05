//! The papers' experiments: a frozen controller acts on what each method makes of drifted readings.
//!
//! 1. `plan` lists pairs of a method (`contenders`) and a scenario (`drifts`).
//! 2. `rollout` runs each pair on the same seeds, and `metrics` reduces the episodes to numbers.
//! 3. `page` and `plots` write them out.

mod baselines;
mod contenders;
mod drifts;
mod metrics;
mod page;
mod papers;
mod plan;
mod plots;
mod recurrent;
mod rollout;

use std::path::Path;

use rayon::prelude::*;

use crate::simulate::loops::Plant;
use crate::simulate::loops::maze::Maze;
use crate::simulate::loops::tanks::Tanks;
use contenders::{Contender, TrainedMethods, Training};
use drifts::Scenario;
use metrics::{ExperimentMetrics, Experiments, ResultRow, Runs, without_repeats};
use plan::{NONE, ORACLE, PlanEntry};
use undrift_core::error::{Error, Result};
use undrift_core::files::{check_replaceable, replace};
use undrift_engine::pipeline::Pipeline;
use undrift_runtime::progress::Progress;

const DEVICES: u64 = 8;

pub fn run(folder: &Path, episodes: usize, seed: u64, pipeline: &Pipeline, progress: &Progress) -> Result<Experiments> {
    std::fs::create_dir_all(folder).map_err(|cause| Error::writing(folder, cause))?;
    check_replaceable(&folder.join("README.md"), b"`undrift evaluate --experiments` wrote", "page")?;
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
        replace(&folder.join(name), |file| std::io::Write::write_all(file, text.as_bytes()))?;
        results.files.push(folder.join(name).display().to_string());
    }
    Ok(results)
}

fn on_plant<P: Plant>(plan: &[PlanEntry], episodes: usize, seed: u64, pipeline: &Pipeline) -> Result<Vec<ResultRow>> {
    let trainings: Vec<Training> = without_repeats(plan.iter().map(|entry| entry.contender.training()));
    let methods = TrainedMethods::new::<P>(&trainings, pipeline, seed)?;
    let with_references = |entry: &PlanEntry| [entry.contender, NONE, ORACLE].map(|one| (one, entry.scenario));
    let pairs = without_repeats(plan.iter().flat_map(with_references));
    let run = |&(contender, scenario): &(Contender, Scenario)| -> Result<Runs> {
        let device = |number: u64| {
            let seed = undrift_core::numeric::stable_hash(&number.to_le_bytes(), seed);
            let mut estimator = methods.estimator(contender, seed)?;
            let drifts = scenario.device(P::CHANNELS.len(), episodes, seed);
            let run = |(drift, number)| rollout::episode::<P>(&mut *estimator, drift, methods.norms(), seed ^ number);
            Ok(drifts.iter().zip(0u64..).map(run).collect())
        };
        (0..DEVICES).into_par_iter().map(device).collect()
    };
    let runs: Vec<Runs> = pairs.iter().map(run).collect::<Result<_>>()?;
    let bound_factor = rollout::bound_factor::<P>(methods.norms());
    let row = |&PlanEntry { table, method, variant, contender, scenario }: &PlanEntry| {
        let of =
            |contender: Contender| &runs[pairs.iter().position(|&pair| pair == (contender, scenario)).unwrap_or(0)];
        let metrics = ExperimentMetrics::new(of(contender), of(NONE), of(ORACLE), bound_factor);
        ResultRow { plant: P::NAME, table, method, variant, metrics }
    };
    Ok(plan.iter().map(row).collect())
}
