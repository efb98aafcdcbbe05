//! Inputs of which each file or row looks plain, and whose whole has two readings.

use serde_json::{Value, json};

use crate::support::*;

fn check_both(texts: [&str; 2], flags: &str) -> Value {
    let folder = Folder::new();
    folder.write("logs/1.csv", texts[0]);
    folder.write("logs/2.csv", texts[1]);
    folder.undrift(&format!("check logs --json {flags}")).ok().json()
}

fn asked(facts: &Value) -> &str {
    facts["to_set"][0]["setting"].as_str().unwrap_or("")
}

#[test]
fn files_of_the_same_times_are_not_shuffled_into_one_log() {
    let trips = ["time,a\n0,1\n1,2\n2,3\n", "time,a\n0,4\n1,5\n2,6\n"];
    assert_eq!(asked(&check_both(trips, "")), "input.path_pattern={episode}.csv");
    let told = check_both(trips, "--set input.path_pattern={episode}.csv");
    assert_eq!(json!([told["episodes"], told["to_set"]]), json!([2, []]));
    let log = |days: [u8; 2]| format!("time,a\n2026-01-0{},1\n2026-01-0{},2\n", days[0], days[1]);
    let [early, late] = [[1, 5], [4, 9]].map(log);
    assert_eq!(asked(&check_both([&early, &early], "")), "input.path_pattern={device}.csv");
    assert_eq!(asked(&check_both([&early, &early], "--device=")), "");
    assert_eq!(asked(&check_both([&early, &late], "")), "");
}

#[test]
fn one_column_is_not_read_at_two_scales() {
    let files = ["time;a;b\n1;1.200;0,5\n2;1.300;0,25\n", "time;a;b\n3;1.400;0\n4;1.500;0\n"];
    assert_eq!(asked(&check_both(files, "")), "input.decimal=.");
    assert_eq!(channel_in(&check_both(files, "--set input.decimal=,"), "a")["mean"], 1350.0);
    let epochs = check_both(["time,a\n1750000000,1\n1750000001,1\n", "time,a\n1750000002000,1\n1750000003000,1\n"], "");
    assert!(epochs["to_set"][0]["question"].as_str().unwrap().contains("milliseconds in others"));
}

#[test]
fn a_year_that_may_come_first_and_a_zone_that_the_header_denies_are_asked_about() {
    let folder = Folder::new();
    for text in ["time,a\n25-03-01,1\n25-03-28,2\n", "time,a\n25/03/01,1\n25/03/02,2\n"] {
        assert_eq!(asked(&folder.check(text, "")), "input.date_order=year_first");
        assert_eq!(folder.check(text, "--set input.date_order=year_first")["first_time"], "2025-03-01T00:00:00Z");
    }
    assert_eq!(folder.check("time,a\n25/03/26,1\n26/03/26,2\n", "")["first_time"], "2026-03-25T00:00:00Z");
    let utc = "Time (UTC),a\n2026-03-01 08:00,1\n2026-03-01 09:00,1\n";
    assert_eq!(asked(&folder.check(utc, "--set input.zone=Europe/Berlin")), "input.zone=UTC");
}

#[test]
fn long_form_keeps_tags_that_are_alike_its_quality_and_the_hour_that_comes_twice() {
    let lines = |(number, hour): (usize, u8)| {
        let status = if number == 0 { "Bad" } else { "Good" };
        format!("2026-10-25 0{hour}:00,a,{number},{status}\n2026-10-25 0{hour}:00,A,900,Good\n")
    };
    let text =
        format!("time,tag,value,Status\n{}", String::from_iter([0, 1, 2, 2, 3].into_iter().enumerate().map(lines)));
    let facts = Folder::new().check(text, "--channels a --set input.zone=Europe/Berlin");
    let found = json!([facts["rows"], facts["rows_sharing_a_time"], facts["gaps"], channel_in(&facts, "a")["mean"]]);
    assert_eq!((found, &channel_in(&facts, "A")["mean"]), (json!([10, 0, 0, 2.5]), &json!(900.0)));
}

#[test]
fn a_fault_is_a_state_among_words_and_no_value_among_numbers() {
    let (folder, log) = (Folder::with_model(), Log::healthy(1, 1, 7));
    let lines = |(row, state): (usize, &str)| {
        let values = log.columns.iter().map(|(name, values)| (name.as_str(), values[row].to_string()));
        let values = values.map(|(name, value)| (name, if row == 2 { state.to_owned() } else { value }));
        let line = |(tag, value)| format!("{},{tag},{value}\n", log.time(row));
        String::from_iter(values.chain([("state", state.to_owned())]).map(line))
    };
    let states = ["Running", "Idle", "Fault", "Running"];
    folder
        .write("long.csv", format!("time,tag,value\n{}", String::from_iter(states.into_iter().enumerate().map(lines))));
    folder.run_on("long.csv", "--device= --episode=").ok();
    assert_eq!(folder.table("corrected").texts("state"), states);
    assert!(folder.corrected("flow")[2].is_nan());
}

#[test]
fn a_twelve_hour_clock_without_am_and_pm_is_asked_about() {
    let folder = Folder::new();
    let log = |hours: &[usize]| {
        let line = |(row, hour): (usize, &usize)| {
            String::from_iter([0, 20, 40].map(|minute| format!("2026-03-01 {hour:02}:{minute:02}:00,{row}.{minute}\n")))
        };
        format!("time,a\n{}", String::from_iter(hours.iter().enumerate().map(line)))
    };
    let day = log(&Vec::from_iter((0..24).map(|hour| (hour + 11) % 12 + 1)));
    let mut lines = Vec::from_iter(day.lines().skip(1));
    lines.sort_unstable();
    for text in [&day, &format!("time,a\n{}\n", lines.join("\n"))] {
        folder.write("log.csv", text);
        folder
            .undrift("train log.csv --model model")
            .refused(1, &["log.csv:", "twelve-hour clock", "input.trust_times"]);
    }
    let mut told = folder.command("check log.csv --json --set");
    assert_eq!(finish(told.arg("input.time_format=%Y-%m-%d %H:%M:%S")).ok().json()["to_set"], json!([]));
    assert_eq!(folder.check(&day, "--set input.trust_times=true")["to_set"], json!([]));
    for hours in [Vec::from_iter(1..=12), Vec::from_iter(0..24)] {
        assert_eq!(folder.check(log(&hours), "")["to_set"], json!([]));
    }
}
