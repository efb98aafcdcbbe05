//! Logs in S3, on a mock that has the faults and the strictness of real stores. `check.rs` has a real one.

use std::collections::{BTreeMap, HashMap};
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::sync::{Arc, Mutex, MutexGuard};

use percent_encoding::percent_decode_str;
use sha2::{Digest, Sha256};

use crate::lakes::Delta;
use crate::support::*;

#[derive(Default)]
struct Contents {
    objects: BTreeMap<String, Vec<u8>>,
    /// Only what begins so may be listed or read.
    scope: String,
    forbids_listing: bool,
    /// The connection breaks after so many bytes of an object.
    breaks_after: Option<usize>,
    fetched: Vec<String>,
}

/// The bucket `logs`, for the key `tests`.
struct Store {
    endpoint: String,
    contents: Arc<Mutex<Contents>>,
}

fn etag(bytes: &[u8]) -> String {
    format!("\"{}\"", String::from_iter(Sha256::digest(bytes).iter().map(|byte| format!("{byte:02x}"))))
}

/// Two keys to a page.
fn page(contents: &Contents, prefix: &str, after: &str) -> String {
    let mut rest = contents.objects.iter().filter(|(key, _)| key.starts_with(prefix) && key.as_str() > after);
    let listed = Vec::from_iter(rest.by_ref().take(2));
    let more = match rest.next() {
        Some(_) => {
            format!("<IsTruncated>true</IsTruncated><NextContinuationToken>{}</NextContinuationToken>", listed[1].0)
        }
        None => "<IsTruncated>false</IsTruncated>".to_owned(),
    };
    let entry = |(key, bytes): &(&String, &Vec<u8>)| {
        format!("<Contents><Key>{key}</Key><ETag>{}</ETag><Size>{}</Size></Contents>", etag(bytes), bytes.len())
    };
    format!("<ListBucketResult>{more}{}</ListBucketResult>", String::from_iter(listed.iter().map(entry)))
}

fn answer(socket: &mut TcpStream, contents: &mut Contents) -> std::io::Result<()> {
    let lines = Vec::from_iter(BufReader::new(&*socket).lines().map_while(Result::ok).take_while(|it| !it.is_empty()));
    let headers: HashMap<_, _> = lines.iter().filter_map(|line| line.split_once(": ")).collect();
    let [method, target, _] = Vec::from_iter(lines[0].split(' '))[..] else { unreachable!() };
    let decoded = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    let query: HashMap<_, _> = query.split('&').filter_map(|pair| pair.split_once('=')).collect();
    let key = decoded(query.get("prefix").copied().or(path.strip_prefix("/logs/")).unwrap_or(""));
    let is_allowed = headers.get("authorization").is_some_and(|it| it.contains("Credential=tests/"))
        && key.starts_with(&contents.scope)
        && (query.is_empty() || !contents.forbids_listing);
    let refusal = |code: &str| format!("<Error><Code>{code}</Code></Error>").into_bytes();
    let (mut tag, mut most) = (String::new(), usize::MAX);
    let (status, body) = match contents.objects.get(&key) {
        _ if !is_allowed => (403, refusal("AccessDenied")),
        _ if !query.is_empty() => {
            (200, page(contents, &key, &decoded(query.get("continuation-token").unwrap_or(&""))).into_bytes())
        }
        None => (404, refusal("NoSuchKey")),
        Some(bytes) => {
            contents.fetched.extend((method == "GET").then(|| key.clone()));
            (tag, most) = (format!("ETag: {}\r\n", etag(bytes)), contents.breaks_after.unwrap_or(most));
            let from = headers.get("range").map(|range| range["bytes=".len()..].trim_end_matches('-').parse().unwrap());
            (if from.is_some() { 206 } else { 200 }, bytes[from.unwrap_or(0)..].to_vec())
        }
    };
    write!(socket, "HTTP/1.1 {status} -\r\nConnection: close\r\n{tag}Content-Length: {}\r\n\r\n", body.len())?;
    socket.write_all(&body[..if method == "HEAD" { 0 } else { body.len().min(most) }])
}

impl Store {
    fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let this = Self { endpoint: format!("http://{}", listener.local_addr().unwrap()), contents: Arc::default() };
        let contents = this.contents.clone();
        std::thread::spawn(move || {
            listener.incoming().for_each(|socket| _ = answer(&mut socket.unwrap(), &mut contents.lock().unwrap()));
        });
        this
    }

    fn contents(&self) -> MutexGuard<'_, Contents> {
        self.contents.lock().unwrap()
    }

    fn put(&self, key: &str, bytes: impl Into<Vec<u8>>) {
        self.contents().objects.insert(key.to_owned(), bytes.into());
    }

    /// With none of this machine's settings, and no keys. Every address is the mock's.
    fn command(&self, folder: &Folder, line: &str) -> Command {
        let mut command = folder.command(&format!("run --model model --out out --json --input {line}"));
        command.env_clear().env("HOME", folder.path("")).env("AWS_ALLOW_HTTP", "true");
        command.env("AWS_ENDPOINT", &self.endpoint).env("AWS_METADATA_ENDPOINT", &self.endpoint);
        command
    }

    fn run(&self, folder: &Folder, line: &str) -> Exit {
        finish(self.command(folder, line).env("AWS_ACCESS_KEY_ID", "tests").env("AWS_SECRET_ACCESS_KEY", "dummy"))
    }
}

fn episode(log: &Log, number: usize) -> String {
    log.picked(number * ROWS..(number + 1) * ROWS).lines().join("\n")
}

