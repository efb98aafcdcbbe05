//! Decodes postcard by a description of its types, since the encoding has none of its own.
//!
//! `types.json` was derived from the declarations of the release that wrote version 1. It gives fields and
//! variants the names that version 2 stores. A type in it is one of these:
//!
//! | Type | Is |
//! |---|---|
//! | `"unit"`, `"bool"`, `"u8"`, `"unsigned"`, `"signed"`, `"f32"`, `"f64"`, `"text"`, `"bytes"` | A primitive. |
//! | `"floats"` | A list of `f64`, which is given as [bytes](crate::store::floats). |
//! | any other string | The type of that name. |
//! | `{"field": T, ...}` | A struct. |
//! | `["option", T]`, `["list", T]`, `["map", K, V]`, `["array", N, T]`, `["tuple", T, ...]` | As they say. |
//! | `["enum", {"Variant": T or null, ...}]` | An enum. |
//! | `["skip", T]` | Working state, which is read and left out. |

use std::sync::LazyLock;

use ciborium::Value;
use serde::Deserialize;
use serde_json::Value as Type;

use crate::store::DecodeError;

static TYPES: LazyLock<Type> = LazyLock::new(|| serde_json::from_str(include_str!("types.json")).unwrap_or_default());

/// The value of the named type, which must take up all the bytes.
pub fn read(name: &str, bytes: &[u8]) -> Result<Value, DecodeError> {
    let mut reader = PostcardReader(bytes);
    let value = reader.named(name)?;
    if reader.0.is_empty() { Ok(value) } else { Err("it goes on after its end".into()) }
}

/// The bytes that are still to be read.
struct PostcardReader<'a>(&'a [u8]);

impl<'a> PostcardReader<'a> {
    fn take<T: Deserialize<'a>>(&mut self) -> Result<T, DecodeError> {
        let (value, rest) = postcard::take_from_bytes(self.0)?;
        self.0 = rest;
        Ok(value)
    }

    fn list<T>(&mut self, mut item: impl FnMut(&mut Self) -> Result<T, DecodeError>) -> Result<Vec<T>, DecodeError> {
        (0..self.take::<usize>()?).map(|_| item(self)).collect()
    }

    fn named(&mut self, name: &str) -> Result<Value, DecodeError> {
        Ok(match name {
            "unit" => Value::Null,
            "bool" => self.take::<bool>()?.into(),
            "u8" => self.take::<u8>()?.into(),
            "unsigned" => self.take::<u128>()?.into(),
            "signed" => self.take::<i64>()?.into(),
            "f32" => self.take::<f32>()?.into(),
            "f64" => self.take::<f64>()?.into(),
            "text" => self.take::<&str>()?.into(),
            "bytes" => self.take::<&[u8]>()?.into(),
            "floats" => self.list(Self::take::<[u8; 8]>)?.into_flattened().into(),
            _ => self.value(&TYPES[name])?,
        })
    }

    fn value(&mut self, of: &Type) -> Result<Value, DecodeError> {
        match of {
            Type::String(name) => self.named(name),
            Type::Object(fields) => {
                let mut record = Vec::with_capacity(fields.len());
                for (name, of) in fields {
                    let value = self.value(of)?;
                    if of[0] != "skip" {
                        record.push((name.as_str().into(), value));
                    }
                }
                Ok(Value::Map(record))
            }
            Type::Array(parts) => self.compound(of[0].as_str().unwrap_or_default(), &parts[1..]),
            _ => Err(format!("{of} is no type").into()),
        }
    }

    fn compound(&mut self, kind: &str, parts: &[Type]) -> Result<Value, DecodeError> {
        Ok(match (kind, parts) {
            ("option", [of]) => match self.take()? {
                true => self.value(of)?,
                false => Value::Null,
            },
            ("list", [of]) => Value::Array(self.list(|reader| reader.value(of))?),
            ("map", [key, of]) => Value::Map(self.list(|reader| Ok((reader.value(key)?, reader.value(of)?)))?),
            ("array", [length, of]) => {
                Value::Array((0..length.as_u64().unwrap_or(0)).map(|_| self.value(of)).collect::<Result<_, _>>()?)
            }
            ("tuple", _) => Value::Array(parts.iter().map(|of| self.value(of)).collect::<Result<_, _>>()?),
            ("enum", [Type::Object(variants)]) => match variants.iter().nth(self.take()?).ok_or("unknown variant")? {
                (name, Type::Null) => name.as_str().into(),
                (name, of) => Value::Map(vec![(name.as_str().into(), self.value(of)?)]),
            },
            ("skip", [of]) => self.value(of).map(|_| Value::Null)?,
            _ => return Err(format!("`{kind}` is no type").into()),
        })
    }
}
