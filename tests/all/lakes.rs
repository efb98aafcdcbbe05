//! Delta tables, written here as the protocol describes them. `python/tests/test_lakes.py` has those of a real writer.

use std::cell::Cell;
use std::ops::Range;

use serde_json::{Value, json};

use crate::support::*;

const RUN: &str = "run --input lake --model model --out out --json";

/// The table `lake/readings`, of one device, whose name is in the log alone.
pub struct Delta {
    pub folder: Folder,
    pub log: Log,
    next: Cell<u64>,
}

impl Delta {
    pub fn new(episodes: usize) -> Self {
        let table = Self { folder: Folder::with_model(), log: Log::healthy(1, episodes, 910), next: Cell::new(0) };
        table.commit(&[json!({"protocol": {"minReaderVersion": 1, "minWriterVersion": 2}}), metadata(json!({}))]);
        table
    }

    pub fn commit(&self, actions: &[Value]) {
        let version = self.next.replace(self.next.get() + 1);
        let lines = String::from_iter(actions.iter().map(|action| format!("{action}\n")));
        self.folder.write(&format!("lake/readings/_delta_log/{version:020}.json"), lines);
    }

    /// Writes the file of these episodes, and returns the action that adds it.
    pub fn add(&self, episodes: Range<usize>, is_new: bool) -> Value {
        let path = self.folder.path(&format!("lake/readings/a b/{}-{}.parquet", episodes.start, episodes.end));
        let rows = self.log.picked(episodes.start * ROWS..episodes.end * ROWS).batch();
        write_parquet(&path, &rows.project(&[1, 2, 3, 4, 5, 6, 7]).unwrap());
        json!({"add": {
            "path": path_of(episodes),
            "size": path.metadata().unwrap().len(),
            "partitionValues": {"device": "007"},
            "modificationTime": self.next.get(),
            "dataChange": is_new,
        }})
    }

    pub fn compact(&self, parts: &[Range<usize>]) {
        let whole = self.add(parts[0].start..parts[parts.len() - 1].end, false);
        self.commit(&Vec::from_iter(parts.iter().map(|part| remove(part.clone(), false)).chain([whole])));
    }

    #[track_caller]
    pub fn assert_results_have(&self, episodes: usize) {
        assert_eq!(bits(&self.folder.corrected("flow")), bits(&self.log.column("flow")[..episodes * ROWS]));
        assert_eq!(self.folder.table("corrected").only("device", "007").len(), episodes * ROWS);
    }
}

fn path_of(episodes: Range<usize>) -> String {
    format!("a%20b/{}-{}.parquet", episodes.start, episodes.end)
}

fn remove(episodes: Range<usize>, is_change: bool) -> Value {
    json!({"remove": {"path": path_of(episodes), "dataChange": is_change}})
}

fn metadata(configuration: Value) -> Value {
    let schema = json!({"type": "struct", "fields": [{"name": "device", "type": "string"}]}).to_string();
    json!({"metaData": {"id": "one", "schemaString": schema, "partitionColumns": ["device"], "configuration": configuration}})
}

#[test]
fn each_row_is_read_once_however_the_table_is_compacted_between_starts() {
    let table = Delta::new(6);
    let run = || table.folder.undrift(RUN);
    (0..2).for_each(|episode| table.commit(&[table.add(episode..episode + 1, true)]));
    table.compact(&[0..1, 1..2]);
    // A writer has yet to commit this one.
    table.add(2..3, true);
    run().ok();
    table.assert_results_have(2);
    table.folder.run_on("lake/readings/*/*.parquet", "").ok();
    table.assert_results_have(2);
    table.folder.run_on("lake", "").ok();

    table.commit(&[table.add(2..3, true)]);
    table.compact(&[0..2, 2..3]);
    table.commit(&[table.add(3..4, true)]);
    run().ok();
    table.assert_results_have(4);
    table.compact(&[0..3, 3..4]);
    assert_eq!(run().ok().json()["up_to_date"], true);

    // Old rows expire, and new ones are compacted and vacuumed before they are read.
    table.commit(&[remove(0..4, true)]);
    (4..6).for_each(|episode| table.commit(&[table.add(episode..episode + 1, true)]));
    table.compact(&[4..5, 5..6]);
    std::fs::remove_file(table.folder.path("lake/readings/a b/4-5.parquet")).unwrap();
    run().ok();
    table.assert_results_have(6);

    table.commit(&[remove(4..6, true), table.add(4..5, true)]);
    run().refused(1, &["lake/readings", "rewrote", "--overwrite"]);
    table.assert_results_have(6);
}

