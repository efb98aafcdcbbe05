//! Sensor or machine: only what is shown to be the sensor is corrected, and the rest is held back and said.

use undrift::{Anchor, Corrector, Model, Verdict};

use crate::support::*;

const EPISODES: usize = 14;
const END: usize = EPISODES * ROWS;
const ONSET: usize = 5 * ROWS;
const CORRECT: &str = "--set correction.mode=correct";

/// Each alarm that was raised, as its kind and channel.
fn raised(folder: &Folder) -> Vec<String> {
    let alarms = folder.table("alarms").only("state", "raised");
    alarms.texts("kind").iter().zip(alarms.texts("channel")).map(|(kind, name)| format!("{kind} {name}")).collect()
}

/// The machine with a fifth channel, which follows nothing.
fn with_loner(log: Log, seed: u64) -> Log {
    let mut random = seeded(seed);
    let values = (0..log.len()).map(|_| 5.0 + normal(&mut random)).collect();
    log.with("hum", values)
}

fn loner() -> (Folder, Log, serde_json::Value) {
    let folder = Folder::new();
    let report = folder.train(&with_loner(Log::reference(), 1), "--method linear");
    (folder, with_loner(Log::healthy(1, EPISODES, 900), 2), report)
}

/// From `from` on, every channel falls to a resting level.
fn shut_down(log: Log, from: usize) -> Log {
    let mut random = seeded(3);
    let end = log.len();
    CHANNELS
        .iter()
        .zip([42.0, 2.5, -27.0, -7.0])
        .fold(log, |log, (name, rest)| log.edited(name, from..end, |_, _| rest + 0.01 * normal(&mut random)))
}

#[test]
fn a_shutdown_is_left_alone_and_is_one_alarm_that_names_what_moved() {
    let folder = Folder::with_model();
    for from in [ONSET, ONSET + 50] {
        let log = shut_down(Log::healthy(1, EPISODES, 901), from);
        assert_eq!(folder.run(&log, "")["rows_changed"], 0, "{from}");
        assert_eq!(raised(&folder), ["process_change "], "{from}");
        let alarm = folder.table("alarms");
        assert!(alarm.floats("time")[0] <= log.milliseconds[from + 15] as f64, "{from}");
        assert!(CHANNELS.iter().all(|name| alarm.texts("message")[0].contains(name)), "{:?}", alarm.texts("message"));
        assert_eq!(folder.posteriors("heat").texts("verdict")[5..], ["process_change"; EPISODES - 5]);

        folder.run(&log, CORRECT);
        let after = from + ROWS / 4;
        assert_eq!(bits(&folder.corrected("heat")[after..]), bits(&log.column("heat")[after..]), "{from}");
    }
}

#[test]
fn several_channels_that_move_once_are_suspect_unless_the_process_is_known_not_to_change() {
    let folder = Folder::with_model();
    let truth = Log::healthy(1, EPISODES, 902);
    let shifts = CHANNELS.iter().zip([1.0, -1.2, 1.5, -0.9]);
    let log = shifts.clone().fold(truth.clone(), |log, (name, by)| log.biased(name, ONSET..END, by));
    assert_eq!(folder.run(&log, "")["rows_changed"], 0);
    assert!(raised(&folder).iter().all(|alarm| alarm.starts_with("suspect")), "{:?}", raised(&folder));
    for (name, by) in shifts {
        let last = folder.posteriors(name).only("episode", "13");
        assert_eq!((last.texts("verdict"), last.floats("alarm")), (vec!["suspect".to_owned()], vec![0.0]));
        assert!((last.floats("bias")[0] - by).abs() < 0.1, "{name}");
    }
    for hindsight in ["", "--hindsight"] {
        assert_eq!(folder.run(&log, hindsight)["rows_changed"], 0);
        folder.run(&log, &format!("{CORRECT} {hindsight}"));
        assert!(rms(&folder.corrected("heat")[6 * ROWS..], &truth.column("heat")[6 * ROWS..]) < 0.1);
    }
}

