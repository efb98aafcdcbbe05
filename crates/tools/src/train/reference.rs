//! Reads the reference. If it has columns that are no channels, or values that are none, it is read
//! again without them, so that no figure has seen them.

use std::sync::Arc;

use super::calibrated::CalibratedPeriods;
use super::detection::{Finding, spot};
use super::sample::ReferenceSample;
use super::special_values::quirks;
use super::{SORT_BYTES, roles};
use undrift_connectors::files::input::InputFiles;
use undrift_connectors::files::ordered::OrderedInput;
use undrift_core::error::{Error, Result};
use undrift_core::model::special_values::SpecialValues;
use undrift_core::text::listed;
use undrift_engine::pipeline::Pipeline;
use undrift_formats::columns::Columns;
use undrift_formats::context::IoContext;
use undrift_formats::rejects::RowCounts;

pub struct Reference {
    pub columns: Arc<Columns>,
    pub sample: ReferenceSample,
    pub tally: RowCounts,
    pub calibrated: Option<CalibratedPeriods>,
}

impl Reference {
    pub fn read(
        files: &InputFiles,
        pipeline: &Pipeline,
        connector: &IoContext,
    ) -> Result<(Self, SpecialValues, Vec<Finding>)> {
        let roles = roles::assign(&files.columns()?, pipeline, &connector.progress)?;
        let source = files.with_roles(roles.clone())?;
        source.notes.iter().for_each(|note| connector.progress.note(note));
        let first = Self::pass(source, &SpecialValues::default(), pipeline, connector)?;
        let episodes = first.sample.episodes(None);
        let mut findings = spot(&episodes, &roles, &pipeline.input);
        // What the user calls a channel is one.
        let is_named = |name: &String| !pipeline.train.channels.is_empty() || pipeline.channels.contains_key(name);
        findings.retain(|finding| !finding.kind.is_no_channel() || !is_named(&finding.column));
        let mut dropped = Vec::from_iter(
            findings.iter().filter(|finding| finding.kind.is_no_channel()).map(|finding| &finding.column),
        );
        if dropped.len() == roles.channels.len() {
            dropped.clear();
        } else if !dropped.is_empty() {
            connector.progress.note(&format!(
                "Not taken as channels, being counters, ids or empty: {}. --channels says otherwise.",
                listed(&dropped)
            ));
        }
        let kept = roles::without(&roles, &dropped, pipeline)?;
        let quirks = quirks(&episodes, [&roles, &kept], &pipeline.input, &findings);
        if dropped.is_empty() && quirks.is_empty() {
            return Ok((first, quirks, findings));
        }
        drop(first);
        Ok((Self::pass(files.with_roles(kept)?, &quirks, pipeline, connector)?, quirks, findings))
    }

    fn pass(source: OrderedInput, quirks: &SpecialValues, pipeline: &Pipeline, connector: &IoContext) -> Result<Self> {
        let (columns, progress) = (source.columns.clone(), &connector.progress);
        let calibrated = CalibratedPeriods::read(pipeline, &columns, connector)?;

        progress.begin("Reading", source.rows());
        let (batches, tally) = source.read(&std::env::temp_dir(), SORT_BYTES, |_, _| Ok(()))?;
        let mut sample = ReferenceSample::of_usual_size(columns.values.len());
        for batch in batches {
            let batch = batch?;
            sample.add(&batch, &columns, quirks, calibrated.as_ref())?;
            progress.advance(batch.num_rows());
        }
        let tally = tally.get();
        tally.absentees(&pipeline.input.devices).inspect(|note| progress.note(note));
        tally.failure().map_or(Ok(()), |why| Err(Error::failure(why)))?;
        if sample.rows == 0 && tally.accepted > 0 && calibrated.is_some() {
            return Err(Error::failure(
                "no row of the reference comes within --healthy-for after a calibration of its device. Check that the anchors' devices and times are written as the logs' are.",
            ));
        }
        if sample.rows == 0 {
            return Err(Error::failure(
                "the reference has no rows to learn from. Check the input, and --from, --until and --devices if you gave them.",
            ));
        }

        Ok(Self { columns, sample, tally, calibrated })
    }
}