#[test]
fn any_key_is_read_and_no_marker_with_rights_for_one_prefix_only() {
    let (folder, log, store) = (Folder::with_model(), Log::healthy(1, 3, 920), Store::start());
    let keys = ["field/a[1].csv", "field//b+c%20.csv", "field/old.parquet/c.csv"];
    keys.iter().enumerate().for_each(|(number, key)| store.put(key, episode(&log, number)));
    for marker in ["field/", "field/old.parquet", "field/old.parquet/", "field/new.parquet/", "field/x_$folder$"] {
        store.put(marker, "");
    }
    store.put("field/_temporary/a.csv", episode(&log, 0));
    store.contents().scope = "field/".to_owned();
    for (input, rows) in [
        ("field", 0..3 * ROWS),
        ("field/", 0..3 * ROWS),
        ("field/a[1].csv", 0..ROWS),
        ("field//b+c%20.csv", ROWS..2 * ROWS),
        ("field/*.parquet", 2 * ROWS..3 * ROWS),
    ] {
        let exit = store.run(&folder, &format!("s3://logs/{input} --overwrite")).ok();
        assert!(!exit.err.contains("Not read"), "{}", exit.err);
        assert_eq!(bits(&folder.corrected("flow")), bits(&log.column("flow")[rows]), "{input}");
    }
    store.run(&folder, "s3://logs/other").refused(1, &["s3://logs/other", "AccessDenied"]);
    store.run(&folder, "s3://logs/field/none").refused(1, &["holds no file"]);
    store.contents().forbids_listing = true;
    assert_eq!(store.run(&folder, "s3://logs/field/a[1].csv --overwrite").ok().json()["rows_out"], ROWS);
}

#[test]
fn a_broken_download_goes_on_and_a_dead_link_is_not_blamed_on_the_keys() {
    let (folder, log, store) = (Folder::with_model(), Log::healthy(1, 1, 921), Store::start());
    store.put("a.csv", episode(&log, 0));
    store.contents().breaks_after = Some(1000);
    store.run(&folder, "s3://logs/a.csv").ok();
    assert!(store.contents().fetched.len() > 5);
    assert_eq!(bits(&folder.corrected("flow")), bits(log.column("flow")));
    store.contents().breaks_after = Some(0);
    let exit = store.run(&folder, "s3://logs/a.csv --overwrite");
    exit.refused(1, &["s3://logs/a.csv", "Check the network"]);
    assert!(!exit.err.contains("KEY"));
}

#[test]
fn only_new_objects_are_fetched_and_a_changed_one_is_noticed() {
    let (folder, log, store) = (Folder::with_model(), Log::healthy(1, 3, 922), Store::start());
    for number in 0..3 {
        store.put(&format!("field/{number}.csv"), episode(&log, number));
        store.run(&folder, "s3://logs/field").ok();
    }
    assert_eq!(store.run(&folder, "s3://logs/field").ok().json()["up_to_date"], true);
    assert_eq!(store.contents().fetched, ["field/0.csv", "field/1.csv", "field/2.csv"]);
    assert_eq!(bits(&folder.corrected("flow")), bits(log.column("flow")));
    store.put("field/1.csv", episode(&log, 1).replace("unit-000", "unit-999"));
    store.run(&folder, "s3://logs/field").refused(1, &["field/1.csv has changed"]);
}

#[test]
fn a_profile_gives_the_keys_unless_the_variables_do() {
    let (folder, store) = (Folder::with_model(), Store::start());
    store.put("a.csv", episode(&Log::healthy(1, 1, 923), 0));
    let keys = |id: &str| format!("aws_access_key_id = {id}\naws_secret_access_key = dummy\n");
    folder.write(".aws/credentials", format!("[default]\n{}\n[plant]\n# ours\n{}", keys("other"), keys("tests")));
    folder.write(".aws/config", format!("[profile mill]\n{}\n[profile office]\nsso_session = work\n", keys("tests")));
    let run = |profile: &str| finish(store.command(&folder, "s3://logs/a.csv").env("AWS_PROFILE", profile));
    for profile in ["plant", "mill"] {
        assert_eq!(run(profile).ok().json()["rows_out"], ROWS);
    }
    run("").refused(1, &["AccessDenied"]);
    run("plnat").refused(1, &["AWS_PROFILE is `plnat`"]);
    run("office").refused(1, &["sso_session", "export-credentials"]);
    store.run(&folder, "s3://logs/a.csv").ok();
}

#[test]
fn a_delta_table_is_read_by_its_log_and_others_are_refused() {
    let (table, store) = (Delta::new(3), Store::start());
    let run = || {
        for path in files_in(&table.folder.path("lake")) {
            let key = path.strip_prefix(table.folder.path("")).unwrap().to_str().unwrap();
            store.put(key, std::fs::read(&path).unwrap());
        }
        store.run(&table.folder, "s3://logs/lake")
    };
    (0..2).for_each(|episode| table.commit(&[table.add(episode..episode + 1, true)]));
    table.compact(&[0..1, 1..2]);
    run().ok();
    table.assert_results_have(2);
    table.commit(&[table.add(2..3, true)]);
    run().ok();
    table.compact(&[0..2, 2..3]);
    run().ok();
    table.assert_results_have(3);
    let fetched = Vec::from_iter(store.contents().fetched.drain(..).filter(|key| key.ends_with(".parquet")));
    assert_eq!(fetched, ["lake/readings/a b/0-2.parquet", "lake/readings/a b/2-3.parquet"]);
    store.put("lake/other/metadata/v1.metadata.json", "{}");
    run().refused(1, &["s3://logs/lake/other is an Iceberg table"]);
}
