//! Cells that are more or less than a number: units, qualities, bounds, garbage, and a line that was cut.

use serde_json::{Value, json};

use crate::support::*;

/// Rows a second apart, after a header whose first column is the time.
fn log(header: &str, rows: usize, cells: impl Fn(usize) -> String) -> String {
    let line = |row: usize| format!("2026-03-01 08:{:02}:{:02},{}\n", row / 60, row % 60, cells(row));
    format!("time,{header}\n{}", String::from_iter((0..rows).map(line)))
}

fn figures(facts: &Value, name: &str) -> Value {
    let channel = channel_in(facts, name);
    json!([channel["min"], channel["max"], channel["missing"], facts["rows_rejected"], facts["to_set"]])
}

fn question(facts: &Value) -> &str {
    facts["to_set"][0]["question"].as_str().unwrap_or("")
}

/// The log's lines, with its `power` spelled anew and a row of units under the header if `unit` is one.
fn respelled(log: &Log, unit: &str, spell: impl Fn(f64) -> String) -> String {
    let mut lines = log.lines();
    let place = lines[0].split(',').position(|name| name == "power").unwrap();
    for (line, &power) in lines[1..].iter_mut().zip(log.column("power")) {
        let mut cells = Vec::from_iter(line.split(',').map(str::to_owned));
        cells[place] = spell(power);
        *line = cells.join(",");
    }
    if !unit.is_empty() {
        lines.insert(1, format!(",,,rpm,l/s,K,{unit},%"));
    }
    lines.join("\n") + "\n"
}

#[test]
fn numbers_with_units_are_read_in_one_unit() {
    let folder = Folder::new();
    let cells = |row: usize| format!("{row}.5 °C,{},{row}%,{row}A", ["950 W", "1.03 kW"][row % 2]);
    let facts = folder.check(log("heat,power,share,room", 20, cells), "");
    assert_eq!(figures(&facts, "heat"), json!([0.5, 19.5, 0, 0, []]));
    assert_eq!(figures(&facts, "power"), json!([950.0, 1030.0, 0, 0, []]));
    assert_eq!(figures(&facts, "share"), json!([0.0, 19.0, 0, 0, []]));
    assert_eq!(json!([facts["columns"][2]["unit"], facts["columns"][4]["type"]]), json!(["W", "text"]));
    let labels = folder.check(
        log("firmware,band,a", 20, |row| format!("2.1{},{},1.5", ["a", "b"][row / 10], ["2.4GHz", "5GHz"][row / 10])),
        "",
    );
    assert_eq!(json!([labels["channels"].as_array().unwrap().len(), labels["to_set"]]), json!([1, []]));
    let changed = folder.check(log("a,a_unit", 20, |row| format!("{row}.5,{}", ["C", "F"][row / 10])), "");
    assert!(question(&changed).contains("`a` is in `C` and also in `F`"), "{changed}");
    let commas = folder.check("time;power\n1;950,5 W\n2;1,03 kW\n", "");
    assert_eq!(figures(&commas, "power"), json!([950.5, 1030.0, 0, 0, []]));
    for pair in [["20.5 °C", "68.9 °F"], ["1.2 K", "950"]] {
        let mixed = folder.check(log("a,b", 9, |row| format!("{},1.5", pair[row % 3 / 2])), "");
        assert!(question(&mixed).contains("`a` holds numbers in several units"), "{mixed}");
    }
}

#[test]
fn the_model_remembers_units() {
    let (folder, field) = (Folder::new(), Log::healthy(1, 2, 41));
    folder.write("reference.csv", respelled(&Log::reference(), "kW", |power| power.to_string()));
    folder.undrift("train reference.csv --model model --actions load --method linear").ok();
    let run = |unit: &str, spell: fn(f64) -> String, flags: &str| {
        folder.write("field.csv", respelled(&field, unit, spell));
        folder.run_on("field.csv", flags)
    };
    run("[KW]", |power| power.to_string(), "").ok();
    run("hp", |power| power.to_string(), "").refused(1, &["field.csv", "`power` is in `hp`, but in `kW` in the model"]);
    run("kilowatt", |power| power.to_string(), "--set input.columns.power.unit=kW").ok();
    run("", |power| format!("{} W", 1000.0 * power), "").ok();
    assert!(rms(&folder.corrected("power"), field.column("power")) < 1e-12);
}

