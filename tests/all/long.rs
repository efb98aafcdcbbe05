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

/// Each tag has its own times, and `flow` is read three times a second. With its readings, in order.
fn with_fast_flow(log: &Log) -> (String, Vec<f64>) {
    let (mut all, mut flows) = (Vec::new(), Vec::new());
    for (at, mut reading) in readings(log).into_iter().enumerate() {
        let second = log.milliseconds[at / 5];
        reading["time"] = (second - 100 * (at % 5) as i64 - 50).into();
        if reading["tag"] == "unit-000.flow" {
            for (before, more) in [(800, 0.002), (600, 0.001)] {
                let mut earlier = reading.clone();
                earlier["time"] = (second - before).into();
                earlier["value"] = (reading["value"].as_f64().unwrap() + more).into();
                all.push(earlier);
            }
            flows.extend([0.002, 0.001, 0.0].map(|more| reading["value"].as_f64().unwrap() + more));
        }
        all.push(reading);
    }
    all.sort_by_key(|reading| reading["time"].as_i64());
    (lines(&all), flows)
}

#[test]
fn every_reading_of_a_fast_tag_comes_out_corrected_at_its_own_time() {
    let (folder, log) = (Folder::with_model(), Log::drifting(1, 6, 624));
    let (text, flows) = with_fast_flow(&log);
    folder.write("field.jsonl", text);
    for flags in ["", "--episode=", "--hindsight", "--hindsight --episode="] {
        assert!(
            folder.run_on("field.jsonl", &format!("{PATTERN} {flags} --set output.raw=true")).ok().err.contains("1s")
        );
        let table = folder.table("corrected");
        // Where no column ends an episode, its last values are held for some rows more.
        let raw = table.floats("flow_raw");
        let fresh = Vec::from_iter((0..raw.len()).filter(|&row| row == 0 || raw[row] != raw[row - 1]));
        let column = |name: &str| {
            let all = table.floats(name);
            Vec::from_iter(fresh.iter().map(|&row| all[row]))
        };
        assert_eq!(raw.len() - fresh.len(), if flags.contains("--episode=") { 5 * 9 } else { 0 });
        assert_eq!(column("flow_raw"), flows);
        assert_eq!(table.only("status", "late").len(), 0);
        let times = column("time");
        assert_eq!((times[1] - times[0]) * 3.0, times[2] - times[1]);
        assert_eq!(column("episode"), Vec::from_iter(log.episodes.iter().flat_map(|&episode| [episode as f64; 3])));
        let taken_off = Vec::from_iter(flows.iter().zip(column("flow")).map(|(read, written)| read - written));
        assert_eq!(taken_off[..3 * ROWS], [0.0; 3 * ROWS], "{flags}");
        assert!(taken_off[15 * ROWS + 60..].iter().all(|bias| (bias - 1.5).abs() < 0.25), "{flags}");
    }
    folder.run_on("field.jsonl", &format!("{PATTERN} --set input.grid=1s --set correction.mode=monitor")).ok();
    assert_eq!(folder.corrected("flow"), log.column("flow"));
}

