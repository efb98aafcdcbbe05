//! Runs on files that are killed, stopped, added to, given a new model and rolled back.

use std::fs;
use std::time::Duration;

use rand::RngExt;

use crate::support::*;

const RUN: &str = "run --input logs --model model";

/// With a row that cannot be used in every thousand, and an anchor.
fn fleet(devices: usize, episodes: usize) -> (Folder, Log) {
    let (folder, log) = (Folder::with_model(), Log::drifting(devices, episodes, 400).in_time_order());
    let spoil =
        |(number, line): (usize, String)| if number % 1000 == 999 { line + "\nshort,line\n" } else { line + "\n" };
    folder.write("logs/a.csv", log.lines().into_iter().enumerate().map(spoil).collect::<String>());
    folder.write(
        "anchors.csv",
        format!(
            "device,channel,time,kind\nunit-000,flow,{},calibrated\nunit-001,,never,calibrated\n",
            log.time(log.len() / 2)
        ),
    );
    (folder, log)
}

fn halves(log: &Log, episode: i64) -> [Log; 2] {
    [true, false].map(|early| log.picked((0..log.len()).filter(|&row| (log.episodes[row] < episode) == early)))
}

#[test]
fn kills_at_any_moment_and_worker_count_change_no_table() {
    let ((folder, _), mut random) = (fleet(24, 30), seeded(1));
    for flags in ["--anchors anchors.csv", "--anchors anchors.csv --hindsight"] {
        let unbroken = folder.undrift(&format!("{RUN} --out whole --overwrite --json {flags}")).ok().json();
        let _ = fs::remove_dir_all(folder.path("out"));
        let mut kills = 0;
        let summary = loop {
            let mut run = folder.start(&format!(
                "{RUN} --out out --set checkpoint.interval=20ms --workers {} {flags}",
                random.random_range(1..4)
            ));
            // The last kill may have come after the last checkpoint.
            run.wait(|run| ["checkpoint", "finished"].iter().any(|name| !run.events(name).is_empty()));
            std::thread::sleep(Duration::from_millis(random.random_range(0..60)));
            if !run.events("finished").is_empty() || kills == 12 {
                drop(run);
                break folder.undrift(&format!("{RUN} --out out --json {flags}")).ok().json();
            }
            kills += 1;
        };
        assert!(kills > 0 && summary["rows_earlier"].as_u64() > Some(0));
        assert!(folder.results("out") == folder.results("whole"), "{flags}");
        for key in [
            "rows_in",
            "rows_out",
            "rows_rejected",
            "rows_changed",
            "episodes",
            "alarms_raised",
            "facts",
            "attention",
            "conformal_coverage",
        ] {
            assert_eq!(summary[key], unbroken[key], "{key} {flags}");
        }
    }
}

#[test]
fn a_signal_commits_all_that_was_read_and_exits_with_0() {
    let (folder, log) = fleet(24, 60);
    for signal in ["TERM", "INT"] {
        let mut run = folder.start(&format!("{RUN} --out out --workers 1 --set checkpoint.interval=5ms"));
        run.commits(1);
        run.signal(signal);
        let summary = run.finish().ok().json();
        assert!(
            summary["stopped"] == true
                && summary["rows_out"] == folder.table("corrected").len()
                && folder.table("corrected").len() < log.len()
        );
        assert_eq!(summary["rows_in"], folder.table("corrected").len() + folder.table("rejected").len());
    }
    folder.undrift(&format!("{RUN} --out out")).ok();
    folder.undrift(&format!("{RUN} --out whole")).ok();
    assert!(folder.results("out") == folder.results("whole"));
}

