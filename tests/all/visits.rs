//! What regular visits teach about a sensor, and about how far its rows can be trusted.

use crate::support::*;

const EPISODES: usize = 36;
const END: usize = EPISODES * ROWS;

/// A true reading of `flow` at the start of every fourth episode.
fn visit(folder: &Folder, truth: &Log) {
    let line = |row: usize| format!("unit-000,flow,{},reading,{},0.005\n", truth.time(row), truth.column("flow")[row]);
    let lines: String = (0..END).step_by(4 * ROWS).map(line).collect();
    folder.write("anchors.csv", format!("device,channel,time,kind,reference,uncertainty\n{lines}"));
}

#[test]
fn visits_tell_a_gain_about_zero_from_an_offset() {
    // Nothing predicts this flow, and its roughness changes from episode to episode, so the rows cannot show a gain.
    let lone = |devices: usize, seed: u64| {
        let (mut level, mut roughness) = (0.0, 0.0);
        Log::from_rows(&["flow", "load"], devices, EPISODES, seed, |_, row, random| {
            if row == 0 {
                (level, roughness) = (normal(random), 0.1 * normal(random).exp());
            }
            vec![4.0 + level + roughness * normal(random), normal(random)]
        })
    };
    let (folder, truth) = (Folder::new(), lone(1, 721));
    folder.train(&lone(4, 720), "--method linear");
    visit(&folder, &truth);
    for (gain, offset) in [(1.2, 0.0), (1.0, 0.8)] {
        folder.run(&truth.clone().edited("flow", 0..END, |_, value| gain * value + offset), "--anchors anchors.csv");
        let error = rms(&folder.corrected("flow")[12 * ROWS..], &truth.column("flow")[12 * ROWS..]);
        assert!(error < 0.03, "{gain}, {offset}: {error}");
    }
}

#[test]
fn rows_that_visits_keep_refuting_no_longer_move_the_correction() {
    // The flow really does wander by itself, and its sensor reads 1 too high throughout.
    let wander = |row: usize, value: f64| value + 0.3 * (row as f64 / ROWS as f64 * 0.9).sin();
    let (folder, truth) = (Folder::with_model(), Log::healthy(1, EPISODES, 722).edited("flow", 0..END, wander));
    visit(&folder, &truth);
    let [trusting, doubting] = ["--set tuning.row_doubt=0", ""].map(|flags| {
        folder.run(&truth.clone().biased("flow", 0..END, 1.0), &format!("--anchors anchors.csv {flags}"));
        rms(&folder.corrected("flow")[12 * ROWS..], &truth.column("flow")[12 * ROWS..])
    });
    assert!(doubting < 0.08 && trusting > 2.0 * doubting, "{trusting}, {doubting}");
}

#[test]
fn the_gain_of_a_sensor_that_was_found_dead_is_not_undone_once_it_works_again() {
    let (folder, truth) = (Folder::with_model(), Log::healthy(1, 8, 723));
    let log = truth.clone().edited("flow", 4 * ROWS..8 * ROWS, |_, value| 1.5 * value - 5.0);
    folder.write(
        "anchors.csv",
        format!("device,channel,time,kind,gain\nunit-000,flow,{},measured,0.06", log.time(3 * ROWS)),
    );
    folder.run(&log, "--anchors anchors.csv");
    assert!(folder.table("corrections").floats("gain").iter().all(|&gain| gain > 1.0 / 15.0));
}

#[test]
fn a_sensor_that_jumps_after_a_real_change_was_answered_is_still_caught() {
    let (folder, truth) = (Folder::with_model(), Log::healthy(1, 20, 724).biased("flow", 4 * ROWS..20 * ROWS, 2.0));
    let anchors =
        format!("unit-000,flow,{},calibrated\nunit-000,flow,{},not_drift", truth.time(0), truth.time(6 * ROWS));
    folder.write("anchors.csv", format!("device,channel,time,kind\n{anchors}"));
    folder.run(&truth.biased("flow", 12 * ROWS..20 * ROWS, 2.5), "--anchors anchors.csv");
    assert!((folder.posteriors("flow").floats("bias")[14] - 2.5).abs() < 0.3);
}