#[test]
fn a_remembered_grid_loses_no_reading_of_a_stream_nor_of_a_strange_tag() {
    let (folder, log) = (Folder::new(), Log::healthy(1, 1, 625));
    // Such a model has a grid and no `per_step`, as do those of format version 1.
    folder.train(&Log::reference(), "--set input.grid=1s");
    let (mut text, flows) = with_fast_flow(&log);
    let last = log.milliseconds[ROWS - 1];
    let strange = |before: i64| json!({"time": last - before, "episode": 0, "tag": "unit-000.rpm", "value": before});
    text += &lines(&[strange(20), strange(10)]);
    folder.write("field.jsonl", &text);
    let flags = format!("--set input.tag=tag {PATTERN} --set correction.mode=monitor");
    folder.run_on("field.jsonl", &flags).ok();
    let mut written = folder.corrected("flow");
    written.dedup();
    assert_eq!(written, flows);
    folder.pipe(&text, &format!("--out out --overwrite {flags}")).ok();
    let table = folder.table("corrected");
    let mut written = table.floats("flow");
    written.dedup();
    assert_eq!(written, flows);
    assert_eq!(table.texts("extra_fields")[3 * ROWS - 1..], [r#"{"rpm":20.0}"#, r#"{"rpm":10.0}"#]);
}

fn mean(facts: &Value, name: &str) -> f64 {
    (channel_in(facts, name)["mean"].as_f64().unwrap() * 1e6).round() / 1e6
}

fn asked(facts: &Value) -> Vec<&str> {
    facts["to_set"].as_array().unwrap().iter().map(|one| one["setting"].as_str().unwrap_or("")).collect()
}

/// A header, and the lines for each of twenty steps.
fn text(header: &str, lines: impl Fn(i64) -> String) -> String {
    format!("{header}{}", String::from_iter((0..20).map(lines)))
}

/// In milliseconds since 1970.
fn minute(step: i64) -> i64 {
    1_800_000_000_000 + 60_000 * step
}

#[test]
fn a_quality_is_not_good_for_being_common() {
    let folder = Folder::with_model();
    let coded = |column: &str, [rare, common]: [&str; 2]| {
        let line =
            |step| if step == 0 { format!("{step},flow,10,{rare}\n") } else { format!("{step},flow,0,{common}\n") };
        text(&format!("time,tag,value,{column}\n"), line)
    };
    assert_eq!(asked(&folder.check(coded("quality", ["3", "0"]), "")), [""]);
    folder.undrift("train log.csv --model other").refused(1, &["0, 3", "input.good"]);
    assert_eq!(mean(&folder.check(coded("quality", ["3", "0"]), "--set input.good=[3]"), "flow"), 10.0);
    let known = [("validity", ["1", "0"]), ("StatusCode", ["0", "2156789760"]), ("state", ["Good", "Bad"])];
    for (column, codes) in known.into_iter().chain([("quality", ["valid", "Validation failed"])]) {
        let facts = folder.check(coded(column, codes), "");
        assert_eq!((mean(&facts, "flow"), asked(&facts)), (10.0, vec![]), "{column}");
    }
    let mut all = readings(&Log::healthy(1, 1, 626));
    all.iter_mut().for_each(|reading| reading["quality"] = 0.into());
    folder.pipe(lines(&all), &format!("--out out --set input.tag=tag {PATTERN}")).refused(1, &["input.good"]);
}

#[test]
fn usual_exports_are_read_in_long_form() {
    let folder = Folder::new();
    let entities = text("entity_id,state,last_changed\n", |step| {
        let pump = ["on", "off"][step as usize % 2];
        format!("a,{step},2026-03-14T00:{step:02}:00Z\nb,{pump},2026-03-14T00:{step:02}:17Z\n")
    });
    let typed = text("tagid,intvalue,floatvalue,stringvalue,datevalue,dataintegrity,t_stamp\n", |step| {
        let (at, on) = (minute(step), step % 2);
        format!(
            "1,,{step}.0,,,192,{at}\n2,{on},,,,192,{at}\n3,,,,2025-01-01 08:{step:02},192,{at}\n1,,99,,,0,{}\n",
            at + 1
        )
    });
    let short = text("ts,key,bool_v,str_v,long_v,dbl_v\n", |step| {
        format!("{0},a,,,,{step}.0\n{0},b,{1},,,\n", minute(step), step % 2 == 0)
    });
    for (contents, [first, second]) in [(entities, ["a", "b"]), (typed, ["1", "2"]), (short, ["a", "b"])] {
        let facts = folder.check(contents, "");
        assert_eq!((mean(&facts, first), mean(&facts, second), asked(&facts)), (9.5, 0.5, vec![]), "{facts}");
        assert!(["2026-03-14T00:00:00Z", "2027-01-15T08:00:00Z"].contains(&facts["first_time"].as_str().unwrap()));
    }
    let both = folder.check("time,tag,intvalue,floatvalue\n1,a,,2.5\n2,a,0,3.5\n3,a,,4.5\n", "");
    assert_eq!((mean(&both, "a"), &both["rows_rejected"]), (3.5, &json!(1)));
}

#[test]
fn lists_of_readings_become_rows() {
    let pairs =
        |step: i64, pair: fn(i64, i64) -> Value| Vec::from_iter((0..3).map(|at| pair(minute(3 * step + at), at)));
    let shapes: [&dyn Fn(i64) -> Value; 8] = [
        &|step| json!({"timestamp": minute(9 * step), "seq": step, "name": "edge", "metrics": pairs(step, |at, value| json!({"name": "a", "timestamp": at, "value": value}))}),
        &|step| json!({"sent": "x", "a": pairs(step, |at, value| json!([at, value])), "b": []}),
        &|step| json!({"target": "a", "datapoints": pairs(step, |at, value| json!([value, at / 1000]))}),
        &|step| json!({"metric": {"__name__": "a"}, "values": pairs(step, |at, value| json!([at / 1000, value.to_string()]))}),
        &|step| json!({"a": pairs(step, |at, value| json!({"ts": at, "value": value}))}),
        &|step| json!({"time": minute(9 * step), "samples": pairs(step, |at, value| json!({"ts": at, "a": value}))}),
        &|step| json!({"tags": [{"name": "a", "values": pairs(step, |at, value| json!({"t": at, "value": value}))}]}),
        &|step| json!({"name": "a", "timestamps": pairs(step, |at, _| json!(at)), "values": [0, 1, 2]}),
    ];
    for shape in shapes {
        let facts = Folder::new().check(text("", |step| format!("{}\n", shape(step))), "");
        let found = json!([mean(&facts, "a"), facts["rows"], facts["step"], facts["first_time"], facts["to_set"]]);
        assert_eq!(found, json!([1.0, 60, 60.0, "2027-01-15T08:00:00Z", []]), "{}", shape(0));
    }
    let mixed = |step| json!({"time": minute(step), "volts": 3.5, "tags": [{"name": "a", "value": 2}]});
    let mixed = text("", |step| format!("{}\n", mixed(step)));
    assert_eq!(asked(&Folder::new().check(&mixed, "")), ["input.list=tags"]);
    let wide = Folder::new().check(&mixed, "--set input.list=");
    assert_eq!((mean(&wide, "volts"), asked(&wide)), (3.5, vec![]));
}

#[test]
fn lists_with_typed_values_train_and_run_as_wide_rows_do_from_a_file_and_a_stream() {
    let messages = |log: &Log| {
        let metric = |row: usize, (name, values): &(String, Vec<f64>)| match name.as_str() {
            "load" => json!({"name": name, "float_value": values[row]}),
            _ => json!({"name": name, "double_value": values[row]}),
        };
        let message = |row: usize| {
            let metrics = Vec::from_iter(log.columns.iter().map(|column| metric(row, column)));
            json!({"device": log.devices[row], "episode": log.episodes[row], "timestamp": log.milliseconds[row], "metrics": metrics})
        };
        lines(&Vec::from_iter((0..log.len()).map(message)))
    };
    let (folder, log) = (Folder::with_model(), Log::drifting(1, 4, 627));
    let alone = "--set fleet.learn=false";
    assert!(folder.run(&log, alone)["rows_changed"].as_u64().unwrap() > 100);
    let expected = folder.corrected("flow");
    folder.write("reference.jsonl", messages(&Log::reference()));
    folder.write("field.jsonl", messages(&log));
    folder.undrift("train reference.jsonl --model model --actions load").ok();
    folder.run_on("field.jsonl", alone).ok();
    assert_eq!(folder.corrected("flow"), expected);
    folder.pipe(messages(&log), &format!("--out out --overwrite {alone}")).ok();
    assert_eq!(folder.corrected("flow"), expected);
}

#[test]
fn a_column_that_splits_the_rows_into_series_is_asked_about() {
    let folder = Folder::new();
    let tags = text("at,what,level\n", |step| format!("{},a,50\n{},b,{step}\n", minute(step), minute(step) + 30_000));
    assert_eq!(asked(&folder.check(&tags, "--time at")), ["input.tag=what"]);
    folder.undrift("train log.csv --model model --time at").refused(1, &["`what`", "input.tag"]);
    assert_eq!(mean(&folder.check(&tags, "--time at --set input.tag=what --set input.value=level"), "b"), 9.5);
    let machines =
        text("time,rig,a,b\n", |step| format!("{},x,1.5,2\n{},y,1.5,2\n", minute(step), minute(step) + 7000));
    assert_eq!(asked(&folder.check(&machines, "")), ["input.device=rig"]);
    assert_eq!(folder.check(&machines, "--set input.tag=")["to_set"], json!([]));
    let hosts = text("time,host,tag,value\n", |step| format!("{0},x,a,1\n{0},y,a,2\n", minute(step)));
    assert_eq!(asked(&folder.check(&hosts, "")), ["input.device=host"]);
    assert_eq!(folder.check(&hosts, "--device host")["devices"], 2);
    // Neither a label that cycles through one log nor a state tells series apart.
    let labelled = text("time,shift,mode,a,b\n", |step| {
        let [shift, mode] = [["early", "late"][step as usize % 2], ["on", "idle"][step as usize / 3 % 2]];
        format!("{},{shift},{mode},{step}.5,2\n", minute(step))
    });
    assert_eq!(folder.check(labelled, "")["to_set"], json!([]));
}

#[test]
fn a_dropped_column_that_may_be_the_time_is_asked_about() {
    let folder = Folder::new();
    let batched = text("time,tag,value,sampled\n", |step| format!("{},a,1,{}\n", minute(step / 5 * 5), minute(step)));
    assert_eq!(asked(&folder.check(&batched, "")), ["input.time=time"]);
    let told = folder.check(&batched, "--time sampled");
    assert_eq!(json!([told["step"], told["to_set"]]), json!([60.0, []]));
    let harmless = text("time,tag,value,start,spelled\n", |step| {
        format!("{},a,1,2026-01-01T00:00:00Z,2027-01-15T08:{step:02}:00Z\n", minute(step))
    });
    assert_eq!(folder.check(harmless, "")["to_set"], json!([]));
}

#[test]
fn a_unit_that_changes_on_a_stream_rejects_its_readings() {
    let messages = |log: &Log, changes_at: usize| {
        let reading = |row: usize, (name, values): &(String, Vec<f64>)| {
            let unit = if name == "heat" && row >= changes_at { "°F" } else { "°C" };
            json!({"device": log.devices[row], "time": log.time(row), "tag": name, "value": values[row], "unit": unit})
        };
        lines(&Vec::from_iter(
            (0..log.len()).flat_map(|row| log.columns.iter().map(move |column| reading(row, column))),
        ))
    };
    let (folder, log) = (Folder::new(), Log::healthy(1, 3, 628));
    folder.write("reference.jsonl", messages(&Log::reference(), usize::MAX));
    folder.undrift("train reference.jsonl --model model --actions load --method linear").ok();
    folder.pipe(messages(&log, log.len() - 10), "--out out").ok();
    assert_eq!(folder.table("rejected").texts("reason"), vec!["`heat` is not in `°C`, as the model's is: \"°F\""; 10]);
}

#[test]
fn each_tag_has_one_unit() {
    let folder = Folder::new();
    let log = |later: &'static str| {
        text("time,tag,value,unit\n", |step| {
            format!("{step},a,{step},{}\n{step},b,2,bar\n", if step < 10 { "°C" } else { later })
        })
    };
    let facts = folder.check(log("°C"), "");
    let unit =
        |name: &str| &facts["columns"].as_array().unwrap().iter().find(|own| own["name"] == name).unwrap()["unit"];
    assert_eq!(json!([unit("a"), unit("b"), facts["to_set"]]), json!(["°C", "bar", []]));
    assert_eq!(asked(&folder.check(log("°F"), "")), [""]);
    folder.undrift("train log.csv --model model").refused(1, &["`a`", "°C", "°F"]);
    let spelled = text("time,tag,value\n", |step| format!("{step},a,{step} kW\n{step},b,2\n"));
    assert_eq!(asked(&folder.check(spelled, "")), ["input.columns.a.ignore=true"]);
}

#[test]
fn tags_of_single_devices_add_no_columns_and_are_not_lost() {
    let (folder, log) = (Folder::with_model(), Log::healthy(170, 1, 628));
    let part = |devices: std::ops::Range<usize>| {
        let log = log.picked(devices.flat_map(|device| [device * ROWS, device * ROWS + 1]));
        let own = |row: usize| {
            let tag = format!("{0}.own{0}", log.devices[row]);
            json!({"time": log.time(row), "episode": 0, "tag": tag, "value": row % 2, "quality": "Good"})
        };
        lines(&readings(&log)) + &lines(&Vec::from_iter((0..log.len()).map(own)))
    };
    folder.write("logs/1.jsonl", part(0..168));
    folder.run_on("logs", PATTERN).ok();
    // Files that are added keep the columns, however few their devices.
    folder.write("logs/2.jsonl", part(168..170));
    folder.undrift(&format!("run --input logs --model model --out out {PATTERN}")).ok();
    let table = folder.table("corrected");
    assert!(table.0.num_columns() < 12);
    let expected = (0..340).map(|row| format!(r#"{{"ownunit-{:03}":{}.0}}"#, row / 2, row % 2));
    assert_eq!(table.texts("extra_fields"), Vec::from_iter(expected));
}

#[test]
fn a_stream_finds_a_value_in_a_field_that_its_first_messages_lacked() {
    let (folder, log) = (Folder::with_model(), Log::healthy(1, 3, 629));
    let mut all = readings(&log);
    for (at, reading) in all.iter_mut().enumerate() {
        let value = reading.as_object_mut().unwrap().remove("value").unwrap();
        reading[if at < 1500 { "val" } else { "double_value" }] = value;
    }
    folder.pipe(lines(&all), &format!("--out out --set input.tag=tag {PATTERN} --set correction.mode=monitor")).ok();
    assert!(rms(&folder.corrected("flow"), log.column("flow")) < 1e-12);
    assert!(folder.corrected("flow").iter().all(|value| value.is_finite()));
}
