//! Every way of saving the same rows reads the same, and columns keep their types.

use std::fs::File;
use std::sync::Arc;

use arrow::array::{ArrayRef, Float64Array, Int64Array, RecordBatch, StringArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, TimeUnit};
use arrow::ipc::writer::{FileWriter, StreamWriter};

use crate::support::*;

fn log() -> Log {
    Log::healthy(2, 4, 70).biased("flow", ROWS..4 * ROWS, 1.5).edited("heat", 5..7, |_, _| f64::NAN)
}

fn expected(folder: &Folder) -> [Vec<Option<u64>>; 4] {
    assert!(folder.run(&log(), "")["rows_changed"].as_u64().unwrap() > 300);
    values(folder)
}

fn values(folder: &Folder) -> [Vec<Option<u64>>; 4] {
    CHANNELS.map(|channel| bits(&folder.corrected(channel)))
}

/// Replaces or adds columns.
fn with(batch: &RecordBatch, columns: Vec<(&str, ArrayRef)>) -> RecordBatch {
    let kept = batch
        .schema_ref()
        .fields()
        .iter()
        .zip(batch.columns())
        .map(|(field, column)| (field.name().as_str(), column.clone()));
    let kept: Vec<_> = kept.filter(|(name, _)| columns.iter().all(|column| column.0 != *name)).collect();
    RecordBatch::try_from_iter(kept.into_iter().chain(columns)).unwrap()
}

#[test]
fn csv_reads_the_same_however_it_is_saved() {
    let folder = Folder::with_model();
    let (expected, lines) = (expected(&folder), log().lines());
    let plain = lines.join("\n");
    let quoted = lines.iter().map(|line| format!("\"{}\"", line.replace(',', "\",\""))).collect::<Vec<_>>().join("\n");
    let variants = [
        (plain.clone().into_bytes(), ""),
        (format!("\u{feff}{}\r\n\r\n", lines.join("\r\n")).into_bytes(), ""),
        (plain.replace(',', ";").replace('.', ",").into_bytes(), ""),
        (format!("\u{feff}{}", plain.replace(',', "\t")).encode_utf16().flat_map(u16::to_le_bytes).collect(), ""),
        (
            format!("Export of line 2,,,,,,,\n,,,,,,,\n{}", plain.replace(",,", ",NA,").replace(',', ", "))
                .into_bytes(),
            "",
        ),
        (plain.replace('\n', ",\n").into_bytes(), ""),
        (quoted.into_bytes(), ""),
        (plain.replace("2027-01-15 ", "15/01/2027_").into_bytes(), "--set input.time_format=%d/%m/%Y_%H:%M:%S"),
        (plain.replace("device,episode,time", "unit,trip,at").into_bytes(), "--device unit --episode trip --time at"),
    ];
    for (index, (bytes, flags)) in variants.into_iter().enumerate() {
        folder.write("field.csv", bytes);
        assert_eq!(folder.run_on("field.csv", flags).ok().json()["rows_rejected"], 0, "{index}");
        assert_eq!(values(&folder), expected, "{index}");
        assert_eq!(folder.table("corrected").floats("time")[1], 1e6 * log().milliseconds[1] as f64);
    }
}

#[test]
fn arrow_ipc_globs_and_standard_input_read_like_parquet() {
    let folder = Folder::with_model();
    let (expected, batch) = (expected(&folder), log().batch());
    let mut file = FileWriter::try_new(File::create(folder.path("a.arrow")).unwrap(), batch.schema_ref()).unwrap();
    file.write(&batch.slice(0, 500)).and_then(|()| file.finish()).unwrap();
    let mut stream = StreamWriter::try_new(File::create(folder.path("b.arrows")).unwrap(), batch.schema_ref()).unwrap();
    stream.write(&batch.slice(500, batch.num_rows() - 500)).and_then(|()| stream.finish()).unwrap();
    folder.run_on("?.arrow* --input a.arrow", "").ok();
    assert_eq!(values(&folder), expected);

    let mut piped = folder.command("run --input - --model model --out out --overwrite");
    finish(piped.stdin(File::open(folder.path("field.parquet")).unwrap())).ok();
    assert_eq!(values(&folder), expected);
}

#[test]
fn a_step_count_that_starts_again_in_each_episode_is_understood() {
    let folder = Folder::with_model();
    let (expected, log) = (expected(&folder), log());
    let steps: ArrayRef = Arc::new(Int64Array::from_iter_values((0..log.len()).map(|row| (row % ROWS) as i64)));
    write_parquet(
        &folder.path("steps.parquet"),
        &with(&log.batch(), vec![("time", cast(&steps, &DataType::Int32).unwrap())]),
    );
    assert_eq!(folder.run_on("steps.parquet", "").ok().json()["episodes"], 8);
    let corrected = folder.table("corrected").only("device", "unit-000").only("episode", "2");
    assert_eq!(corrected.type_of("time"), DataType::Int32);
    assert_eq!(bits(&corrected.floats("flow")), expected[1][2 * ROWS..3 * ROWS]);
}