#[test]
fn drift_of_all_channels_is_corrected_once_the_fleet_has_shown_it_again_and_again() {
    let folder = Folder::with_model();
    let truth = Log::healthy(8, 6, 903);
    let mut random = seeded(4);
    let log = CHANNELS.iter().fold(truth.clone(), |log, name| {
        let biases = Vec::from_iter((0..8 * 6).map(|_| 0.8 * normal(&mut random)));
        log.edited(name, 0..truth.len(), |row, value| value + biases[row / ROWS])
    });
    let error = |episodes: std::ops::Range<i64>, values: &[f64]| {
        let rows = (0..log.len()).filter(|&row| episodes.contains(&log.episodes[row]));
        let (own, right): (Vec<f64>, Vec<f64>) = rows.map(|row| (values[row], truth.column("flow")[row])).unzip();
        rms(&own, &right)
    };
    let left = |episodes: std::ops::Range<i64>| {
        error(episodes.clone(), &folder.corrected("flow")) / error(episodes, log.column("flow"))
    };
    folder.run(&log, "");
    assert!(left(0..1) > 0.7 && left(2..4) < 0.3, "{} {}", left(0..1), left(2..4));
    // One device by itself needs more episodes to show it.
    folder.run(&log, "--set fleet.learn=false");
    assert!(left(2..4) > 0.7, "{}", left(2..4));
    folder.run(&log, "--hindsight");
    assert!(left(0..1) < 0.3, "{}", left(0..1));
}

#[test]
fn a_cap_a_moving_mean_and_interpolation_are_no_drift() {
    let folder = Folder::with_model();
    let truth = Log::healthy(1, EPISODES, 904);
    let flow = truth.column("flow");
    let edits: [&dyn Fn(usize) -> f64; 3] =
        [&|row| flow[row].min(10.0), &|row| flow[row - 5..=row].iter().sum::<f64>() / 6.0, &|row| {
            let (from, to) = (row - row % 6, (row - row % 6 + 6).min(END - 1));
            flow[from] + (flow[to] - flow[from]) * (row % 6) as f64 / 6.0
        }];
    for (case, edit) in edits.into_iter().enumerate() {
        let log = truth.clone().edited("flow", ONSET..END, |row, _| edit(row));
        folder.run(&log, "");
        // A texture takes some rows to show.
        let from = ONSET + ROWS / 4;
        for name in CHANNELS {
            assert_eq!(bits(&folder.corrected(name)[from..]), bits(&log.column(name)[from..]), "{case} {name}");
        }
        assert_eq!(folder.table("alarms").only("kind", "drift").len(), 0, "{case}");
    }
}

#[test]
fn a_channel_that_nothing_vouches_for_is_suspect_until_someone_answers() {
    let (folder, truth, report) = loner();
    assert_eq!(
        [&channel_in(&report, "hum")["vouched_for"], &channel_in(&report, "flow")["vouched_for"]],
        [false, true]
    );
    let log = truth.clone().biased("hum", ONSET..END, 3.0);
    assert_eq!(folder.run(&log, "")["rows_changed"], 0);
    assert_eq!(raised(&folder), ["suspect hum"]);
    assert!((folder.posteriors("hum").floats("bias")[EPISODES - 1] - 3.0).abs() < 0.2);

    let answered = 8 * ROWS + 30;
    let answer = |rows: &str, flags: &str| {
        folder.write("answers.csv", format!("device,channel,time,kind,id,received\n{rows}"));
        folder.run(&log, &format!("--anchors answers.csv {flags}"));
        folder.corrected("hum")
    };
    let is_raw =
        |values: &[f64], rows: std::ops::Range<usize>| bits(&values[rows.clone()]) == bits(&log.column("hum")[rows]);
    let is_right =
        |values: &[f64], rows: std::ops::Range<usize>| rms(&values[rows.clone()], &truth.column("hum")[rows]) < 0.2;

    let confirmed = format!("unit-000,hum,{},confirmed,a,\n", log.time(answered));
    let values = answer(&confirmed, "");
    assert!(is_raw(&values, 0..answered) && is_right(&values, answered..END));
    assert_eq!(raised(&folder), ["suspect hum", "drift hum"]);
    assert_eq!(folder.posteriors("hum").texts("verdict")[7..9], ["suspect", "drifted"]);
    let values = answer(&confirmed, "--hindsight");
    assert!(is_raw(&values, 0..ONSET - ROWS) && is_right(&values, ONSET..END));

    let values = answer(&format!("{confirmed},,,withdrawn,a,{}\n", log.time(11 * ROWS)), "");
    assert!(is_right(&values, answered..11 * ROWS) && is_raw(&values, 11 * ROWS..END));

    let values = answer(&format!("unit-000,hum,{},not_drift,,\n", log.time(answered)), "");
    assert!(is_raw(&values, 0..END));
    assert_eq!(folder.table("alarms").texts("state"), ["raised", "cleared"]);

    // An answer about an earlier time does not release a later departure.
    assert!(is_raw(&answer(&format!("unit-000,hum,{},confirmed,,\n", log.time(ROWS)), ""), 0..END));
}

