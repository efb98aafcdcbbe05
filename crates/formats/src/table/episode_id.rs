//! Episode names, whatever the type of their column.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use arrow_array::{Array, ArrayRef, Int64Array, StringArray};
use arrow_cast::cast;
use arrow_schema::DataType;
use serde::{Deserialize, Serialize};

use undrift_core::error::Result;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum EpisodeId {
    Number(i64),
    Text(String),
}

/// An episode column in a form that is quick to compare.
pub enum EpisodeIds {
    Numbers(Int64Array),
    Texts(StringArray),
}

/// Whether the type survives a trip through a signed integer.
pub fn is_numbered(data_type: &DataType) -> bool {
    data_type.is_integer() && *data_type != DataType::UInt64
        || matches!(data_type, DataType::Timestamp(..) | DataType::Date32 | DataType::Date64)
}

impl EpisodeIds {
    pub fn new(column: &ArrayRef) -> Result<Self> {
        Ok(match is_numbered(column.data_type()) {
            true => Self::Numbers(cast(column, &DataType::Int64)?.as_primitive::<Int64Type>().clone()),
            false => Self::Texts(cast(column, &DataType::Utf8)?.as_string().clone()),
        })
    }

    pub fn get(&self, row: usize) -> EpisodeId {
        match self {
            Self::Numbers(numbers) => EpisodeId::Number(numbers.value(row)),
            Self::Texts(texts) => EpisodeId::Text(texts.value(row).to_owned()),
        }
    }

    #[inline(always)]
    pub fn is(&self, row: usize, id: &EpisodeId) -> bool {
        match (self, id) {
            (Self::Numbers(numbers), EpisodeId::Number(number)) => numbers.value(row) == *number,
            (Self::Texts(texts), EpisodeId::Text(text)) => texts.value(row) == text,
            _ => false,
        }
    }
}

/// A column of the input's type.
pub fn column<'a>(ids: impl Iterator<Item = Option<&'a EpisodeId>>, data_type: &DataType) -> Result<ArrayRef> {
    let number = |id: Option<&EpisodeId>| if let EpisodeId::Number(number) = id? { Some(*number) } else { None };
    let text = |id: Option<&'a EpisodeId>| if let EpisodeId::Text(text) = id? { Some(text) } else { None };
    let plain: ArrayRef = match is_numbered(data_type) {
        true => Arc::new(Int64Array::from_iter(ids.map(number))),
        false => Arc::new(StringArray::from_iter(ids.map(text))),
    };
    Ok(cast(&plain, data_type)?)
}
