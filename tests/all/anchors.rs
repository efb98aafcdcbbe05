//! Outside facts about sensors.

use undrift::{Anchor, Corrector, Model, Verdict};

use crate::support::{CHANNELS, Folder, Log, ROWS, bits, rms};

const EPISODES: usize = 12;
const END: usize = EPISODES * ROWS;

/// Each line is an anchor's row, its channel and kind, and the rest of its cells.
fn run(folder: &Folder, log: &Log, lines: &[(usize, &str)], flags: &str) -> serde_json::Value {
    let line = |(row, rest): &(usize, &str)| {
        let cells = rest.split(',').chain(std::iter::repeat("")).take(7).collect::<Vec<_>>().join(",");
        format!("unit-000,{},{cells}\n", log.time(*row))
    };
    folder.write(
        "anchors.csv",
        "device,time,channel,kind,id,reference,gain,offset,received\n".to_owned()
            + &lines.iter().map(line).collect::<String>(),
    );
    folder.run(log, &format!("--anchors anchors.csv {flags}"))
}

/// Too small a bias for the rows alone to show.
fn slightly_off() -> (Log, Log) {
    let healthy = Log::healthy(1, EPISODES, 20);
    (healthy.clone().biased("heat", 0..END, 0.05), healthy)
}

#[test]
fn a_check_is_used_from_its_time_on() {
    let (folder, (log, healthy), at) = (Folder::with_model(), slightly_off(), 4 * ROWS + 30);
    let reading = format!("heat,reading,,{}", healthy.column("heat")[at]);
    folder.write(
        "exact.csv",
        format!(
            "device,time,channel,kind,reference,uncertainty\nunit-000,{},heat,reading,{},0.001",
            log.time(at),
            healthy.column("heat")[at]
        ),
    );
    for exact in [false, true] {
        match exact {
            true => folder.run(&log, "--anchors exact.csv"),
            false => run(&folder, &log, &[(at, "heat,measured,,,1,0.05")], ""),
        };
        let corrected = folder.corrected("heat");
        assert_eq!(bits(&corrected[..at]), bits(&log.column("heat")[..at]));
        let error = rms(&corrected[at..5 * ROWS], &healthy.column("heat")[at..5 * ROWS]);
        // A check gives the gain and the offset. One reading fixes the error only at its own value, and leaves the gain open.
        assert!(error < if exact { 0.015 } else { 0.005 }, "{error}");
        assert!((corrected[at] - healthy.column("heat")[at]).abs() < 0.001);
        assert!(rms(&corrected[at..], &healthy.column("heat")[at..]) < 0.035);
        assert_eq!(
            (folder.table("corrections").floats("from_row")[0], &*folder.table("corrections").texts("reason")[0]),
            (at as f64, "anchor")
        );
        assert_eq!(bits(&folder.corrected("flow")), bits(log.column("flow")));
    }
    // Without a stated uncertainty, one reading is as noisy as the sensor.
    run(&folder, &log, &[(at, &reading)], "");
    assert_eq!(folder.table("corrections").len(), 0);
}

#[test]
fn a_calibration_ends_the_correction_and_the_alarm_at_its_row() {
    let (folder, healthy) = (Folder::with_model(), Log::healthy(1, EPISODES, 21));
    for (at, kind) in [(6 * ROWS + 47, "flow,calibrated"), (6 * ROWS, ",calibrated"), (6 * ROWS + 47, "flow,replaced")]
    {
        let log = healthy.clone().biased("flow", 2 * ROWS..at, 2.0);
        run(&folder, &log, &[(at, kind)], "");
        let (corrected, alarms) = (folder.corrected("flow"), folder.table("alarms"));
        assert!(rms(&corrected[3 * ROWS..at], &healthy.column("flow")[3 * ROWS..at]) < 0.1);
        assert_eq!(bits(&corrected[at..]), bits(&healthy.column("flow")[at..]), "{kind}");
        assert_eq!(
            (alarms.texts("state"), alarms.floats("episode")[1]),
            (vec!["raised".to_owned(), "cleared".to_owned()], 6.0)
        );
    }
}