#[test]
fn a_confirmation_does_not_cover_a_later_change_of_the_machine() {
    let (folder, truth, _) = loner();
    let log = truth.biased("hum", ONSET..END, 3.0).biased("hum", 10 * ROWS..END, 4.0);
    let mut corrector = Corrector::new(&Model::load(folder.path("model")).unwrap());
    let mut taken_off = Vec::new();
    for row in 0..END {
        let time = log.milliseconds[row] as f64 / 1000.0;
        let [speed, flow, heat, power, load, hum] = log.row(row)[..] else { panic!("six columns") };
        if row == 7 * ROWS + 1 {
            assert_eq!(corrector.posterior()[4].verdict, Verdict::Suspect);
            corrector.anchor(Anchor::confirmed(time - 1.0).of("hum")).unwrap();
        }
        taken_off.push(hum - corrector.push(time, &[speed, flow, heat, power, hum, load]).unwrap().values[4]);
        if row % ROWS == ROWS - 1 {
            corrector.end_episode();
        }
    }
    assert!(taken_off[..=7 * ROWS].iter().all(|&size| size == 0.0));
    assert!(rms(&taken_off[8 * ROWS..], &[3.0; 6 * ROWS]) < 0.5, "{}", rms(&taken_off[8 * ROWS..], &[3.0; 6 * ROWS]));
}

#[test]
fn a_gain_about_the_mean_raises_an_alarm_that_gives_the_error_at_the_present_reading() {
    let folder = Folder::with_model();
    let truth = Log::healthy(1, EPISODES, 905);
    let log = truth.clone().edited("speed", ONSET..END, |_, value| 50.0 + 1.5 * (value - 50.0));
    folder.run(&log, "");
    assert!(rms(&folder.corrected("speed")[7 * ROWS..], &truth.column("speed")[7 * ROWS..]) < 0.05);
    let alarm = folder.table("alarms").only("kind", "drift");
    assert_eq!(alarm.texts("channel"), ["speed"]);
    let row = log.milliseconds.iter().position(|&time| time as f64 == alarm.floats("time")[0]).unwrap();
    let message = &alarm.texts("message")[0];
    let numbers = Vec::from_iter(message.split([' ', ',']).filter_map(|word| word.parse::<f64>().ok()));
    let changed = log.column("speed")[row] - folder.corrected("speed")[row];
    assert!(
        (numbers[0] - changed.abs()).abs() < 0.01 && (numbers[1] - log.column("speed")[row]).abs() < 0.1,
        "{message}"
    );
    assert!(message.contains(if changed > 0.0 { "too high" } else { "too low" }), "{message}");
}

#[test]
fn a_change_of_unit_passes_through_with_an_alarm_that_names_the_factor() {
    let folder = Folder::with_model();
    let log = Log::healthy(1, EPISODES, 906).edited("flow", ONSET..END, |_, value| 1000.0 * value);
    for flags in ["", CORRECT] {
        folder.run(&log, flags);
        // Its first value cannot be told from an offset, which the mode `correct` takes off at any size.
        let from = if flags == CORRECT { ONSET + 10 } else { 0 };
        assert_eq!(bits(&folder.corrected("flow")[from..]), bits(&log.column("flow")[from..]), "{flags}");
        let suspect = folder.table("alarms").only("kind", "suspect");
        assert_eq!(suspect.texts("channel"), ["flow"], "{flags}");
        assert!(suspect.texts("message")[0].contains("1000 times"), "{flags}");
    }
}

