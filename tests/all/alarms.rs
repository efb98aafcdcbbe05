//! One alarm when an incident begins, and one when it ends.

use crate::support::*;

const END: usize = 20 * ROWS;

fn events(folder: &Folder) -> Vec<String> {
    let alarms = folder.table("alarms");
    let [kind, channel, state, episode] = ["kind", "channel", "state", "episode"].map(|name| alarms.texts(name));
    (0..alarms.len()).map(|at| format!("{} {} {} {}", kind[at], channel[at], state[at], episode[at])).collect()
}

#[test]
fn a_drift_alarm_is_raised_once_and_cleared_once() {
    let (folder, log) = (
        Folder::with_model(),
        Log::healthy(1, 20, 30).biased("heat", 4 * ROWS..12 * ROWS, 1.0).biased("flow", 16 * ROWS..END, -2.0),
    );
    let summary = folder.run(&log, "");
    assert_eq!(events(&folder), ["drift heat raised 4", "drift heat cleared 12", "drift flow raised 16"]);
    let (alarms, ids) = (folder.table("alarms"), folder.table("alarms").texts("id"));
    assert!(ids[0] == ids[1] && ids[0] != ids[2]);
    assert!(alarms.floats("time")[2] < log.milliseconds[16 * ROWS + 10] as f64);
    let [low, bias, high] = ["bias_lo", "bias", "bias_hi"].map(|name| alarms.floats(name)[2]);
    assert!((bias + 2.0).abs() < high - low && high < -1.0 && alarms.texts("message")[2].contains("too low"));
    assert_eq!(
        folder.posteriors("heat").floats("alarm"),
        (0..20).map(|episode| f64::from((4..12).contains(&episode))).collect::<Vec<_>>()
    );
    assert_eq!(
        (summary["attention"].as_array().unwrap().len(), &summary["attention"][0]["channel"]),
        (1, &"flow".into())
    );
}

#[test]
fn the_tolerance_decides_the_alarm_and_not_the_correction() {
    let (folder, log) = (Folder::with_model(), Log::healthy(1, 20, 31).biased("flow", 4 * ROWS..END, 0.3));
    folder.run(&log, "");
    assert_eq!(events(&folder), [""; 0]);
    assert_eq!(folder.posteriors("flow").texts("verdict")[19], "drifted");
    folder.run(&log, "--set channels.flow.tolerance=0.15");
    assert_eq!(events(&folder), ["drift flow raised 4"]);
}

#[test]
fn a_bias_that_hovers_at_the_tolerance_does_not_flap() {
    let folder = Folder::with_model();
    let log = Log::healthy(1, 20, 32)
        .edited("power", 2 * ROWS..END, |row, value| value + if (row / ROWS).is_multiple_of(2) { 1.1 } else { 0.9 });
    folder.run(&log, "--set channels.power.tolerance=1");
    assert_eq!(events(&folder).len(), 1);
}

#[test]
fn a_stuck_sensor_is_one_alarm_and_no_drift() {
    let (folder, log) =
        (Folder::with_model(), Log::healthy(1, 20, 33).edited("speed", 5 * ROWS + 30..9 * ROWS + 10, |_, _| 51.25));
    folder.run(&log, "");
    assert_eq!(events(&folder), ["stuck speed raised 5", "stuck speed cleared 9"]);
    assert_eq!(folder.table("corrected").only("status", "corrected").len(), 0);
    assert_eq!(folder.posteriors("speed").texts("verdict")[7], "unknown");
}

#[test]
fn flatness_that_the_reference_shows_is_not_stuck() {
    let resting = |log: Log| {
        let rows = 0..log.len();
        log.edited("power", rows, |row, value| if row % (4 * ROWS) < 80 { 0.0 } else { value })
    };
    let folder = Folder::new();
    folder.train(&resting(Log::reference()), "");
    folder.run(&resting(Log::healthy(1, 20, 34)).edited("power", 14 * ROWS..END, |_, _| 0.0), "");
    assert_eq!(folder.table("alarms").only("kind", "stuck").floats("episode"), [16.0]);
}

#[test]
fn a_changed_process_is_said_and_left_alone() {
    let folder = Folder::with_model();
    let log = Log::driven(1, 20, 35, |episode, load| if (6..11).contains(&episode) { 7.0 + load } else { load });
    folder.run(&log, "");
    assert_eq!(events(&folder), ["process_change  raised 6", "process_change  cleared 13"]);
    assert_eq!(folder.posteriors("flow").texts("verdict")[6..11], ["process_change"; 5]);
    assert_eq!(folder.table("corrected").only("status", "corrected").len(), 0);
}