#[test]
fn files_in_two_units_are_not_one_input() {
    let folder = Folder::new();
    let check = |second: &str, flags: &str| {
        for (day, unit, method) in [(1, "Deg C", "Avg"), (2, second, "Smp")] {
            let rows = format!("2026-03-0{day} 08:00:00,1.5,2.5\n2026-03-0{day} 08:10:00,1.5,2.5\n");
            folder.write(
                &format!("logs/{day}.csv"),
                format!("TIMESTAMP,heat,flow\nTS,{unit},L/min\n,{method},{method}\n{rows}"),
            );
        }
        folder.undrift(&format!("check logs --json {flags}")).ok().json()
    };
    assert!(question(&check("Deg F", "")).contains("2.csv: column `heat` is in `Deg F`, but in `Deg C` in logs/1.csv"));
    assert_eq!(json!([check("°C", "")["to_set"], check("Deg F", "--channels flow")["to_set"]]), json!([[], []]));
}

#[test]
fn text_that_hides_measurements_is_asked_about() {
    let folder = Folder::new();
    let text = log("heat,version,flow", 30, |row| format!("T={row}.5,v1.{},1.5", row / 10));
    let facts = folder.check(&text, "");
    assert_eq!(facts["to_set"].as_array().unwrap().len(), 1);
    assert_eq!(facts["to_set"][0]["setting"], "input.columns.heat.ignore=true");
    folder.undrift("train log.csv --model model").refused(1, &["`heat` is text, but holds numbers"]);
    for answer in ["--set input.columns.heat.ignore=true", "--channels flow"] {
        assert_eq!(folder.check(&text, answer)["to_set"], json!([]));
    }
}

#[test]
fn a_wide_table_has_qualities_too() {
    let folder = Folder::new();
    let code = |row: usize, good: &'static str, bad: &'static str| if row >= 15 { bad } else { good };
    let alone = |good, bad| log("Status,Value", 20, |row| format!("{},{row}.5", code(row, good, bad)));
    assert_eq!(figures(&folder.check(alone("{ok}", "{fault}"), ""), "Value"), json!([0.5, 14.5, 5, 0, []]));
    for (text, flags) in [(alone("{ok}", "{alarm}"), ""), (alone("{ok}", "{fault}"), "--set input.quality=")] {
        assert_eq!(figures(&folder.check(text, flags), "Value"), json!([0.5, 19.5, 0, 0, []]));
    }
    let own = folder.check(log("a,a_quality,b", 20, |row| format!("{row}.5,{},{row}.5", code(row, "192", "0"))), "");
    assert_eq!(json!([channel_in(&own, "a")["missing"], channel_in(&own, "b")["missing"]]), json!([5, 0]));
    assert_eq!(own["columns"][2]["role"], "quality");
    let shared = |good, bad| log("status,a,b", 20, |row| format!("{},{row}.5,{row}.5", code(row, good, bad)));
    assert_eq!(channel_in(&folder.check(shared("ok", "fault"), ""), "b")["missing"], 0, "it may be the machine's");
    assert_eq!(channel_in(&folder.check(shared("ok", "fault"), "--set input.quality=status"), "b")["missing"], 5);
    assert!(question(&folder.check(shared("0", "1"), "--set input.quality=status")).contains("input.good"));
    let told = folder.check(shared("0", "1"), "--set input.quality=status --set input.good=[0]");
    assert_eq!(figures(&told, "a"), json!([0.5, 14.5, 5, 0, []]));
}

#[test]
fn a_quality_is_tied_to_its_channel_by_name_on_streams_too() {
    let folder = Folder::with_model();
    let check = |header: &str, codes: [&str; 2]| {
        folder.check(log(header, 20, |row| format!("{row}.5,{},1.5", codes[row / 15])), "")
    };
    for (header, codes, missing) in [
        ("a,a_status,b", ["No Error", "Error"], 5),
        ("a,a_status,b", ["running", "ramping down"], 0),
        ("a,a_valid,b", ["1", "0"], 5),
        ("a,a.Questionable,b", ["False", "True"], 5),
        ("a,a_flag,b", ["", "Bad"], 5),
    ] {
        let facts = check(header, codes);
        assert_eq!(json!([channel_in(&facts, "a")["missing"], facts["to_set"]]), json!([missing, []]), "{header}");
    }
    assert_eq!(channel_in(&check("a.value,a.quality,b", ["Good", "Bad"]), "a.value")["missing"], 5);
    assert!(question(&check("a,a_qc,b", ["0", "4"])).contains("input.good"));
    assert_eq!(check("a,Quality,b", ["Good", "Bad"])["to_set"][0]["setting"], "input.quality=Quality");
    let field = Log::healthy(1, 1, 44);
    let line = |row: usize| {
        let mut object = field.object(row);
        object["flow_quality"] = if row.is_multiple_of(10) { "Bad" } else { "Good" }.into();
        format!("{object}\n")
    };
    folder.pipe(String::from_iter((0..ROWS).map(line)), "--out out").ok();
    let expected = field.clone().edited("flow", 0..ROWS, |row, value| if row % 10 == 0 { f64::NAN } else { value });
    assert_eq!(bits(&folder.corrected("flow")), bits(expected.column("flow")));
}

