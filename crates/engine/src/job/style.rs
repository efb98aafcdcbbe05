//! Chooses the [`OutputStyle`] of a new folder, from the settings and the input's first rows.

use arrow_schema::TimeUnit;

use super::context::RunContext;
use super::long_stream::decoded;
use crate::pipeline::Pipeline;
use crate::schema::InputSchema;
use undrift_connectors::files::input::InputFiles;
use undrift_core::error::Result;
use undrift_formats::message::batch::Messages;
use undrift_formats::message::layout::StreamLayout;
use undrift_formats::table::header::Header;
use undrift_formats::time::utc;
use undrift_formats::write::style::{OutputStyle, has_nanoseconds, needs_nanoseconds};

fn choose(
    pipeline: &Pipeline,
    mut schema: InputSchema,
    needs_nanoseconds: impl FnOnce(&InputSchema) -> Result<bool>,
) -> Result<InputSchema> {
    let counts_nanoseconds = schema.columns().is_ok_and(|it| it.clock.data_type == utc(TimeUnit::Nanosecond));
    let microseconds =
        counts_nanoseconds && !pipeline.output.nanoseconds.map_or_else(|| needs_nanoseconds(&schema), Ok)?;
    schema.style = OutputStyle { microseconds, gathers_dates: pipeline.output.by_date.is_none() };
    Ok(schema)
}

pub fn of_files(pipeline: &Pipeline, schema: InputSchema, files: &InputFiles) -> Result<InputSchema> {
    choose(pipeline, schema, |known| needs_nanoseconds(&files.tables, &known.roles.time, &files.settings))
}

pub fn of_stream(
    run: &RunContext<'_>,
    schema: InputSchema,
    layout: &StreamLayout,
    sample: Option<&Messages>,
) -> Result<InputSchema> {
    choose(run.pipeline, schema, |known| {
        let Some(sample) = sample else { return Ok(false) };
        let rows = decoded(sample, layout, &run.io)?.batch;
        has_nanoseconds(&rows, &Header::new("", layout.columns()), &known.roles.time, &known.settings()?)
    })
}
