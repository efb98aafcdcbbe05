//! What devices learn from one another.

use undrift::{Corrector, Model};

use crate::support::wandering::{Wandering, coverage, mean};
use crate::support::{CHANNELS, Folder, Log, ROWS, bits, rms};

#[test]
fn with_anchors_the_sets_cover_the_truth_and_recover_when_the_drift_doubles() {
    let fleet = Wandering::new(50, 64, 5, |episode| if episode < 40 { 1.0 } else { 2.0 });
    let sets = fleet.sets(&Folder::with_model(), "--anchors anchors.csv");
    let over = |episodes: std::ops::Range<usize>| sets.iter().filter(move |set| episodes.contains(&set.episode));
    assert!(sets.len() >= 50 * 61);
    for episodes in [6..40, 44..64] {
        let (joint, single) =
            (coverage(over(episodes.clone())), mean(over(episodes.clone()), |set| set.intervals_hold));
        assert!((0.88..0.93).contains(&joint) && (0.88..0.93).contains(&single), "{episodes:?}: {joint}, {single}");
    }
    assert!(coverage(over(40..41)) < 0.5);
    assert!(mean(over(10..40), |set| set.size) < 0.6 * fleet.size_without_forecast());
}

#[test]
fn the_var_beats_the_per_channel_ar_on_correlated_drift() {
    let (folder, fleet) = (Folder::with_model(), Wandering::new(20, 30, 6, |_| 1.0));
    let [var, factor, ar] = ["var", "factor", "ar"].map(|form| {
        let sets = fleet.sets(&folder, &format!("--set fleet.forecaster={form}"));
        (mean(&sets, |set| set.log_likelihood), fleet.early_error(&folder))
    });
    assert!(var.0 > ar.0 + 0.5 && factor.0 > ar.0 + 0.5 && var.1 < ar.1, "{var:?} {factor:?} {ar:?}");
}

#[test]
fn every_setting_of_the_forecast_gives_the_same_tables_at_any_number_of_workers() {
    let (folder, fleet) = (Folder::with_model(), Wandering::new(9, 12, 7, |_| 1.0));
    let log = fleet
        .observed
        .clone()
        .with("make", (0..fleet.observed.len()).map(|row| (row / ROWS / 12 % 2) as f64).collect());
    folder.write("anchors.csv", fleet.anchors().lines().step_by(7).collect::<Vec<_>>().join("\n"));
    let mut seen = Vec::new();
    for flags in [
        "",
        "--set fleet.window=10",
        "--set fleet.order=2",
        "--set fleet.truncate=true --set fleet.coverage=0.5",
        "--cohort make",
        "--hindsight",
    ] {
        let [one, two, three] = [1, 2, 3].map(|workers| {
            folder
                .run(&log, &format!("--anchors anchors.csv --set correction.mode=correct --workers {workers} {flags}"));
            ["corrected", "corrections", "posteriors", "episodes", "alarms"].map(|name| folder.table(name))
        });
        assert!(one == two && one == three, "{flags}");
        let error = rms(&one[0].floats("flow"), fleet.healthy.column("flow"));
        assert!(error < 0.15, "{flags}: {error}");
        assert!(!seen.contains(&one[0].floats("flow")), "{flags} changed nothing");
        seen.push(one[0].floats("flow"));
    }
}

#[test]
fn a_frozen_prior_leaves_each_device_to_itself_and_its_sets_unbounded() {
    let (folder, fleet) = (Folder::with_model(), Wandering::new(4, 10, 8, |_| 1.0));
    let summary = folder.run(&fleet.observed, "--set fleet.learn=false");
    let together = folder.corrected("flow");
    assert!(summary["conformal_coverage"].is_null());
    assert!(folder.table("episodes").floats("conformal_radius").iter().all(|radius| *radius == f64::INFINITY));
    assert!(folder.table("episodes").texts("in_conformal_set").iter().all(String::is_empty));
    folder.run(&fleet.observed.picked(0..10 * ROWS), "--set fleet.learn=false");
    assert_eq!(bits(&folder.corrected("flow")), bits(&together[..10 * ROWS]));
}

