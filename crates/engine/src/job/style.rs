//! Chooses the [`OutputStyle`] of a new folder, from the settings and the input's first rows.

use arrow::datatypes::TimeUnit;

use super::RunContext;
use super::long_stream::decoded;
use crate::checkpoint::manifest::InputSchema;
use crate::pipeline::Pipeline;
use undrift_connectors::files::input::InputFiles;
use undrift_core::error::Result;
use undrift_formats::header::Header;
use undrift_formats::message::Messages;
use undrift_formats::message::layout::StreamLayout;
use undrift_formats::time::utc;
use undrift_formats::write::style::{OutputStyle, has_nanoseconds, needs_nanoseconds};

fn choose(
    pipeline: &Pipeline,
    mut understanding: InputSchema,
    needs_nanoseconds: impl FnOnce(&InputSchema) -> Result<bool>,
) -> Result<InputSchema> {
    let counts_nanoseconds = understanding.columns().is_ok_and(|it| it.clock.data_type == utc(TimeUnit::Nanosecond));
    let microseconds =
        counts_nanoseconds && !pipeline.output.nanoseconds.map_or_else(|| needs_nanoseconds(&understanding), Ok)?;
    understanding.style = OutputStyle { microseconds, gathers_dates: pipeline.output.by_date.is_none() };
    Ok(understanding)
}

pub fn of_files(pipeline: &Pipeline, understanding: InputSchema, files: &InputFiles) -> Result<InputSchema> {
    choose(pipeline, understanding, |known| needs_nanoseconds(&files.tables, &known.roles.time, &files.settings))
}

pub fn of_stream(
    run: &RunContext<'_>,
    understanding: InputSchema,
    layout: &StreamLayout,
    sample: Option<&Messages>,
) -> Result<InputSchema> {
    choose(run.pipeline, understanding, |known| {
        let Some(sample) = sample else { return Ok(false) };
        let rows = decoded(sample, layout, &run.connector)?.batch;
        has_nanoseconds(&rows, &Header::new("", layout.columns()), &known.roles.time, &known.settings()?)
    })
}
