//! What `train` makes of channels that are special, by declaration or by their data.

use crate::support::*;

#[test]
fn train_names_the_channels_that_it_cannot_vouch_for() {
    let odd = |log: Log| {
        let (mut random, rows) = (seeded(50), log.len());
        let copy = log.column("heat").iter().map(|value| 1.8 * value + 32.0).collect();
        let rare = (0..rows).map(|row| if row < 40 { row as f64 } else { f64::NAN }).collect();
        log.with("level", vec![4.0; rows])
            .with("heat_f", copy)
            .with("hiss", (0..rows).map(|_| normal(&mut random)).collect())
            .with("rare", rare)
    };
    let folder = Folder::new();
    let report = folder.train(&odd(Log::reference()), "");
    let caveats: Vec<&str> =
        report["channels"].as_array().unwrap().iter().map(|channel| channel["caveat"].as_str().unwrap_or("")).collect();
    assert_eq!(caveats[..4], [""; 4]);
    for (caveat, words) in
        caveats[4..].iter().zip(["constant", "a copy of heat", "related to nothing", "too little data"])
    {
        assert!(caveat.starts_with(words), "{caveat}");
    }
    let log = odd(Log::healthy(1, 10, 51)).biased("level", 300..1200, 2.0);
    folder.run(&log, "");
    assert_eq!(bits(&folder.corrected("level")), bits(log.column("level")));
    assert_eq!(folder.posteriors("level").texts("verdict"), ["unknown"; 10]);
    assert_eq!(folder.table("alarms").len(), 0);
}

#[test]
fn a_tiny_reference_gives_a_model_that_changes_nothing() {
    let (folder, log) = (Folder::new(), Log::healthy(1, 3, 52).biased("flow", 100..300, 3.0));
    for rows in [1, 2, 30, 200] {
        let report = folder.train(&Log::reference().picked(0..rows), "");
        assert!(report["channels"][1]["caveat"].as_str().unwrap().starts_with("too little data"), "{rows}");
        assert_eq!(folder.run(&log, "")["rows_changed"], 0);
        assert!(folder.table("posteriors").floats("bias_lo").iter().all(|end| end.is_finite()));
    }
}

#[test]
fn a_reference_too_small_to_validate_only_monitors() {
    let (folder, log) = (Folder::new(), Log::healthy(1, 8, 53).biased("flow", 2 * ROWS..8 * ROWS, 3.0));
    for (episodes, mode) in [(10, "monitor"), (11, "correct")] {
        let report = folder.train(&Log::reference().picked(0..episodes * ROWS), "--method linear");
        assert_eq!(report["channels"][1]["mode"], mode);
        assert_eq!(folder.run(&log, "")["rows_changed"] == 0, mode == "monitor");
        assert!((folder.posteriors("flow").floats("bias")[7] - 3.0).abs() < 0.5);
    }
}

#[test]
fn an_anchor_corrects_a_channel_that_validation_only_monitors() {
    let (folder, truth) = (Folder::new(), Log::healthy(1, 8, 53));
    let log = truth.clone().biased("flow", 2 * ROWS..8 * ROWS, 3.0);
    folder.train(&Log::reference().picked(0..10 * ROWS), "--method linear");
    folder.write(
        "anchors.csv",
        format!("device,channel,time,kind,offset\nunit-000,flow,{},measured,3", log.time(4 * ROWS)),
    );
    for hindsight in ["", "--hindsight"] {
        folder.run(&log, &format!("--anchors anchors.csv {hindsight}"));
        let error = rms(&folder.corrected("flow")[4 * ROWS..], &truth.column("flow")[4 * ROWS..]);
        assert!(error < 0.1, "{hindsight}: {error}");
        assert_eq!(
            folder.run(&log, &format!("--anchors anchors.csv --set correction.mode=monitor {hindsight}"))["rows_changed"],
            0
        );
    }
}

#[test]
fn rows_can_end_the_anchored_correction_of_a_monitored_channel_and_cannot_enlarge_it() {
    let (folder, truth) = (Folder::new(), Log::healthy(1, 12, 53));
    folder.train(&Log::reference().picked(0..10 * ROWS), "--method linear");
    folder
        .write("anchors.csv", format!("device,channel,time,kind,offset\nunit-000,flow,{},measured,1.5", truth.time(0)));
    let log = truth.clone().biased("flow", 0..4 * ROWS, 1.5);
    folder.run(&log, "--anchors anchors.csv");
    assert!(rms(&folder.corrected("flow")[7 * ROWS..], &truth.column("flow")[7 * ROWS..]) < 0.1);

    let log = log.biased("flow", 4 * ROWS..12 * ROWS, 4.0);
    folder.run(&log.picked(0..8 * ROWS), "--anchors anchors.csv --save-model model");
    let later = log.picked(8 * ROWS..12 * ROWS);
    folder.run(&later, "--anchors anchors.csv");
    assert!((rms(&folder.corrected("flow"), later.column("flow")) - 1.5).abs() < 0.1);
}

#[test]
fn a_channel_that_wanders_by_itself_is_left_alone() {
    let with_season = |log: Log, from: f64| {
        let mut random = seeded(53);
        let season =
            (0..log.len()).map(|row| from + 0.25 * log.episodes[row] as f64 + 0.2 * normal(&mut random)).collect();
        log.with("season", season)
    };
    let (folder, log) = (Folder::new(), with_season(Log::healthy(1, 40, 54), 15.0));
    folder.train(&with_season(Log::healthy(2, 60, 55), 0.0), "");
    folder.run(&log, "");
    assert_eq!(bits(&folder.corrected("season")), bits(log.column("season")));
    assert_eq!(folder.table("alarms").only("kind", "drift").len(), 0);
}

