//! Estimating is not applying.

use crate::support::*;

const END: usize = 16 * ROWS;

fn drifted() -> Log {
    Log::healthy(1, 16, 40).edited(
        "flow",
        3 * ROWS..END,
        |row, value| if row == 12 * ROWS + 5 { 500.0 } else { 1.2 * value },
    )
}

fn moves(folder: &Folder, log: &Log) -> Vec<f64> {
    folder.corrected("flow").iter().zip(log.column("flow")).map(|(after, before)| after - before).collect()
}

#[test]
fn monitor_estimates_and_alarms_but_changes_nothing() {
    let (folder, log) = (Folder::with_model(), drifted());
    folder.run(&log, "");
    let expected = ["posteriors", "alarms"].map(|name| folder.table(name));
    for flags in ["--set channels.flow.mode=monitor", "--set correction.mode=monitor --set channels.heat.mode=correct"]
    {
        folder.run(&log, flags);
        assert_eq!(bits(&folder.corrected("flow")), bits(log.column("flow")));
        assert_eq!(["posteriors", "alarms"].map(|name| folder.table(name)), expected);
    }
    assert_eq!(expected[1].len(), 1);
}

#[test]
fn episode_start_changes_the_correction_only_between_episodes() {
    let folder = Folder::with_model();
    folder.run(&drifted(), "--set correction.apply=episode_start");
    let rows = folder.table("corrections").floats("from_row");
    assert_eq!(rows, (4..16).map(|episode| (episode * ROWS) as f64).collect::<Vec<_>>());
}

#[test]
fn max_correction_bounds_every_row_and_max_step_every_change() {
    let (folder, log) = (Folder::with_model(), drifted());
    for bound in [0.8, 2.6] {
        folder.run(&log, &format!("--set channels.flow.max_correction={bound}"));
        let moves = moves(&folder, &log);
        assert!(moves.iter().all(|moved| moved.abs() <= bound + 1e-9));
        assert!(moves[END - 1] < -0.6 * bound.min(2.0));
    }
    folder.run(&log, "--set channels.flow.max_step=0.1");
    let trail = folder.table("corrections");
    let (mut last, [rows, gains, offsets]) =
        ((1.0, 0.0), ["from_row", "gain", "offset"].map(|name| trail.floats(name)));
    for change in 0..trail.len() {
        let reading = log.column("flow")[rows[change] as usize];
        assert!(((reading - offsets[change]) / gains[change] - (reading - last.1) / last.0).abs() <= 0.1 + 1e-9);
        last = (gains[change], offsets[change]);
    }
    assert!((last.0 - 1.2).abs() < 0.05 && trail.texts("reason")[0] == "bounded");
}

#[test]
fn nothing_is_learned_while_the_learn_column_is_zero() {
    let (folder, paused) = (Folder::with_model(), 8 * ROWS + 30..10 * ROWS + 30);
    let log = drifted()
        .biased("heat", paused.clone(), 3.0)
        .with("learn", (0..END).map(|row| f64::from(!paused.contains(&row))).collect());
    folder.run(&log, "--set fleet.learn=false");
    assert_eq!(bits(&folder.corrected("heat")), bits(log.column("heat")));
    assert!(folder.table("corrections").floats("from_row").iter().all(|&row| !paused.contains(&(row as usize))));
    assert!(moves(&folder, &log)[paused.clone()].iter().all(|&moved| moved < -0.5));

    let mut corrector = undrift::Corrector::new(&undrift::Model::load(folder.path("model")).unwrap());
    for (row, expected) in folder.corrected("flow").into_iter().enumerate() {
        if row % ROWS == 0 {
            corrector.end_episode();
        }
        if paused.contains(&row) {
            corrector.freeze()
        } else {
            corrector.unfreeze()
        }
        assert_eq!(
            corrector.push(log.milliseconds[row] as f64 / 1000.0, &log.row(row)[..5]).unwrap().values[1],
            expected
        );
    }
}

#[test]
fn raw_values_and_honest_standard_errors_can_be_added() {
    let (folder, log, truth) = (Folder::with_model(), drifted(), Log::healthy(1, 16, 40));
    folder.run(&log, "--set output.raw=true --set output.standard_errors=true");
    assert_eq!(bits(&folder.corrected("flow_raw")), bits(log.column("flow")));
    let (errors, rows) = (folder.corrected("flow_se"), 4 * ROWS..12 * ROWS);
    let (stated, actual) = (
        rms(&errors[rows.clone()], &vec![0.0; rows.len()]),
        rms(&folder.corrected("flow")[rows.clone()], &truth.column("flow")[rows]),
    );
    assert!(actual < 2.0 * stated && stated < 0.15, "{stated} {actual}");
}
