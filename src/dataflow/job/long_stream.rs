//! How a stream's columns are understood, which in long form takes a pivot.

use std::sync::Arc;

use arrow::datatypes::DataType;

use super::{Run, roles_in};
use crate::dataflow::checkpoint::Understanding;
use crate::error::{Error, Result};
use crate::io::files::keys;
use crate::io::header::{Column, Header};
use crate::io::long::detection;
use crate::io::long::pivot::{self, Pivot};
use crate::io::long::readings::Readings;
use crate::io::message::layout::{EXTRA, MESSAGE};
use crate::io::normalise::Selection;
use crate::io::settings::InputSettings;
use crate::model::Roles;

/// A stream's tags are not known beforehand. Those that the model or the settings name get columns.
pub fn understand(Run { model, connector, .. }: &Run<'_>, header: &Header) -> Result<Understanding> {
    let (mut settings, mut columns) = (connector.input.clone(), header.columns.clone());
    if settings.is_long() {
        detection::settle(header, &mut settings, &[], &mut Vec::new())
            .map_or(Ok(()), |doubt| Err(Error::failure(doubt.question)))?;
        let own = header.columns.iter().filter(|column| ![EXTRA, MESSAGE].contains(&column.name.as_str()));
        settings.time = settings.time.or(Some(model.roles().time.clone()));
        let keys = keys(&Header::new(&header.name, own.cloned().collect()), &settings, Some(model));
        let readings = Readings::new(std::slice::from_ref(header), keys, &settings, &connector.names)?;
        let (roles, mut tags) = (model.roles(), Vec::<Column>::new());
        for name in roles.values().chain(settings.columns.keys()).chain(&settings.learn) {
            if tags.iter().chain(&readings.kept).all(|column| column.name != *name) {
                tags.push(Column::new(name, DataType::Float64));
            }
        }
        tags.extend([EXTRA, MESSAGE].map(|name| Column::new(name, DataType::Utf8)));
        columns = pivot::header(&header.name, &readings, tags).columns;
        settings = InputSettings { device: readings.columns.roles.device.clone().or(settings.device), ..settings };
    }
    Ok(Understanding::new(&columns, roles_in(&columns, model, &settings, &connector.progress)?, &settings))
}

pub fn pivot(run: &Run<'_>, header: &Header, understanding: &Understanding) -> Result<Option<Pivot>> {
    let (settings, wide) = (understanding.settings()?, understanding.header());
    if !settings.is_long() {
        return Ok(None);
    }
    let Roles { device, episode, time, .. } = understanding.roles.clone();
    let named = Vec::from_iter(run.connector.names.iter().filter(|name| wide.column(name).is_some()).cloned());
    let readings = Readings::new(
        std::slice::from_ref(header),
        Roles { device, episode, time, ..Roles::default() },
        &settings,
        &named,
    )?;
    let columns = Arc::new(understanding.columns()?);
    Pivot::new(readings, wide, columns.clone(), Selection::new(&settings, &columns)?).map(Some)
}
