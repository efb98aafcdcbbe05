//! What holds for every run: causality, determinism, accounting, and the audit trail.

use arrow::array::AsArray;
use arrow::datatypes::Float64Type;
use rand::seq::SliceRandom;
use undrift::{Corrector, Model, Status};

use crate::support::*;

const TABLES: [&str; 6] = ["corrected", "corrections", "posteriors", "episodes", "alarms", "rejected"];
const EPISODES: usize = 12;
const EACH: usize = EPISODES * ROWS;

/// Five devices: a jump in mid-episode, a gain error with holes, all sensors off, and two healthy.
fn troubled() -> Log {
    let log = Log::healthy(5, EPISODES, 1).biased("flow", 3 * ROWS + 50..EACH, 1.8);
    let log = log.edited("heat", EACH + 2 * ROWS..2 * EACH - ROWS, |row, value| {
        if row % 17 == 0 { f64::NAN } else { 1.3 * (value + 20.0) - 21.0 }
    });
    CHANNELS
        .iter()
        .zip([0.9, -1.2, 0.7, -0.8])
        .fold(log, |log, (name, bias)| log.biased(name, 2 * EACH + 4 * ROWS..3 * EACH, bias))
}

#[test]
fn healthy_data_passes_through_bit_for_bit() {
    let (folder, log) = (Folder::with_model(), Log::healthy(6, EPISODES, 2));
    let summary = folder.run(&log, "");
    for channel in CHANNELS {
        assert_eq!(bits(&folder.corrected(channel)), bits(log.column(channel)), "{channel}");
    }
    assert_eq!(folder.table("corrected").only("status", "unchanged").len(), log.len());
    assert_eq!(folder.table("posteriors").only("verdict", "healthy").len(), 6 * EPISODES * CHANNELS.len());
    assert_eq!((folder.table("corrections").len(), folder.table("alarms").len()), (0, 0));
    assert_eq!(summary["attention"], serde_json::json!([]));
}

#[test]
fn a_later_row_never_changes_an_earlier_output() {
    let (folder, log) = (Folder::with_model(), troubled().picked(0..EACH));
    folder.run(&log, "");
    let whole = CHANNELS.map(|channel| bits(&folder.corrected(channel)));
    for cut in [1, 3 * ROWS + 55, 4 * ROWS, 6 * ROWS + 7] {
        let changed =
            CHANNELS.iter().fold(log.clone(), |log, name| log.edited(name, cut..EACH, |_, value| 2.0 * value + 3.0));
        for variant in [changed, log.picked(0..cut)] {
            folder.run(&variant, "");
            assert_eq!(
                CHANNELS.map(|channel| bits(&folder.corrected(channel)[..cut])),
                whole.clone().map(|values| values[..cut].to_vec()),
                "{cut}"
            );
        }
    }
}

#[test]
fn any_number_of_workers_and_any_order_of_rows_give_the_same_tables() {
    let (folder, log) = (Folder::with_model(), troubled());
    folder.run(&log, "--workers 1");
    let expected = TABLES.map(|name| folder.table(name));
    assert!(expected[1].len() > 20 && expected[4].len() > 3);
    let mut rows: Vec<usize> = (0..log.len()).collect();
    rows.sort_by_key(|&row| log.milliseconds[row]);
    folder.run(&log.picked(rows.clone()), "--workers 2");
    assert_eq!(TABLES.map(|name| folder.table(name)), expected);

    rows.shuffle(&mut seeded(0));
    for (index, part) in rows.chunks(1000).enumerate() {
        write_parquet(&folder.path(&format!("parts/{index}.parquet")), &log.picked(part.to_vec()).batch());
    }
    folder.run_on("parts", "--workers 3").ok();
    assert_eq!(TABLES.map(|name| folder.table(name)), expected);
}

