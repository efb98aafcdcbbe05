//! The estimator follows each kind of drift, and is not fooled by each kind of mess.

use rand::RngExt;

use crate::support::*;

const EPISODES: usize = 20;
const END: usize = EPISODES * ROWS;

fn truth(seed: u64) -> Log {
    Log::healthy(1, EPISODES, seed)
}

#[track_caller]
fn assert_untouched(folder: &Folder, log: &Log, except: &[&str]) {
    for channel in CHANNELS.iter().filter(|channel| !except.contains(channel)) {
        assert_eq!(bits(&folder.corrected(channel)), bits(log.column(channel)), "{channel}");
    }
}

#[test]
fn a_jump_of_gain_and_offset_is_followed_and_a_silent_repair_too() {
    let (folder, truth, wrong) = (Folder::with_model(), truth(10), 4 * ROWS..14 * ROWS);
    let log = truth.clone().edited("flow", wrong.clone(), |_, value| 1.3 * value - 1.5);
    folder.run(&log, "");
    let (flow, posteriors) = (folder.corrected("flow"), folder.posteriors("flow"));
    assert!(rms(&flow[wrong.clone()], &truth.column("flow")[wrong]) < 0.15);
    let [gain, offset] = ["gain", "offset"].map(|name| posteriors.floats(name)[13]);
    assert!((gain - 1.3).abs() < 0.05 && (offset + 1.5).abs() < 0.5, "{gain} {offset}");
    assert!((posteriors.floats("forecast_bias")[13] - 1.5).abs() < 0.3);
    assert_eq!(posteriors.texts("verdict"), [["healthy"; 4].as_slice(), &["drifted"; 10], &["healthy"; 6]].concat());
    assert_eq!(bits(&flow[14 * ROWS + 4..]), bits(&log.column("flow")[14 * ROWS + 4..]));
    assert_untouched(&folder, &log, &["flow"]);
}

#[test]
fn a_jump_in_mid_episode_is_nearly_always_followed_at_once_and_its_repair_too() {
    const EACH: usize = 8 * ROWS;
    let (folder, truth) = (Folder::with_model(), Log::healthy(16, 8, 11));
    let wrong = |device: usize| device * EACH + 3 * ROWS + 25 + 3 * device..device * EACH + 6 * ROWS + 75 - 3 * device;
    for channel in CHANNELS {
        let log = (0..16).fold(truth.clone(), |log, device| log.biased(channel, wrong(device), 2.0));
        folder.run(&log, "");
        let (corrected, mut prompt) = (folder.corrected(channel), 0);
        let error = |rows: std::ops::Range<usize>| rms(&corrected[rows.clone()], &truth.column(channel)[rows]);
        for device in 0..16 {
            let (first, wrong) = (device * EACH, wrong(device));
            prompt += usize::from(error(wrong.start + 20..first + 4 * ROWS) < 0.35);
            prompt += usize::from(error(wrong.end + 20..first + 7 * ROWS) == 0.0);
            // A step that is lost among the machine's own is followed from the next episode.
            assert_eq!(error(first..wrong.start), 0.0);
            assert!(
                error(first + 4 * ROWS + 8..wrong.end) < 0.15 && error(first + 7 * ROWS + 8..first + EACH) < 0.05,
                "{channel} {device}"
            );
        }
        assert!(prompt >= 28, "{channel}: {prompt} of 32");
    }
}

#[test]
fn slow_ageing_is_followed() {
    let (folder, truth) = (Folder::with_model(), Log::healthy(1, 60, 12));
    let log = truth.clone().edited("heat", 0..60 * ROWS, |row, value| value + 0.02 * (row / ROWS) as f64);
    // By default its first few tenths of a sigma are held back, until the other channels have borne it out.
    for (flags, left) in [("--set correction.mode=correct", 0.1), ("", 0.25)] {
        folder.run(&log, flags);
        let share =
            rms(&folder.corrected("heat"), truth.column("heat")) / rms(log.column("heat"), truth.column("heat"));
        assert!(share < left, "{flags}: {share}");
        assert_untouched(&folder, &log, &["heat"]);
    }
}

