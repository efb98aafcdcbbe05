//! Brings a chunk of a file to the common schema, and sets aside the rows that cannot be used.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, Float64Array, Int64Array, RecordBatch, StringArray, new_null_array,
};
use arrow::compute::{cast, filter_record_batch, nullif};
use arrow::datatypes::DataType;
use arrow::util::display::array_value_to_string;

use super::columns::{Columns, EPISODE, FIRST_CARRIED, ONLY_DEVICE, Use};
use super::read::{Chunk, Header, Origin};
use super::rejects::{Flaw, Reject, Tally};
use super::settings::InputSettings;
use super::text_values::{boolean, is_missing, number};
use super::zone::Paces;
use crate::error::Result;

/// Which rows the user asked for.
#[derive(Clone)]
pub struct Selection {
    from: Option<i64>,
    until: Option<i64>,
    devices: HashSet<String>,
}

impl Selection {
    pub fn new(settings: &InputSettings, columns: &Columns) -> Result<Self> {
        Ok(Self {
            from: settings.from.as_ref().map(|moment| columns.clock.bound(moment, "--from")).transpose()?,
            until: settings.until.as_ref().map(|moment| columns.clock.bound(moment, "--until")).transpose()?,
            devices: settings.devices.iter().cloned().collect(),
        })
    }

    /// Empty for all.
    pub fn devices(&self) -> &HashSet<String> {
        &self.devices
    }

    fn is_everything(&self) -> bool {
        self.from.is_none() && self.until.is_none() && self.devices.is_empty()
    }

    /// A row that may be wanted, but whose time or device is unreadable, is wanted.
    fn wants(&self, device: Option<&str>, stamp: Option<i64>) -> bool {
        let timely =
            |stamp: i64| self.from.is_none_or(|from| stamp >= from) && self.until.is_none_or(|until| stamp < until);
        stamp.is_none_or(timely) && device.is_none_or(|device| self.devices.is_empty() || self.devices.contains(device))
    }
}

/// The columns that place a row; each is null where it is missing or unreadable.
pub struct Keys {
    pub devices: ArrayRef,
    pub episodes: ArrayRef,
    pub stamps: Int64Array,
}

pub fn keys(batch: &RecordBatch, table: &Header, columns: &Columns) -> Result<Keys> {
    let named = |role: &Option<String>| role.as_ref().and_then(|name| batch.column_by_name(name));
    let episode_type = columns.schema.field(EPISODE).data_type();
    Ok(Keys {
        devices: match named(&columns.roles.device) {
            Some(column) => cast(&without_nan(column)?, &DataType::Utf8)?,
            None => Arc::new(StringArray::new_repeated(ONLY_DEVICE, batch.num_rows())),
        },
        episodes: match named(&columns.roles.episode) {
            Some(column) => convert(&without_nan(column)?, episode_type, table, |_, _| {})?,
            None => new_null_array(episode_type, batch.num_rows()),
        },
        stamps: stamps(batch, table, columns)?,
    })
}

/// pandas writes a missing number as NaN, which is no name.
fn without_nan(column: &ArrayRef) -> Result<ArrayRef> {
    if column.data_type().is_floating() {
        finite_only(column.clone(), "", &mut BTreeMap::new())
    } else {
        Ok(column.clone())
    }
}

fn stamps(batch: &RecordBatch, table: &Header, columns: &Columns) -> Result<Int64Array> {
    match batch.column_by_name(&columns.roles.time) {
        Some(column) => columns.clock.stamps(column, table.decimal_comma),
        None => Ok(Int64Array::new_null(batch.num_rows())),
    }
}

