//! Times that are spelled in pieces, name their zone in the header, come twice, or lack a key.

use serde_json::{Value, json};

use crate::support::*;

fn table(header: &str, rows: usize, line: impl Fn(usize) -> String) -> String {
    format!("{header}\n{}", String::from_iter((0..rows).map(|row| line(row) + "\n")))
}

fn wall(start: &str, minutes: usize) -> String {
    let start = chrono::NaiveDateTime::parse_from_str(start, "%Y-%m-%d %H:%M").unwrap();
    (start + chrono::Duration::minutes(minutes as i64)).to_string()
}

fn span(facts: &Value) -> Value {
    json!([facts["first_time"], facts["last_time"], facts["to_set"]])
}

#[track_caller]
fn asks(facts: &Value, setting: Option<&str>, words: &str) {
    let question = &facts["to_set"][0];
    assert!(question["setting"].as_str() == setting && question["question"].to_string().contains(words), "{question}");
}

#[test]
fn a_time_of_day_with_dots_joins_its_date() {
    let folder = Folder::new();
    let hourly = table("Date;Time;a", 6, |row| format!("14/03/2026;{}.00.00;{row},5", 18 + row));
    assert_eq!(span(&folder.check(hourly, "")), json!(["2026-03-14T18:00:00Z", "2026-03-14T23:00:00Z", []]));
    // Each of these is also a date.
    let close = table("Datum;Zeit;a", 20, |row| format!("14.03.2026;10.05.{};{row},5", 10 + row));
    assert_eq!(span(&folder.check(close, "")), json!(["2026-03-14T10:05:10Z", "2026-03-14T10:05:29Z", []]));
}

#[test]
fn seconds_and_their_fraction_are_one_time() {
    let folder = Folder::new();
    for (header, scale) in [("stamp.sec,stamp.nanosec", 10_000_000), ("tv_sec,tv_usec", 10_000), ("time,ms", 10)] {
        let log = |start: usize| {
            table(&format!("{header},a"), 250, |row| format!("{},{},{row}.5", start + row / 100, row % 100 * scale))
        };
        let facts = folder.check(log(1_773_446_400), "");
        assert_eq!(span(&facts), json!(["2026-03-14T00:00:00Z", "2026-03-14T00:00:02.490Z", []]), "{header}");
        assert_eq!(json!([facts["step"], facts["channels"].as_array().unwrap().len()]), json!([0.01, 1]));
        assert_eq!(span(&folder.check(log(0), "")), json!([0.0, 2.49, []]), "{header}");
    }
    let dated = table("Timestamp,Millis,a", 8, |row| format!("2026-03-14 00:00:0{},{},1.5", row / 4, row % 4 * 250));
    assert_eq!(span(&folder.check(dated, "")), json!(["2026-03-14T00:00:00Z", "2026-03-14T00:00:01.750Z", []]));
    let latency = folder.check(table("time,latency_ms,a", 8, |row| format!("{},{row},1.5", row / 2)), "");
    assert_eq!(channel_in(&latency, "latency_ms")["mean"], 3.5);
}

#[test]
fn the_offset_in_a_header_places_its_own_file() {
    let folder = Folder::new();
    folder.write("logs/1.csv", "\"Date Time, GMT-05:00\",a\n03/13/26 07:00:00 PM,1.5\n03/13/26 07:10:00 PM,2.5\n");
    folder.write("logs/2.csv", "\"Date Time, GMT-04:00\",a\n03/15/26 08:00:00 AM,3.5\n03/15/26 08:10:00 AM,4.5\n");
    for flags in ["", "--set input.zone=Europe/Berlin"] {
        let facts = folder.undrift(&format!("check logs --json {flags}")).ok().json();
        assert_eq!(span(&facts), json!(["2026-03-14T00:00:00Z", "2026-03-15T12:10:00Z", []]));
    }
    let named = |zone: &str| folder.check(format!("Time ({zone}),a\n2026-07-01 08:00,1\n2026-07-01 09:00,1\n"), "");
    assert_eq!(named("UTC+5:30")["first_time"], "2026-07-01T02:30:00Z");
    asks(&named("Europe/Paris"), Some("input.zone=Europe/Paris"), "says that it is in");
    asks(&named("CET"), None, "says that it is in CET");
    let rows = "2026-07-01 08:00,1,EST\n2026-07-01 09:00,1,EST\n";
    asks(&folder.check(format!("time,a,tz\n{rows}"), ""), None, "the column `tz`");
    asks(&folder.check(format!("Time zone: UTC-05:00\ntime,a,note\n{rows}"), ""), None, "the line `Time zone");
}