/// Devices of make 1 arrive one after another with `flow` 1.5 too high; those of make 0 are healthy.
fn arrivals() -> Log {
    let mut log = Log::healthy(60, 3, 9);
    let device = |row: usize| row / ROWS / 3;
    (0..log.len()).for_each(|row| log.milliseconds[row] += device(row) as i64 * 4_000_000);
    let makes = (0..log.len()).map(|row| (device(row) % 2) as f64).collect();
    let rows = 0..log.len();
    log.edited("flow", rows, |row, value| value + 1.5 * (device(row) % 2) as f64).with("make", makes)
}

#[test]
fn a_new_device_starts_from_its_cohort() {
    let folder = Folder::with_model();
    let first_forecasts = |flags: &str| {
        folder.run(&arrivals(), flags);
        let forecasts = folder.posteriors("flow").floats("forecast_bias");
        (forecasts[58 * 3], forecasts[59 * 3])
    };
    let ((healthy, off), (alike, too)) = (first_forecasts("--cohort make"), first_forecasts(""));
    assert!(healthy < 0.25 && off > 1.1 && (alike - too).abs() < 0.15, "{healthy} {off} {alike} {too}");
    assert_eq!(first_forecasts("--set fleet.learn=false"), (0.0, 0.0));
    folder.run_on("field.parquet", "--cohort mkae").refused(2, &["--cohort", "`make`"]);
}

#[test]
fn a_saved_model_starts_a_run_and_the_library_warm() {
    let (folder, log) = (Folder::with_model(), Log::healthy(8, 12, 10).biased("heat", 3 * ROWS..12 * ROWS, 1.5));
    let part = |episodes: std::ops::Range<i64>| {
        log.picked((0..log.len()).filter(|&row| episodes.contains(&log.episodes[row])))
    };
    folder.run(&part(0..8), "--save-model warm");
    folder.run(&part(8..12), "--set fleet.learn=false");
    assert_eq!(folder.corrected("heat")[0], log.column("heat")[8 * ROWS]);

    std::fs::rename(folder.path("warm"), folder.path("model")).unwrap();
    folder.run(&part(8..12), "--set fleet.learn=false");
    let corrected = folder.corrected("heat");
    assert!((log.column("heat")[8 * ROWS] - corrected[0] - 1.5).abs() < 0.3);
    assert!(folder.table("episodes").floats("conformal_radius").iter().all(|radius| radius.is_finite()));
    let mut corrector = Corrector::new(&Model::load(folder.path("model")).unwrap()).for_device("unit-000", "");
    let pushed = (8 * ROWS..9 * ROWS)
        .map(|row| corrector.push(log.milliseconds[row] as f64 / 1000.0, &log.row(row)).unwrap().values[2]);
    assert_eq!(bits(&pushed.collect::<Vec<_>>()), bits(&corrected[..ROWS]));

    // Rows from before the saved run's end do not start from their own future.
    folder.run(&part(0..2), "");
    assert_eq!(folder.table("corrections").len(), 0);
    folder.run_on("field.parquet", "--save-model field.parquet").refused(2, &["--save-model", "overwritten"]);
}

#[test]
fn a_supplied_forecast_is_used_from_the_first_row_and_overruled_when_wrong() {
    let (folder, healthy) = (Folder::with_model(), Log::healthy(2, 4, 11));
    let log = healthy.clone().biased("flow", 2 * ROWS..3 * ROWS, 1.2);
    let rows =
        ["unit-000,2,flow,1.2,0.05", "unit-001,1,heat,2.0,0.05", "unit-001,2,heat,1.0,-1", "unit-009,1,flow,1.0,0.1"];
    folder.write("forecasts.csv", "device,episode,channel,bias,bias_sd\n".to_owned() + &rows.join("\n"));
    let facts = &folder.run(&log, "--forecasts forecasts.csv")["facts"];
    assert_eq!([&facts["forecasts_used"], &facts["forecasts_unmatched"], &facts["forecasts_rejected"]], [2, 1, 1]);
    assert!((folder.corrected("flow")[2 * ROWS] - healthy.column("flow")[2 * ROWS]).abs() < 0.2);
    assert!(folder.posteriors("heat").floats("forecast_bias")[5] > 1.5);
    assert_eq!(bits(&folder.corrected("heat")[5 * ROWS + 40..]), bits(&healthy.column("heat")[5 * ROWS + 40..]));
    assert_eq!(folder.table("rejected").floats("position"), [4.0]);
}