#[test]
fn a_value_below_detection_is_noted_and_its_row_is_kept() {
    let (folder, field) = (Folder::with_model(), Log::healthy(1, 1, 42));
    folder.write(
        "field.csv",
        respelled(&field, "", |power| if power < -0.5 { "<-0.5".to_owned() } else { power.to_string() }),
    );
    folder.run_on("field.csv", "").ok();
    let below =
        Vec::from_iter(field.column("power").iter().map(|&power| if power < -0.5 { "power=<-0.5" } else { "" }));
    assert!(below.contains(&"power=<-0.5"));
    assert_eq!(folder.table("corrected").texts("non_finite"), below);
    assert_eq!(folder.corrected("flow"), field.column("flow"));
}

#[test]
fn the_advice_on_garbage_leaves_only_the_measurements() {
    let folder = Folder::new();
    let cell = |row: usize| match row {
        0..60 => format!("{}.5", 100 + row * 7 % 20),
        _ => format!("{}{}.25e{}", ["", "-"][row % 2], 1 + row % 9, 12 + row % 26),
    };
    let text = log("energy", 100, cell);
    let advice = folder.check(&text, "")["suspects"].as_array().unwrap().clone();
    let flags = String::from_iter(advice.iter().map(|one| format!(" --set {}", one["setting"].as_str().unwrap())));
    assert_eq!(figures(&folder.check(&text, &flags), "energy"), json!([100.5, 119.5, 40, 0, []]));
    let spoiled = Log::reference().edited("flow", 0..3000, |row, _| 10f64.powi(12 + row as i32 % 26));
    let sigma = channel_in(&folder.train(&spoiled, "--method linear"), "flow")["sigma"].as_f64().unwrap();
    assert!((0.6..1.2).contains(&sigma), "{sigma}");
}

#[test]
fn values_whose_squares_overflow_are_refused() {
    let (folder, reference) = (Folder::new(), Log::reference());
    let huge = reference.clone().edited("flow", 0..reference.len(), |_, value| 1e200 * value);
    write_parquet(&folder.path("huge.parquet"), &huge.batch());
    folder.undrift("train huge.parquet --model model").refused(1, &["`flow`", "too large"]);
    assert!(!folder.path("model").exists());
}

#[test]
fn episodes_that_differ_only_in_a_last_zero_are_two() {
    let folder = Folder::with_model();
    let lines = Log::healthy(1, 2, 43).lines().join("\n");
    folder.write("field.csv", lines.replace("000,0,", "000,1.1,").replace("000,1,", "000,1.10,"));
    folder.run_on("field.csv", "").ok();
    assert_eq!(folder.table("episodes").texts("episode"), ["1.1", "1.10"]);
    let objects = Log::healthy(1, 2, 43).json_lines();
    folder.write(
        "field.jsonl",
        objects.replace("\"episode\":0", "\"episode\":2.1").replace("\"episode\":1", "\"episode\":2.10"),
    );
    folder.run_on("field.jsonl", "").ok();
    assert_eq!(folder.table("episodes").texts("episode"), ["2.1", "2.10"]);
}

#[test]
fn a_field_that_changes_its_case_within_a_file_is_one_column() {
    let facts = Folder::new().check("{\"time\":1,\"flow\":1.5,\"mm\":1,\"MM\":2}\n{\"time\":2,\"Flow\":2.5}\n", "");
    assert_eq!(figures(&facts, "flow"), json!([1.5, 2.5, 0, 0, []]));
    assert_eq!(json!([channel_in(&facts, "mm")["mean"], channel_in(&facts, "MM")["mean"]]), json!([1.0, 2.0]));
}

#[test]
fn a_last_line_is_cut_only_where_the_other_lines_show_it() {
    let folder = Folder::new();
    let rejected = |others: [&str; 2], last: &str| {
        let text =
            log("a,b", 20, |row| format!("1.5,{}", others[row % 2])) + &format!("2026-03-01 09:00:00,1.5,{last}");
        folder.check(text, "")["rows_rejected"].as_u64().unwrap()
    };
    let (fixed, free, whole) = (["48.10", "47.25"], ["48.1", "47.25"], ["1013", "1009"]);
    for (others, last) in
        [(fixed, "47.2"), (free, "4"), (fixed, "4\0\0\0"), (free, "47."), (whole, "10"), (["on", "running"], "runn")]
    {
        assert_eq!(rejected(others, last), 1, "{last} after {others:?}");
    }
    for (others, last) in [
        (fixed, "7.25"),
        (fixed, "47.2\n"),
        (free, "47.2"),
        (whole, "0"),
        (["48.1234567", "47.12345678"], "0.0"),
        (["48", "47.5"], "47"),
        (["on", "running"], "off"),
    ] {
        assert_eq!(rejected(others, last), 0, "{last} after {others:?}");
    }
}
