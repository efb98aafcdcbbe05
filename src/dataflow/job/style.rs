//! Chooses the [`Style`] of a new folder, from the settings and the input's first rows.

use arrow::datatypes::TimeUnit;

use super::Run;
use super::long_stream::decoded;
use crate::dataflow::checkpoint::Understanding;
use crate::error::Result;
use crate::io::files::Files;
use crate::io::header::Header;
use crate::io::message::Messages;
use crate::io::message::layout::Layout;
use crate::io::time::utc;
use crate::io::write::style::{Style, has_nanoseconds, needs_nanoseconds};
use crate::pipeline::Pipeline;

fn choose(
    pipeline: &Pipeline,
    mut understanding: Understanding,
    needs_nanoseconds: impl FnOnce(&Understanding) -> Result<bool>,
) -> Result<Understanding> {
    let counts_nanoseconds = understanding.columns().is_ok_and(|it| it.clock.data_type == utc(TimeUnit::Nanosecond));
    let microseconds =
        counts_nanoseconds && !pipeline.output.nanoseconds.map_or_else(|| needs_nanoseconds(&understanding), Ok)?;
    understanding.style = Style { microseconds, gathers_dates: pipeline.output.by_date.is_none() };
    Ok(understanding)
}

pub fn of_files(pipeline: &Pipeline, understanding: Understanding, files: &Files) -> Result<Understanding> {
    choose(pipeline, understanding, |known| needs_nanoseconds(&files.tables, &known.roles.time, &files.settings))
}

pub fn of_stream(
    run: &Run<'_>,
    understanding: Understanding,
    layout: &Layout,
    sample: Option<&Messages>,
) -> Result<Understanding> {
    choose(run.pipeline, understanding, |known| {
        let Some(sample) = sample else { return Ok(false) };
        let rows = decoded(sample, layout, &run.connector)?.batch;
        has_nanoseconds(&rows, &Header::new("", layout.columns()), &known.roles.time, &known.settings()?)
    })
}
