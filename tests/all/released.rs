//! What users have stored in each format's version must open, whole, in every later release.
//!
//! The files in `tests/released` were written by their own version, and stay as they are once it is released.
//! They are of two simulated stations, of which the first reads `flow_m3h` too high by 15 from its fourth episode on.

use std::path::Path;

use crate::support::*;

const BIAS: f64 = 15.0;

fn copy_all(from: &Path, to: &Path) {
    std::fs::create_dir_all(to).unwrap();
    for path in std::fs::read_dir(from).unwrap().map(|entry| entry.unwrap().path()) {
        let copy = to.join(path.file_name().unwrap());
        if path.is_dir() {
            copy_all(&path, &copy);
        } else {
            std::fs::copy(&path, &copy).unwrap();
        }
    }
}

#[test]
fn a_run_of_version_1_goes_on_with_its_model_its_rows_and_what_it_had_learned() {
    let folder = Folder::new();
    copy_all(&project("tests/released/1"), &folder.path(""));
    let (earlier, later) = (folder.table("corrected"), Table::read(&folder.path("later.parquet")));
    std::fs::rename(folder.path("later.parquet"), folder.path("logs/later.parquet")).unwrap();
    let summary = folder.undrift("run pipeline.toml --json").ok().json();
    assert_eq!(summary["rows_earlier"], earlier.len());
    assert_eq!(summary["rows_out"], earlier.len() + later.len());
    for (device, bias) in [("station-1", BIAS), ("station-2", 0.0)] {
        let flow = |table: &Table| table.only("device", device).floats("flow_m3h");
        let (all, before, read) = (flow(&folder.table("corrected")), flow(&earlier), flow(&later));
        assert_eq!(all[..before.len()], before);
        // A fresh start would leave the first rows as they were read.
        let taken_off = read[0] - all[before.len()];
        assert!((taken_off - bias).abs() <= 0.25 * bias, "{device}: {taken_off}");
    }
    assert_eq!(summary["attention"][0]["channel"], "flow_m3h");
    folder.undrift("report out").ok();
    assert!(std::fs::read_to_string(folder.path("out/report.html")).unwrap().contains("station-1"));
}