#[test]
fn an_hour_that_comes_twice_needs_a_zone() {
    let folder = Folder::new();
    for (zone, midnight, turn, step) in [
        ("Europe/Berlin", "2025-10-26 00:00", 180, 1),
        ("Europe/Berlin", "2025-10-26 00:00", 180, 60),
        ("America/New_York", "2025-11-02 00:00", 120, 15),
    ] {
        let minutes = |row: usize| row * step - if row * step >= turn { 60 } else { 0 };
        let log = table("time,a", 1200 / step, |row| format!("{},{row}.5", wall(midnight, minutes(row))));
        let setting = format!("input.zone={zone}");
        let mut lines = Vec::from_iter(log.lines().skip(1));
        asks(&folder.check(&log, ""), Some(&setting), "an hour comes twice");
        folder.undrift("train log.csv --model model").refused(1, &["log.csv:", "an hour comes twice"]);
        let told = folder.check(&log, &format!("--set {setting}"));
        assert_eq!(json!([told["to_set"], told["rows_sharing_a_time"], told["gaps"]]), json!([[], 0, 0]));
        lines.reverse();
        asks(&folder.check(format!("time,a\n{}\n", lines.join("\n")), ""), Some(&setting), "an hour comes twice");
        lines.sort_unstable();
        asks(&folder.check(format!("time,a\n{}\n", lines.join("\n")), ""), Some(&setting), "an hour comes twice");
        let sorted = folder.check(format!("time,a\n{}\n", lines.join("\n")), &format!("--set {setting}"));
        assert_eq!(sorted["to_set"].to_string().contains("sorted by local time"), step < 60);
        let long = table("time,tag,value", 2400 / step, |row| {
            format!("{},{},{row}.5", wall(midnight, minutes(row / 2)), ["a", "b"][row % 2])
        });
        asks(&folder.check(&long, ""), Some(&setting), "an hour comes twice");
        assert_eq!(folder.check(&long, &format!("--set {setting}"))["to_set"], json!([]));
        let in_utc = table("time,a", 1200 / step, |row| format!("{},{row}.5", wall(midnight, row * step)));
        assert_eq!(folder.check(in_utc, "")["to_set"], json!([]));
    }
}

#[test]
fn a_counter_that_wraps_and_a_clock_that_is_set_back_are_asked_about() {
    let folder = Folder::new();
    let wrapped = table("time_ms,a", 100, |row| format!("{},{row}.5", (4_294_900_000 + 1000 * row) % (1 << 32)));
    asks(&folder.check(&wrapped, ""), Some("input.time="), "log.csv:70: `time_ms` starts again");
    assert_eq!(folder.check(&wrapped, "--time=")["to_set"], json!([]));
    let twice = |value: fn(usize) -> usize| {
        table("time,a", 100, |row| format!("{},{}.5", wall("2026-03-01 12:00", row % 50), value(row)))
    };
    asks(&folder.check(twice(|row| row), ""), Some("input.time="), "log.csv:52: from here");
    assert_eq!(folder.check(twice(|row| row % 50), "")["to_set"], json!([]), "an export that was pasted twice");
}

