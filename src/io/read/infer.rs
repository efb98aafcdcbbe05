//! Finds the type of each column of a CSV file. It reads every cell, since a type guessed from the
//! first rows would misread the later ones.

use arrow::array::AsArray;
use arrow::datatypes::DataType;

use super::dialect::Dialect;
use super::{Column, csv};
use crate::error::Result;
use crate::io::listing::InputFile;
use crate::io::text_values::{boolean, is_missing, number, plain_integer};

/// How many cells are of each kind.
#[derive(Clone, Copy, Default)]
struct Census {
    missing_words: u64,
    integers: u64,
    floats: u64,
    /// Numbers that would not come back the same, such as `007` or one of twenty digits.
    codes: u64,
    booleans: u64,
    words: u64,
}

impl Census {
    fn add(&mut self, cell: &str, decimal_comma: bool) {
        let count = match number(cell, decimal_comma) {
            _ if is_missing(cell) => &mut self.missing_words,
            Some(_) if plain_integer(cell).is_some() => &mut self.integers,
            Some(_) if cell.bytes().all(|byte| byte.is_ascii_digit() || byte == b'+') => &mut self.codes,
            Some(_) if matches!(cell.trim_start_matches('-').as_bytes(), [b'0', b'0'..=b'9', ..]) => &mut self.codes,
            Some(_) => &mut self.floats,
            None if boolean(cell).is_some() => &mut self.booleans,
            None => &mut self.words,
        };
        *count += 1;
    }

    /// The type of all cells, and that of most.
    fn types(self) -> (DataType, DataType) {
        let numbers = self.integers + self.floats + self.codes;
        let (mostly, others) = match () {
            () if numbers + self.booleans + self.words == 0 => (DataType::Null, self.missing_words),
            () if self.booleans > numbers + self.words => (DataType::Boolean, numbers + self.words),
            () if numbers < self.words => (DataType::Utf8, 0),
            () if self.floats + self.codes == 0 => (DataType::Int64, self.codes + self.booleans + self.words),
            () => (DataType::Float64, self.codes + self.booleans + self.words),
        };
        (if others == 0 { mostly.clone() } else { DataType::Utf8 }, mostly)
    }
}

pub fn describe(file: &InputFile, dialect: &Dialect) -> Result<(Vec<Column>, Option<u64>)> {
    let (mut censuses, mut rows) = (vec![Census::default(); dialect.names.len()], 0);
    for chunk in csv::read(file, dialect, 8192)? {
        let batch = chunk?.batch;
        rows += batch.num_rows() as u64;
        for (census, column) in censuses.iter_mut().zip(batch.columns()) {
            column.as_string::<i32>().iter().flatten().for_each(|cell| census.add(cell, dialect.decimal_comma));
        }
    }
    let column = |(name, census): (&String, Census)| {
        let (data_type, mostly) = census.types();
        Column { name: name.clone(), data_type, mostly }
    };
    Ok((dialect.names.iter().zip(censuses).map(column).collect(), Some(rows)))
}