#[test]
fn only_the_files_that_a_folder_has_gained_are_read() {
    let (folder, log) = (Folder::with_model(), Log::drifting(3, 8, 401));
    let ([early, late], run) = (halves(&log, 5), |flags: &str| {
        folder.undrift(&format!("{RUN} --out out --json --set fleet.learn=false {flags}"))
    });
    folder.write("logs/a.csv", early.lines().join("\n"));
    run("").ok();
    fs::rename(folder.path("logs/a.csv"), folder.path("logs/old.csv")).unwrap();
    folder.write("logs/a.csv", late.lines().join("\n"));
    let summary = run("--workers 3").ok().json();
    assert_eq!((&summary["rows_earlier"], &summary["rows_out"]), (&early.len().into(), &log.len().into()));
    folder.undrift(&format!("{RUN} --out whole --set fleet.learn=false")).ok();
    assert!(folder.results("out") == folder.results("whole"));

    fs::remove_file(folder.path("logs/old.csv")).unwrap();
    assert_eq!(run("").ok().json()["up_to_date"], true);
    folder.write("logs/copy.csv", early.lines().join("\n"));
    assert!(run("").ok().err.contains("not read again: logs/copy.csv"));
    folder.write(
        "logs/copy.csv",
        log.picked((0..log.len()).filter(|&row| log.episodes[row] < 5).chain([5 * ROWS])).lines().join("\n"),
    );
    run("").refused(1, &["copy.csv has grown"]);
    fs::remove_file(folder.path("logs/copy.csv")).unwrap();
    folder.write("logs/b.csv", late.clone().with("colour", vec![1.0; late.len()]).lines().join("\n"));
    run("").refused(1, &["`colour` is new"]);
    folder.undrift("run --input logs/b.csv --model model --out out").refused(1, &["another input", "--overwrite"]);
    folder.write("logs/a.csv", log.lines().join("\n"));
    run("").refused(1, &["a.csv has changed", "--overwrite"]);
    assert!(folder.results("out") == folder.results("whole"));
}

#[test]
fn a_new_model_takes_over_the_devices_history_and_a_checkpoint_rolls_it_back() {
    let (folder, healthy) = (Folder::with_model(), Log::healthy(1, 10, 402));
    let [early, late] = halves(&healthy.clone().biased("flow", 2 * ROWS..10 * ROWS, 1.5), 6);
    write_parquet(&folder.path("logs/a.parquet"), &early.batch());
    folder.undrift(&format!("{RUN} --out out")).ok();
    fs::copy(folder.path("model"), folder.path("old.model")).unwrap();
    write_parquet(&folder.path("logs/b.parquet"), &late.batch());
    folder.train(&Log::healthy(8, 12, 403), "--channels speed,flow,heat");
    folder.undrift(&format!("{RUN} --out out")).refused(1, &["other columns", "speed, flow, heat, power"]);
    folder.train(&Log::healthy(8, 12, 403), "");
    assert!(folder.undrift(&format!("{RUN} --out out")).ok().err.contains("keep their history"));
    // The very first rows under the new model are corrected, and the incident is still the same one.
    let first = 6 * ROWS..6 * ROWS + 3;
    assert!(rms(&folder.corrected("flow")[first.clone()], &healthy.column("flow")[first]) < 0.2);
    assert_eq!(folder.table("alarms").only("kind", "drift").texts("state"), ["raised"]);
    assert_eq!(bits(&folder.corrected("heat")), bits(healthy.column("heat")));

    let back = "run --input logs --model old.model --out back --json --from-checkpoint out/checkpoints";
    folder.undrift(back).refused(2, &["00000001.checkpoint", "00000002.checkpoint"]);
    folder.undrift(&format!("{back}/00000001.checkpoint")).ok();
    assert_eq!(folder.undrift(&format!("{back}/00000001.checkpoint")).ok().json()["up_to_date"], true);
    folder.undrift("run --input logs/a.parquet --model old.model --out whole").ok();
    folder.undrift("run --input logs --model old.model --out whole").ok();
    assert_eq!(
        bits(&folder.results("back")[0].floats("flow")),
        bits(&folder.results("whole")[0].floats("flow")[6 * ROWS..])
    );
}

