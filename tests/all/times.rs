//! Times in their many spellings, and rows in any order.

use serde_json::json;

use crate::support::*;

#[test]
fn each_spelling_gives_the_same_two_instants() {
    let folder = Folder::new();
    let cases = [
        ("when", "13/02/2026 23:59:30|14/02/2026 00:00:00", ""),
        ("when", "2/13/26 11:59:30 PM|2/14/26 12:00:00 AM", ""),
        ("Datum,Zeit", "14.02.2026,00:59:30|14.02.2026,01:00:00", "--set input.zone=Europe/Berlin"),
        ("date,time", "20260213,23:59:30|20260214,00:00:00", ""),
        ("year,month,day,hour,minute,second", "2026,2,13,23,59,30|2026,2,14,0,0,0", ""),
        ("j,m,t,u", "2026,2,13,23:59:30|2026,2,14,0:00", "--time j,m,t,u"),
        ("timestamp", "1771027170|1771027200", "--set input.zone=Asia/Tokyo"),
        ("timestamp", "1771027170000.0|1771027200000.0", ""),
        ("ts", "1771027170000000|1771027200000000", ""),
        ("time", "1771027170000000000|1771027200000000000", ""),
        ("time", "46066.99965277778|46067", ""),
        ("time", "20260213235930|20260214000000", ""),
    ];
    for (names, cells, flags) in cases {
        let facts = folder.check(format!("{names},a\n{},4\n", cells.replace('|', ",2\n")), flags);
        let found = json!([
            facts["first_time"],
            facts["last_time"],
            facts["channels"].as_array().unwrap().len(),
            facts["to_set"]
        ]);
        assert_eq!(found, json!(["2026-02-13T23:59:30Z", "2026-02-14T00:00:00Z", 1, []]), "{cells}");
    }
}

#[test]
fn a_time_without_a_date_stays_a_number() {
    let folder = Folder::new();
    let span = |text: &str, flags: &str| {
        let facts = folder.check(text, flags);
        json!([facts["first_time"], facts["last_time"], facts["step"]])
    };
    let boot = "timestamp,a\n38000000,1\n38004000,2\n";
    assert_eq!(span(boot, ""), json!([38_000_000, 38_004_000, 4000.0]));
    assert_eq!(span(boot, "--set input.time_unit=elapsed_us"), json!([38_000_000, 38_004_000, 0.004]));
    assert_eq!(span("clock,a\n00:01:00,1\n00:01:01.5,2\n", ""), json!([60.0, 61.5, 1.5]));
    assert_eq!(span("a,b\n3,1\n1,2\n", ""), json!([null, null, null]));
    assert_eq!(folder.check("clock,a\n23:59:59,1\n00:00:00,2\n", "")["to_set"][0]["setting"], "input.time=");
}

#[test]
fn the_whole_column_decides_day_and_month_or_the_user_does() {
    let folder = Folder::new();
    let first = |last: &str, flags: &str| {
        let facts = folder.check(format!("time,a\n{}{last},1\n", "01/02/2026 23:00,1\n".repeat(70_000)), flags);
        facts["first_time"].as_str().or(facts["to_set"][0]["question"].as_str()).unwrap().to_owned()
    };
    assert_eq!(first("13/02/2026 08:00", ""), "2026-02-01T23:00:00Z");
    assert_eq!(first("01/13/2026 08:00", ""), "2026-01-02T23:00:00Z");
    assert_eq!(first("02/02/2026 00:10", ""), "2026-02-01T23:00:00Z");
    assert!(
        first("03/04/2026 08:00", "")
            .contains("log.csv:2: `01/02/2026 23:00` in column `time` may have the day or the month first")
    );
    folder.undrift("train log.csv --model model").refused(1, &["log.csv:2", "input.date_order"]);
    assert_eq!(first("03/04/2026 08:00", "--set input.date_order=month_first"), "2026-01-02T23:00:00Z");
    assert!(first("13/02/2026 08:00", "--set input.date_order=month_first").contains("log.csv:70002"));
    assert!(first("13/02/2026 08:00,1\n02/14/2026 08:00", "").contains("but log.csv:70003"));
    let either_way = folder.check("time,a\n03/03/2026 08:00,1\n03/03/2026 09:00,2\n", "");
    assert_eq!(json!([either_way["first_time"], either_way["to_set"]]), json!(["2026-03-03T08:00:00Z", []]));
}

#[test]
fn newest_first_and_no_time_at_all_keep_the_rows_in_their_true_order() {
    let (folder, mut log) = (Folder::with_model(), Log::healthy(1, 1, 610));
    log.milliseconds.iter_mut().for_each(|time| *time -= *time % 4000);
    let flow = |arguments: &str| {
        let out =
            folder.undrift(&format!("run --model model --out - --set correction.mode=monitor {arguments}")).ok().out;
        Vec::from_iter(
            out.lines().map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap()["flow"].as_f64().unwrap()),
        )
    };
    folder.write("field.csv", log.picked((0..ROWS).rev()).lines().join("\n"));
    assert_eq!(flow("--input field.csv"), log.column("flow"));
    assert_eq!(flow("--input field.csv --time="), Vec::from_iter(log.column("flow").iter().rev().copied()));
}
