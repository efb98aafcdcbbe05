//! Streams, through standard input and output, which need no broker.

use serde_json::{Value, json};

use crate::support::*;

fn objects(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn each_row_comes_out_before_the_next_goes_in_with_the_bits_that_a_file_gives() {
    let (folder, log) = (Folder::with_model(), Log::drifting(4, 5, 420).in_time_order());
    folder.run(&log, "--set fleet.learn=false");
    let mut run = folder.start("run --input - --model model --out - --workers 3 --set fleet.learn=false");
    for row in 0..20 {
        run.send(&format!("{}\n", log.object(row)));
        run.wait(|run| run.rows().len() == row + 1);
    }
    run.send(&log.picked(20..log.len()).json_lines());
    let mut rows = objects(&run.finish().ok().out);
    assert!(rows.iter().map(|row| &row["device"]).eq(&log.devices));
    rows.sort_by_key(|row| row["device"].to_string());
    assert!(rows.iter().any(|row| row["status"] == "corrected"));
    for channel in CHANNELS {
        assert_eq!(
            bits(&Vec::from_iter(rows.iter().map(|row| row[channel].as_f64().unwrap()))),
            bits(&folder.corrected(channel))
        );
    }
    let arrow = folder
        .command("run --input field.parquet --model model --out - --set output.stdout=arrow")
        .output()
        .unwrap()
        .stdout;
    let batches = arrow::ipc::reader::StreamReader::try_new(arrow.as_slice(), None).unwrap();
    assert_eq!(
        bits(&Vec::from_iter(batches.flat_map(|batch| Table(batch.unwrap()).floats("heat")))),
        bits(log.column("heat"))
    );
}

#[test]
fn odd_floats_survive_json_and_a_checkpoint() {
    let odd = [0.1 + 0.2, 5e-324, -0.0, f64::MAX, 1e23, f64::MIN_POSITIVE.next_down(), 9007199254740993.0];
    let log = Log::drifting(1, 4, 421).with("note", (0..4 * ROWS).map(|row| odd[row % odd.len()]).collect());
    let (folder, mut lines) =
        (Folder::with_model(), Vec::from_iter(log.json_lines().lines().map(|line| format!("{line}\n"))));
    for (row, word) in [(7, "NaN"), (8, "-Infinity"), (9, "1e999")] {
        lines[row] = lines[row].replace(&json!(log.column("heat")[row]).to_string(), word);
    }
    let mut run = folder.start("run --input - --model model --out out --set fleet.learn=false");
    run.send(&lines[..300].concat());
    run.commits(300);
    drop(run);
    // The same lines again, and more.
    assert_eq!(folder.pipe(lines.concat(), "--out out --set fleet.learn=false").ok().json()["non_finite_values"], 3);
    let printed = objects(&folder.pipe(lines.concat(), "--out whole --to - --set fleet.learn=false").ok().out);
    assert!(folder.results("out") == folder.results("whole"));
    assert_eq!(bits(&folder.corrected("note")), bits(log.column("note")));
    assert!(
        printed
            .iter()
            .map(|row| row["note"].as_f64().unwrap().to_bits())
            .eq(log.column("note").iter().map(|value| value.to_bits()))
    );
    assert!(folder.corrected("heat")[7..10].iter().all(|value| value.is_nan()));
    assert_eq!(folder.table("corrected").texts("non_finite")[7..10], ["heat=NaN", "heat=-inf", "heat=inf"]);
}

#[test]
fn a_line_that_is_no_row_is_rejected_with_its_bytes_and_the_rest_go_on() {
    let (folder, log) = (Folder::with_model(), Log::healthy(1, 1, 422));
    let bad = [
        ("{\"device\": ".to_owned(), "JSON"),
        (format!("{}1{}", "{\"a\":".repeat(100_000), "}".repeat(100_000)), "nested more than 32"),
        (format!("{{\"a\":\"{}\"}}", "x".repeat(17 << 20)), "larger than 16 MiB"),
        (log.object(0).to_string().replace("\"flow\":", "\"flow\":\"high\",\"was\":"), "`flow` is not a number"),
        ("{\"device\":\"a\",\"episode\":1}".to_owned(), "time is missing"),
    ];
    let lines = format!("{}\n{}\n\n", log.object(0), bad.each_ref().map(|(line, _)| line.as_str()).join("\n"));
    let summary = folder.pipe(lines + &log.picked(1..ROWS).json_lines(), "--out out").ok().json();
    assert_eq!([&summary["rows_in"], &summary["rows_out"], &summary["rows_skipped"]], [ROWS + 6, ROWS, 1]);
    let rejected = folder.table("rejected");
    assert_eq!(
        (rejected.floats("position"), &rejected.texts("original")[0]),
        (vec![2.0, 3.0, 4.0, 5.0, 6.0], &bad[0].0)
    );
    bad.iter()
        .zip(rejected.texts("reason"))
        .for_each(|((_, words), reason)| assert!(reason.contains(words), "{reason}"));
    folder.pipe("{\"stamp\": 1}\n", "--out other").refused(1, &["no field `time`", "--time"]);
}

#[test]
fn a_clock_that_jumps_harms_no_other_device_and_its_own_recovers() {
    let (folder, healthy) = (Folder::with_model(), Log::healthy(3, 8, 423));
    let log = healthy.clone().biased("flow", 0..24 * ROWS, 1.5);
    folder.pipe(log.in_time_order().json_lines(), "--out whole --set fleet.learn=false").ok();
    let mut order = Vec::from_iter(0..log.len());
    order.sort_by_key(|&row| log.milliseconds[row]);
    let mut jumped = log.clone();
    jumped.milliseconds[3 * ROWS + 5] += 20 * 365 * 86_400_000;
    let first = jumped.milliseconds[11 * ROWS];
    jumped.milliseconds[11 * ROWS..16 * ROWS].iter_mut().for_each(|time| *time -= first);
    let exit = folder.pipe(jumped.picked(order).json_lines(), "--out out --to - --set fleet.learn=false").ok();
    let of = |device: &str| Vec::from_iter(objects(&exit.out).into_iter().filter(|row| row["device"] == device));
    for (number, device) in ["unit-000", "unit-001"].into_iter().enumerate() {
        assert_eq!(of(device).iter().filter(|row| row["status"] == "late").count(), 20);
        let flows = Vec::from_iter(of(device).iter().map(|row| row["flow"].as_f64().unwrap()));
        assert!(
            rms(&flows[3 * ROWS..], &healthy.column("flow")[(8 * number + 3) * ROWS..(8 * number + 8) * ROWS]) < 0.2
        );
        assert_eq!(
            folder
                .posteriors("flow")
                .only("device", device)
                .texts("verdict")
                .iter()
                .filter(|verdict| *verdict == "drifted")
                .count(),
            8
        );
    }
    assert!((0..4).all(|table| folder.results("out")[table].only("device", "unit-002")
        == folder.results("whole")[table].only("device", "unit-002")));
}

#[test]
fn a_late_or_repeated_row_is_not_evidence_unless_a_window_puts_it_in_order() {
    let (folder, log) = (Folder::with_model(), Log::drifting(1, 5, 424));
    let posteriors = |rows: Vec<usize>, flags: &str| {
        let summary = folder
            .pipe(log.picked(rows).json_lines(), &format!("--out out --overwrite --set fleet.learn=false {flags}"))
            .ok()
            .json();
        (folder.table("posteriors"), ["rows_late", "rows_skipped"].map(|key| summary[key].as_u64().unwrap()))
    };
    let (plain, _) = posteriors((0..log.len()).collect(), "");
    let swapped =
        || Vec::from_iter((0..log.len()).map(|row| row + usize::from(row % 50 == 10) - usize::from(row % 50 == 11)));
    assert_eq!(posteriors(swapped(), "").1, [12, 0]);
    assert!(posteriors(swapped(), "--set stream.reorder=2s") == (plain.clone(), [0, 0]));
    let resent = || Vec::from_iter((0..400).chain(390..log.len()));
    assert!(posteriors(resent(), "--set input.dedupe=true") == (plain.clone(), [0, 10]));
    assert!(posteriors((0..400).chain(200..399).chain(400..log.len()).collect(), "") == (plain, [199, 0]));
    // The audit trail counts late rows too.
    let (trail, mut table) = (folder.table("corrections"), folder.table("corrected").0);
    table = arrow::compute::take_record_batch(
        &table,
        &arrow::compute::sort_to_indices(
            &arrow::compute::cast(&table["message_id"], &arrow::datatypes::DataType::Int64).unwrap(),
            None,
            None,
        )
        .unwrap(),
    )
    .unwrap();
    let sent = log.picked((0..400).chain(200..399).chain(400..log.len()));
    let redo = |row: usize| match trail.floats("from_row").iter().rposition(|&from| from <= row as f64) {
        Some(at) => (sent.column("flow")[row] - trail.floats("offset")[at]) / trail.floats("gain")[at],
        None => sent.column("flow")[row],
    };
    assert_eq!(bits(&Vec::from_iter((0..sent.len()).map(redo))), bits(&Table(table).floats("flow")));
}

#[test]
fn a_silent_device_has_its_episode_closed_and_goes_on_in_a_new_part() {
    let (folder, log) = (Folder::with_model(), Log::healthy(1, 1, 425));
    let mut run =
        folder.start("run --input - --model model --out out --set stream.idle=500ms --set output.posteriors_to=-");
    run.send(&log.picked(0..50).json_lines());
    run.wait(|run| run.rows().len() == CHANNELS.len());
    run.send(&log.picked(50..ROWS).json_lines());
    run.finish().ok();
    assert_eq!(
        (folder.table("episodes").floats("part"), folder.table("episodes").floats("rows")),
        (vec![0.0, 1.0], vec![50.0, 70.0])
    );
}

#[test]
fn a_slow_stream_with_frequent_checkpoints_leaves_few_files_and_no_empty_one() {
    let (folder, log) = (Folder::with_model(), Log::healthy(1, 1, 426));
    let mut run = folder.start("run --input - --model model --out out --set checkpoint.interval=10ms");
    for row in 0..ROWS {
        run.send(&format!("{}\n", log.object(row)));
        run.commits(row + 1);
    }
    assert!(
        !files_in(&folder.path("out/corrected")).is_empty()
            && folder.path("out/corrected").join(&log.time(0)[..10]).exists()
    );
    run.stop();
    let files = files_in(&folder.path("out/corrected"));
    assert!(files.len() < 16 && files.iter().all(|path| Table::read(path).len() > 0), "{files:?}");
    assert_eq!(bits(&folder.corrected("heat")), bits(log.column("heat")));
    assert_eq!(
        files_in(&folder.path("out/checkpoints"))
            .iter()
            .filter(|path| path.extension().unwrap() == "checkpoint")
            .count(),
        3
    );
}

#[test]
fn a_local_time_that_comes_twice_is_placed_by_row_order_or_rejected() {
    let (folder, mut log) = (Folder::with_model(), Log::healthy(1, 1, 427).picked(0..11));
    // Berlin's clocks skip from 2:00 to 3:00 on 29 March, and go back from 3:00 to 2:00 on 25 October.
    let times = [
        "03-29 01:59",
        "03-29 02:30",
        "10-25 01:20",
        "10-25 01:40",
        "10-25 02:00",
        "10-25 02:20",
        "10-25 02:40",
        "10-25 02:00",
        "10-25 02:20",
        "10-25 02:40",
        "10-25 02:30",
    ];
    let seconds = |text: &str| {
        chrono::NaiveDateTime::parse_from_str(&format!("2026-{text}"), "%Y-%m-%d %H:%M").unwrap().and_utc().timestamp()
    };
    (log.milliseconds, log.devices[10]) = (times.map(|text| 1000 * seconds(text)).into(), "unit-001".to_owned());
    let utc = [seconds("03-29 00:59")].into_iter().chain((0..8).map(|step| seconds("10-24 23:20") + 1200 * step));
    let utc = Vec::from_iter(utc.map(|time| time as f64 * 1e6));
    folder.write("field.csv", log.lines().join("\n"));
    for is_stream in [true, false] {
        let flags = "--set input.zone=Europe/Berlin";
        if is_stream {
            folder.pipe(log.json_lines(), &format!("--out out {flags}"))
        } else {
            folder.run_on("field.csv", flags)
        }
        .ok();
        let reasons = folder.table("rejected").texts("reason");
        assert_eq!(folder.corrected("time"), utc);
        assert!(
            reasons.len() == 2 && reasons[0].contains("does not exist") && reasons[1].contains("comes twice"),
            "{reasons:?}"
        );
    }
}

#[test]
fn each_time_since_1970_is_read_in_its_own_unit() {
    let (folder, log) = (Folder::with_model(), Log::healthy(1, 1, 428));
    let times = [
        json!(5),
        json!(1_800_000_001_000u64),
        json!(1_800_000_002.5),
        json!("1800000003000000"),
        json!(1_800_000_004_000_000_000u64),
        json!("20270115"),
    ];
    let line = |(row, time): (usize, Value)| {
        let mut object = log.object(row);
        (object["time"], object["device"]) = (time, [json!(7), json!(7.0)][row % 2].clone());
        format!("{object}\n")
    };
    folder.pipe(times.into_iter().enumerate().map(line).collect::<String>(), "--out out").ok();
    assert_eq!(
        folder.table("corrected").only("device", "7").floats("time"),
        [5.0, 1_800_000_001.0, 1_800_000_002.5, 1_800_000_003.0, 1_800_000_004.0].map(|time| time * 1e6)
    );
    assert!(folder.table("rejected").texts("reason")[0].contains("20270115"));
}

#[test]
fn lines_that_come_again_are_known_by_more_than_a_banner() {
    let (folder, log) = (Folder::with_model(), Log::healthy(1, 3, 429));
    let send = |rows: std::ops::Range<usize>| {
        folder.pipe(format!("logger 1.0\n{}", log.picked(rows).json_lines()), "--out out")
    };
    [0..ROWS, ROWS..2 * ROWS, ROWS..3 * ROWS].into_iter().for_each(|rows| drop(send(rows).ok()));
    assert!(send(0..3 * ROWS).err.contains("begins as in an earlier start"));
    assert_eq!(bits(&folder.corrected("heat")), bits(log.column("heat")));
}

/// The log's lines, of which those from row `from` on are changed.
fn changed(log: &Log, from: usize, change: impl Fn(&mut serde_json::Map<String, Value>)) -> String {
    let line = |row: usize| {
        let mut object = log.object(row);
        if row >= from {
            change(object.as_object_mut().unwrap());
        }
        format!("{object}\n")
    };
    (0..log.len()).map(line).collect()
}

fn rename(object: &mut serde_json::Map<String, Value>, old: &str, new: &str) {
    let value = object.remove(old).unwrap();
    object.insert(new.to_owned(), value);
}

#[test]
fn a_field_is_its_column_whatever_its_case_and_spacing_unless_the_row_has_both() {
    let (folder, log) = (Folder::with_model(), Log::healthy(1, 12, 462));
    let respell = |object: &mut serde_json::Map<String, Value>| {
        let names = [("heat", "Heat"), ("time", "TIME"), ("device", "Device"), ("episode", "_episode")];
        names.iter().for_each(|(old, new)| rename(object, old, new));
    };
    for from in [0, 10 * ROWS] {
        let exit = folder.pipe(changed(&log, from, respell), "--out out --overwrite").ok();
        assert_eq!(exit.err, "");
        assert_eq!(
            bits(&folder.table("corrected").only("device", "unit-000").floats("heat")),
            bits(log.column("heat"))
        );

        let both = |object: &mut serde_json::Map<String, Value>| {
            object.extend([("heat".to_owned(), Value::Null), ("HEAT".to_owned(), 1e6.into())]);
        };
        folder.pipe(changed(&log, from, both), "--out out --overwrite").ok();
        assert!(folder.corrected("heat")[from..].iter().all(|value| value.is_nan()));
    }
}

#[test]
fn a_field_that_changes_its_name_or_shape_is_reported_with_a_setting_that_reads_it() {
    let (folder, log) = (Folder::with_model(), Log::healthy(1, 12, 463));
    type Change<'a> = &'a dyn Fn(&mut serde_json::Map<String, Value>);
    let changes: [Change<'_>; 2] = [&|object| rename(object, "heat", "temperature"), &|object| {
        object["heat"] = json!({"unit": "C", "value": object["heat"]});
    }];
    for change in changes {
        let lines = changed(&log.picked(0..11 * ROWS), 10 * ROWS, change);
        let warning = folder.pipe(lines, "--out out --overwrite").ok().err;
        assert_eq!(warning.lines().count(), 1, "{warning}");
        let setting = warning.split_whitespace().last().unwrap();
        folder.pipe(changed(&log.picked(11 * ROWS..log.len()), 0, change), &format!("--out out --set {setting}")).ok();
        assert_eq!(bits(&folder.corrected("heat")[11 * ROWS..]), bits(&log.column("heat")[11 * ROWS..]));
    }
    let added = changed(&log, 10 * ROWS, |object| _ = object.insert("humidity".to_owned(), 40.into()));
    assert_eq!(folder.pipe(added, "--out out --overwrite").ok().err, "");
}

