//! Sentinels, ranges, counters, angles, and times when the machine is off.

use serde_json::json;
use undrift::{Corrector, Model};

use crate::support::*;

#[test]
fn a_sentinel_is_spotted_never_learned_and_never_corrected() {
    let (folder, reference) = (Folder::new(), Log::reference());
    let (all, holed) =
        (0..reference.len(), |mark: f64| move |row: usize, value: f64| if row % 50 < 4 { mark } else { value });
    let clean = folder.train(&reference.clone().edited("flow", all.clone(), holed(f64::NAN)), "");
    let counted = reference
        .edited("flow", all.clone(), holed(-200.0))
        .with("hours", all.clone().map(|row| row as f64 / 7.0).collect());
    let report = folder.train(&counted.with("logger_id", vec![7.0; all.len()]), "");
    assert_eq!(report["channels"], clean["channels"]);
    let settings = Vec::from_iter(
        report["spotted"].as_array().unwrap().iter().map(|finding| finding["setting"].as_str().unwrap()),
    );
    assert_eq!(
        settings,
        ["input.columns.flow.missing=[-200]", "input.columns.hours.ignore=true", "input.columns.logger_id.ignore=true"]
    );
    let field = Log::drifting(1, 4, 630);
    folder.run(&field.clone().edited("flow", 0..field.len(), holed(f64::NAN)), "");
    let expected = folder.corrected("flow");
    let field = field.edited("flow", 0..4 * ROWS, holed(-200.0));
    folder.run(&field, "");
    assert_eq!(
        folder.corrected("flow"),
        Vec::from_iter(expected.iter().map(|value| if value.is_nan() { -200.0 } else { *value }))
    );
    for setting in [settings[0], "input.missing=-200", "input.columns.flow.min=0"] {
        folder.run(&field, &format!("--set {setting}"));
        assert_eq!(bits(&folder.corrected("flow")), bits(&expected));
        assert_eq!(folder.table("corrected").texts("non_finite")[0], "flow=-200");
    }
}

fn vanes(devices: usize, episodes: usize, seed: u64) -> Log {
    let mut wind = 0.0;
    Log::from_rows(&["upper", "middle", "lower", "load"], devices, episodes, seed, |_, row, random| {
        wind = if row == 0 { 120.0 * normal(random) } else { wind + 6.0 * normal(random) };
        [0.0, 5.0, 10.0]
            .map(|veer| (wind + veer + normal(random)).rem_euclid(360.0))
            .into_iter()
            .chain([normal(random)])
            .collect()
    })
}

#[test]
fn an_angle_is_corrected_by_an_offset_on_the_circle() {
    let (folder, reference, truth) = (Folder::new(), vanes(8, 12, 631), vanes(1, 12, 632));
    let with_turn = |turn: u32| {
        let settings = ["upper", "middle", "lower"].map(|name| format!("--set input.columns.{name}.angle={turn}"));
        folder.train(&reference, &format!("--method linear {}", settings.join(" ")))
    };
    let (denied, declared) = (with_turn(0), with_turn(360));
    let spotted = folder.train(&reference, "--method linear");
    assert_eq!(spotted["spotted"][0]["setting"], "input.columns.upper.angle=360");
    assert_eq!([&declared["spotted"], &denied["spotted"]], [&json!([]); 2]);
    assert_eq!(spotted["channels"], declared["channels"]);
    assert_ne!(spotted["channels"], denied["channels"]);
    assert_eq!(folder.run(&truth, "")["rows_changed"], 0);
    for name in ["upper", "lower"] {
        folder.run(&truth.clone().edited(name, 2 * ROWS..truth.len(), |_, value| (value + 70.0) % 360.0), "");
        let corrected = folder.corrected(name);
        let errors = corrected
            .iter()
            .zip(truth.column(name))
            .map(|(value, truth)| (value - truth + 180.0).rem_euclid(360.0) - 180.0);
        let errors = Vec::from_iter(errors.skip(3 * ROWS));
        assert!(rms(&errors, &vec![0.0; errors.len()]) < 2.0, "{name}: {}", rms(&errors, &vec![0.0; errors.len()]));
        assert!(corrected.iter().all(|value| (0.0..360.0).contains(value)));
        assert!(folder.posteriors(name).floats("gain").iter().all(|gain| (gain - 1.0).abs() < 1e-6));
    }
}

#[test]
fn nothing_is_learned_while_the_machine_is_off() {
    let (folder, is_off) = (Folder::new(), |row: usize| row % ROWS >= 90);
    let resting = |log: Log| {
        CHANNELS.iter().fold(log, |log, name| {
            log.clone().edited(name, 0..log.len(), |row, value| if is_off(row) { 0.0 } else { value })
        })
    };
    let setting = folder.train(&resting(Log::reference()), "--method linear")["spotted"][0]["setting"]
        .as_str()
        .unwrap()
        .to_owned();
    assert!(setting.starts_with("input.columns.speed.off_below=2"), "{setting}");
    let field = resting(Log::healthy(2, 4, 633));
    for flags in [format!("--set {setting}"), String::new()] {
        let report = folder.train(&resting(Log::reference()), &flags);
        assert!((report["channels"][0]["mean"].as_f64().unwrap() - 50.0).abs() < 0.1, "{flags}");
        let summary = folder.run(&field, "");
        assert_eq!(
            json!([summary["rows_out"], summary["rows_changed"], summary["alarms_raised"]]),
            json!([8 * ROWS, 0, 0])
        );
    }
    let mut corrector = Corrector::new(&Model::load(folder.path("model")).unwrap());
    (0..4 * ROWS).for_each(|row| _ = corrector.push(row as f64, &field.row(row)).unwrap());
    assert_eq!(corrector.take_alarms(), []);
    let denied = folder.train(&resting(Log::reference()), "--method linear --set input.columns.speed.off_below=0");
    assert!((denied["channels"][0]["mean"].as_f64().unwrap() - 37.5).abs() < 0.1);
}

