//! The one schema that every file of an input is brought to.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use arrow::compute::can_cast_types;
use arrow::datatypes::{DataType, Field, Int64Type, Schema, SchemaRef};

use super::read::{Column, Header};
use super::settings::InputSettings;
use super::time::{self, Clock};
use crate::error::{Error, Result};
use crate::model::Roles;
use crate::text::unknown_name;

// The first columns of the schema; the input's other columns follow in their own order.
pub const DEVICE: usize = 0;
/// Null throughout if the input has no episode column.
pub const EPISODE: usize = 1;
/// The [stamp](time) of the row's time.
pub const STAMP: usize = 2;
/// The channels that were NaN or infinite in this row, with their values.
pub const NON_FINITE: usize = 3;
pub const FIRST_CARRIED: usize = 4;

/// The names that the `corrected` table gives its own columns.
const RESERVED: [&str; 5] = ["device", "episode", "time", "non_finite", "status"];

/// The name of the only device of an input that has no device column.
pub const ONLY_DEVICE: &str = "device";

#[derive(Clone, Copy, PartialEq)]
pub enum Use {
    Channel,
    /// An action, a trusted channel or the `learn` column.
    Number,
    Unused,
}

pub struct Columns {
    pub schema: SchemaRef,
    pub roles: Roles,
    pub clock: Clock,
    /// For each column from [`FIRST_CARRIED`] on: its name in the input, and its use.
    pub carried: Vec<(String, Use)>,
    /// The places in the schema of a row's values, and of the `learn` column.
    pub values: Vec<usize>,
    pub learn: Option<usize>,
    /// The place of the column that says who is a peer, unless the input brings the peers' centres
    /// or none are needed. Those that we compute follow the carried columns.
    pub site: Option<usize>,
}

pub fn stamps(batch: &RecordBatch) -> &[i64] {
    batch.column(STAMP).as_primitive::<Int64Type>().values()
}

/// Every column of any table, with a type that holds all its versions.
pub fn union(tables: &[Header]) -> Result<Vec<Column>> {
    let mut all: Vec<Column> = Vec::new();
    for (table, column) in tables.iter().flat_map(|table| table.columns.iter().map(move |column| (table, column))) {
        let Some(known) = all.iter_mut().find(|known| known.name == column.name) else {
            all.push(column.clone());
            continue;
        };
        let clash = || {
            Error::failure(format!(
                "{}: column `{}` holds {}, but {} in an earlier file. Make them alike, or run the files apart.",
                table.name, column.name, column.data_type, known.data_type
            ))
        };
        let types = (
            common(&known.data_type, &column.data_type).ok_or_else(clash)?,
            common(&known.mostly, &column.mostly).ok_or_else(clash)?,
        );
        (known.data_type, known.mostly) = types;
    }
    Ok(all)
}

fn common(left: &DataType, right: &DataType) -> Option<DataType> {
    Some(match (left, right) {
        _ if left == right => left.clone(),
        (DataType::Null, other) | (other, DataType::Null) => other.clone(),
        (DataType::Timestamp(a, _), DataType::Timestamp(b, _)) => time::utc(*a.max(b)),
        _ if left.is_integer() && right.is_integer() => DataType::Int64,
        _ if left.is_numeric() && right.is_numeric() => DataType::Float64,
        _ if can_cast_types(left, &DataType::Utf8) && can_cast_types(right, &DataType::Utf8) => DataType::Utf8,
        _ => return None,
    })
}

pub fn learn_column(settings: &InputSettings) -> &str {
    settings.learn.as_deref().unwrap_or("learn")
}

