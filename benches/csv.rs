//! How fast a clean CSV file is read, against `arrow-csv` alone.
//!
//! undrift runs with a selection that keeps no row, so it does all that comes before the dataflow: it
//! fingerprints the file, finds its dialect, types and order, and parses every value. `arrow-csv` is told the schema.

mod support;

use std::fs::File;
use std::time::Instant;

use arrow::array::RecordBatchReader;
use parquet::arrow::arrow_reader::ParquetRecordBatchReader;

use support::{ACTIONS, Result, undrift};

const ROWS: usize = 1_000_000;
const ROUNDS: usize = 3;

fn main() -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let (folder, path) = (scratch.path(), scratch.path().join("field.csv"));
    undrift(folder, "simulate --out . --devices 200 --episodes 5 --rows 1000 --pumps 2")?;
    undrift(folder, &format!("train reference.parquet --model model --method linear --actions {ACTIONS}"))?;
    let reader = ParquetRecordBatchReader::try_new(File::open(folder.join("field.parquet"))?, 8192)?;
    let (schema, mut writer) = (reader.schema(), arrow_csv::Writer::new(File::create(&path)?));
    for batch in reader {
        writer.write(&batch?)?;
    }
    let (mut theirs, mut ours) = (f64::MAX, f64::MAX);
    for _ in 0..ROUNDS {
        let began = Instant::now();
        let reader = arrow_csv::ReaderBuilder::new(schema.clone()).with_header(true).build(File::open(&path)?)?;
        assert_eq!(reader.map(|batch| Ok(batch?.num_rows())).sum::<Result<usize>>()?, ROWS);
        theirs = theirs.min(began.elapsed().as_secs_f64());
        ours = ours.min(undrift(folder, "run --input field.csv --model model --out out --overwrite --devices none")?.0);
    }
    println!("{ROWS} rows, {} MB, best of {ROUNDS}", path.metadata()?.len() >> 20);
    println!(
        "arrow-csv {theirs:5.2} s\nundrift   {ours:5.2} s\nundrift's speed against arrow-csv's: {:.2}",
        theirs / ours
    );
    Ok(())
}
