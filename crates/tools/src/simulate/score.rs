//! Compares a run on a simulated fleet with the truth.

use std::collections::HashMap;
use std::path::Path;

use arrow_array::cast::AsArray;
use serde::Serialize;

use super::{FIELD, TRUTH};
use undrift_connectors::files::input::InputFiles;
use undrift_core::error::Result;
use undrift_core::model::Model;
use undrift_formats::context::IoContext;
use undrift_formats::table::cells::floats;
use undrift_formats::table::columns::{DEVICE, stamps};

/// Root mean square errors of some values, in sigmas.
#[derive(Clone, Copy, Default, Serialize)]
pub struct Errors {
    pub values: u64,
    pub before: f64,
    pub after: f64,
    /// How many of the values undrift changed.
    pub changed: u64,
}

#[derive(Serialize)]
pub struct Score {
    pub drifted: Errors,
    pub healthy: Errors,
}

/// Holds all three logs in memory, so it is for small fleets.
pub fn score(folder: &Path, corrected: &Path, model: &Model) -> Result<Score> {
    let [truth, field, corrected] = [&folder.join(TRUTH), &folder.join(FIELD), corrected].map(|path| load(path, model));
    let (truth, field, corrected) = (truth?, field?, corrected?);
    let mut sums = [Errors::default(); 2];
    for (key, truth) in &truth {
        let (Some(field), Some(corrected)) = (field.get(key), corrected.get(key)) else { continue };
        for (channel, sigma) in model.observation().norms.sigma[..truth.len()].iter().enumerate() {
            let sum = &mut sums[usize::from(field[channel] == truth[channel])];
            sum.values += 1;
            sum.before += ((field[channel] - truth[channel]) / sigma).powi(2);
            sum.after += ((corrected[channel] - truth[channel]) / sigma).powi(2);
            sum.changed += u64::from(corrected[channel] != field[channel]);
        }
    }
    let [drifted, healthy] = sums.map(|sum| {
        let root_mean = |squares: f64| (squares / sum.values.max(1) as f64).sqrt();
        Errors { before: root_mean(sum.before), after: root_mean(sum.after), ..sum }
    });
    Ok(Score { drifted, healthy })
}

/// The channels' values by device and time.
fn load(path: &Path, model: &Model) -> Result<HashMap<(String, i64), Vec<f64>>> {
    let source = InputFiles::open(&[path.display().to_string()], &IoContext::default(), None)?
        .with_roles(model.roles().clone())?;
    let places = source.columns.values[..model.channels().len()].to_vec();
    let mut rows = HashMap::new();
    for batch in source.read(&std::env::temp_dir(), usize::MAX, |_, _| Ok(()))?.0 {
        let batch = batch?;
        let columns = places.iter().map(|&place| floats(batch.column(place))).collect::<Result<Vec<_>>>()?;
        let devices = batch.column(DEVICE).as_string::<i32>();
        let stamps = stamps(&batch);
        let values = |row: usize| columns.iter().map(|column| column[row]).collect();
        rows.extend((0..batch.num_rows()).map(|row| ((devices.value(row).to_owned(), stamps[row]), values(row))));
    }
    Ok(rows)
}