#[test]
fn an_anchor_teaches_a_unit_its_own_normal_and_later_drift_is_still_found() {
    let (folder, unit) = (Folder::with_model(), Log::healthy(1, 20, 22).biased("flow", 0..20 * ROWS, 1.5));
    let log = unit.clone().biased("flow", 14 * ROWS..20 * ROWS, -1.2);
    folder.run(&log, "");
    assert_eq!(folder.posteriors("flow").texts("verdict")[10], "drifted");
    let reading = format!("flow,reading,,{}", log.column("flow")[3 * ROWS + 60]);
    for (at, line) in [
        (0, ",calibrated"),
        (3 * ROWS, "flow,calibrated"),
        (2 * ROWS + 40, "flow,replaced"),
        (3 * ROWS + 60, "flow,not_drift"),
        (4 * ROWS - 1, ",not_drift"),
        (3 * ROWS + 60, &reading),
    ] {
        run(&folder, &log, &[(at, line)], "");
        let (corrected, posteriors) = (folder.corrected("flow"), folder.posteriors("flow"));
        assert!(bits(&corrected[at..14 * ROWS]) == bits(&log.column("flow")[at..14 * ROWS]), "{line}");
        assert!(posteriors.texts("alarm")[4..14].iter().all(|alarm| alarm == "false"), "{line}");
        assert!((posteriors.floats("bias")[18] + 1.2).abs() < 0.2, "{line}: {:?}", posteriors.floats("bias"));
        assert_eq!(bits(&folder.corrected("heat")), bits(log.column("heat")), "{line}");
    }
}

#[test]
fn a_late_or_revised_anchor_leaves_written_rows_alone_and_ends_as_if_it_had_come_in_time() {
    let (folder, log) = (Folder::with_model(), Log::healthy(1, EPISODES, 23).biased("flow", 2 * ROWS..END, 1.5));
    let (at, known) = (4 * ROWS + 30, 8 * ROWS);
    let corrected = |lines: &[(usize, &str)]| {
        run(&folder, &log, lines, "--set fleet.learn=false");
        folder.corrected("flow")
    };
    let (right, wrong) = ((at, "flow,measured,a,,1,1.4"), (at, "flow,not_drift,a"));
    let late = format!("flow,measured,a,,1,1.4,{}", log.time(known));
    let (without, in_time, misled) = (corrected(&[]), corrected(&[right]), corrected(&[wrong]));
    assert!(without[known..] != in_time[known..] && without[known..] != misled[known..]);
    for (lines, before, after) in [
        (vec![(at, &*late)], &without, &in_time),
        (vec![wrong, (at, &*late)], &misled, &in_time),
        (vec![wrong, (known, ",withdrawn,a")], &misled, &without),
    ] {
        let found = corrected(&lines);
        assert!(bits(&found[..known]) == bits(&before[..known]), "{lines:?}");
        // A first row is not acted on alone, so it still depends on what was applied before.
        assert!(rms(&found[known + 1..], &after[known + 1..]) < 1e-9, "{lines:?}");
    }
}

#[test]
fn a_second_run_passes_over_the_anchors_that_the_first_used() {
    let (folder, log) = (Folder::with_model(), Log::healthy(1, 20, 26).biased("flow", 8 * ROWS..20 * ROWS, 1.5));
    let lines = [(4 * ROWS, "flow,calibrated"), (5 * ROWS, "heat,measured,a,,1,1"), (15 * ROWS, ",withdrawn,a")];
    run(&folder, &log, &lines, &format!("--until {} --save-model warm", log.time(END).replace(' ', "T")));
    assert!(folder.posteriors("heat").floats("bias")[5] > 0.9);
    for model in ["model", "warm"] {
        folder
            .undrift(&format!(
                "run --input field.parquet --model {model} --out out --overwrite --anchors anchors.csv --from {}",
                log.time(END).replace(' ', "T")
            ))
            .ok();
        assert!((folder.posteriors("flow").floats("bias")[7] - 1.5).abs() < 0.1, "{model}");
        assert_eq!(bits(&folder.corrected("heat")[3 * ROWS..]), bits(&log.column("heat")[15 * ROWS..]), "{model}");
    }
}

#[test]
fn a_warm_start_follows_what_happened_between_the_runs() {
    let (folder, healthy) = (Folder::with_model(), Log::healthy(1, 20, 27));
    let (check, split) = ((5 * ROWS, "flow,measured,a,,1,1"), healthy.time(END).replace(' ', "T"));
    // The sensor is repaired without notice; or the check proves wrong, and is withdrawn or corrected.
    let cases = [
        (healthy.clone().biased("flow", 0..END, 1.0), vec![check]),
        (healthy.clone(), vec![check, (5 * ROWS, ",withdrawn,a")]),
        (healthy.clone(), vec![check, (5 * ROWS, "flow,not_drift,a")]),
    ];
    for (log, lines) in cases {
        run(&folder, &log, &lines, "");
        std::fs::rename(folder.path("anchors.csv"), folder.path("later.csv")).unwrap();
        run(&folder, &log, &[check], &format!("--until {split} --save-model warm"));
        folder
            .undrift(&format!(
                "run --input field.parquet --model warm --out out --overwrite --anchors later.csv --from {split}"
            ))
            .ok();
        assert_eq!(bits(&folder.corrected("flow")[ROWS..]), bits(&healthy.column("flow")[END + ROWS..]), "{lines:?}");
    }
}

