//! Sensors that do more than scale and shift: one gain for all, matrices, a reversed sign, saturation.

use crate::support::*;

const AXES: [&str; 5] = ["x", "y", "z", "u", "v"];
const EPISODES: usize = 12;
/// The faults begin with this episode, and the errors are taken from two later.
const BEGINS: usize = 3;

/// Five channels, each following a command of its own at its own pace.
fn platform(devices: usize, episodes: usize, seed: u64) -> Log {
    let (mut state, mut commands) = ([0.0; 5], [0.0; 5]);
    Log::from_rows(&[AXES, ["load", "b", "c", "d", "e"]].concat(), devices, episodes, seed, |_, _, random| {
        for (axis, (value, command)) in state.iter_mut().zip(&mut commands).enumerate() {
            *value += (0.15 + 0.05 * axis as f64) * (1.3 * *command - *value) + 0.03 * normal(random);
            *command = 0.85 * *command + 0.5 * normal(random);
        }
        state.map(|value| 5.0 + value + 0.01 * normal(random)).into_iter().chain(commands).collect()
    })
}

fn trained(flags: &str) -> Folder {
    let folder = Folder::new();
    folder.train(&platform(6, 10, 800), &format!("--actions b,c,d,e --method linear {flags}"));
    folder
}

/// `entry` is of the matrix that acts about the level 5. Each channel also gets an offset.
fn mixed(truth: &Log, entry: impl Fn(usize, usize) -> f64, offsets: [f64; 5]) -> Log {
    AXES.iter().enumerate().fold(truth.clone(), |log, (axis, name)| {
        let read =
            |row: usize| (0..5).map(|other| entry(axis, other) * (truth.column(AXES[other])[row] - 5.0)).sum::<f64>();
        log.edited(name, BEGINS * ROWS..truth.len(), |row, _| 5.0 + read(row) + offsets[axis])
    })
}

/// The worst channel's, once the fault has been there for two episodes.
fn error(folder: &Folder, truth: &Log) -> f64 {
    let settled = (BEGINS + 2) * ROWS;
    AXES.iter().map(|name| rms(&folder.corrected(name)[settled..], &truth.column(name)[settled..])).fold(0.0, f64::max)
}

/// Applies the `corrections` table to the input.
fn reproduced(folder: &Folder, observed: &Log, name: &str) -> Vec<f64> {
    let (changes, mut values) = (folder.table("corrections").only("channel", name), observed.column(name).to_vec());
    let [from, gain, offset] = ["from_row", "gain", "offset"].map(|column| changes.floats(column));
    for (at, weights) in changes.lists("weights").iter().enumerate() {
        for (row, value) in values.iter_mut().enumerate().skip(from[at] as usize) {
            let sum = weights
                .iter()
                .zip(observed.row(row))
                .map(|(weight, value)| weight * value)
                .reduce(|sum, term| sum + term);
            *value = (sum.unwrap_or(observed.column(name)[row]) - offset[at]) / gain[at];
        }
    }
    values
}

/// The channels that need attention at the end, all of them for this reason.
fn complaints(folder: &Folder, words: &str) -> Vec<String> {
    let summary = folder.run_on("field.parquet", "").ok().json();
    let items = summary["attention"].as_array().unwrap();
    assert!(items.iter().all(|item| item["message"].as_str().unwrap().contains(words)), "{items:?}");
    let mut channels: Vec<String> = items.iter().map(|item| item["channel"].as_str().unwrap().to_owned()).collect();
    channels.sort();
    channels
}