#[test]
fn intervals_cover_when_all_sensors_move_in_every_episode() {
    let (folder, truth, mut random) = (Folder::with_model(), Log::healthy(12, EPISODES, 13), seeded(0));
    let (mut log, mut drawn) = (truth.clone(), Vec::new());
    for channel in CHANNELS {
        let mean = Log::reference().column(channel).iter().sum::<f64>() / Log::reference().len() as f64;
        let drifts: Vec<(f64, f64)> =
            (0..12 * EPISODES).map(|_| (normal(&mut random), (0.15 * normal(&mut random)).exp())).collect();
        log = log.edited(channel, 0..truth.len(), |row, value| {
            mean + drifts[row / ROWS].1 * (value - mean) + drifts[row / ROWS].0
        });
        drawn.push(drifts);
    }
    for (level, least, most) in [(0.9, 0.85, 0.98), (0.5, 0.42, 0.68)] {
        folder.run(&log, &format!("--set correction.interval={level}"));
        let mut held = [0, 0];
        for (channel, drifts) in CHANNELS.iter().zip(&drawn) {
            // The first episodes are held back, until the fleet has shown that all its sensors drift.
            let shown = |values: &[f64]| {
                Vec::from_iter(values.chunks(EPISODES * ROWS).flat_map(|device| &device[3 * ROWS..]).copied())
            };
            let error = rms(&shown(&folder.corrected(channel)), &shown(truth.column(channel)));
            assert!(error < 0.25, "{channel}: {error}");
            let [bias_lo, bias_hi, gain_lo, gain_hi] =
                ["bias_lo", "bias_hi", "gain_lo", "gain_hi"].map(|name| folder.posteriors(channel).floats(name));
            for (at, (bias, gain)) in drifts.iter().enumerate() {
                held[0] += usize::from((bias_lo[at]..=bias_hi[at]).contains(bias));
                held[1] += usize::from((gain_lo[at]..=gain_hi[at]).contains(gain));
            }
        }
        let coverage = held.map(|count| count as f64 / (12 * EPISODES * CHANNELS.len()) as f64);
        assert!(coverage.iter().all(|share| (least..most).contains(share)), "{level}: {coverage:?}");
    }
}

#[test]
fn the_bias_that_train_calls_detectable_is_detected() {
    let folder = Folder::new();
    let report = folder.train(&Log::reference(), "");
    for (place, channel) in CHANNELS.iter().enumerate() {
        let smallest = report["channels"][place]["detectable_bias"].as_f64().unwrap();
        assert!(smallest < 0.3, "{channel}: {smallest}");
        folder.run(&Log::healthy(1, 30, 14).biased(channel, 5 * ROWS..30 * ROWS, smallest), "");
        let found =
            folder.posteriors(channel).texts("verdict")[15..].iter().filter(|verdict| *verdict == "drifted").count();
        assert!(found >= 10, "{channel}: {found} of 15 at {smallest}");
    }
}

#[test]
fn spikes_and_holes_are_no_evidence_and_stay_in_the_data() {
    let (folder, truth, mut random) = (Folder::with_model(), truth(15), seeded(1));
    let mut mess = |row: usize, value: f64| match random.random_range(0..100) {
        0 => value + 60.0,
        1..10 => f64::NAN,
        _ if row.is_multiple_of(3 * ROWS) => -1e300,
        _ => value,
    };
    let messy = CHANNELS.iter().fold(truth, |log, name| log.edited(name, 0..END, &mut mess));
    folder.run(&messy, "");
    assert_untouched(&folder, &messy, &[]);
    assert_eq!(folder.table("alarms").len(), 0);

    folder.run(&messy.clone().biased("power", 5 * ROWS..END, 1.5), "");
    assert!((folder.posteriors("power").floats("bias")[EPISODES - 1] - 1.5).abs() < 0.1);
    assert_untouched(&folder, &messy, &["power"]);
}

#[test]
fn a_column_absent_for_whole_episodes_is_unknown_and_harms_nothing() {
    let folder = Folder::with_model();
    for absent in ["speed", "load"] {
        let log =
            truth(16).edited(absent, 0..3 * ROWS, |_, _| f64::NAN).edited(absent, 8 * ROWS..14 * ROWS, |_, _| f64::NAN);
        folder.run(&log.clone().biased("heat", 6 * ROWS..END, 1.5), "");
        assert_untouched(&folder, &log, &["heat"]);
        assert!(folder.posteriors("heat").floats("bias")[6..].iter().all(|bias| (bias - 1.5).abs() < 0.3), "{absent}");
        let (verdicts, widths) =
            (folder.posteriors("speed").texts("verdict"), folder.posteriors("speed").floats("bias_hi"));
        assert_eq!(verdicts[19], "healthy");
        assert!(absent == "load" || verdicts[10] == "unknown" && widths[10] > 5.0 * widths[19]);
    }
}