#[test]
fn a_column_that_splits_the_rows_into_series_needs_a_role() {
    let folder = Folder::new();
    let at = |minutes: usize| wall("2026-03-01 12:00", minutes);
    let names = ["north", "south", "west"];
    let together = table("time,box,a,b", 60, |row| format!("{},{},{row}.5,1.5", at(row / 3), names[row % 3]));
    let staggered = table("time,box,a,b", 60, |row| format!("{},{},{}.5,1.5", at(row), names[row % 3], row % 3));
    let numbered = table("time,box,a,b", 60, |row| format!("{},{},{row}.5,1.5", at(row / 3), row % 3));
    let in_turn =
        table("time,box,a,b", 30_000, |row| format!("{},{},{row}.5,1.5", at(row % 10_000), names[row / 10_000]));
    for log in [&together, &staggered, &numbered, &in_turn] {
        asks(&folder.check(log, ""), Some("input.device=box"), "`box` splits the rows");
        let told = folder.check(log, "--device box");
        assert_eq!(json!([told["devices"], told["to_set"]]), json!([3, []]));
        assert_eq!(folder.check(log, "--set input.trust_times=true")["to_set"], json!([]));
    }
    let trips = table("step,trip,a", 60, |row| format!("{},{},{row}.5", row % 20, row / 20));
    asks(&folder.check(trips, ""), Some("input.episode=trip"), "`trip` splits the rows");
    let finer = table("time,uptime_ms,a", 60, |row| format!("{},{},{row}.5", at(row / 4), 15_000 * row));
    asks(&folder.check(finer, ""), None, "`uptime_ms` seems to hold a finer time");
    let coarse = table("time,record,state,count,a", 60, |row| {
        format!("{},{row},{},{},{row}.5", at(row / 4), names[row / 25], row * row % 97)
    });
    assert_eq!(folder.check(coarse, "")["to_set"], json!([]));
}

#[test]
fn a_run_stops_on_the_question_that_stops_training() {
    let (folder, log) = (Folder::new(), Log::healthy(3, 12, 31));
    let text = log.lines().join("\n").replacen("device", "asset", 1);
    folder.write("fleet.csv", &text);
    folder.write("one.csv", Vec::from_iter(text.lines().take(1 + 12 * ROWS)).join("\n"));
    folder.undrift("train fleet.csv --model model --method linear").refused(1, &["`asset` splits the rows"]);
    folder.undrift("train one.csv --model model --method linear").ok();
    folder.run_on("fleet.csv", "").refused(1, &["`asset` splits the rows"]);
}

#[test]
fn a_column_that_looks_like_a_time_is_not_passed_over() {
    let folder = Folder::new();
    let counted = table("logged,a", 20, |row| format!("{},{row}.5", 1_773_446_400_000 + 1000 * row));
    asks(&folder.check(&counted, ""), Some("input.time=logged"), "`logged` looks like one");
    assert_eq!(folder.check(&counted, "--time logged")["first_time"], "2026-03-14T00:00:00Z");
    let odd = table("logged,a", 20, |row| format!("day 73 of 2026 10:{},{row}.5", 10 + row));
    asks(&folder.check(odd, ""), Some("input.time=logged"), "`logged` looks like one");
}

#[test]
fn the_dates_of_anchors_settle_their_own_order() {
    let (folder, log) = (Folder::with_model(), Log::healthy(1, 3, 32).biased("flow", 0..3 * ROWS, 0.25));
    let anchors = |times: [&str; 2]| {
        let lines = times.map(|time| format!("unit-000,flow,{time},measured,0.25\n"));
        folder.write("anchors.csv", format!("device,channel,time,kind,offset\n{}", lines.concat()));
    };
    anchors(["2027-01-15 08:00:30", "2027-01-15 08:20:30"]);
    folder.run(&log, "--anchors anchors.csv");
    let expected = folder.corrected("flow");
    assert!((log.column("flow")[ROWS] - expected[ROWS] - 0.25).abs() < 0.03);
    for times in [["15/01/2027 08:00:30", "15/01/2027 08:20:30"], ["1/15/27 8:00:30 AM", "1/15/27 8:20:30 AM"]] {
        anchors(times);
        folder.run(&log, "--anchors anchors.csv");
        assert_eq!(folder.corrected("flow"), expected);
    }
    for (times, cause) in [
        (["02/01/2027 08:00", "03/01/2027 08:00"], "input.date_order"),
        (["15/01/2027 08:00", "01/15/2027 08:00"], "month first"),
        (["last Friday", "at noon"], "cannot be read as a time"),
    ] {
        anchors(times);
        folder.run_on("field.parquet", "--anchors anchors.csv").refused(1, &["anchors.csv:2", cause]);
    }
}