#[test]
fn the_library_agrees_with_the_command() {
    let (folder, log) = (Folder::with_model(), troubled());
    folder.run(&log, "--set fleet.learn=false");
    let model = Model::load(folder.path("model")).unwrap();
    assert_eq!(model.columns(), ["speed", "flow", "heat", "power", "load"]);
    let (mut rows, mut statuses, mut posteriors, mut alarms) = (Vec::new(), Vec::new(), Vec::new(), 0);
    let mut corrector = Corrector::new(&model);
    for row in 0..log.len() {
        if row % EACH == 0 {
            corrector = Corrector::new(&model);
        }
        let corrected = corrector.push(log.milliseconds[row] as f64 / 1000.0, &log.row(row)).unwrap();
        rows.push(corrected.values.to_vec());
        statuses.push(corrected.status.name());
        if row % ROWS == ROWS - 1 {
            corrector.end_episode();
            posteriors.push(corrector.posterior());
            alarms += corrector.take_alarms().len();
        }
    }
    for (place, channel) in CHANNELS.iter().enumerate() {
        assert_eq!(bits(&folder.corrected(channel)), bits(&rows.iter().map(|row| row[place]).collect::<Vec<_>>()));
        assert_eq!(
            folder.posteriors(channel).floats("bias_hi"),
            posteriors.iter().map(|all| all[place].bias.high).collect::<Vec<_>>()
        );
    }
    assert_eq!(folder.table("corrected").texts("status"), statuses);
    assert_eq!(folder.table("alarms").len(), alarms);
}

/// To look for repeats, undrift takes each row by itself.
#[test]
fn runs_of_rows_that_are_taken_at_once_give_what_single_rows_do() {
    let (folder, log) = (Folder::with_model(), troubled());
    let paused = log.clone().with("learn", (0..log.len()).map(|row| f64::from(row % 97 > 5)).collect());
    let holed = log.picked((0..log.len()).filter(|row| row % 83 > 2 && row % 331 > 20));
    let [from, until] = [ROWS + 33, 7 * ROWS + 70].map(|row| log.time(row).replace(' ', "T"));
    let period = format!("--from {from} --until {until}");
    for (log, flags) in [
        (&log, "--set output.standard_errors=true"),
        (&log, &period),
        (&log, "--set input.episode= --set episodes.max_rows=77"),
        (&paused, ""),
        (&holed, ""),
    ] {
        let results = ["true", "false"].map(|dedupe| {
            assert_ne!(folder.run(log, &format!("{flags} --set input.dedupe={dedupe}"))["rows_changed"], 0);
            folder.results("out")
        });
        assert!(results[0] == results[1], "{flags}");
    }
}

#[test]
fn the_library_marks_a_late_row_and_refuses_a_wrong_one() {
    let (folder, log) = (Folder::with_model(), Log::healthy(1, 1, 3));
    let model = Model::load(folder.path("model")).unwrap();
    let mut corrector = Corrector::new(&model);
    (0..50).for_each(|row| assert_eq!(corrector.push(row as f64, &log.row(row)).unwrap().status, Status::Unchanged));
    let before = corrector.posterior();
    assert_eq!(corrector.push(10.0, &[0.0; 5]).unwrap().status, Status::Late);
    assert!(corrector.push(51.0, &[0.0; 3]).unwrap_err().to_string().contains("needs 5"));
    assert!(corrector.push(f64::NAN, &log.row(51)).is_err());
    assert_eq!(corrector.posterior(), before);
    // One wild time must not make every later row late.
    corrector.push(1e12, &log.row(50)).unwrap();
    let late = (51..ROWS).filter(|&row| corrector.push(row as f64, &log.row(row)).unwrap().status == Status::Late);
    assert_eq!(late.count(), 20);
    assert!(
        Corrector::with_settings(&model, "[channels.flwo]\nmode = 'monitor'")
            .unwrap_err()
            .to_string()
            .contains("Did you mean `flow`")
    );
}

#[test]
fn a_change_of_units_changes_nothing_else() {
    let convert = |log: Log| {
        let rows = 0..log.len();
        log.edited("heat", rows.clone(), |_, value| 1800.0 * value + 32.0)
            .edited("load", rows, |_, value| 0.01 * value - 5.0)
    };
    let (plain, converted) = (Folder::with_model(), Folder::new());
    plain.run(&troubled(), "");
    converted.train(&convert(Log::reference()), "");
    converted.run(&convert(troubled()), "");
    let back: Vec<f64> = converted.corrected("heat").iter().map(|value| (value - 32.0) / 1800.0).collect();
    assert!(rms(&back, &plain.corrected("heat")) < 1e-6);
    assert!(rms(&converted.corrected("flow"), &plain.corrected("flow")) < 1e-6);
    let biases: Vec<f64> = converted.posteriors("heat").floats("bias").iter().map(|bias| bias / 1800.0).collect();
    assert!(rms(&biases, &plain.posteriors("heat").floats("bias")) < 1e-6);
    for (table, column) in [("posteriors", "verdict"), ("alarms", "id"), ("corrected", "status")] {
        assert_eq!(converted.table(table).texts(column), plain.table(table).texts(column));
    }
}