#[test]
fn episodes_stay_apart_however_their_names_are_written() {
    let (folder, log) = (Folder::with_model(), Log::healthy(1, 5, 464));
    let send = |episodes: std::ops::Range<usize>, names: [&str; 5], flags: &str| {
        let line = |row: usize| {
            let mut object = log.object(row);
            object["episode"] = "?".into();
            format!("{object}\n").replace("\"?\"", names[row / ROWS])
        };
        let lines: String = (episodes.start * ROWS..episodes.end * ROWS).map(line).collect();
        folder.pipe(lines, &format!("--out out {flags}")).ok();
    };
    let cases = [
        (["1", "\"2\"", "\"ep-2\"", "1.1", "1.10"], ["1", "2", "ep-2", "1.1", "1.10"]),
        (["1.0", "2", "1.1", "1.10", "\"1.100\""], ["1", "2", "1.1", "1.10", "1.100"]),
        (
            ["1.1", "1.10", "7.0", "\"007\"", "12345678901234567890"],
            ["1.1", "1.10", "7", "007", "12345678901234567890"],
        ),
    ];
    for (written, names) in cases {
        send(0..1, written, "--overwrite");
        send(1..5, written, "");
        let (episodes, rows) = (folder.table("episodes"), folder.table("corrected"));
        assert_eq!((episodes.floats("rows"), episodes.floats("part")), (vec![ROWS as f64; 5], vec![0.0; 5]));
        for (episode, name) in names.into_iter().enumerate() {
            let [own, extra] = ["episode", "extra_fields"].map(|column| rows.texts(column).swap_remove(episode * ROWS));
            let shown = if own.starts_with('-') {
                extra.replace('"', "")
            } else {
                format!("{{episode:{}}}", own.trim_end_matches(".0"))
            };
            assert_eq!(shown, format!("{{episode:{name}}}"));
        }
        // An input that is read to its end first has the names themselves.
        send(0..5, written, "--overwrite --hindsight");
        assert_eq!(folder.table("episodes").texts("episode"), names);
    }
}