#[test]
fn uneven_sampling_is_not_drift() {
    let (folder, whole, mut random) = (Folder::with_model(), truth(17), seeded(2));
    let thinned = whole.picked((0..END).filter(|_| random.random_bool(0.6)));
    for log in [thinned, whole.picked((0..END).step_by(3))] {
        folder.run(&log, "");
        assert_untouched(&folder, &log, &[]);
        folder.run(&log.clone().biased("flow", log.len() / 2..log.len(), -1.5), "");
        assert!((folder.posteriors("flow").floats("bias")[EPISODES - 1] + 1.5).abs() < 0.15);
    }
}

#[test]
fn one_row_episodes_and_an_endless_one_are_followed() {
    let (folder, truth) = (Folder::with_model(), truth(18));
    let mut endless =
        truth.clone().edited("power", END / 4..END, |row, value| value + 2.0 * (row - END / 4) as f64 / END as f64);
    endless.episodes.fill(0);
    folder.run(&endless, "");
    assert!(
        rms(&folder.corrected("power"), truth.column("power"))
            < 0.25 * rms(endless.column("power"), truth.column("power"))
    );
    assert_eq!(folder.table("alarms").only("kind", "drift").texts("channel"), ["power"]);

    let single = truth.picked((0..END).step_by(ROWS)).biased("flow", 8..EPISODES, 3.0);
    folder.run(&single, "");
    let posteriors = folder.posteriors("flow");
    assert_eq!(posteriors.floats("rows"), [1.0; EPISODES]);
    assert!(posteriors.floats("bias")[7].abs() < 0.05 && (posteriors.floats("bias")[EPISODES - 1] - 3.0).abs() < 0.4);
}

#[test]
fn logs_without_device_or_episode_columns_are_cut_at_gaps() {
    let folder = Folder::new();
    let bare = |log: &Log| log.batch().project(&[2, 3, 4, 5, 6, 7]).unwrap();
    write_parquet(&folder.path("reference.parquet"), &bare(&Log::healthy(1, 60, 19)));
    write_parquet(&folder.path("field.parquet"), &bare(&truth(20).biased("heat", 10 * ROWS..END, 1.5)));
    let report = folder.undrift("train reference.parquet --model model --actions load --json").ok().json();
    assert_eq!((report["gap"].as_f64(), report["episodes_sampled"].as_u64()), (Some(20.0), Some(60)));
    folder.run_on("field.parquet", "").ok();
    assert_eq!(
        folder.table("corrected").floats("episode"),
        (0..END).map(|row| (row / ROWS) as f64).collect::<Vec<_>>()
    );
    assert!((folder.posteriors("heat").floats("bias")[EPISODES - 1] - 1.5).abs() < 0.1);
    folder.run_on("field.parquet", "--set episodes.max_rows=50").ok();
    assert_eq!(folder.table("episodes").floats("rows")[..4], [50.0, 50.0, 20.0, 50.0]);
}

#[test]
fn a_wide_machine_is_split_into_groups_and_still_corrected() {
    let widened = |log: Log, seed: u64| {
        let (mut random, base) = (seeded(seed), log.clone());
        (0..26).fold(log, |log, extra| {
            let values =
                base.column(CHANNELS[extra % 4]).iter().map(|value| value + 0.1 * normal(&mut random)).collect();
            log.with(&format!("extra_{extra}"), values)
        })
    };
    let (folder, truth) = (Folder::new(), widened(truth(21), 1));
    folder.train(&widened(Log::healthy(4, 12, 22), 2), "");
    folder.run(&truth.clone().biased("extra_3", 5 * ROWS..END, 1.5).biased("extra_24", 9 * ROWS..END, -1.5), "");
    for (name, values) in &truth.columns {
        assert!(rms(&folder.corrected(name), values) < 0.1, "{name}");
    }
}

#[test]
fn logging_that_begins_late_or_has_holes_is_not_drift() {
    // This machine starts cold and at rest, so its openings are unlike the rest of an episode.
    let folder = Folder::new();
    folder.undrift("simulate --out . --devices 4 --episodes 12 --rows 200 --drifted 0").ok();
    folder.undrift("train --pipeline pipeline.toml --model model").ok();
    let field = Table::read(&folder.path("field.parquet")).0;
    let keeps: [fn(usize) -> bool; 4] =
        [|row| row >= 20, |row| row >= 120, |row| row == 90, |row| !(50..110).contains(&row)];
    for (case, keep) in keeps.into_iter().enumerate() {
        let mask = (0..field.num_rows()).map(|row| Some(keep(row % 200))).collect();
        write_parquet(&folder.path("cut.parquet"), &arrow::compute::filter_record_batch(&field, &mask).unwrap());
        let summary = folder.run_on("cut.parquet", "").ok().json();
        assert_eq!([&summary["rows_changed"], &summary["alarms_raised"]], [0, 0], "{case}");
    }
}