#[test]
fn columns_keep_their_types_and_names_or_get_the_documented_ones() {
    let (folder, batch) = (Folder::with_model(), log().batch());
    let retyped = |name: &'static str, to: DataType| (name, cast(&batch[name], &to).unwrap());
    let texts = |text: &str| Arc::new(StringArray::new_repeated(text, batch.num_rows())) as ArrayRef;
    let heat = Float64Array::from_iter_values(
        log().column("heat").iter().enumerate().map(|(row, &value)| if row == 9 { f64::INFINITY } else { value }),
    );
    let batch = with(
        &batch,
        vec![
            retyped("device", DataType::Dictionary(Box::new(DataType::Int8), Box::new(DataType::Utf8))),
            retyped("episode", DataType::Utf8),
            retyped("time", DataType::Timestamp(TimeUnit::Microsecond, Some("Europe/Berlin".into()))),
            retyped("flow", DataType::Float32),
            retyped("speed", DataType::Decimal128(10, 3)),
            retyped("power", DataType::Int16),
            ("heat", Arc::new(heat)),
            ("Status", texts("running")),
            ("note", texts("=1+1")),
        ],
    );
    write_parquet(&folder.path("typed.parquet"), &batch);
    assert_eq!(folder.run_on("typed.parquet", "").ok().json()["non_finite_values"], 3);
    let corrected = folder.table("corrected");
    let types = ["device", "episode", "flow", "speed", "power"].map(|name| corrected.type_of(name));
    assert_eq!(types, [DataType::Utf8, DataType::Utf8, DataType::Float32, DataType::Float64, DataType::Float64]);
    assert_eq!(corrected.type_of("time"), DataType::Timestamp(TimeUnit::Microsecond, Some("UTC".into())));
    assert_eq!(corrected.floats("time")[0], 1e3 * log().milliseconds[0] as f64);
    assert_eq!([&corrected.texts("Status_input")[0], &corrected.texts("note")[0]], ["running", "=1+1"]);
    assert_eq!((corrected.0["heat"].null_count(), corrected.texts("non_finite")[9].as_str()), (3, "heat=inf"));
    assert_eq!(folder.table("posteriors").type_of("episode"), DataType::Utf8);
}

#[test]
fn names_in_csv_stay_as_they_are_written() {
    let folder = Folder::with_model();
    let lines: Vec<String> = log()
        .lines()
        .iter()
        .enumerate()
        .map(|(at, line)| format!("{},{}", line.replace("unit-", ""), if at == 0 { "batch" } else { "0042" }))
        .collect();
    folder.write("field.csv", lines.join("\n"));
    folder.run_on("field.csv", "").ok();
    assert_eq!(
        [&folder.table("corrected").texts("device")[0], &folder.table("corrected").texts("batch")[0]],
        ["000", "0042"]
    );
}

#[test]
fn from_until_and_devices_select_rows() {
    let folder = Folder::with_model();
    let summary =
        folder.run(&log(), "--from 2027-01-15T08:20:00Z --until 2027-01-15T09:41:00+01:00 --devices unit-001");
    assert_eq!((summary["rows_out"].as_u64(), summary["rows_unselected"].as_u64()), (Some(180), Some(780)));
    assert_eq!(folder.table("episodes").floats("episode"), [1.0, 2.0]);
}

#[test]
fn partition_folders_are_columns_and_their_labels_may_differ() {
    let folder = Folder::with_model();
    let (expected, batch) = (expected(&folder), log().batch().project(&[1, 2, 3, 4, 5, 6, 7]).unwrap());
    for (device, name) in ["unit%2F0", "unit%2F1"].iter().enumerate() {
        let labels = StringArray::from_iter_values((0..4 * ROWS).map(|row| format!("{device}-{}", row % 100)));
        let labels = cast(&labels, &DataType::Dictionary(Box::new(DataType::Int8), Box::new(DataType::Utf8))).unwrap();
        let part = with(&batch.slice(device * 4 * ROWS, 4 * ROWS), vec![("label", labels)]);
        write_parquet(&folder.path(&format!("fleet/device={name}/part.parquet")), &part);
    }
    folder.run_on("fleet", "").ok();
    assert_eq!(values(&folder), expected);
    let last = |name: &str| folder.table("corrected").texts(name).pop().unwrap();
    assert_eq!([last("device"), last("label")], ["unit/1", "1-79"]);
}

#[test]
fn an_episode_that_is_nan_is_missing() {
    let (folder, log) = (Folder::with_model(), log());
    let episodes = Float64Array::from_iter_values(
        (0..log.len()).map(|row| if row == 7 { f64::NAN } else { log.episodes[row] as f64 }),
    );
    write_parquet(&folder.path("field.parquet"), &with(&log.batch(), vec![("episode", Arc::new(episodes))]));
    assert_eq!(folder.run_on("field.parquet", "").ok().json()["episodes"], 8);
    assert_eq!(folder.table("rejected").floats("position"), [8.0]);
}
