//! One alarm when an incident begins, and one when it ends.

use undrift::{AlarmKind, Corrector, Model};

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
    // So small a bias is a close case, which takes an episode or two to show.
    assert!(matches!(&events(&folder)[..], [only] if only.starts_with("drift flow raised")), "{:?}", events(&folder));
    assert!(folder.table("alarms").floats("episode")[0] <= 5.0);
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

#[test]
fn a_sensor_that_sticks_again_and_again_is_one_incident_or_few() {
    let folder = Folder::with_model();
    let sticking = |period: usize| {
        Log::healthy(1, 20, 36).edited("speed", 0..END, |row, value| if row % period < 30 { 50.5 } else { value })
    };
    folder.run(&sticking(60), "");
    assert_eq!(folder.table("alarms").only("kind", "stuck").texts("state"), ["raised"]);
    folder.run(&sticking(200), "");
    assert_eq!(folder.table("alarms").only("kind", "stuck").texts("state"), ["raised", "cleared", "raised"]);
}

#[test]
fn a_logger_that_polls_faster_than_its_sensors_refresh_still_shows_drift() {
    let folder = Folder::with_model();
    let slow = Log::healthy(1, 8, 37).edited("flow", 4 * ROWS..8 * ROWS, |_, value| 1.4 * value - 2.5);
    folder.run(&slow, "");
    let gains = folder.posteriors("flow").floats("gain");
    let mut fast = slow.picked((0..10 * slow.len()).map(|row| row / 10));
    fast.milliseconds.iter_mut().enumerate().for_each(|(row, time)| *time += 100 * (row % 10) as i64);
    folder.run(&fast, "");
    assert!(rms(&folder.posteriors("flow").floats("gain"), &gains) < 0.01 && (gains[7] - 1.4).abs() < 0.1);
    assert_eq!(events(&folder), ["drift flow raised 4"]);
}

#[test]
fn a_channel_that_stops_reporting_is_silent_until_it_is_back() {
    let folder = Folder::with_model();
    let log = Log::healthy(1, 20, 38)
        .edited("heat", 2 * ROWS..2 * ROWS + 10, |_, _| f64::NAN)
        .edited("heat", 5 * ROWS..9 * ROWS + 10, |_, _| f64::NAN)
        .edited("flow", 15 * ROWS..END, |_, _| -9999.0);
    let summary = folder.run(&log, "");
    assert_eq!(events(&folder), ["silent heat raised 5", "silent heat cleared 9", "silent flow raised 15"]);
    assert_eq!(summary["attention"][0]["kind"], "silent");

    let mut corrector = Corrector::new(&Model::load(folder.path("model")).unwrap());
    (0..10 * ROWS).for_each(|row| _ = corrector.push(row as f64, &log.row(row)).unwrap());
    let alarms = corrector.take_alarms().into_iter().filter(|alarm| alarm.kind == AlarmKind::Silent);
    assert_eq!(Vec::from_iter(alarms.map(|alarm| alarm.raised)), [true, false]);
}

#[test]
fn a_channel_that_never_reports_is_silent_unless_it_is_optional() {
    let (folder, log) = (Folder::with_model(), Log::healthy(1, 3, 39).edited("heat", 0..3 * ROWS, |_, _| f64::NAN));
    folder.run(&log, "");
    assert_eq!(events(&folder), ["silent heat raised 0"]);
    folder.run(&log, "--set input.columns.heat.optional=true");
    assert_eq!(events(&folder), [""; 0]);
}

#[test]
fn a_sparse_trusted_channel_is_silent_only_beyond_its_usual_gaps() {
    let with_air = |log: Log, until: usize| {
        let air = (0..log.len()).map(|row| if row % 50 == 0 && row < until { (row as f64).sin() } else { f64::NAN });
        log.clone().with("air", air.collect())
    };
    let folder = Folder::new();
    folder.train(&with_air(Log::reference(), usize::MAX), "--trusted air --method linear");
    folder.run(&with_air(Log::healthy(1, 20, 40), 10 * ROWS), "");
    assert_eq!(events(&folder), ["silent air raised 10"]);
}

#[test]
fn a_device_is_silent_only_while_the_fleet_goes_on_without_it() {
    let (folder, fleet) = (Folder::with_model(), Log::healthy(3, 20, 41));
    let without = |is_out: fn(usize, usize) -> bool| {
        fleet.picked((0..fleet.len()).filter(|row| !is_out(row / END, row % END / ROWS))).in_time_order()
    };
    let outages = without(|device, episode| device == 0 && (3..12).contains(&episode) || device == 1 && episode >= 10);
    let expected = ["silent  raised 2", "silent  cleared 2", "silent  raised 9"];
    let summary = folder.run(&outages, "--workers 1");
    let alarms = folder.table("alarms");
    assert_eq!(events(&folder), expected);
    assert_eq!(alarms.texts("device"), ["unit-000", "unit-000", "unit-001"]);
    assert_eq!(summary["attention"][0]["device"], "unit-001");
    for flags in ["--workers 3", "--hindsight"] {
        folder.run(&outages, flags);
        assert_eq!(folder.table("alarms"), alarms, "{flags}");
    }
    folder.run(&outages, "--set alarms.silent_after=0");
    assert_eq!(events(&folder), [""; 0]);
    // A holiday for all, and logs that end an episode or two apart.
    folder.run(&without(|device, episode| (5..15).contains(&episode) || episode + device >= 20), "");
    assert_eq!(events(&folder), [""; 0]);
}

#[test]
fn on_a_stream_a_lone_device_is_silent_by_the_wall_clock() {
    let (folder, log) = (Folder::with_model(), Log::healthy(1, 1, 42));
    let mut run =
        folder.start("run --input - --model model --out out --set alarms.silent_after=1 --set output.alarms_to=-");
    run.send(&log.picked(0..50).json_lines());
    run.wait(|run| run.rows().len() == 1);
    run.send(&log.picked(53..ROWS).json_lines());
    run.finish().ok();
    assert_eq!(events(&folder), ["silent  raised 0", "silent  cleared 0"]);
}
