//! INT96, in which Spark, Hive and Impala write instants: a day and its nanoseconds, in UTC.
//!
//! By default the Parquet reader gives nanoseconds without a zone, which overflow outside the years 1677 to 2262.

use std::fs::File;
use std::sync::Arc;

use arrow_array::ArrayRef;
use arrow_array::cast::AsArray;
use arrow_array::types::{TimestampMicrosecondType, TimestampNanosecondType};
use arrow_schema::{DataType, Field, FieldRef, Schema, TimeUnit};
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReaderBuilder};
use parquet::arrow::{ARROW_SCHEMA_META_KEY, ProjectionMask};
use parquet::basic::Type;
use parquet::errors::Result;

use crate::table::header::{Column, Header};

/// The places of the columns that are INT96 themselves, and not within a list or a struct.
fn places(metadata: &ArrowReaderMetadata) -> Vec<usize> {
    let fields = metadata.parquet_schema().root_schema().get_fields().iter().zip(metadata.schema().fields());
    let is_int96 = |(stored, field): &(&Arc<parquet::schema::types::Type>, &FieldRef)| {
        stored.is_primitive() && stored.get_physical_type() == Type::INT96 && field.data_type().is_temporal()
    };
    fields.enumerate().filter(|(_, field)| is_int96(field)).map(|(place, _)| place).collect()
}

/// Gives each INT96 column at any depth its type. `leaves` says for each leaf in turn whether it is INT96.
fn retyped(field: &FieldRef, leaves: &mut dyn Iterator<Item = bool>, unit: TimeUnit, is_utc: bool) -> FieldRef {
    let mut inner = |field: &FieldRef| retyped(field, leaves, unit, is_utc);
    let data_type = match field.data_type() {
        DataType::Struct(fields) => DataType::Struct(fields.iter().map(inner).collect()),
        DataType::List(item) => DataType::List(inner(item)),
        DataType::LargeList(item) => DataType::LargeList(inner(item)),
        DataType::ListView(item) => DataType::ListView(inner(item)),
        DataType::LargeListView(item) => DataType::LargeListView(inner(item)),
        DataType::FixedSizeList(item, length) => DataType::FixedSizeList(inner(item), *length),
        DataType::Map(entries, is_sorted) => DataType::Map(inner(entries), *is_sorted),
        leaf => match (leaves.next(), leaf) {
            (Some(true), DataType::Timestamp(TimeUnit::Nanosecond, zone)) => {
                DataType::Timestamp(unit, if is_utc { Some("UTC".into()) } else { zone.clone() })
            }
            _ => leaf.clone(),
        },
    };
    Arc::new(Field::clone(field).with_data_type(data_type))
}

fn with_units(plain: &ArrowReaderMetadata, unit_at: impl Fn(usize) -> TimeUnit) -> Result<ArrowReaderMetadata> {
    // A writer that stores Arrow's types, as pyarrow does, has said whether the times have a zone.
    let pairs = plain.metadata().file_metadata().key_value_metadata();
    let is_utc = !pairs.into_iter().flatten().any(|pair| pair.key == ARROW_SCHEMA_META_KEY);
    let mut leaves = plain.parquet_schema().columns().iter().map(|leaf| leaf.physical_type() == Type::INT96);
    let fields = plain.schema().fields().iter().enumerate();
    let fields = Vec::from_iter(fields.map(|(place, field)| retyped(field, &mut leaves, unit_at(place), is_utc)));
    let options = ArrowReaderOptions::new().with_schema(Arc::new(Schema::new(fields)));
    ArrowReaderMetadata::try_new(plain.metadata().clone(), options)
}

/// Whether the column's first rows have digits below the microsecond, and nanoseconds reach all its dates.
fn needs_nanoseconds(file: &File, plain: &ArrowReaderMetadata, place: usize) -> Result<bool> {
    let read = |unit: TimeUnit| -> Result<_> {
        let builder =
            ParquetRecordBatchReaderBuilder::new_with_metadata(file.try_clone()?, with_units(plain, |_| unit)?);
        let batches = builder.with_projection(ProjectionMask::roots(plain.parquet_schema(), [place])).build()?;
        Ok(batches.map(|batch| -> Result<ArrayRef> { Ok(batch?.column(0).clone()) }))
    };
    if !matches!(plain.schema().field(place).data_type(), DataType::Timestamp(TimeUnit::Nanosecond, _)) {
        return Ok(false);
    }
    let Some(first) = read(TimeUnit::Nanosecond)?.next().transpose()? else { return Ok(false) };
    if first.as_primitive::<TimestampNanosecondType>().iter().flatten().all(|time| time % 1000 == 0) {
        return Ok(false);
    }
    for times in read(TimeUnit::Microsecond)? {
        let is_beyond = |time: i64| time.checked_add(1).and_then(|time| time.checked_mul(1000)).is_none();
        if times?.as_primitive::<TimestampMicrosecondType>().iter().flatten().any(is_beyond) {
            return Ok(false);
        }
    }
    Ok(true)
}

/// A file's metadata, by which INT96 is read as microseconds in UTC, or as nanoseconds where they are needed.
pub fn metadata(file: &File) -> Result<ArrowReaderMetadata> {
    let plain = ArrowReaderMetadata::load(file, ArrowReaderOptions::new())?;
    if plain.parquet_schema().columns().iter().all(|leaf| leaf.physical_type() != Type::INT96) {
        return Ok(plain);
    }
    let mut fine = Vec::new();
    for place in places(&plain) {
        if needs_nanoseconds(file, &plain, place)? {
            fine.push(place);
        }
    }
    with_units(&plain, |place| if fine.contains(&place) { TimeUnit::Nanosecond } else { TimeUnit::Microsecond })
}

/// INT96 has no unit of its own, so it takes the timestamp type of the earlier results.
pub fn match_earlier(file: &File, columns: &mut [Column], earlier: &Header) -> Result<()> {
    for place in places(&ArrowReaderMetadata::load(file, ArrowReaderOptions::new())?) {
        let name = columns[place].name.clone();
        if let Some(Column { data_type: had @ DataType::Timestamp(TimeUnit::Nanosecond, _), .. }) =
            earlier.find([&*name])
        {
            columns[place] = Column::new(&name, had.clone());
        }
    }
    Ok(())
}
