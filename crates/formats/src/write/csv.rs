//! Writes rows as CSV that is safe to open in a spreadsheet: no text in it is taken for a formula.

use std::borrow::Cow;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow_array::{Array, ArrayRef, RecordBatch, StringArray};
use arrow_cast::display::{ArrayFormatter, FormatOptions};

use undrift_core::error::{Error, Result};

/// Puts an apostrophe before text that a spreadsheet would evaluate.
pub fn escape_formula(text: &str) -> Cow<'_, str> {
    let is_formula = text.starts_with(['\t', '\r']) || text.trim_start().starts_with(['=', '+', '-', '@']);
    if is_formula && !text.parse::<f64>().is_ok_and(f64::is_finite) { format!("'{text}").into() } else { text.into() }
}

fn cells(column: &ArrayRef) -> Result<ArrayRef> {
    if column.data_type().is_numeric() || column.data_type().is_temporal() {
        return Ok(column.clone());
    }
    let formatter = ArrayFormatter::try_new(column, &FormatOptions::new())?;
    let nulls = column.logical_nulls();
    let is_valid = |row: usize| nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row));
    let cell = |row: usize| is_valid(row).then(|| escape_formula(&formatter.value(row).to_string()).into_owned());
    Ok(Arc::new((0..column.len()).map(cell).collect::<StringArray>()))
}

pub fn lines(batch: &RecordBatch, with_header: bool) -> Result<Vec<u8>> {
    let columns = batch.schema_ref().fields().iter().zip(batch.columns());
    let columns = columns.map(|(field, column)| Ok((escape_formula(field.name()), cells(column)?)));
    let mut writer = arrow_csv::WriterBuilder::new().with_header(with_header).build(Vec::new());
    writer.write(&RecordBatch::try_from_iter(columns.collect::<Result<Vec<_>>>()?)?)?;
    Ok(writer.into_inner())
}

/// Joins files that have the same header.
pub fn merge(parts: &[PathBuf], whole: &Path) -> Result<()> {
    let mut file = std::fs::File::create(whole).map_err(|cause| Error::writing(whole, cause))?;
    for (index, path) in parts.iter().enumerate() {
        let text = std::fs::read(path).map_err(|cause| Error::reading(path, cause))?;
        let mut is_quoted = false;
        let ends_header = |&byte: &u8| {
            is_quoted ^= byte == b'"';
            byte == b'\n' && !is_quoted
        };
        let from = if index == 0 { 0 } else { text.iter().position(ends_header).map_or(0, |end| end + 1) };
        file.write_all(&text[from..]).map_err(|cause| Error::writing(whole, cause))?;
    }
    undrift_core::files::close(file).map_err(|cause| Error::writing(whole, cause))
}
