use std::sync::atomic::Ordering;

use rand::RngExt;
use rand::seq::IndexedRandom;

use super::*;
use crate::time::spelling::is_date_or_time;
use crate::values::text::{number, stands_for_nothing};

const PIECES: &str = ",|;|\t| |\n|\n|\r|\"|{|}|[|]|:|.|-|/|#|0|1|12|2026|1,5|e|T|Z|+|pm|mar|é|年|time|NA|sep=|\"a\":|\u{feff}|\0|2026-03-01|08:00";

#[test]
fn arbitrary_bytes_never_panic_a_parser() {
    let (mut random, pieces) = (undrift_core::numeric::seeded(1, 0), Vec::from_iter(PIECES.split('|')));
    let (file, mut tables) = (tempfile::NamedTempFile::new().unwrap(), 0);
    for round in 0..4000 {
        let text: String = (0..random.random_range(0..if round % 2 == 0 { 8 } else { 120 }))
            .map(|_| *pieces.choose(&mut random).unwrap())
            .collect();
        let _ = (is_date_or_time(&text), number(&text, true), number(&text, false), stands_for_nothing(&text, &[]));
        let mut bytes = text.into_bytes();
        if round % 5 == 0 {
            bytes.iter_mut().step_by(3).for_each(|byte| *byte = random.random());
        }
        std::fs::write(&file, &bytes).unwrap();
        let input = LocalFile { name: "log".to_owned(), ..LocalFile::at(file.path()) };
        let read = |table: InputTable| {
            table
                .read(|_| Projection::Numbers, 7)?
                .chain(table.skim(&table.header.names()[..0], 7)?)
                .try_for_each(|chunk| chunk.map(drop))
        };
        match InputTable::open(input, &IoContext::default()).and_then(read) {
            Ok(()) => tables += 1,
            Err(error) => {
                assert!(!error.to_string().contains("make no sense"), "{:?}", String::from_utf8_lossy(&bytes))
            }
        }
    }
    assert!(tables > 200, "{tables}");
}

fn open(bytes: &[u8]) -> (tempfile::NamedTempFile, InputTable) {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    let table = InputTable::open(LocalFile { wants_digest: true, ..LocalFile::at(file.path()) }, &IoContext::default())
        .unwrap();
    (file, table)
}

/// The line number and the first column's text of each row.
fn cells(chunks: Result<Chunks>) -> Vec<(u64, String)> {
    let mut cells = Vec::new();
    for Chunk { batch, origin, .. } in chunks.unwrap().map(Result::unwrap) {
        let texts = arrow_array::cast::as_string_array(batch.column(0));
        cells.extend((0..batch.num_rows()).map(|row| (origin.position(row), texts.value(row).to_owned())));
    }
    cells
}

#[test]
fn a_csv_file_is_read_twice_however_often_its_keys_are_skimmed() {
    let rows = String::from_iter((0..200_000).map(|row| format!("{row},pump,{row}.25,1.5\n")));
    // The only byte beyond ASCII comes long after the sample.
    let bytes = [b"time,device,flow,heat\n", rows.as_bytes(), b"a comment\n200000,S\xfcd,1.5,1.5\n"].concat();
    let (file, table) = open(&bytes);
    let skimmed = cells(table.skim(&["device"], 1000));
    assert_eq!(skimmed.last(), Some(&(200_003, "Süd".to_owned())));
    assert_eq!(cells(table.skim(&["time", "device"], 65_536)).len(), 200_001);
    let devices = |name: &str| if name == "device" { Projection::AsWritten } else { Projection::Nothing };
    assert!(cells(table.read(devices, 8192)) == skimmed);
    let InputFormat::Text(text) = &table.format else { unreachable!() };
    let sample = 2 << 20;
    assert_eq!(text.source.bytes_read.load(Ordering::Relaxed), 2 * bytes.len() + sample);
    assert_eq!(table.digest(), crate::digest::of_file(file.path()).ok());
    assert_eq!(cells(table.skim(&["flow"], 1000))[1].1, "1.25", "a column that is not cached is read from the file");
}

#[test]
fn every_column_of_a_long_table_is_skimmed_without_reading_the_file() {
    let rows = String::from_iter((0..100_000).map(|row| format!("{row},flow,{row}.25\n")));
    let (_file, table) = open(format!("time,tag,value\n{rows}").as_bytes());
    let InputFormat::Text(text) = &table.format else { unreachable!() };
    let scanned = text.source.bytes_read.load(Ordering::Relaxed);
    let skimmed = Vec::from_iter(table.skim(&table.header.names(), 65_536).unwrap().map(|chunk| chunk.unwrap().batch));
    assert_eq!(text.source.bytes_read.load(Ordering::Relaxed), scanned);
    assert!(table.read(|_| Projection::AsWritten, 65_536).unwrap().map(|chunk| chunk.unwrap().batch).eq(skimmed));
}

#[test]
fn units_read_the_same_in_every_documented_encoding() {
    for name in ["°C", "µm", "m²", "µg/m³", "Größe"] {
        let text = format!("time,{name},x {name}\n1,2,3\n2,3,4\n");
        let legacy = encoding_rs::WINDOWS_1252.encode(&text).0.into_owned();
        let unmarked = text.encode_utf16().flat_map(u16::to_be_bytes).collect();
        let damaged = [text.as_bytes(), b"3,4,\xff\n"].concat();
        for bytes in [legacy, unmarked, damaged] {
            assert_eq!(open(&bytes).1.header.names()[1], name);
        }
    }
}

#[test]
fn a_stray_byte_long_before_the_first_utf8_does_not_decide_the_encoding() {
    let rows = String::from_iter((0..300_000).map(|row| format!("{row},pump,{row}.25\n")));
    let bytes = [b"time,device,flow\n0,\xff,1.5\n", rows.as_bytes(), "1,Süd,1.5\n2,Süd,1.5\n".as_bytes()].concat();
    let (_file, table) = open(&bytes);
    let last = table.skim(&["device"], 1000).unwrap().last().unwrap().unwrap().batch;
    assert_eq!(arrow_array::cast::as_string_array(last.column(0)).iter().next_back(), Some(Some("Süd")));
}