#[test]
fn a_stream_that_has_come_to_reject_most_lines_stops_before_them() {
    let (folder, log) = (Folder::with_model(), Log::healthy(1, 14, 465));
    let spoiled = changed(&log, 10 * ROWS, |object| object["heat"] = json!([1, 2]));
    let exit = folder.pipe(&spoiled, "--out out");
    assert!(exit.code == 1 && exit.err.contains("`heat` is not a number"), "{}", exit.err);
    let line: usize = exit.err.split("after line ").nth(1).unwrap().split(' ').next().unwrap().parse().unwrap();
    assert!((9 * ROWS..10 * ROWS + 100).contains(&line), "{line}");
    folder.pipe(log.picked(line..log.len()).json_lines(), "--out out").ok();
    let taken = log.picked((0..line.min(10 * ROWS)).chain(line..log.len()));
    assert_eq!(bits(&folder.corrected("heat")), bits(taken.column("heat")));

    let summary = folder.pipe(&spoiled, "--out other --set stream.skip_rejected=true").ok().json();
    assert_eq!([&summary["rows_out"], &summary["rows_rejected"]], [10 * ROWS, 4 * ROWS]);
    // It goes on after a burst, and where two lines in five are bad.
    let burst = [log.picked(0..ROWS).json_lines(), "junk\n".repeat(300), log.picked(ROWS..log.len()).json_lines()];
    let mixed = (0..log.len() / 3).map(|part| log.picked(3 * part..3 * part + 3).json_lines() + "junk\njunk\n");
    for lines in [burst.concat(), mixed.collect()] {
        folder.pipe(lines, "--out out --overwrite").ok();
        assert_eq!(bits(&folder.corrected("heat")), bits(log.column("heat")));
    }
}