#[test]
fn a_reading_of_a_spike_an_overtaken_check_and_an_ancient_one_change_nothing() {
    let (folder, healthy, at) = (Folder::with_model(), Log::healthy(1, 6, 28), ROWS + 50);
    let spiked = healthy.clone().biased("heat", at..at + 1, 6.0);
    run(&folder, &spiked, &[(at, &format!("heat,reading,,{}", healthy.column("heat")[at]))], "");
    assert_eq!(folder.table("corrections").len(), 0);
    run(
        &folder,
        &healthy,
        &[(ROWS, &format!("flow,measured,,,1,0.3,{}", healthy.time(at + 9))), (at, "flow,not_drift")],
        "",
    );
    assert_eq!(bits(&folder.corrected("flow")), bits(healthy.column("flow")));
    folder.write("anchors.csv", "device,time,channel,kind,offset\nunit-000,2026-01-01,flow,measured,1");
    folder.run(&healthy, "--anchors anchors.csv");
    assert_eq!(folder.table("corrections").len(), 0);
}

#[test]
fn a_check_after_a_calibration_between_episodes_stands() {
    let (folder, healthy) = (Folder::with_model(), Log::healthy(1, 4, 29));
    let log = healthy.clone().biased("heat", 2 * ROWS..4 * ROWS, 0.05);
    let before = |seconds: i64| {
        chrono::DateTime::from_timestamp_millis(log.milliseconds[2 * ROWS] - 1000 * seconds).unwrap().to_rfc3339()
    };
    folder.write(
        "anchors.csv",
        format!(
            "device,time,channel,kind,offset\nunit-000,{},heat,calibrated,\nunit-000,{},heat,measured,0.05",
            before(90),
            before(60)
        ),
    );
    folder.run(&log, "--anchors anchors.csv");
    assert!(rms(&folder.corrected("heat")[..3 * ROWS], &healthy.column("heat")[..3 * ROWS]) < 0.015);
}

#[test]
fn an_anchor_is_withdrawn_however_long_ago_it_was() {
    let (folder, log) = (Folder::with_model(), Log::healthy(1, 200, 19));
    let summary = run(&folder, &log, &[(ROWS, "flow,measured,a,,1,1"), (198 * ROWS, ",withdrawn,a")], "");
    assert_eq!(summary["facts"]["anchors_used"], 2);
    assert_eq!(bits(&folder.corrected("flow")[198 * ROWS..]), bits(&log.column("flow")[198 * ROWS..]));
}

#[test]
fn column_names_count_in_any_case_and_a_misspelt_one_is_refused() {
    let (folder, (log, _)) = (Folder::with_model(), slightly_off());
    let table = |offset: &str| {
        format!("Device,Time,Channel,Kind,Gain,{offset},notes\nunit-000,{},heat,measured,1,0.05,x", log.time(0))
    };
    folder.write("anchors.csv", table("Offset"));
    folder.run(&log, "--anchors anchors.csv");
    assert!((folder.table("corrections").floats("offset")[0] - 0.05).abs() < 0.005);
    folder.write("anchors.csv", table("ofset"));
    folder.run_on("field.parquet", "--anchors anchors.csv").refused(1, &["`ofset`", "`offset`"]);
}

