//! Every way of saving the same rows reads the same, and columns keep their types.

use std::fs::File;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Float64Array, Int64Array, RecordBatch, StringArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Int64Type, TimeUnit};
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
        assert_eq!(folder.table("corrected").floats("time")[1], 1e3 * log().milliseconds[1] as f64);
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

#[test]
fn times_from_text_are_written_in_microseconds_unless_they_have_finer_digits() {
    let (folder, log) = (Folder::with_model(), log());
    let unit = |unit: TimeUnit| DataType::Timestamp(unit, Some("UTC".into()));
    let ticks = |table: Table| cast(&table.0["time"], &DataType::Int64).unwrap().as_primitive::<Int64Type>().value(0);
    for (digits, flags, expected, tail) in [
        ("123456", "", TimeUnit::Microsecond, 123_456),
        ("123456789", "", TimeUnit::Nanosecond, 123_456_789),
        ("123456789", "--set output.nanoseconds=false", TimeUnit::Microsecond, 123_456),
        ("123456", "--set output.nanoseconds=true", TimeUnit::Nanosecond, 123_456_000),
    ] {
        let second = if expected == TimeUnit::Microsecond { 1_000_000 } else { 1_000_000_000 };
        let time = |row: usize| format!("{}.{digits}", &log.time(row)[..19]);
        let mut lines = log.lines();
        (0..log.len()).for_each(|row| lines[row + 1] = lines[row + 1].replace(&log.time(row), &time(row)));
        folder.write("field.csv", lines.join("\n"));
        folder.run_on("field.csv", flags).ok();
        let [corrected, corrections, posteriors, _, alarms, _] = &folder.results("out")[..] else { unreachable!() };
        assert_eq!(ticks(corrected.clone()), log.milliseconds[0] / 1000 * second + tail);
        for (table, name) in [(corrected, "time"), (corrections, "valid_from"), (posteriors, "end"), (alarms, "due")] {
            assert_eq!(table.type_of(name), unit(expected), "{name} {digits} {flags}");
        }

        let line = |row: usize| {
            let mut object = log.object(row);
            object["time"] = time(row).into();
            format!("{object}\n")
        };
        folder.pipe(String::from_iter((0..20).map(line)), &format!("--out out --overwrite {flags}")).ok();
        assert_eq!(ticks(folder.table("corrected")), log.milliseconds[0] / 1000 * second + tail);
        // It has only its file of no rows.
        assert_eq!(folder.table("alarms").type_of("time"), unit(expected));
    }
}

#[test]
fn a_replay_of_many_dates_with_few_rows_is_filed_by_year() {
    let (folder, mut log) = (Folder::with_model(), Log::healthy(1, 6, 71));
    // A row a day from 2027-01-15, and so into 2029.
    log.milliseconds = Vec::from_iter((0..log.len() as i64).map(|day| log.milliseconds[0] + 86_400_000 * day));
    let flags = "--out out --overwrite --set checkpoint.interval=5min";
    folder.pipe(log.json_lines(), flags).ok();
    assert_eq!(bits(&folder.corrected("flow")), bits(log.column("flow")));
    let files = files_in(&folder.path("out/corrected"));
    assert!(files.len() < 20, "{}", files.len());
    for path in files {
        let name = path.parent().unwrap().file_name().unwrap().to_str().unwrap();
        assert!(Table::read(&path).texts("time").iter().all(|time| time.starts_with(name)), "{name}");
    }
    folder.pipe(log.picked(0..30).json_lines(), &format!("{flags} --set output.by_date=true")).ok();
    assert_eq!(files_in(&folder.path("out/corrected")).len(), 30);
}

/// Spark's layout: no Arrow types in the metadata, and instants as a Julian day and its nanoseconds.
fn write_int96(path: &std::path::Path, log: &Log, nanoseconds: u64) {
    use parquet::data_type::{DoubleType, Int96, Int96Type};
    let names = ["speed", "flow", "heat", "power", "load"];
    let doubles = String::from_iter(names.map(|name| format!("required double {name};")));
    let schema = format!("message spark {{ required int96 time; required int96 valid_to; {doubles} }}");
    let schema = Arc::new(parquet::schema::parser::parse_message_type(&schema).unwrap());
    let file = File::create(path).unwrap();
    let mut writer = parquet::file::writer::SerializedFileWriter::new(file, schema, Default::default()).unwrap();
    let mut group = writer.next_row_group().unwrap();
    let instant = |&milliseconds: &i64| {
        let within = (milliseconds % 86_400_000) as u64 * 1_000_000 + nanoseconds;
        Int96::from(vec![within as u32, (within >> 32) as u32, 2_440_588 + (milliseconds / 86_400_000) as u32])
    };
    for times in [log.milliseconds.clone(), vec![253_402_214_400_000; log.len()]] {
        let mut column = group.next_column().unwrap().unwrap();
        column.typed::<Int96Type>().write_batch(&Vec::from_iter(times.iter().map(instant)), None, None).unwrap();
        column.close().unwrap();
    }
    for name in names {
        let mut column = group.next_column().unwrap().unwrap();
        column.typed::<DoubleType>().write_batch(log.column(name), None, None).unwrap();
        column.close().unwrap();
    }
    group.close().and_then(|_| writer.close()).unwrap();
}

#[test]
fn int96_is_an_instant_in_utc_of_any_year() {
    let (folder, log) = (Folder::with_model(), Log::healthy(1, 1, 72));
    for (nanoseconds, time) in [(0, "2027-01-15T08:00:00Z"), (7, "2027-01-15T08:00:00.000000007Z")] {
        write_int96(&folder.path("spark.parquet"), &log, nanoseconds);
        for zone in ["", "--set input.zone=Asia/Tokyo"] {
            folder.run_on("spark.parquet", &format!("--device= --episode= {zone}")).ok();
            let corrected = folder.table("corrected");
            assert_eq!([&corrected.texts("time")[0], &corrected.texts("valid_to")[0]], [time, "9999-12-31T00:00:00Z"]);
        }
    }
}

#[test]
fn later_partitions_take_the_type_of_the_earlier_and_an_empty_file_waits() {
    let (folder, log) = (Folder::with_model(), Log::healthy(1, 3, 73));
    let month = |name: &str, place: usize| {
        let rows = log.picked(place * ROWS..(place + 1) * ROWS).batch();
        write_parquet(&folder.path(&format!("logs/_month={name}/part.parquet")), &rows);
    };
    let run = |input: &str| folder.undrift(&format!("run --input {input} --model model --out out")).ok();
    month("12", 0);
    folder.write("logs/_month=01/part.parquet", "");
    for input in ["logs", "logs/*/*.parquet"] {
        assert!(run(input).err.contains("_month=01/part.parquet"));
        assert_eq!(folder.table("corrected").len(), ROWS);
    }
    month("01", 1);
    run("logs");
    month("__HIVE_DEFAULT_PARTITION__", 2);
    run("logs");
    let corrected = folder.table("corrected");
    assert_eq!(corrected.type_of("_month"), DataType::Int64);
    assert_eq!(corrected.texts("_month"), ["12", "1", ""].map(|month| [month; ROWS]).concat());
}