#[test]
fn damage_to_any_file_of_a_checkpoint_is_named() {
    let (folder, _) = fleet(2, 3);
    folder.undrift(&format!("{RUN} --out out")).ok();
    let files = files_in(&folder.path("out/checkpoints"));
    assert!(files.len() >= 4);
    for path in files.iter().filter(|path| !path.to_string_lossy().contains("model-")) {
        let whole = fs::read(path).unwrap();
        let flipped = |at: usize| [&whole[..at], &[!whole[at]], &whole[at + 1..]].concat();
        for bytes in [flipped(9), flipped(whole.len() / 2), whole[..whole.len() - 1].to_vec(), Vec::new()] {
            fs::write(path, bytes).unwrap();
            folder
                .undrift(&format!("{RUN} --out out"))
                .refused(1, &[path.file_name().unwrap().to_str().unwrap(), "damaged"]);
        }
        fs::remove_file(path).unwrap();
        folder.undrift(&format!("{RUN} --out out")).refused(1, &["checkpoint", "Restore it"]);
        fs::write(path, whole).unwrap();
    }
    assert_eq!(folder.undrift(&format!("{RUN} --out out --json")).ok().json()["up_to_date"], true);
}

#[test]
fn what_a_kill_after_the_last_commit_leaves_is_cleared_by_the_next_start() {
    let (folder, _) = fleet(2, 3);
    folder.undrift(&format!("{RUN} --out out")).ok();
    let (results, checkpoints) = (folder.results("out"), files_in(&folder.path("out/checkpoints")));
    folder.write("out/.staging/0123456789abcdef-merged-1-0.tmp", "spent");
    folder.write("out/checkpoints/devices-0123456789abcdef-9-0.state", "spent");
    for _ in 0..2 {
        assert_eq!(folder.undrift(&format!("{RUN} --out out --json")).ok().json()["up_to_date"], true);
        assert!(!folder.path("out/.staging").exists());
        assert_eq!(files_in(&folder.path("out/checkpoints")), checkpoints);
    }
    assert!(folder.results("out") == results);
}

#[test]
fn a_full_disk_or_a_second_run_leaves_what_was_committed_whole() {
    let (folder, log) = (Folder::with_model(), Log::drifting(6, 40, 404));
    let [early, late] = halves(&log, 2);
    write_parquet(&folder.path("logs/a.parquet"), &early.batch());
    folder.undrift(&format!("{RUN} --out out")).ok();
    let committed = folder.results("out");
    write_parquet(&folder.path("logs/b.parquet"), &late.batch());
    finish(&mut folder.cramped(400, &format!("{RUN} --out out --workers 1"))).refused(1, &["cannot write", "space"]);
    assert!(folder.results("out") == committed && !folder.path("out/.staging").exists());
    folder.undrift(&format!("{RUN} --out out")).ok();
    assert_eq!(bits(&folder.corrected("heat")), bits(log.column("heat")));

    let mut first = folder.start("run --input - --model model --out live");
    first.send(&early.json_lines());
    first.commits(early.len());
    folder.undrift(&format!("{RUN} --out live --overwrite")).refused(1, &["another run is writing"]);
    first.finish().ok();
    assert_eq!(folder.results("live")[0].len(), early.len());
}

#[test]
fn files_roll_by_size_and_may_be_arrow() {
    let (folder, log) = (Folder::with_model(), Log::healthy(20, 30, 405));
    folder.run(&log, "--workers 1 --set output.roll_mb=1 --set output.files=arrow --set output.by_date=true");
    let files = files_in(&folder.path("out/corrected"));
    let rows = |path| {
        arrow::ipc::reader::FileReader::try_new(fs::File::open(path).unwrap(), None)
            .unwrap()
            .map(|batch| batch.unwrap().num_rows())
            .sum::<usize>()
    };
    assert_eq!(files.iter().map(rows).sum::<usize>(), log.len());
    assert!(files.len() > 3 && files.iter().all(|path| path.metadata().unwrap().len() < 2 << 20));
    assert!(files.iter().any(|path| path.parent().unwrap().ends_with(&log.time(0)[..10])));
}