#[test]
fn a_long_stop_widens_the_forecast() {
    let (folder, fleet) = (Folder::with_model(), Wandering::new(1, 14, 12, |_| 1.0));
    let mut stopped = fleet.observed.clone();
    stopped.milliseconds[13 * ROWS..].iter_mut().for_each(|time| *time += 30 * 1_200_000);
    let [even, uneven] = [&fleet.observed, &stopped].map(|log| {
        folder.run(log, "");
        folder.posteriors("flow").floats("forecast_hi")[13] - folder.posteriors("flow").floats("forecast_lo")[13]
    });
    assert!(uneven > 1.3 * even, "{even} {uneven}");
}

#[test]
fn a_shift_of_the_fleet_is_one_alarm_and_teaches_nothing() {
    let (folder, healthy) = (Folder::with_model(), Log::healthy(40, 14, 13));
    let shifted = |row: usize| row / ROWS / 14 < 30 && (5..10).contains(&(row / ROWS % 14));
    let log =
        healthy.clone().edited("flow", 0..healthy.len(), |row, value| value + if shifted(row) { 2.0 } else { 0.0 });
    folder.run(&log, "");
    let alarms = folder.table("alarms");
    let shift = alarms.only("kind", "fleet_shift");
    assert_eq!(
        (shift.texts("state"), shift.texts("channel")),
        (vec!["raised".to_owned(), "cleared".to_owned()], vec!["flow".to_owned(); 2])
    );
    assert_eq!(shift.texts("id")[0], shift.texts("id")[1]);
    let own = alarms.only("kind", "drift");
    assert!(
        own.only("state", "raised").len() < 15
            && own.only("state", "raised").len() == own.only("state", "cleared").len()
    );
    assert!(folder.posteriors("flow").only("episode", "7").only("alarm", "true").len() == 30);
    // Had those episodes been learned from, the healthy devices' sets would have moved.
    let radii = folder.table("episodes").only("device", "unit-039").floats("conformal_radius");
    assert!(radii[7] == radii[9] && radii[4] != radii[3], "{radii:?}");

    folder.run(&log, "--set fleet.learn=false");
    assert_eq!(folder.table("alarms").only("state", "raised").only("kind", "drift").len(), 30);
}

#[test]
fn a_creeping_sensor_is_due_before_it_passes_its_tolerance() {
    let (folder, healthy) = (Folder::with_model(), Log::healthy(1, 45, 14));
    let log = healthy.clone().edited("flow", 0..healthy.len(), |row, value| value + 0.04 * (row / ROWS) as f64);
    folder.run(&log, "--set channels.flow.tolerance=1.4");
    let raised = folder.table("alarms").only("state", "raised");
    assert_eq!(raised.texts("kind"), ["due", "drift"]);
    let due = arrow::compute::cast(&raised.0["due"], &arrow::datatypes::DataType::Int64).unwrap();
    let due = arrow::array::AsArray::as_primitive::<arrow::datatypes::Int64Type>(&due).value(0);
    let (episode, warned) = ((due - log.milliseconds[0]) / 1_200_000, raised.floats("episode")[0]);
    assert!((28..=42).contains(&episode) && warned < 28.0, "due in episode {episode}, said in {warned}");
}

#[test]
fn a_missed_forecast_is_an_alarm_only_if_asked_for() {
    let (folder, log) = (Folder::with_model(), Log::healthy(8, 14, 15).biased(CHANNELS[1], 10 * ROWS..14 * ROWS, 2.0));
    let missed = |flags: &str| {
        folder.run(&log, flags);
        folder.table("alarms").only("kind", "forecast_miss").only("state", "raised").floats("episode")
    };
    assert_eq!((missed(""), missed("--set alarms.forecast_miss=true")), (vec![], vec![10.0]));
    assert_eq!(folder.table("episodes").texts("in_conformal_set")[9..11], ["true", "false"]);
}
