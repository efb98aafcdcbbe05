//! Writes rows as JSON objects, each with an id that stays the same when the row is sent again.

use std::borrow::Cow;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, RecordBatch, StringArray};
use arrow_cast::cast;
use arrow_json::writer::{LineDelimited, WriterBuilder};
use arrow_schema::{DataType, Field, Schema};
use serde_json::{Map, Value};

use super::tables::OutputTable;
use crate::message::layout::MESSAGE;
use undrift_core::error::Result;

const ID: &str = "undrift_id";
const CUT: &str = "undrift_cut";

/// A line for each row. Floats have the digits that read back bit for bit; NaN and infinity are null.
pub fn lines(batch: &RecordBatch) -> Result<Vec<u8>> {
    let mut writer = WriterBuilder::new().with_explicit_nulls(true).build::<_, LineDelimited>(Vec::new());
    writer.write(batch).and_then(|()| writer.finish())?;
    Ok(writer.into_inner())
}

/// Replaces the longest values with null until the line fits, and lists their names in `undrift_cut`.
pub fn fit_to_size(line: &[u8], most_bytes: usize) -> Cow<'_, [u8]> {
    if line.len() <= most_bytes {
        return line.into();
    }
    let Ok(mut row) = serde_json::from_slice::<Map<String, Value>>(line) else { return line.into() };
    let values = row.iter().filter(|(name, _)| *name != ID);
    let mut names = Vec::from_iter(values.map(|(name, value)| (value.to_string().len(), name.clone())));
    names.sort();
    let mut cut = Vec::new();
    let mut text = line.to_vec();
    while text.len() > most_bytes
        && let Some((_, name)) = names.pop()
    {
        row.insert(name.clone(), Value::Null);
        cut.push(name);
        row.insert(CUT.to_owned(), cut.clone().into());
        text = serde_json::to_vec(&row).unwrap_or_default();
    }
    text.into()
}

/// Adds the column `undrift_id`. The batch must hold one epoch's rows, with each device's rows together.
pub fn with_ids(table: OutputTable, batch: &RecordBatch, epoch: u64) -> Result<RecordBatch> {
    let names: &[&str] = match table {
        // Line numbers and offsets can start again from zero, so the id has the time too.
        OutputTable::Corrected if batch.column_by_name(MESSAGE).is_some() => &[MESSAGE, "time"],
        OutputTable::Corrected => &["device"],
        OutputTable::Alarms => &["id", "state"],
        // An episode that was closed as idle may be longer after a restart.
        _ => &["device", "episode", "part", "rows", "channel"],
    };
    let as_text = |column: &ArrayRef| match column.data_type() {
        DataType::Timestamp(..) => cast(&cast(column, &DataType::Int64)?, &DataType::Utf8),
        _ => cast(column, &DataType::Utf8),
    };
    let columns = names.iter().filter_map(|name| batch.column_by_name(name));
    let parts = columns.map(as_text).collect::<std::result::Result<Vec<_>, _>>()?;
    let part = |index: usize, row: usize| parts[index].as_string::<i32>().value(row);
    let mut first = 0;
    let id = |row: usize| {
        let joined = Vec::from_iter((0..parts.len()).map(|index| part(index, row))).join("/");
        first = if part(0, row) == part(0, first) { first } else { row };
        // A row from a file is known by its epoch and its index among its device's rows, which every run repeats.
        if parts.len() == 1 { format!("{joined}/{epoch}/{}", row - first) } else { joined }
    };
    let ids: ArrayRef = Arc::new(StringArray::from_iter_values((0..batch.num_rows()).map(id)));
    let own = batch.schema_ref().fields().iter().zip(batch.columns()).map(|(field, column)| {
        let name = if field.name() == ID { format!("{ID}_input") } else { field.name().clone() };
        (Field::clone(field).with_name(name), column.clone())
    });
    let (fields, columns): (Vec<Field>, Vec<ArrayRef>) =
        own.chain([(Field::new(ID, DataType::Utf8, false), ids)]).unzip();
    Ok(RecordBatch::try_new(Arc::new(Schema::new(fields)), columns)?)
}
