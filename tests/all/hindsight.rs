//! Finished logs, corrected with all their rows.

use crate::support::wandering::Wandering;
use crate::support::{CHANNELS, Folder, Log, ROWS, bits, rms};

#[test]
fn a_jump_and_its_repair_are_placed_at_their_rows() {
    let (folder, healthy) = (Folder::with_model(), Log::healthy(1, 10, 30));
    for (rows, size) in
        [(3 * ROWS + 53..7 * ROWS + 18, 2.0), (2 * ROWS..6 * ROWS, -1.0), (4 * ROWS + 71..10 * ROWS, 0.6)]
    {
        folder.run(&healthy.clone().biased("flow", rows.clone(), size), "--hindsight");
        let statuses = folder.table("corrected").texts("status");
        let corrected: Vec<usize> = (0..healthy.len()).filter(|&row| statuses[row] == "corrected").collect();
        assert_eq!((corrected[0], corrected.len()), (rows.start, rows.len()), "{size}");
        assert!(rms(&folder.corrected("flow"), healthy.column("flow")) < 0.05);
        assert_eq!(bits(&folder.corrected("heat")), bits(healthy.column("heat")));
    }
}

#[test]
fn healthy_data_is_left_alone_and_wandering_drift_is_better_corrected() {
    let (folder, fleet) = (Folder::with_model(), Wandering::new(6, 15, 31, |_| 1.0));
    folder.run(&fleet.healthy, "--hindsight");
    assert_eq!(
        CHANNELS.map(|name| bits(&folder.corrected(name))),
        CHANNELS.map(|name| bits(fleet.healthy.column(name)))
    );
    let [causal, hindsight] = ["", "--hindsight"].map(|flags| {
        folder.run(&fleet.observed, flags);
        rms(
            &CHANNELS.map(|name| folder.corrected(name)).concat(),
            &CHANNELS.map(|name| fleet.healthy.column(name)).concat(),
        )
    });
    assert!(hindsight < 0.8 * causal, "{causal} {hindsight}");
}

#[test]
fn a_creep_too_slight_to_see_is_ramped_from_a_calibration_to_the_next_check() {
    let (folder, healthy, found) = (Folder::with_model(), Log::healthy(1, 12, 32), 9 * ROWS + 60);
    let share = |row: usize| {
        (healthy.milliseconds[row] - healthy.milliseconds[ROWS]) as f64
            / (healthy.milliseconds[found] - healthy.milliseconds[ROWS]) as f64
    };
    let log = healthy.clone().edited("heat", ROWS..found, |row, value| value + 0.1 * share(row));
    let lines = [(ROWS, "calibrated,"), (found, "measured,0.1"), (found, "calibrated,")]
        .map(|(row, rest)| format!("unit-000,heat,{},{rest}\n", log.time(row)));
    folder.write("anchors.csv", "device,channel,time,kind,offset\n".to_owned() + &lines.concat());
    folder.run(&log, "--hindsight --anchors anchors.csv");
    let (corrected, truth) = (folder.corrected("heat"), healthy.column("heat"));
    assert!(rms(&corrected, truth) < 0.25 * rms(log.column("heat"), truth), "{}", rms(&corrected, truth));
    assert_eq!((bits(&corrected[..ROWS]), bits(&corrected[found..])), (bits(&truth[..ROWS]), bits(&truth[found..])));
}

#[test]
fn a_backfill_is_that_period_of_the_whole_and_its_audit_trail_reproduces_it() {
    let (folder, log) = (Folder::with_model(), Log::healthy(1, 12, 33).biased("flow", 2 * ROWS + 40..12 * ROWS, 1.5));
    folder.run(&log, "--hindsight");
    let (whole, period) = (folder.corrected("flow"), 5 * ROWS + 10..8 * ROWS);
    let [from, until] = [period.start, period.end].map(|row| log.time(row).replace(' ', "T"));
    let summary = folder.run(&log, &format!("--hindsight --from {from} --until {until}"));
    assert_eq!(bits(&folder.corrected("flow")), bits(&whole[period.clone()]));
    assert_eq!(
        [&summary["rows_in"], &summary["rows_out"], &summary["rows_unselected"]],
        [period.len(), period.len(), log.len() - period.len()]
    );
    assert_eq!(folder.table("episodes").floats("episode"), [5.0, 6.0, 7.0]);
    assert_eq!(summary["attention"][0]["channel"], "flow");

    let trail = folder.table("corrections");
    let [rows, gains, offsets] = ["from_row", "gain", "offset"].map(|name| trail.floats(name));
    let reproduced = log.column("flow")[period.clone()].iter().enumerate().map(|(row, value)| {
        let at = rows.partition_point(|&from| from <= row as f64) - 1;
        (value - offsets[at]) / gains[at]
    });
    assert_eq!(bits(&reproduced.collect::<Vec<_>>()), bits(&whole[period]));
}

#[test]
fn a_units_own_normal_holds_before_the_anchor_that_showed_it() {
    let (folder, log) = (Folder::with_model(), Log::healthy(1, 12, 34).biased("flow", 0..12 * ROWS, 1.5));
    folder
        .write("anchors.csv", format!("device,channel,time,kind\nunit-000,flow,{},not_drift", log.time(6 * ROWS + 20)));
    folder.run(&log, "--hindsight --anchors anchors.csv");
    assert_eq!(bits(&folder.corrected("flow")), bits(log.column("flow")));
}

#[test]
fn a_check_after_the_last_row_counts_whatever_else_was_done_then() {
    let (folder, log) = (Folder::with_model(), Log::healthy(1, 6, 35).biased("heat", 0..6 * ROWS, 0.05));
    let after = chrono::DateTime::from_timestamp_millis(log.milliseconds[6 * ROWS - 1] + 60_000).unwrap().to_rfc3339();
    folder.write(
        "anchors.csv",
        format!(
            "device,channel,time,kind,offset\nunit-000,flow,{after},calibrated,\nunit-000,heat,{after},measured,0.05"
        ),
    );
    let facts = &folder.run(&log, "--hindsight --anchors anchors.csv")["facts"];
    assert_eq!([&facts["anchors_used"], &facts["anchors_waiting"]], [1, 1]);
    assert!((log.column("heat")[6 * ROWS - 1] - folder.corrected("heat")[6 * ROWS - 1] - 0.05).abs() < 0.01);
}
