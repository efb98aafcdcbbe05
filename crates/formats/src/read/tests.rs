use rand::RngExt;
use rand::seq::IndexedRandom;

use super::*;
use crate::text_values::{number, stands_for_nothing};
use crate::time::spelling::is_moment;

const PIECES: &str = ",|;|\t| |\n|\n|\r|\"|{|}|[|]|:|.|-|/|#|0|1|12|2026|1,5|e|T|Z|+|pm|mar|é|年|time|NA|sep=|\"a\":|\u{feff}|\0|2026-03-01|08:00";

#[test]
fn arbitrary_bytes_never_panic_a_parser() {
    let (mut random, pieces) = (undrift_core::numeric::seeded(1, 0), Vec::from_iter(PIECES.split('|')));
    let (file, mut tables) = (tempfile::NamedTempFile::new().unwrap(), 0);
    for round in 0..4000 {
        let text: String = (0..random.random_range(0..if round % 2 == 0 { 8 } else { 120 }))
            .map(|_| *pieces.choose(&mut random).unwrap())
            .collect();
        let _ = (is_moment(&text), number(&text, true), number(&text, false), stands_for_nothing(&text, &[]));
        let mut bytes = text.into_bytes();
        bytes.iter_mut().filter(|_| round % 5 == 0).step_by(3).for_each(|byte| *byte = random.random());
        std::fs::write(&file, &bytes).unwrap();
        let input = LocalFile { name: "log".to_owned(), ..LocalFile::at(file.path()) };
        let read = |table: InputTable| {
            table
                .read(|_| Projection::Numbers, 7)?
                .chain(table.skim(&table.header.names()[..0], 7)?)
                .try_for_each(|chunk| chunk.map(drop))
        };
        match InputTable::open(input, &IoContext::plain()).and_then(read) {
            Ok(()) => tables += 1,
            Err(error) => {
                assert!(!error.to_string().contains("make no sense"), "{:?}", String::from_utf8_lossy(&bytes))
            }
        }
    }
    assert!(tables > 200, "{tables}");
}
