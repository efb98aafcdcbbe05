//! How fast `undrift run` is, against just reading and rewriting the same Parquet file.
//!
//! `cargo bench --bench throughput [-- DRIFTED_SHARE [FOLDER]]`. The files take about 7 GB in
//! FOLDER, which is `/dev/shm` where that exists.

mod support;

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Instant;

use arrow::array::RecordBatchReader;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use parquet::arrow::{ArrowWriter, ProjectionMask};
use parquet::basic::Compression;
use parquet::file::properties::WriterProperties;

use support::{ACTIONS, Result, undrift};

const ROWS: f64 = 1e7;
const ROUNDS: usize = 3;
/// The simulator's weather column, which is left out so that there are 16 channels and 4 actions.
const WEATHER: &str = "ambient_c";

/// Rewrites every `stride`th row group from `first` on.
fn rewrite(from: &Path, to: &Path, first: usize, stride: usize) -> Result<()> {
    let builder = ParquetRecordBatchReaderBuilder::try_new(File::open(from)?)?;
    let kept = builder.schema().fields().iter().enumerate().filter(|(_, field)| field.name() != WEATHER);
    let columns = ProjectionMask::roots(builder.parquet_schema(), kept.map(|(index, _)| index));
    let groups = (first..builder.metadata().num_row_groups()).step_by(stride).collect();
    let reader = builder.with_projection(columns).with_row_groups(groups).with_batch_size(8192).build()?;
    let mut properties =
        WriterProperties::builder().set_compression(Compression::SNAPPY).set_max_row_group_bytes(Some(24 << 20));
    for field in reader.schema().fields().iter().filter(|field| field.data_type().is_floating()) {
        properties = properties.set_column_dictionary_enabled(field.name().as_str().into(), false);
    }
    let mut writer = ArrowWriter::try_new(File::create(to)?, reader.schema(), Some(properties.build()))?;
    for batch in reader {
        writer.write(&batch?)?;
    }
    writer.close()?;
    Ok(())
}

fn copy(from: &Path, folder: &Path, cores: usize) -> Result<f64> {
    fs::create_dir(folder)?;
    let start = Instant::now();
    thread::scope(|scope| {
        let part =
            |core: usize| scope.spawn(move || rewrite(from, &folder.join(format!("{core}.parquet")), core, cores));
        (0..cores)
            .map(part)
            .collect::<Vec<_>>()
            .into_iter()
            .try_for_each(|thread| thread.join().map_err(|_| "a thread panicked")?)
    })?;
    Ok(start.elapsed().as_secs_f64())
}

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1).filter(|argument| !argument.starts_with("--"));
    let drifted = arguments.next().unwrap_or_else(|| "0.2".to_owned());
    let in_memory = Some(PathBuf::from("/dev/shm")).filter(|folder| folder.is_dir());
    let scratch =
        tempfile::tempdir_in(arguments.next().map(PathBuf::from).or(in_memory).unwrap_or_else(std::env::temp_dir))?;
    let (folder, cores) = (scratch.path(), thread::available_parallelism()?.get());

    undrift(
        folder,
        &format!("simulate --out fleet --devices 200 --episodes 50 --rows 1000 --pumps 2 --drifted {drifted}"),
    )?;
    for name in ["reference.parquet", "field.parquet"] {
        rewrite(&folder.join("fleet").join(name), &folder.join(name), 0, 1)?;
    }
    fs::remove_dir_all(folder.join("fleet"))?;
    let (training, _) = undrift(folder, &format!("train reference.parquet --model model --actions {ACTIONS}"))?;

    let (mut copying, mut running, mut memory) = (f64::MAX, f64::MAX, None);
    let (mut frozen, mut hindsight) = (f64::MAX, f64::MAX);
    for _ in 0..ROUNDS {
        for (best, flag) in [(&mut frozen, "--set=fleet.learn=false"), (&mut hindsight, "--hindsight")] {
            *best = best.min(undrift(folder, &format!("run --input field.parquet --model model --out out {flag}"))?.0);
            fs::remove_dir_all(folder.join("out"))?;
        }
        copying = copying.min(copy(&folder.join("field.parquet"), &folder.join("out"), cores)?);
        fs::remove_dir_all(folder.join("out"))?;
        let (seconds, peak) = undrift(folder, "run --input field.parquet --model model --out out")?;
        fs::remove_dir_all(folder.join("out"))?;
        (running, memory) = (running.min(seconds), memory.max(peak));
    }
    println!("10 million rows, 200 devices ({drifted} drifted), {cores} cores, best of {ROUNDS}");
    println!("train  {training:6.2} s");
    println!("copy   {copying:6.2} s  {:5.2} million rows/s", ROWS / copying / 1e6);
    println!("run    {running:6.2} s  {:5.2} million rows/s", ROWS / running / 1e6);
    println!("run's speed against the copy's: {:.2}", copying / running);
    println!("fleet learning's cost in speed: {:.1}%", 100.0 * (1.0 - frozen / running));
    println!("hindsight's time against the causal run's: {:.2}", hindsight / running);
    memory.inspect(|mebibytes| println!("run's peak memory: {mebibytes} MiB"));
    Ok(())
}