#[test]
fn a_constant_is_overridden_for_a_run_or_stored_by_train() {
    let folder = Folder::with_model();
    let log = Log::healthy(1, EPISODES, 907).biased("flow", ONSET..END, 2.0);
    let timid = "--set tuning.most_bias=1";
    assert!(folder.run(&log, "")["rows_changed"].as_u64().unwrap() > (END - ONSET - 10) as u64);
    assert_eq!(folder.run(&log, timid)["rows_changed"], 0);
    folder.train(&Log::reference(), timid);
    assert_eq!(folder.run(&log, "")["rows_changed"], 0);
    assert_ne!(folder.run(&log, "--set tuning.most_bias=12")["rows_changed"], 0);
    folder.run_on("field.parquet", "--set tuning.most_bais=1").refused(2, &["most_bais", "most_bias"]);
    folder.run_on("field.parquet", "--set tuning.most_bias=-1").refused(2, &["tuning.most_bias", "zero or more"]);
}

fn answer(folder: &Folder, rows: &[(&str, String, &str)]) {
    let lines = rows.iter().map(|(channel, time, kind)| format!("unit-000,{channel},{time},{kind}\n"));
    folder.write("answers.csv", format!("device,channel,time,kind\n{}", String::from_iter(lines)));
}

#[test]
fn two_channels_that_move_at_one_moment_are_the_machine_even_once_one_is_found_true() {
    let folder = Folder::with_model();
    let truth = Log::healthy(1, EPISODES, 908);
    let log = truth.clone().biased("flow", ONSET..END, 1.5).biased("heat", ONSET..END, -2.0);
    let is_raw = |name: &str| bits(&folder.corrected(name)[ONSET + 10..]) == bits(&log.column(name)[ONSET + 10..]);
    folder.run(&log, "");
    assert!(is_raw("flow") && is_raw("heat"));
    assert_eq!(raised(&folder), ["suspect flow", "suspect heat"]);
    answer(&folder, &[("heat", log.time(8 * ROWS + 5), "not_drift")]);
    for flags in ["--anchors answers.csv", "--anchors answers.csv --hindsight"] {
        folder.run(&log, flags);
        assert!(is_raw("flow") && is_raw("heat"), "{flags}");
    }

    // Two sensors that fail one after the other are both corrected.
    folder.run(&truth.clone().biased("flow", ONSET..END, 1.5).biased("heat", 8 * ROWS..END, -2.0), "");
    for name in ["flow", "heat"] {
        assert!(rms(&folder.corrected(name)[9 * ROWS..], &truth.column(name)[9 * ROWS..]) < 0.1, "{name}");
    }
}

#[test]
fn an_answer_after_the_last_row_counts_in_hindsight_and_in_the_next_run() {
    let (folder, truth, _) = loner();
    let log = truth.clone().biased("hum", ONSET..END, 3.0).biased("flow", 2 * ROWS + 40..END, 1.5);
    let (earlier, later) = (log.picked(0..10 * ROWS), log.picked(10 * ROWS..END));
    let after = earlier.milliseconds[10 * ROWS - 1] + 60_000;
    let after = chrono::DateTime::from_timestamp_millis(after).unwrap().format("%Y-%m-%d %H:%M:%S").to_string();
    answer(&folder, &[("hum", after.clone(), "confirmed"), ("flow", after, "not_drift")]);
    folder.run(&earlier, "--anchors answers.csv --hindsight");
    assert_eq!(bits(&folder.corrected("flow")), bits(earlier.column("flow")));
    assert!(rms(&folder.corrected("hum")[6 * ROWS..], &truth.column("hum")[6 * ROWS..10 * ROWS]) < 0.2);

    folder.run(&earlier, "--save-model model");
    folder.run(&later, "--anchors answers.csv");
    assert_eq!(bits(&folder.corrected("flow")), bits(later.column("flow")));
    assert!(rms(&folder.corrected("hum")[ROWS..], &truth.column("hum")[11 * ROWS..]) < 0.2);
}