#[test]
fn a_stopped_run_finishes_the_files_that_it_began_with() {
    let table = Delta::new(801);
    table.commit(&[table.add(0..800, true)]);
    let mut run =
        table.folder.start("run --input lake --model model --out out --workers 1 --set checkpoint.interval=5ms");
    run.commits(1);
    assert_eq!(run.stop()["stopped"], true);
    table.commit(&[table.add(800..801, true)]);
    table.compact(&[0..800, 800..801]);
    table.folder.undrift(RUN).ok();
    assert_eq!(
        table.folder.table("corrected").floats("time"),
        Vec::from_iter(table.log.milliseconds.iter().map(|&time| time as f64))
    );
}

#[test]
fn new_rows_that_can_no_longer_be_found_are_not_passed_over() {
    let table = Delta::new(2);
    table.commit(&[table.add(0..1, true)]);
    table.folder.undrift(RUN).ok();
    table.commit(&[table.add(1..2, true)]);
    table.compact(&[0..1, 1..2]);
    std::fs::remove_file(table.folder.path("lake/readings/a b/1-2.parquet")).unwrap();
    table.folder.undrift(RUN).refused(1, &["a b/1-2.parquet", "VACUUM"]);
    std::fs::remove_file(table.folder.path("lake/readings/_delta_log/00000000000000000002.json")).unwrap();
    table.folder.undrift(RUN).refused(1, &["lacks version 2"]);
}

#[test]
fn a_checkpoint_stands_for_the_commits_before_it_once_it_is_whole() {
    let table = Delta::new(2);
    let protocol = json!({"protocol": {"minReaderVersion": 3, "readerFeatures": ["v2Checkpoint", "timestampNtz"]}});
    let first = table.add(0..1, true);
    table.commit(&[]);
    table.commit(&[table.add(1..2, true)]);
    let log = |name: &str| format!("lake/readings/_delta_log/{name}");
    let lines = format!("{protocol}\n{}\n{first}\n", metadata(json!({})));
    table.folder.write(&log("00000000000000000001.checkpoint.80a083e8-7026-4e79-81be-64bd76c43a11.json"), lines);
    table.folder.write(&log("00000000000000000002.checkpoint.0000000001.0000000002.parquet"), "half of one");
    table.folder.undrift(RUN).ok();
    table.assert_results_have(2);
}

#[test]
fn tables_that_would_be_misread_are_refused_by_name() {
    let features = |name: &str| json!({"protocol": {"minReaderVersion": 3, "readerFeatures": [name]}});
    for (actions, words) in [
        (vec![features("columnMapping"), metadata(json!({"delta.columnMapping.mode": "name"}))], "column mapping"),
        (vec![features("catalogManaged")], "`catalogManaged`"),
        (vec![json!({"protocol": {"minReaderVersion": 4}})], "reader version 4"),
        (
            vec![json!({"add": {"path": "x", "dataChange": true, "deletionVector": {"cardinality": 1}}})],
            "deletion vectors",
        ),
        (vec![json!({"add": {"path": "file:/other/x.parquet", "dataChange": true}})], "outside its folder"),
        (vec![json!({"add": 7})], "damaged"),
    ] {
        let table = Delta::new(1);
        table.commit(&[table.add(0..1, true)]);
        table.commit(&actions);
        table.folder.undrift(RUN).refused(1, &["lake/readings", words]);
    }
    for (record, name) in [("metadata/v1.metadata.json", "Iceberg"), (".hoodie/hoodie.properties", "Hudi")] {
        let folder = Folder::with_model();
        let data = if name == "Iceberg" { "lake/t/data/day=1" } else { "lake/t/day=1" };
        write_parquet(&folder.path(&format!("{data}/a.parquet")), &Log::healthy(1, 1, 911).batch());
        folder.write(&format!("lake/t/{record}"), "{}");
        for input in ["lake", "lake/t", data, &format!("{data}/*.parquet")] {
            folder.run_on(input, "").refused(1, &["lake/t is", name]);
        }
    }
}