#[test]
fn corrections_reproduce_corrected() {
    let (folder, log) = (Folder::with_model(), troubled());
    for flags in ["", "--set correction.max_correction_sigmas=1 --set correction.max_step_sigmas=0.3"] {
        folder.run(&log, &format!("--set correction.mode=correct {flags}"));
        for channel in CHANNELS {
            let (trail, mut expected) =
                (folder.table("corrections").only("channel", channel), log.column(channel).to_vec());
            let [from_rows, gains, offsets] = ["from_row", "gain", "offset"].map(|name| trail.floats(name));
            assert!(trail.len() > 0);
            for (change, device) in trail.texts("device").iter().enumerate() {
                let first = log.devices.iter().position(|name| name == device).unwrap();
                let rows = first + from_rows[change] as usize..first + EACH;
                for (value, observed) in expected[rows.clone()].iter_mut().zip(&log.column(channel)[rows]) {
                    *value = (observed - offsets[change]) / gains[change];
                }
            }
            assert_eq!(bits(&folder.corrected(channel)), bits(&expected), "{channel} {flags}");
        }
    }
}

#[test]
fn every_row_is_accounted_for() {
    let (folder, log) = (Folder::with_model(), Log::healthy(2, 3, 4));
    let mut lines = log.lines();
    let bad = [
        "unit-000,1,yesterday,1,2,3,4,5",
        ",1,2027-01-15 08:00:00,1,2,3,4,5",
        "unit-000,1,2027-01-15 08:00:00,1,oops,3,4,5",
        "unit-000,1",
        "a,1,2027-01-15 08:00:00,1,2,3,4,5,6",
    ];
    bad.iter().enumerate().for_each(|(index, line)| lines.insert(10 * (index + 1), line.to_string()));
    lines.push(lines[100].clone());
    folder.write("field.csv", lines.join("\r\n"));
    for (flags, skipped) in [("", 0), ("--set input.dedupe=true", 1)] {
        let summary = folder.run_on("field.csv", flags).ok().json();
        let counts =
            ["rows_in", "rows_out", "rows_rejected", "rows_skipped"].map(|key| summary[key].as_u64().unwrap() as usize);
        assert_eq!(counts, [lines.len() - 1, log.len() + 1 - skipped, bad.len(), skipped]);
        assert_eq!(folder.table("corrected").len(), counts[1]);
        assert_eq!(folder.table("episodes").floats("rows").iter().sum::<f64>(), counts[1] as f64);
    }
    let rejected = folder.table("rejected");
    assert_eq!(rejected.texts("original"), bad);
    assert_eq!(rejected.floats("position"), [11.0, 21.0, 31.0, 41.0, 51.0]);
    for (reason, words) in rejected.texts("reason").iter().zip([
        "time cannot be read",
        "device is missing",
        "`flow` is not a number",
        "time is missing",
        "more",
    ]) {
        assert!(reason.contains(words), "{reason}");
    }
}

#[test]
fn an_episode_that_comes_back_is_a_new_part() {
    let (folder, mut log) = (Folder::with_model(), Log::healthy(1, 5, 5));
    log.episodes.iter_mut().for_each(|episode| *episode = [7, 8, 7, 3, 7][*episode as usize]);
    folder.run(&log, "");
    assert_eq!(folder.table("episodes").floats("episode"), [7.0, 8.0, 7.0, 3.0, 7.0]);
    assert_eq!(folder.table("episodes").floats("part"), [0.0, 0.0, 1.0, 0.0, 2.0]);
}

#[test]
fn the_joint_covariance_is_one_and_agrees_with_the_intervals() {
    let folder = Folder::with_model();
    folder.run(&troubled().picked(2 * EACH..3 * EACH), "--set output.covariance=true");
    let last = folder.table("episodes").0["covariance"].as_list::<i32>().value(EPISODES - 1);
    let covariance = nalgebra::DMatrix::from_row_slice(8, 8, last.as_primitive::<Float64Type>().values());
    assert_eq!(covariance, covariance.transpose());
    for (place, channel) in CHANNELS.iter().enumerate() {
        let [low, high] = ["bias_lo", "bias_hi"].map(|end| folder.posteriors(channel).floats(end)[EPISODES - 1]);
        let ratio = (high - low) / (2.0 * 1.645 * covariance[(place, place)].sqrt());
        assert!((0.7..1.3).contains(&ratio), "{channel}: {ratio}");
    }
    assert!(covariance.cholesky().is_some());
}