/// A valve that is often shut, with three meters after it, and two channels that go on regardless.
fn valved(devices: usize, episodes: usize, seed: u64) -> Log {
    let (mut demand, mut air) = (0.0, 0.0);
    Log::from_rows(&["flow", "drop", "noise", "air", "wall", "load"], devices, episodes, seed, |_, _, random| {
        demand += 0.1 * (0.4 - demand) + 0.4 * normal(random);
        air += -0.1 * air + 0.4 * normal(random);
        let open = f64::max(demand, 0.0);
        let meters = [1.0, 2.0, 3.0].map(|scale| scale * open * (1.0 + 0.02 * normal(random)));
        meters.into_iter().chain([air + 0.05 * normal(random), air + 0.05 * normal(random), open]).collect()
    })
}

#[test]
fn a_resting_value_is_learned_from_and_stays_and_nothing_becomes_negative() {
    let (folder, reference, truth) = (Folder::new(), valved(8, 12, 634), valved(1, 12, 635));
    let report = folder.train(&reference, "--method linear");
    let mean = reference.column("flow").iter().sum::<f64>() / reference.len() as f64;
    assert!((report["channels"][0]["mean"].as_f64().unwrap() - mean).abs() < 0.01);
    assert_eq!(json!([report["domains"][0]["kept"], report["domains"][0]["never_negative"]]), json!([[0.0], true]));
    let later = 4 * ROWS..truth.len();
    // One meter errs only while there is flow. The other errs at rest too, where its noise would take it below zero.
    let scaled = truth.clone().edited("flow", 2 * ROWS..truth.len(), |_, value| 1.6 * value);
    let raised =
        truth.clone().edited("flow", 2 * ROWS..truth.len(), |row, value| value + 1.0 + 0.05 * (row as f64).sin());
    for field in [scaled, raised] {
        folder.run(&field, "");
        let corrected = folder.corrected("flow");
        assert!(rms(&corrected[later.clone()], &truth.column("flow")[later.clone()]) < 0.08);
        assert!(corrected.iter().all(|&value| value >= 0.0));
        assert!(corrected.iter().zip(field.column("flow")).all(|(&value, &read)| read != 0.0 || value == 0.0));
    }
}

#[test]
fn a_sentinel_that_the_reference_never_showed_is_no_evidence_and_stays() {
    let (folder, field) = (Folder::with_model(), Log::drifting(1, 6, 636));
    let holed =
        |mark: f64| field.clone().edited("flow", 0..field.len(), |row, value| if row % 50 > 44 { mark } else { value });
    folder.run(&holed(f64::NAN), "");
    let expected = folder.corrected("flow");
    assert!((field.column("flow")[5 * ROWS] - expected[5 * ROWS] - 1.5).abs() < 0.1);
    for mark in [-9999.0, 0.0, 65_535.0] {
        let expected = Vec::from_iter(expected.iter().map(|&value| if value.is_nan() { mark } else { value }));
        folder.run(&holed(mark), "");
        assert_eq!(folder.corrected("flow"), expected, "{mark}");
    }
    // No list knows this one, but no calibration explains it.
    let odd = field.clone().edited("flow", 5 * ROWS..5 * ROWS + 1, |_, _| -7654.0);
    folder.run(&odd, "");
    assert_eq!(folder.corrected("flow")[5 * ROWS], -7654.0);
}

#[test]
fn drop_outs_to_a_zero_that_is_not_far_off_are_no_drift() {
    let lowered = |log: Log| log.clone().edited("flow", 0..log.len(), |_, value| (value - 7.0).max(0.1));
    let folder = Folder::new();
    let report = folder.train(&lowered(Log::reference()), "--method linear");
    assert!(report["domains"][1]["plausible_min"].as_f64().unwrap() < 0.0);
    let field = lowered(Log::healthy(1, 12, 638));
    let summary =
        folder.run(&field.edited("flow", 0..12 * ROWS, |row, value| if row % 40 < 5 { 0.0 } else { value }), "");
    assert_eq!(json!([summary["rows_changed"], summary["alarms_raised"]]), json!([0, 0]));
}

#[test]
fn a_counter_that_resets_is_no_channel_unless_it_is_named() {
    let counted = |log: Log| {
        let today = (0..log.len()).map(|row| (row % 40) as f64 * (1.0 + (row / 40 % 3) as f64));
        log.clone().with("today", today.collect())
    };
    let (folder, reference) = (Folder::new(), counted(Log::reference()));
    let field = counted(Log::healthy(1, 4, 637)).edited("today", 0..4 * ROWS, |_, value| 3.0 * value);
    let report = folder.train(&reference, "--method linear");
    assert_eq!(json!([report["spotted"][0]["column"], report["spotted"][0]["kind"]]), json!(["today", "counter"]));
    assert_eq!(folder.run(&field, "")["rows_changed"], 0);
    assert_eq!(folder.posteriors("today").len(), 0);
    folder.train(&reference, "--method linear --channels flow,heat,today");
    folder.run(&field, "");
    assert_eq!(folder.posteriors("today").len(), 4);
}