pub fn normalise(
    chunk: Chunk,
    table: &Header,
    columns: &Columns,
    selection: &Selection,
    (tally, paces): (&mut Tally, &mut Paces),
) -> Result<(RecordBatch, Vec<Reject>)> {
    let Chunk { batch, origin, malformed: mut rejects } = chunk;
    let (rows, roles) = (batch.num_rows(), &columns.roles);
    let Keys { devices, episodes, mut stamps } = keys(&batch, table, columns)?;
    let mut flaws: BTreeMap<usize, Flaw> = origin.flaws().cloned().unwrap_or_default();
    if let Some(times) = batch.column_by_name(&roles.time) {
        stamps = paces.localise(stamps, times, &devices, &columns.clock, &mut flaws)?;
    }
    if let Origin::Messages { skipped, .. } = origin {
        tally.skipped += skipped;
    }
    let needed: [(Option<&String>, &dyn Array, &str); 3] = [
        (Some(&roles.time), &stamps, "time"),
        (roles.device.as_ref(), &devices, "device"),
        (roles.episode.as_ref(), &episodes, "episode"),
    ];
    for (name, converted, role) in needed {
        let Some(original) = name.and_then(|name| batch.column_by_name(name)).filter(|_| converted.null_count() > 0)
        else {
            continue;
        };
        let nulls = original.logical_nulls();
        for row in (0..rows).filter(|&row| converted.is_null(row)) {
            let value = array_value_to_string(original, row)
                .ok()
                .filter(|_| nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row)));
            let kind = format!("the {role} {}", if value.is_some() { "cannot be read" } else { "is missing" });
            flaws.entry(row).or_insert(Flaw { kind, value });
        }
    }
    let (mut carried, mut non_finite) = (Vec::new(), BTreeMap::new());
    for ((name, used), field) in columns.carried.iter().zip(&columns.schema.fields()[FIRST_CARRIED..]) {
        let flawed = |row: usize, text: &str| {
            flaws
                .entry(row)
                .or_insert_with(|| Flaw { kind: format!("`{name}` is not a number"), value: Some(text.to_owned()) });
        };
        let column = match batch.column_by_name(name) {
            Some(column) => convert(column, field.data_type(), table, flawed)?,
            None => new_null_array(field.data_type(), rows),
        };
        carried.push(if *used == Use::Channel { finite_only(column, name, &mut non_finite)? } else { column });
    }
    let mut keep = vec![true; rows];
    if !selection.is_everything() {
        keep = devices
            .as_string::<i32>()
            .iter()
            .zip(&stamps)
            .map(|(device, stamp)| selection.wants(device, stamp))
            .collect();
        let present: HashSet<&str> =
            devices.as_string::<i32>().iter().flatten().filter(|name| selection.devices.contains(*name)).collect();
        tally.asked_for.extend(present.into_iter().map(str::to_owned));
        tally.unselected += keep.iter().filter(|wanted| !**wanted).count() as u64;
    }
    // Other devices' rows go on as peers, and are dropped once they have served.
    let serves = |row: usize| !flaws.contains_key(&row) && selection.wants(None, Some(stamps.value(row)));
    let serving: Option<Vec<bool>> = columns.site.map(|_| (0..rows).map(serves).collect());
    for (row, flaw) in flaws {
        if std::mem::take(&mut keep[row]) {
            rejects.push(reject(&batch, &origin, row, flaw));
        }
    }
    tally.non_finite +=
        non_finite.iter().filter(|(row, _)| keep[**row]).map(|(_, marks)| marks.len() as u64).sum::<u64>();
    let marks: ArrayRef = match non_finite.is_empty() {
        true => new_null_array(&DataType::Utf8, rows),
        false => {
            Arc::new((0..rows).map(|row| non_finite.get(&row).map(|marks| marks.join(", "))).collect::<StringArray>())
        }
    };
    let mut all: Vec<ArrayRef> = [devices, episodes, Arc::new(stamps), marks].into_iter().chain(carried).collect();
    all.resize_with(columns.schema.fields().len(), || new_null_array(&DataType::Float64, rows));
    tally.accepted += keep.iter().filter(|wanted| **wanted).count() as u64;
    let keep = BooleanArray::from(serving.unwrap_or(keep));
    let accepted = filter_record_batch(&RecordBatch::try_new(columns.schema.clone(), all)?, &keep)?;
    rejects.sort_by_key(|reject| reject.position);
    tally.count(&table.name, &rejects);
    Ok((accepted, rejects))
}

/// Text that should be a number or a boolean and is neither becomes null, and goes to `flawed`.
fn convert(column: &ArrayRef, to: &DataType, table: &Header, mut flawed: impl FnMut(usize, &str)) -> Result<ArrayRef> {
    let column = match column.data_type() {
        DataType::Dictionary(_, values) if column.data_type() != to => cast(column, values)?,
        _ => column.clone(),
    };
    if !column.data_type().is_string() || !(to.is_numeric() || *to == DataType::Boolean) {
        return Ok(cast(&column, to)?);
    }
    let texts = cast(&column, &DataType::Utf8)?;
    let cells =
        texts.as_string::<i32>().iter().map(|cell| cell.map(str::trim).filter(|cell| !is_missing(cell))).enumerate();
    let mut checked = |row: usize, cell: &str, ok: bool| {
        if !ok {
            flawed(row, cell)
        }
    };
    let parsed: ArrayRef = if to.is_integer() {
        let parse = |(row, cell): (usize, Option<&str>)| {
            cell?.parse::<i64>().inspect_err(|_| checked(row, cell.unwrap_or(""), false)).ok()
        };
        Arc::new(cells.map(parse).collect::<Int64Array>())
    } else {
        let parse = |(row, cell): (usize, Option<&str>)| {
            let value = number(cell?, table.decimal_comma).or_else(|| boolean(cell?).map(f64::from));
            checked(row, cell?, value.is_some());
            value
        };
        Arc::new(cells.map(parse).collect::<Float64Array>())
    };
    Ok(cast(&parsed, to)?)
}

/// Makes NaN and infinite values null, and notes them by row.
fn finite_only(column: ArrayRef, name: &str, marks: &mut BTreeMap<usize, Vec<String>>) -> Result<ArrayRef> {
    let values = super::floats(&column)?;
    if values.iter().fold(true, |finite, value| finite & value.is_finite()) {
        return Ok(column);
    }
    let bad: BooleanArray =
        (0..values.len()).map(|row| Some(column.is_valid(row) && !values[row].is_finite())).collect();
    bad.values().set_indices().for_each(|row| marks.entry(row).or_default().push(format!("{name}={}", values[row])));
    Ok(nullif(&column, &bad)?)
}

/// A row that has no bytes of its own is spelled as a JSON object of texts.
pub fn reject(batch: &RecordBatch, origin: &Origin, row: usize, flaw: Flaw) -> Reject {
    origin.reject(row, flaw, || {
        let cell = |column: &ArrayRef| array_value_to_string(column, row).ok().filter(|_| column.is_valid(row)).into();
        let columns = batch.schema_ref().fields().iter().zip(batch.columns());
        let cells = columns.map(|(field, column)| (field.name().clone(), cell(column)));
        serde_json::Value::Object(cells.collect()).to_string().into_bytes()
    })
}