impl Columns {
    pub fn new(tables: &[Header], roles: Roles, settings: &InputSettings) -> Result<Self> {
        let all = union(tables)?;
        let brought = |name: &String| all.iter().any(|column| column.name == *name);
        let site = roles.peers().filter(|_| !roles.peer_columns().iter().any(brought)).map(str::to_owned);
        let computed = if site.is_some() { roles.peer_columns() } else { &[] };
        let given = || roles.values().take(roles.values().count() - computed.len());
        let required = [&roles.device, &roles.episode, &settings.learn, &site]
            .into_iter()
            .flatten()
            .chain([&roles.time])
            .chain(given());
        for name in required.filter(|name| !name.is_empty()) {
            if let Some(table) = tables.iter().find(|table| table.column(name).is_none()) {
                return Err(missing(table, name, &roles));
            }
        }
        let is_count = |table: &&Header| table.column(&roles.time).is_some_and(|time| time.mostly.is_numeric());
        let is_dated = |table: &&Header| {
            table.column(&roles.time).is_some_and(|time| !time.mostly.is_numeric() && !time.mostly.is_null())
        };
        if let (Some(counted), Some(dated)) = (tables.iter().find(is_count), tables.iter().find(is_dated)) {
            return Err(Error::failure(format!(
                "`{}` is a number in {} but a date in {}. Write it the same way in all files.",
                roles.time, counted.name, dated.name
            )));
        }
        let unfit = |column: &Column, need: &str| {
            Error::failure(format!(
                "column `{}` of {} holds {}, and {need}. Convert it, or name another column.",
                column.name, tables[0].name, column.data_type
            ))
        };
        let zone = settings.zone.as_deref().map(super::zone::parse).transpose()?;
        let (mut episode_type, mut clock) =
            (DataType::Int64, Clock { data_type: DataType::Null, format: settings.time_format.clone(), zone });
        let (mut carried, mut types) = (Vec::new(), Vec::new());
        for column in &all {
            let is = |role: &Option<String>| role.as_ref() == Some(&column.name);
            let plain =
                if let DataType::Dictionary(_, values) = &column.data_type { values } else { &column.data_type };
            if (is(&roles.device) || is(&roles.episode) || is(&site))
                && (plain.is_nested() || !can_cast_types(plain, &DataType::Utf8))
            {
                return Err(unfit(column, "a name must be text or a number"));
            }
            if is(&roles.episode) {
                episode_type = if *plain == DataType::Null { DataType::Int64 } else { plain.clone() };
            } else if column.name == roles.time {
                let kind =
                    if clock.format.is_some() && column.mostly.is_numeric() { &DataType::Utf8 } else { &column.mostly };
                clock.data_type = time::output_type(kind)
                    .ok_or_else(|| unfit(column, "a time must be a timestamp, a number or text"))?;
            } else if !is(&roles.device) {
                let used = match () {
                    () if roles.channels.contains(&column.name) => Use::Channel,
                    () if roles.values().any(|name| *name == column.name) || column.name == learn_column(settings) => {
                        Use::Number
                    }
                    () => Use::Unused,
                };
                types.push(carried_type(column, used).ok_or_else(|| unfit(column, "its role needs numbers"))?);
                carried.push((column.name.clone(), used));
            }
        }
        let own = [DataType::Utf8, episode_type, DataType::Int64, DataType::Utf8];
        let names = RESERVED[..FIRST_CARRIED].iter().map(|&name| name.to_owned()).chain(output_names(&carried));
        let fields: Vec<Field> = names
            .zip(own.into_iter().chain(types))
            .chain(computed.iter().map(|name| (name.clone(), DataType::Float64)))
            .map(|(name, data_type)| Field::new(name, data_type, true))
            .collect();
        let place = |name: &str| carried.iter().position(|(other, _)| other == name).map(|index| FIRST_CARRIED + index);
        let twice = |name: &String| Error::usage(format!("column `{name}` has two roles. Give it one."));
        let only_place = |name: &String| place(name).ok_or_else(|| twice(name));
        let mut values: Vec<usize> = given().map(only_place).collect::<Result<_>>()?;
        values.extend(fields.len() - computed.len()..fields.len());
        let site = site.map(|name| if roles.episode.as_ref() == Some(&name) { Ok(EPISODE) } else { only_place(&name) });
        Ok(Self {
            schema: Arc::new(Schema::new(fields)),
            values,
            learn: place(learn_column(settings)),
            site: site.transpose()?,
            roles,
            clock,
            carried,
        })
    }

    /// The places in the schema of the input's own columns, other than the keys.
    pub fn carried_places(&self) -> std::ops::Range<usize> {
        FIRST_CARRIED..FIRST_CARRIED + self.carried.len()
    }
}

fn carried_type(column: &Column, used: Use) -> Option<DataType> {
    let kept = match used {
        Use::Unused => {
            return Some(match &column.data_type {
                DataType::Null => DataType::Utf8,
                // Several files' labels together may need wider keys than each file's did.
                DataType::Dictionary(_, labels) => DataType::Dictionary(Box::new(DataType::Int32), labels.clone()),
                other => other.clone(),
            });
        }
        Use::Channel => column.mostly == DataType::Float32,
        Use::Number => column.mostly.is_numeric() || column.mostly == DataType::Boolean,
    };
    let converts = !column.mostly.is_temporal()
        && !column.mostly.is_nested()
        && can_cast_types(&column.mostly, &DataType::Float64);
    if kept { Some(column.mostly.clone()) } else { converts.then_some(DataType::Float64) }
}

/// A name that we use, in any case, gets `_input` added until it is free.
fn output_names(carried: &[(String, Use)]) -> Vec<String> {
    let mut taken: HashSet<String> = carried.iter().map(|(name, _)| name.to_lowercase()).collect();
    let rename = |(name, _): &(String, Use)| {
        if RESERVED.contains(&name.to_lowercase().as_str()) {
            free_name(name.clone(), "_input", &mut taken)
        } else {
            name.clone()
        }
    };
    carried.iter().map(rename).collect()
}

/// `taken` holds lower-case names, since some readers ignore case.
pub fn free_name(mut name: String, suffix: &str, taken: &mut HashSet<String>) -> String {
    loop {
        name.push_str(suffix);
        if taken.insert(name.to_lowercase()) {
            return name;
        }
    }
}

fn missing(table: &Header, name: &str, roles: &Roles) -> Error {
    let remedy = match () {
        () if roles.time == name => "Name the time column with --time.",
        () if roles.device.as_deref() == Some(name) => {
            "Name the device column with --device, or give --device '' for one device."
        }
        () if roles.episode.as_deref() == Some(name) => {
            "Name the episode column with --episode, or give --episode '' to cut episodes at gaps."
        }
        () if roles.peers() == Some(name) => "Name the column that peers share, such as their site, with --peers.",
        () => {
            "Every file needs each channel, action and trusted channel of the model, though its values may be missing."
        }
    };
    let names: Vec<&str> = table.columns.iter().map(|column| column.name.as_str()).collect();
    Error::failure(format!("{}: {} {remedy}", table.name, unknown_name("column", name, &names)))
}