fn check(flags: &str, entry: impl Fn(usize, usize) -> f64, offsets: [f64; 5], most: f64) -> Folder {
    let (folder, truth) = (trained(flags), platform(1, EPISODES, 801));
    let healthy = platform(3, EPISODES, 802);
    assert_eq!(folder.run(&healthy, flags)["rows_changed"], 0);
    let (observed, plain) = (mixed(&truth, entry, offsets), trained(""));
    [&folder, &plain].into_iter().for_each(|folder| drop(folder.run(&observed, "")));
    let [declared, undeclared] = [&folder, &plain].map(|folder| error(folder, &truth));
    assert!(declared < most && declared < 0.5 * undeclared, "{declared}, and {undeclared} without");
    assert!(AXES.iter().all(|name| rms(&reproduced(&folder, &observed, name), &folder.corrected(name)) < 1e-12));
    folder
}

#[test]
fn a_misaligned_block_is_turned_back_and_the_other_channels_are_left_alone() {
    let turned = [[0.93, -0.33, 0.15], [0.35, 0.93, -0.1], [-0.11, 0.15, 0.98]];
    let entry =
        |row: usize, column: usize| if row.max(column) < 3 { turned[row][column] } else { f64::from(row == column) };
    let folder = check(r#"--set gains.blocks=[["x","y","z"]]"#, entry, [0.8, 0.0, 0.0, 0.0, 0.0], 0.06);
    let found = (BEGINS + 2) * ROWS;
    assert!(bits(&folder.corrected("u")[found..]) == bits(&platform(1, EPISODES, 801).column("u")[found..]));
    assert_eq!(complaints(&folder, "reads a mixture"), ["x", "y", "z"]);
    assert!((folder.posteriors("x").floats("bias")[EPISODES - 1] - 0.8).abs() < 0.1);
    folder.run_on("field.parquet", "--hindsight").refused(2, &["hindsight", "matrices"]);
}

#[test]
fn cross_talk_of_low_rank_is_removed() {
    let (into, from) = ([0.5, -0.4, 0.3, 0.4, -0.3], [0.4, 0.5, -0.3, 0.4, 0.3]);
    check(
        "--set gains.cross_talk=1",
        |row, column| f64::from(row == column) + into[row] * from[column],
        [0.0; 5],
        0.06,
    );
}

#[test]
fn a_reversed_sensor_has_a_negative_gain() {
    let entry = |row: usize, column: usize| f64::from(row == column) * if row == 1 { -1.2 } else { 1.0 };
    let folder = check(
        "--set channels.y.reversible=true --set channels.z.reversible=true",
        entry,
        [0.0, -10.0, 0.0, 0.0, 0.0],
        0.06,
    );
    let last = |column: &str| folder.posteriors("y").floats(column)[EPISODES - 1];
    assert!(
        (last("gain") + 1.2).abs() < 0.05 && (last("offset") - 1.0).abs() < 0.3 && last("gain_lo") <= last("gain_hi")
    );
    assert_eq!(complaints(&folder, "falls when it should rise"), ["y"]);
}

#[test]
fn a_mixing_that_is_put_right_is_no_longer_undone() {
    let (folder, truth) = (trained("--set channels.y.reversible=true"), platform(1, EPISODES, 803));
    folder.run(&truth.clone().edited("y", 2 * ROWS..6 * ROWS, |_, value| 10.0 - value), "");
    assert_eq!(bits(&folder.corrected("y")[7 * ROWS..]), bits(&truth.column("y")[7 * ROWS..]));
    assert_eq!(folder.table("alarms").only("kind", "drift").texts("state"), ["raised", "cleared"]);
}

#[test]
fn a_stuck_or_noisy_sensor_is_not_taken_for_mixing() {
    let (truth, mut random) = (platform(1, EPISODES, 806), seeded(807));
    let noise: Vec<f64> = (0..truth.len()).map(|_| 0.3 * normal(&mut random)).collect();
    let later = || BEGINS * ROWS..truth.len();
    let faults = [
        truth.clone().edited("x", later(), |_, _| 5.2),
        truth.clone().edited("x", later(), |row, value| value + noise[row]),
    ];
    for flags in [r#"--set gains.blocks=[["x","y","z"]]"#, "--set gains.cross_talk=1"] {
        let folder = trained(flags);
        for observed in &faults {
            folder.run(observed, "");
            assert!(folder.table("corrections").lists("weights").iter().all(Vec::is_empty), "{flags}");
        }
    }
}

#[test]
fn a_mixing_ends_at_a_calibration_or_when_nothing_can_confirm_it() {
    let (folder, truth) = (trained("--set channels.y.reversible=true"), platform(1, EPISODES, 808));
    let reversed = truth.clone().edited("y", ROWS..4 * ROWS, |_, value| 10.0 - value);
    let observed = reversed.edited("v", 4 * ROWS - 10..truth.len(), |_, _| f64::NAN);
    let is_right_from = |row: usize| bits(&folder.corrected("y")[row..]) == bits(&truth.column("y")[row..]);
    folder.run(&observed, "");
    assert!(!is_right_from(4 * ROWS) && is_right_from(8 * ROWS));
    folder
        .write("visits.csv", format!("device,time,channel,kind\nunit-000,{},y,calibrated\n", observed.time(4 * ROWS)));
    folder.run(&observed, "--anchors visits.csv");
    assert!(is_right_from(4 * ROWS));
}

#[test]
fn a_shared_gain_is_one_number() {
    let (folder, truth) = (trained("--set gains.shared=true"), platform(1, EPISODES, 804));
    folder.run(&mixed(&truth, |row, column| 1.2 * f64::from(row == column), [1.0; 5]), "--set correction.mode=correct");
    let gains = AXES.map(|name| folder.posteriors(name).floats("gain")[EPISODES - 1]);
    assert!(gains.iter().all(|gain| (gain - 1.2).abs() < 0.02 && (gain - gains[0]).abs() < 0.005), "{gains:?}");
    assert!(error(&folder, &truth) < 0.05);
}

#[test]
fn saturated_readings_are_bounds_and_not_values() {
    // The sensor stops at 6. It also reads high, so that it is there for half the time.
    let truth = platform(1, EPISODES, 805);
    let clipped = |log: Log| log.edited("x", 0..truth.len(), |_, value| value.min(6.0));
    let observed = clipped(truth.clone().biased("x", BEGINS * ROWS..truth.len(), 1.0));
    let errors = ["--set channels.x.saturates_high=6", ""].map(|flags| {
        let folder = trained(flags);
        let changed = folder.run(&clipped(truth.clone()), "")["rows_changed"].clone();
        assert!(flags.is_empty() || changed == 0);
        folder.run(&observed, "");
        let last = |column: &str| folder.posteriors("x").floats(column)[EPISODES - 1];
        (last("bias") - 1.0).hypot(last("gain") - 1.0)
    });
    assert!(errors[0] < 0.08 && errors[0] < 0.3 * errors[1], "{errors:?}");
}

#[test]
fn declarations_that_make_no_sense_are_refused() {
    let folder = trained("");
    let train = |flags: &str| {
        folder.undrift(&format!("train reference.parquet --model new --actions load,b,c,d,e --set {flags}"))
    };
    train(r#"gains.blocks=[["x","w"]]"#).refused(2, &["gains.blocks", "`w`"]);
    train(r#"gains.blocks=[["x"]]"#).refused(2, &["two or more"]);
    train("gains.cross_talk=3").refused(2, &["half the number of channels"]);
    train("channels.x.saturates_low=6 --set channels.x.saturates_high=4").refused(2, &["saturates_low"]);
    train("channels.x.saturates_high=0.5").refused(2, &["`x`", "own units"]);
    for (key, value) in [("gains.blocks", r#"[["x","y"]]"#), ("gains.cross_talk", "1"), ("gains.shared", "true")] {
        folder.run_on("reference.parquet", &format!("--set {key}={value}")).refused(2, &[key, "undrift train"]);
    }
    folder.run_on("reference.parquet", "--set channels.x.reversible=true").refused(2, &["undrift train"]);
}
