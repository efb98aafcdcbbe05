//! Logs in long form, from files and from Kafka.

use serde_json::{Value, json};

use crate::support::*;

fn readings(log: &Log) -> Vec<Value> {
    let reading = |row: usize, (name, values): &(String, Vec<f64>)| {
        let tag = format!("{}.{name}", log.devices[row]);
        json!({"time": log.time(row), "episode": log.episodes[row], "tag": tag, "value": values[row], "quality": "Good"})
    };
    (0..log.len()).flat_map(|row| log.columns.iter().map(move |column| reading(row, column))).collect()
}

fn lines(readings: &[Value]) -> String {
    readings.iter().map(|reading| format!("{reading}\n")).collect()
}

const PATTERN: &str = "--set input.tag_pattern={device}.{channel}";

#[test]
fn long_form_gives_what_wide_form_does_and_the_model_remembers_how() {
    let (folder, log) = (Folder::with_model(), Log::drifting(2, 4, 620));
    let wide = folder.run(&log, "");
    let expected = CHANNELS.map(|channel| folder.corrected(channel));
    let mut by_tag = readings(&log);
    by_tag.sort_by_key(|reading| reading["tag"].to_string());
    folder.write("field.jsonl", lines(&by_tag));
    folder.write("reference.jsonl", lines(&readings(&Log::reference())));
    folder.undrift(&format!("train reference.jsonl --model model --actions load {PATTERN}")).ok();
    let long = folder.run_on("field.jsonl", "").ok().json();
    assert_eq!(
        [&long["rows_out"], &long["rows_changed"], &long["readings"]],
        [&wide["rows_out"], &wide["rows_changed"], &json!(5 * log.len())]
    );
    assert!(wide["rows_changed"].as_u64().unwrap() > 200);
    assert_eq!(CHANNELS.map(|channel| folder.corrected(channel)), expected);
    assert_eq!(folder.run(&log, "")["rows_changed"], wide["rows_changed"]);
}

#[test]
fn a_topic_in_long_form_gives_the_same_and_keeps_strange_tags() {
    let (folder, log, kafka) = (Folder::with_model(), Log::drifting(2, 4, 621).in_time_order(), Kafka::mock());
    let alone = "--set fleet.learn=false";
    folder.run(&log, alone);
    let (expected, topic, mut all) = (folder.corrected("flow"), kafka.topic("tags", 1), readings(&log));
    all.insert(
        1,
        json!({"time": log.time(0), "episode": 0, "tag": "unit-000.mode", "value": "AUTO", "quality": "Good"}),
    );
    topic.send(all.iter().map(|reading| (0, String::new(), Some(reading.to_string().into_bytes()))));
    let summary = folder.run_on(&topic.url, &format!("--until-end --set input.tag=tag {PATTERN} {alone}")).ok().json();
    assert_eq!(
        json!([summary["rows_in"], summary["rows_out"], summary["readings"]]),
        json!([log.len(), log.len(), all.len()])
    );
    assert_eq!(folder.corrected("flow"), expected);
    assert_eq!(folder.table("corrected").texts("extra_fields")[..2], [r#"{"mode":"AUTO"}"#, ""]);
}

#[test]
fn a_grid_holds_each_value_until_it_is_stale() {
    let folder = Folder::with_model();
    let rows = "0,load,ON,192|0,flow,10,192|0,mode,AUTO,192|1,speed,50,192|1,heat,-20,192|1,power,0,192|3,flow,11,192|4,flow,12,192|\
        7,flow,99,0|9,flow,Shutdown,192|11,flow,13,192|12,flow,14,192|30,speed,51,192|30,load,off,192";
    folder.write("field.csv", format!("time,tag,value,quality\n{}", rows.replace('|', "\n")));
    let flags = "--device= --episode= --set input.time_unit=count --set input.grid=2 --set input.stale=4 --set correction.mode=monitor";
    let summary = folder.run_on("field.csv", flags).ok().json();
    let (table, no) = (folder.table("corrected"), f64::NAN);
    assert_eq!(table.floats("time"), [0.0, 2.0, 4.0, 6.0, 8.0, 10.0, 12.0, 14.0, 16.0, 30.0]);
    assert_eq!(bits(&table.floats("flow")), bits(&[10.0, 10.0, 12.0, 12.0, no, no, 14.0, 14.0, 14.0, no]));
    assert_eq!(bits(&table.floats("speed")), bits(&[no, 50.0, 50.0, no, no, no, no, no, no, 51.0]));
    assert_eq!(table.floats("load"), [1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 0.0]);
    assert_eq!(table.texts("mode")[..4], ["AUTO", "AUTO", "AUTO", ""]);
    assert_eq!(summary["missing_values"], json!({"Shutdown": 1, "quality 0": 1}));
}

#[test]
fn a_held_value_is_corrected_but_is_no_evidence_and_no_stuck_sensor() {
    let (folder, log) = (Folder::with_model(), Log::drifting(1, 6, 622));
    let silent = 4 * ROWS + 10..5 * ROWS;
    folder.run(&log.clone().edited("flow", silent.clone(), |_, _| f64::NAN), "");
    let expected = folder.posteriors("flow").floats("bias");
    let mut all = readings(&log);
    all.retain(|reading| {
        reading["tag"] != "unit-000.flow" || !silent.clone().any(|row| reading["time"] == log.time(row))
    });
    folder.write("field.jsonl", lines(&all));
    folder.run_on("field.jsonl", &format!("{PATTERN} --set input.grid=0 --set input.stale=1h")).ok();
    assert_eq!(folder.posteriors("flow").floats("bias"), expected);
    assert_eq!(folder.table("alarms").only("kind", "stuck").len(), 0);
    assert!((log.column("flow")[silent.start - 1] - folder.corrected("flow")[silent.end - 1] - 1.5).abs() < 0.2);
    let frozen = log.column("flow")[silent.start - 1];
    folder.run(&log.edited("flow", silent, |_, _| frozen), "");
    assert!(folder.table("alarms").only("kind", "stuck").len() > 0);
}

#[test]
fn tags_at_their_own_times_get_a_grid_and_are_still_corrected() {
    let (folder, log) = (Folder::with_model(), Log::drifting(1, 6, 623));
    let mut all = readings(&log);
    for (at, reading) in all.iter_mut().enumerate() {
        reading["time"] = (log.milliseconds[at / 5] - 100 * (at % 5) as i64 - 50).into();
    }
    // The set point is logged only when it changes.
    let changes = |row: usize| row == 0 || log.column("load")[row] != log.column("load")[row - 1];
    let all = Vec::from_iter(
        all.into_iter().enumerate().filter(|(at, _)| at % 5 != 4 || changes(at / 5)).map(|(_, reading)| reading),
    );
    folder.run(&log, "");
    let expected = folder.corrected("flow");
    folder.write("field.jsonl", lines(&all));
    assert!(folder.run_on("field.jsonl", PATTERN).ok().err.contains("a grid of 1s"));
    assert_eq!(folder.corrected("flow"), expected);
}
