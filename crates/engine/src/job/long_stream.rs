//! How a stream's columns are understood, which in long form takes a pivot.

use std::sync::Arc;

use arrow::datatypes::DataType;

use super::RunContext;
use super::roles::roles_in;
use crate::checkpoint::committer::Committer;
use crate::checkpoint::manifest::InputSchema;
use undrift_connectors::files::input::keys;
use undrift_core::error::{Error, Result};
use undrift_core::model::roles::Roles;
use undrift_formats::context::IoContext;
use undrift_formats::header::{Column, Header};
use undrift_formats::long::detection;
use undrift_formats::long::pivot::{self, Pivot};
use undrift_formats::long::readings::Readings;
use undrift_formats::long::survey::TagSurvey;
use undrift_formats::message::Messages;
use undrift_formats::message::decoder::Decoder;
use undrift_formats::message::layout::{EXTRA, MESSAGE, StreamLayout};
use undrift_formats::normalise::Selection;
use undrift_formats::read::Chunk;
use undrift_formats::settings::input::{InputSettings, PerStep};
use undrift_formats::units::ExpectedUnits;
use undrift_formats::wide_quality;

pub fn decoded(sample: &Messages, layout: &StreamLayout, connector: &IoContext) -> Result<Chunk> {
    let mut copy = Messages::default();
    sample.iter().for_each(|message| copy.push(message.envelope.clone(), message.key, message.payload));
    Decoder::new(layout.clone(), connector)?.decode(copy)
}

/// A stream's tags are not known beforehand. Those that the model or the settings name get columns. Its first
/// messages, the `sample`, raise the questions that a file of them would.
pub fn understand(
    RunContext { model, connector, .. }: &RunContext<'_>,
    name: &str,
    layout: &StreamLayout,
    sample: Option<&Messages>,
) -> Result<InputSchema> {
    let header = &Header::new(name, layout.columns());
    let (mut settings, mut columns) = (connector.input.clone(), header.columns.clone());
    if settings.is_long() {
        detection::settle(header, &mut settings, &[], &mut Vec::new())
            .map_or(Ok(()), |doubt| Err(Error::failure(doubt.question)))?;
        let sample = sample.map(|sample| decoded(sample, layout, connector)).transpose()?;
        if let (Some(sample), None) = (&sample, &connector.input.quality) {
            let mut notes = Vec::new();
            detection::find_quality_in(&sample.batch, &mut settings, &mut notes);
            notes.iter().for_each(|note| connector.progress.note(note));
        }
        let own = header.columns.iter().filter(|column| ![EXTRA, MESSAGE].contains(&column.name.as_str()));
        settings.time = settings.time.or(Some(model.roles().time.clone()));
        let keys = keys(&Header::new(&header.name, own.cloned().collect()), &settings, Some(model));
        let mut readings = Readings::new(std::slice::from_ref(header), keys, &settings, &connector.names)?;
        if let Some(sample) = sample {
            let survey = TagSurvey::of_sample(sample, header, &readings)?;
            let mut doubts = survey.doubts(&mut readings, false, true)?;
            let units = survey.units();
            let tags = units.keys().map(|tag| Column::new(tag, DataType::Float64)).collect();
            doubts.extend(
                ExpectedUnits::new(Some(model.units()), &settings)
                    .impose(&mut Header { units, ..Header::new(name, tags) }),
            );
            let is_used = |tag: &String| model.roles().values().any(|value| value == tag);
            if let Some(doubt) = doubts.into_iter().find(|doubt| doubt.column.as_ref().is_none_or(is_used)) {
                return Err(Error::failure(doubt.question));
            }
        }
        let (roles, mut tags) = (model.roles(), Vec::<Column>::new());
        let is_tag = |name: &&String| header.column(name).is_none() || !settings.columns[*name].ignore;
        for name in roles.values().chain(settings.columns.keys().filter(is_tag)).chain(&settings.learn) {
            if tags.iter().chain(&readings.kept).all(|column| column.name != *name) {
                tags.push(Column::new(name, DataType::Float64));
            }
        }
        tags.extend([EXTRA, MESSAGE].map(|name| Column::new(name, DataType::Utf8)));
        columns = pivot::header(&header.name, &readings, tags).columns;
        settings = InputSettings { device: readings.columns.roles.device.clone().or(settings.device), ..settings };
    } else if let Some(sample) = sample {
        let rows = decoded(sample, layout, connector)?.batch;
        let mut notes = Vec::new();
        let codes = |name: &str| Ok(wide_quality::codes_in(&rows, name));
        let doubts = wide_quality::settle(header, codes, &mut settings, true, &mut notes)?;
        notes.iter().for_each(|note| connector.progress.note(note));
        if let Some(doubt) = doubts.into_iter().next() {
            return Err(Error::failure(doubt.question));
        }
    }
    Ok(InputSchema::new(&columns, roles_in(&columns, model, &settings, &connector.progress)?, &settings))
}

/// A checkpoint that does not say which readings of a step are written has had only the last. Unless the user set the
/// grid, the rows that are still to come have all. Files that are partly read must go on as they began, since the
/// checkpoint counts their wide rows.
pub fn write_all_from_now(run: &RunContext<'_>, keeper: &mut Committer) -> Result<()> {
    let Some(known) = &mut keeper.ledger.understanding else { return Ok(()) };
    let settings = known.settings()?;
    if settings.is_long() && settings.per_step.is_none() && run.pipeline.input.grid.is_none() {
        let settings = InputSettings { per_step: Some(PerStep::All), ..settings };
        let style = known.style;
        *known = InputSchema::new(&known.header().columns, known.roles.clone(), &settings);
        known.style = style;
    }
    Ok(())
}

pub fn pivot(run: &RunContext<'_>, header: &Header, understanding: &InputSchema) -> Result<Option<Pivot>> {
    let (settings, wide) = (understanding.settings()?, understanding.header());
    if !settings.is_long() {
        return Ok(None);
    }
    let Roles { device, episode, time, .. } = understanding.roles.clone();
    let named = Vec::from_iter(run.connector.names.iter().filter(|name| wide.column(name).is_some()).cloned());
    let mut readings = Readings::new(
        std::slice::from_ref(header),
        Roles { device, episode, time, ..Roles::default() },
        &settings,
        &named,
    )?;
    readings.required_units = run.model.units().clone();
    readings.required_units.retain(|name, _| settings.columns.get(name).is_none_or(|own| own.unit.is_none()));
    let columns = Arc::new(understanding.columns()?);
    Pivot::new(readings, wide, columns.clone(), Selection::new(&settings, &columns)?).map(Some)
}
