//! Sentinels, ranges, counters, angles, and times when the machine is off.

use serde_json::json;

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
    let spotted = folder.train(&reference, "--method linear")["spotted"].clone();
    assert_eq!(spotted[0]["setting"], "input.columns.upper.angle=360");
    let settings = ["upper", "middle", "lower"].map(|name| format!("--set input.columns.{name}.angle=360")).join(" ");
    assert_eq!(folder.train(&reference, &format!("--method linear {settings}"))["spotted"], json!([]));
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
    let report = folder.train(&resting(Log::reference()), &format!("--set {setting}"));
    assert!((report["channels"][0]["mean"].as_f64().unwrap() - 50.0).abs() < 0.1);
    let summary = folder.run(&resting(Log::healthy(2, 4, 633)), "");
    assert_eq!(
        json!([summary["rows_out"], summary["rows_changed"], summary["alarms_raised"]]),
        json!([8 * ROWS, 0, 0])
    );
}