#[test]
fn an_offset_only_channel_keeps_a_gain_of_one() {
    let folder = Folder::new();
    folder.train(&Log::reference(), "--offset-only heat");
    folder.run(&Log::healthy(1, 10, 56).biased("heat", 3 * ROWS..10 * ROWS, 1.5), "");
    assert!(folder.table("corrections").floats("gain").iter().all(|&gain| gain == 1.0));
    assert_eq!(["gain_lo", "gain_hi"].map(|end| folder.posteriors("heat").floats(end)), [[1.0; 10]; 2]);
    assert!((folder.posteriors("heat").floats("offset")[9] - 1.5).abs() < 0.1);
}

#[test]
fn redundant_sensors_vouch_for_one_another() {
    // Each episode has a level of its own that nothing else explains.
    let triplets = |devices: usize, seed: u64| {
        let mut level = 0.0;
        Log::from_rows(&["a", "b", "c", "load"], devices, 12, seed, |_, row, random| {
            level = if row == 0 { normal(random) } else { level + 0.02 * normal(random) };
            vec![
                level + 0.02 * normal(random),
                level + 0.02 * normal(random),
                level + 0.02 * normal(random),
                normal(random),
            ]
        })
    };
    let (folder, truth) = (Folder::new(), triplets(1, 57));
    folder.train(&triplets(2, 58), "--redundant a,b,c");
    folder.run(&truth.clone().biased("b", 4 * ROWS..12 * ROWS, 0.2), "");
    assert!((folder.posteriors("b").floats("bias")[11] - 0.2).abs() < 0.03);
    assert_eq!(["a", "c"].map(|name| bits(&folder.corrected(name))), ["a", "c"].map(|name| bits(truth.column(name))));
}

/// An oven whose PI controller sets `load` to hold the reading at a set point. The sensor's bias
/// acts inside the loop, from the fifth episode on.
fn oven(devices: usize, seed: u64, set_points: f64, bias: f64) -> Log {
    let (mut heat, mut integral, mut set_point) = (0.0, 0.0, 0.0);
    Log::from_rows(&["heat", "load", "set_point"], devices, 15, seed, |episode, row, random| {
        let bias = if episode >= 5 { bias } else { 0.0 };
        if row == 0 {
            set_point = 100.0 + set_points * normal(random);
            (heat, integral) = (set_point - bias, 0.5 * (set_point - bias));
        }
        let reading = heat + bias + 0.1 * normal(random);
        integral += 0.1 * (set_point - reading);
        let load = integral + 0.5 * (set_point - reading);
        heat += 0.2 * load - 0.1 * heat + 0.05 * normal(random);
        vec![reading, load, set_point]
    })
}

#[test]
fn a_bias_inside_a_control_loop_shows_in_the_action() {
    let folder = Folder::new();
    folder.train(&oven(6, 60, 2.0, 0.0), "--regulated heat --actions set_point");
    folder.run(&oven(1, 61, 2.0, 3.0), "");
    let biases = folder.posteriors("heat").floats("bias");
    assert!(biases[4].abs() < 0.1 && (biases[14] - 3.0).abs() < 0.3, "{biases:?}");
}

#[test]
fn a_bias_inside_an_undeclared_loop_is_not_corrected_in_its_neighbour() {
    let (folder, log) = (Folder::new(), oven(1, 61, 2.0, 3.0));
    write_parquet(&folder.path("reference.parquet"), &oven(6, 60, 2.0, 0.0).batch());
    let report = folder.undrift("train reference.parquet --model model --actions set_point --json").ok().json();
    assert_eq!(channel_in(&report, "heat")["follows"], "set_point");
    folder.run(&log, "");
    assert_eq!(bits(&folder.corrected("load")), bits(log.column("load")));
    assert_eq!(folder.table("alarms").only("kind", "drift").only("channel", "load").len(), 0);
    assert_eq!(folder.posteriors("load").texts("verdict")[14], "suspect");
}

#[test]
fn a_regulated_reading_does_not_vouch_for_itself() {
    let folder = Folder::new();
    // Without the action, nothing but the reading's own level and its set point is left.
    let blind = |log: Log| {
        let (rows, mut random) = (0..log.len(), seeded(62));
        log.edited("load", rows, |_, _| normal(&mut random))
    };
    for set_points in [0.0, 2.0] {
        folder.train(&blind(oven(6, 63, set_points, 0.0)), "--regulated heat --actions set_point");
        folder.run(&blind(oven(1, 64, set_points, 3.0)), "");
        assert_eq!(folder.posteriors("heat").texts("verdict"), ["unknown"; 15], "{set_points}");
    }
}

#[test]
fn a_sentinel_in_the_reference_does_not_inflate_sigma() {
    let sigma = |reference: &Log| Folder::new().train(reference, "")["channels"][1]["sigma"].as_f64().unwrap();
    assert!(
        (sigma(&Log::reference().edited("flow", 700..702, |_, _| -9999.0)) - sigma(&Log::reference())).abs() < 1e-3
    );
}