#[test]
fn a_withdrawal_takes_back_what_the_fleet_learned() {
    let (folder, log) = (Folder::with_model(), Log::healthy(4, EPISODES, 24));
    let wrong = |device: usize| format!("unit-00{device},{},flow,measured,{device},3\n", log.time(0));
    let withdrawn = |device: usize| format!("unit-00{device},{},,withdrawn,{device},\n", log.time(9 * ROWS));
    let [wrong, withdrawn]: [String; 2] = [(0..4).map(wrong).collect(), (0..4).map(withdrawn).collect()];
    let new_device_forecast = |lines: &str, flags: &str| {
        folder.write("anchors.csv", "device,time,channel,kind,id,offset\n".to_owned() + lines);
        folder.run(&log, &format!("--anchors anchors.csv --save-model warm {flags}"));
        let mut corrector = Corrector::new(&Model::load(folder.path("warm")).unwrap());
        corrector.push(0.0, &log.row(0)).unwrap();
        corrector.posterior()[1].forecast.mean
    };
    assert!(new_device_forecast(&wrong, "") > 1.5);
    for flags in ["", "--hindsight"] {
        assert!(new_device_forecast(&(wrong.clone() + &withdrawn), flags).abs() < 0.01);
    }
    assert_eq!(bits(&folder.corrected("flow")), bits(log.column("flow")));
}

#[test]
fn an_anchor_that_cannot_be_used_is_rejected_or_waits() {
    let (folder, log) = (Folder::with_model(), Log::healthy(1, 3, 25));
    let start = chrono::DateTime::from_timestamp_millis(log.milliseconds[ROWS - 1]).unwrap();
    let after = |seconds: i64| (start + chrono::Duration::seconds(seconds)).to_rfc3339();
    let lines = [
        format!("unit-000,{},flwo,calibrated,", after(0)),
        format!("unit-000,{},flow,reading,{}", after(2), log.column("flow")[ROWS - 1]),
        format!("unit-000,{},flow,reading,10", after(300)),
        format!("unit-000,{},flow,reading,1e30", after(0)),
        format!("unit-000,{},flow,calibrated,", after(90_000)),
        format!("unit-777,{},flow,calibrated,", after(0)),
    ];
    folder.write("anchors.csv", "device,time,channel,kind,reference\n".to_owned() + &lines.join("\n"));
    let summary = folder.run(&log, "--anchors anchors.csv");
    let (facts, rejected) = (&summary["facts"], folder.table("rejected"));
    assert_eq!(
        [&facts["anchors_used"], &facts["anchors_waiting"], &facts["anchors_rejected"], &summary["rows_rejected"]],
        [1, 2, 3, 0]
    );
    assert_eq!(rejected.floats("position"), [2.0, 4.0, 5.0]);
    for (reason, words) in
        rejected.texts("reason").iter().zip(["Did you mean `flow`", "anchors.within", "check its units"])
    {
        assert!(reason.contains(words), "{reason}");
    }
    assert_eq!(CHANNELS.map(|name| bits(&folder.corrected(name))), CHANNELS.map(|name| bits(log.column(name))));
    assert_eq!(folder.run(&log, "--anchors anchors.csv --set anchors.within=400")["facts"]["anchors_used"], 2);
}

#[test]
fn the_library_takes_anchors_late_and_withdraws_them() {
    let (folder, (log, healthy)) = (Folder::with_model(), slightly_off());
    let (mut corrector, time) = (Corrector::new(&Model::load(folder.path("model")).unwrap()), |row: usize| {
        log.milliseconds[row] as f64 / 1000.0
    });
    for row in 0..4 * ROWS - 20 {
        corrector.push(time(row), &log.row(row)).unwrap();
        if row % ROWS == ROWS - 1 {
            corrector.end_episode();
        }
    }
    let (before, at) = (corrector.posterior(), 2 * ROWS + 9);
    corrector
        .anchor(Anchor::reading("heat", time(at), healthy.column("heat")[at]).with_uncertainty(0.001).with_id("r"))
        .unwrap();
    let heat = corrector.posterior()[2].clone();
    // An episode after the reading, the posterior's standard deviation is 0.014, so 0.03 is about two of them.
    assert!((heat.bias.low..heat.bias.high).contains(&0.05), "{heat:?}");
    assert!((heat.bias.mean - 0.05).abs() < 0.03 && heat.verdict == Verdict::Drifted, "{heat:?}");
    corrector.anchor(Anchor::withdrawn("r")).unwrap();
    assert!(corrector.posterior().iter().zip(&before).all(|(now, was)| (now.bias.high - was.bias.high).abs() < 1e-6));
    assert!(
        corrector.anchor(Anchor::calibrated(0.0).of("haet")).unwrap_err().to_string().contains("Did you mean `heat`")
    );
    assert!(
        corrector.anchor(Anchor::reading("heat", time(0) - 500.0, 1.0)).unwrap_err().to_string().contains("no value")
    );
    assert!(corrector.anchor(Anchor::measured("heat", time(0), -1.0, 0.0)).is_err());
}