#[test]
fn a_spike_in_an_episodes_first_rows_is_no_evidence() {
    let folder = Folder::with_model();
    for (place, size) in [(0, 2.5), (1, 2.5), (0, -40.0)] {
        let log =
            truth(23).edited("heat", 0..END, |row, value| value + if row % (2 * ROWS) == place { size } else { 0.0 });
        assert_eq!(folder.run(&log, "")["alarms_raised"], 0, "{place} {size}");
        assert_untouched(&folder, &log, &[]);
    }
}

#[test]
fn a_huge_bias_is_held_back_unless_the_process_cannot_change_and_is_then_followed_at_once() {
    let (folder, truth) = (Folder::with_model(), truth(24));
    for bias in [30.0, -400.0] {
        let log = truth.clone().biased("flow", 5 * ROWS..END, bias);
        assert_eq!(folder.run(&log, "")["rows_changed"], 0, "{bias}");
        assert_eq!(folder.posteriors("flow").texts("verdict")[5..], ["suspect"; EPISODES - 5], "{bias}");
        folder.run(&log, "--set correction.mode=correct");
        assert!(rms(&folder.corrected("flow")[5 * ROWS + 4..], &truth.column("flow")[5 * ROWS + 4..]) < 0.3, "{bias}");
    }
}

#[test]
fn a_dead_sensor_is_not_amplified_and_a_noisy_one_is_not_drift() {
    let (folder, mut random) = (Folder::with_model(), seeded(3));
    let dead = truth(25).edited("power", 5 * ROWS..END, |_, _| 3.0 + 0.01 * normal(&mut random));
    folder.run(&dead, "");
    assert!(rms(&folder.corrected("heat"), dead.column("heat")) < 0.05);
    assert_eq!(folder.posteriors("power").texts("verdict")[6..], ["suspect"; 14]);
    assert_eq!(folder.table("alarms").only("kind", "suspect").texts("state"), ["raised"]);
    assert!(folder.table("corrections").floats("gain").iter().all(|&gain| gain > 0.15));
    assert_eq!(bits(&folder.corrected("power")[7 * ROWS..]), bits(&dead.column("power")[7 * ROWS..]));

    let noisy = truth(25).edited("heat", 5 * ROWS..END, |_, value| value + 0.3 * normal(&mut random));
    folder.run(&noisy, "");
    assert_eq!(folder.table("alarms").only("kind", "drift").len(), 0);
    assert!(rms(&folder.corrected("heat"), noisy.column("heat")) < 0.1);
}

#[test]
fn a_coarse_clock_or_one_in_other_units_does_no_harm() {
    let (folder, log) = (Folder::with_model(), truth(26));
    let clocks: [fn(i64) -> i64; 2] = [|time| time / 60_000 * 60_000, |time| (time - 1_800_000_000_000) * 1000];
    for clock in clocks {
        let log = Log { milliseconds: log.milliseconds.iter().copied().map(clock).collect(), ..log.clone() };
        assert!(folder.run(&log, "")["off_pace_share"].as_f64().unwrap() > 0.9);
        assert_untouched(&folder, &log, &[]);
    }
}

#[test]
fn one_dead_sensor_does_not_clear_the_others_that_have_drifted() {
    let (folder, end) = (Folder::with_model(), 16 * ROWS);
    let biases = [0.8, -0.7, 0.9, -0.6];
    let drifted =
        CHANNELS.iter().zip(biases).fold(Log::healthy(1, 16, 730), |log, (name, bias)| log.biased(name, 0..end, bias));
    folder
        .run(&drifted.edited("power", 12 * ROWS..end, |_, value| 0.08 * value - 4.0), "--set correction.mode=correct");
    for (name, bias) in CHANNELS.iter().zip(biases).take(3) {
        let found = folder.posteriors(name).floats("bias");
        assert!(found[11..].iter().all(|found| (found - bias).abs() < 0.15), "{name}: {found:?}");
    }
}
