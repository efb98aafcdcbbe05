//! Text, workbooks and JSON, as loggers and spreadsheets save them.

use std::io::Write;

use rand::RngExt;
use rand::rngs::ChaCha8Rng;
use rand::seq::IndexedRandom;
use serde_json::json;

use crate::support::*;

fn grouped(number: f64, [decimal, thousands]: [&str; 2]) -> String {
    let text = format!("{:.2}", number.abs());
    let (whole, fraction) = text.split_once('.').unwrap();
    let groups = Vec::from_iter(whole.as_bytes().rchunks(3).rev().map(|group| str::from_utf8(group).unwrap()));
    format!("{}{}{decimal}{fraction}", if number < 0.0 { "-" } else { "" }, groups.join(thousands))
}

fn saved(log: &Log, random: &mut ChaCha8Rng) -> Vec<u8> {
    let mut pick = |all: &[&'static str]| *all.choose(random).unwrap();
    let (separator, end) = (pick(&[",", ";", "\t", "|", "   "]), pick(&["\n", "\r\n", "\r"]));
    let is_aligned = separator.starts_with(' ');
    let marks: Vec<&str> = pick(&["._", ",_", "._,", ",_.", "._'"]).split('_').collect();
    let format = pick(&[
        "%Y-%m-%dT%H:%M:%SZ",
        "%d.%m.%Y %H:%M:%S",
        "%m/%d/%Y %I:%M:%S %p",
        "%d-%b-%Y %H:%M:%S%.3f",
        "%s",
        "%s%3f",
    ]);
    let nothing = if is_aligned { "NA" } else { pick(&["", "NA", "-", "#N/A", "Bad", "I/O Timeout", "NaN"]) };
    let (quotes, names) = (
        pick(&["", "", "\""]),
        pick(&["device episode time speed flow heat power load", "Device EPISODE Time Speed FLOW Heat Power Load"]),
    );
    let trailing = if is_aligned { "" } else { pick(&["", "", separator]) };
    let line = |cells: Vec<String>| {
        let quoted = |cell: &String| {
            if cell.contains(separator) { format!("\"{cell}\"") } else { format!("{quotes}{cell}{quotes}") }
        };
        Vec::from_iter(cells.iter().map(quoted)).join(separator) + trailing
    };
    let header = line(names.split(' ').map(str::to_owned).collect());
    let mut lines = Vec::from_iter(
        pick(&["", "Export of line 2\n", "# made by the logger\n# serial 4471\n\n"]).lines().map(str::to_owned),
    );
    lines.push(header.clone());
    lines.extend(
        (pick(&["", "units"]) == "units")
            .then(|| line("- - - m/s l/min °C kW %".split(' ').map(str::to_owned).collect())),
    );
    let between = pick(&["", "blank", "header"]);
    for row in 0..log.len() {
        lines.extend(
            (row == 30 && !between.is_empty())
                .then(|| if between == "header" { header.clone() } else { String::new() }),
        );
        let time = chrono::DateTime::from_timestamp_millis(log.milliseconds[row]).unwrap().format(format).to_string();
        let values = log
            .row(row)
            .into_iter()
            .map(|value| if value.is_nan() { nothing.to_owned() } else { grouped(value, [marks[0], marks[1]]) });
        lines.push(line(
            [log.devices[row].clone(), log.episodes[row].to_string(), time].into_iter().chain(values).collect(),
        ));
    }
    let text = lines.join(end) + pick(&["", end, end]);
    let bytes = match pick(&["utf-8", "marked", "utf-16", "1252"]) {
        "marked" => format!("\u{feff}{text}").into_bytes(),
        "utf-16" => format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
        "1252" => encoding_rs::WINDOWS_1252.encode(&text).0.into_owned(),
        _ => text.into_bytes(),
    };
    match pick(&["", "", "gzip", "zstd"]) {
        "gzip" => gzipped(&bytes),
        "zstd" => zstd::encode_all(&bytes[..], 1).unwrap(),
        _ => bytes,
    }
}

fn gzipped(bytes: &[u8]) -> Vec<u8> {
    let mut packer = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    packer.write_all(bytes).and_then(|()| packer.finish()).unwrap()
}

#[test]
fn a_table_in_any_dialect_reads_back_the_same() {
    let (folder, mut log) = (Folder::with_model(), Log::healthy(2, 1, 600).picked((0..25).chain(ROWS..ROWS + 25)));
    log.devices = (0..log.len()).map(|row| ["007", "Süd"][row / 25].to_owned()).collect();
    for channel in CHANNELS.into_iter().chain(["load"]) {
        log = log.edited(channel, 0..50, |row, value| {
            if row % 17 == 3 && channel != "load" { f64::NAN } else { (value * 1e4).round() / 100.0 }
        });
    }
    for seed in 0..150 {
        folder.write("field.txt", saved(&log, &mut seeded(seed)));
        let exit = folder.run_on("field.txt", "--set correction.mode=monitor --workers 1");
        assert_eq!(exit.code, 0, "seed {seed}: {}", exit.err);
        let corrected = folder.table("corrected");
        assert_eq!(corrected.texts("device"), log.devices, "seed {seed}");
        assert_eq!(
            corrected.texts("time"),
            Vec::from_iter((0..50).map(|row| log.time(row).replace(' ', "T") + "Z")),
            "seed {seed}"
        );
        log.columns
            .iter()
            .for_each(|(name, values)| assert_eq!(bits(&corrected.floats(name)), bits(values), "seed {seed}, {name}"));
    }
}

#[test]
fn each_kind_of_export_is_read_as_it_is() {
    let folder = Folder::new();
    let cases = [
        ("TOA5,mast,,\ntime,a,b,c\nTS,m/s,C,V\n,Avg,Avg,Min\n1,2,5,0\n2,4,5,0\n", "a", 2, 0),
        ("sep=;\nMean;9;9\nSerial;77;78\nDate Time;a;b\n2026-01-01 08:00;2,5;1\n2026-01-01 08:01;3,5;1\n", "a", 2, 0),
        ("1,2,7\n2,4,7\n3,3,7\n", "column_2", 3, 0),
        ("# time,a,b\n1,2,0\n\n2,4,0\n3,3\n4,,1\nEnd of report\n", "a", 4, 1),
        ("time   a    b\n   1   2.0  1\n   2   4.0  1\n", "a", 2, 0),
        ("time,a\n1,2\n2,Bad Input\n3,#DIV/0!\n4,4\n", "a", 4, 2),
        ("[{\"time\": 1, \"a\": 2},\n {\"time\": 2, \"a\": \"4\", \"b\": 1}]", "a", 2, 0),
        ("{\"rows\": [{\"time\": 1, \"m\": {\"a\": 2}}, {\"time\": 2, \"m\": {\"a\": 4}}]}", "m.a", 2, 0),
        ("{\"time\": 1, \"a\": 2}\n{\"time\": 2}\n{\"a\": 4, \"time\": 3}\n", "a", 3, 1),
    ];
    for (text, name, rows, missing) in cases {
        let facts = folder.check(text, "");
        let channel = channel_in(&facts, name);
        assert_eq!(
            json!([facts["rows"], channel["mean"], channel["missing"], facts["to_set"]]),
            json!([rows, 3.0, missing, []]),
            "{text}"
        );
    }
    assert_eq!(folder.check(cases[5].0, "")["missing_values"], json!({"#DIV/0!": 1, "Bad Input": 1}));
    assert_eq!(channel_in(&folder.check("time,a,pump\n1,2,ON\n2,4,off\n", "--actions pump"), "pump")["mean"], 0.5);
}

#[test]
fn two_readings_get_a_question_and_its_answer_settles_it() {
    let folder = Folder::new();
    let cases = [
        ("time,a,,time,a\n1,2,,1,8\n2,4,,5,9\n", "input.table=1", "side by side"),
        ("time\ta\n1\t2,000\n2\t4,000\n", "input.decimal=,", "log.csv:2"),
        (
            "start,end,a\n2026-01-01 08:00,2026-01-01 09:00,2\n2026-01-01 09:00,2026-01-01 10:00,4\n",
            "input.time=end",
            "start, end",
        ),
    ];
    for (text, answer, words) in cases {
        assert!(folder.check(text, "")["to_set"][0]["question"].as_str().unwrap().contains(words), "{text}");
        folder.undrift("train log.csv --model model").refused(1, &[words]);
        let facts = folder.check(text, &format!("--set {answer}"));
        assert_eq!(json!([channel_in(&facts, "a")["mean"], facts["to_set"]]), json!([3.0, []]), "{text}");
    }
}

/// Each sheet's rows are its cells' XML.
fn workbook(sheets: &[(&str, Vec<String>)]) -> Vec<u8> {
    let each = |of: &dyn Fn(usize, &str) -> String| {
        (1..).zip(sheets).map(|(number, sheet)| of(number, sheet.0)).collect::<String>()
    };
    let kind = "http://schemas.openxmlformats.org/officeDocument/2006/relationships";
    let mut parts = vec![
        (
            "_rels/.rels".to_owned(),
            format!(
                r#"<Relationships><Relationship Id="r" Type="{kind}/officeDocument" Target="xl/workbook.xml"/></Relationships>"#
            ),
        ),
        (
            "xl/workbook.xml".to_owned(),
            format!(
                r#"<workbook xmlns:r="{kind}"><sheets>{}</sheets></workbook>"#,
                each(&|at, name| format!(r#"<sheet name="{name}" sheetId="{at}" r:id="r{at}"/>"#))
            ),
        ),
        (
            "xl/_rels/workbook.xml.rels".to_owned(),
            format!(
                "<Relationships>{}</Relationships>",
                each(&|at, _| format!(
                    r#"<Relationship Id="r{at}" Type="{kind}/worksheet" Target="worksheets/{at}.xml"/>"#
                ))
            ),
        ),
        (
            "xl/styles.xml".to_owned(),
            r#"<styleSheet><cellXfs><xf numFmtId="0"/><xf numFmtId="22"/></cellXfs></styleSheet>"#.to_owned(),
        ),
    ];
    for (number, (_, rows)) in (1..).zip(sheets) {
        let rows: String = rows.iter().map(|cells| format!("<row>{cells}</row>")).collect();
        parts.push((
            format!("xl/worksheets/{number}.xml"),
            format!("<worksheet><sheetData>{rows}</sheetData></worksheet>"),
        ));
    }
    let mut archive = zip::ZipWriter::new(std::io::Cursor::new(Vec::new()));
    for (name, xml) in parts {
        archive.start_file(name, zip::write::SimpleFileOptions::default()).unwrap();
        archive.write_all(xml.as_bytes()).unwrap();
    }
    archive.finish().unwrap().into_inner()
}

#[test]
fn a_workbook_gives_its_sheet_of_data_with_its_dates() {
    let texts = |all: &str| {
        all.split(' ').map(|text| format!(r#"<c t="inlineStr"><is><t>{text}</t></is></c>"#)).collect::<String>()
    };
    let row = |hour: u32| {
        format!(r#"{}<c s="1"><v>{}</v></c><c><v>{hour}</v></c>"#, texts("007"), 46_023.0 + f64::from(hour) / 24.0)
    };
    let data = Vec::from_iter([texts("Report"), texts("device when a")].into_iter().chain((0..25).map(row)));
    let folder = Folder::new();
    let facts = folder.check(workbook(&[("Notes", vec![texts("about")]), ("Data", data.clone())]), "");
    let found = json!([
        facts["device_names"],
        facts["first_time"],
        facts["last_time"],
        channel_in(&facts, "a")["mean"],
        facts["to_set"]
    ]);
    assert_eq!(found, json!([["007"], "2026-01-01T00:00:00Z", "2026-01-02T00:00:00Z", 12.0, []]));
    assert_eq!(
        folder.check(workbook(&[("One", data.clone()), ("Two", data)]), "")["to_set"][0]["setting"],
        "input.sheet=One"
    );
    let mixed = [texts("time a"), "<c><v>1</v></c><c><v>38.5</v></c>".to_owned(), texts("2 38,887")];
    let mixed = workbook(&[("Data", mixed.into())]);
    assert_eq!(folder.check(&mixed, "")["to_set"][0]["setting"], "input.decimal=.");
    assert_eq!(channel_in(&folder.check(&mixed, "--set input.decimal=,"), "a")["max"], 38.887);
}

#[test]
fn what_unpacks_or_nests_beyond_its_limit_is_refused() {
    let folder = Folder::new();
    folder.write("big.csv.gz", gzipped(format!("time,a\n{}", "1,2\n".repeat(1 << 19)).as_bytes()));
    folder
        .undrift("check big.csv.gz --set input.unpacked_mb=1")
        .refused(1, &["big.csv.gz", "limit of 1 MB", "input.unpacked_mb"]);
    let deep = format!(
        "{{\"time\": 1, \"a\": 2}}\n{{\"time\": 2, \"a\": 4}}\n{}1{}\n",
        "{\"a\":".repeat(9999),
        "}".repeat(9999)
    );
    assert!(
        folder.check(deep, "")["rejections"][0]
            .as_str()
            .unwrap()
            .contains("log.csv:3: the row is nested more than 32 deep")
    );
}

#[test]
fn paths_name_devices_and_files_may_lack_a_channel() {
    let (folder, log) = (Folder::with_model(), Log::healthy(2, 1, 601));
    let lines = Vec::from_iter(log.lines().iter().map(|line| line.splitn(3, ',').nth(2).unwrap().to_owned()));
    let without_speed = |line: &String| {
        Vec::from_iter(line.split(',').enumerate().filter(|(at, _)| *at != 1).map(|(_, cell)| cell)).join(",")
    };
    folder.write("logs/007/a.csv", lines[..=ROWS].join("\n"));
    folder.write(
        "logs/008/b.csv",
        Vec::from_iter(lines[..1].iter().chain(&lines[ROWS + 1..]).map(without_speed)).join("\n"),
    );
    let pattern = "--set input.path_pattern={device}/{episode}.csv";
    folder.run_on("logs", pattern).ok();
    let second = folder.table("corrected").only("device", "008").only("episode", "b");
    assert_eq!(bits(&second.floats("flow")), bits(&log.column("flow")[ROWS..]));
    assert_eq!(bits(&second.floats("speed")), [None; ROWS]);
    folder.run_on("logs/008", pattern).refused(1, &["no column `speed`", "input.columns.speed.optional=true"]);
    assert_eq!(
        folder.run_on("logs/008", &format!("{pattern} --set input.columns.speed.optional=true")).ok().json()["rows_out"],
        ROWS
    );
}

#[test]
fn corrected_rows_as_csv_hold_no_formula() {
    let (folder, mut log) = (Folder::with_model(), Log::drifting(1, 4, 602).with("=note", vec![-1.0; 4 * ROWS]));
    log.devices.fill("=1+1".to_owned());
    folder.run(&log, "");
    let expected = folder.corrected("flow");
    folder.run(&log, "--set output.files=csv");
    let text = std::fs::read_to_string(folder.path("out/corrected/part-00000000.csv")).unwrap();
    assert!(
        text.starts_with(
            "device,episode,time,speed,flow,heat,power,load,'=note,status,non_finite\n'=1+1,0,2027-01-15T08:00:00Z,"
        ),
        "{text}"
    );
    assert_eq!(
        Vec::from_iter(text.lines().skip(1).map(|line| line.split(',').nth(4).unwrap().parse::<f64>().unwrap())),
        expected
    );
    assert_eq!(folder.table("posteriors").len(), 16);
    assert_eq!(
        folder.undrift("run --input field.parquet --model model --out - --set output.stdout=csv").ok().out,
        text
    );
}

#[test]
fn a_damaged_export_never_panics() {
    let (folder, log, mut random) = (Folder::new(), Log::healthy(1, 1, 603).picked(0..12), seeded(604));
    for round in 0..120 {
        let mut bytes = if round % 4 == 0 { log.json_lines().into_bytes() } else { saved(&log, &mut random) };
        for _ in 0..random.random_range(1..40) {
            let at = random.random_range(0..bytes.len());
            bytes[at] =
                if random.random() { random.random() } else { *b",;\"\n\r\t .:/-{}[]0#".choose(&mut random).unwrap() };
        }
        folder.write("log.csv", bytes);
        let exit = folder.undrift("check log.csv");
        assert!(
            exit.code <= 1 && !exit.err.contains("internal error") && !exit.err.contains("make no sense"),
            "{round}: {}",
            exit.err
        );
    }
}
