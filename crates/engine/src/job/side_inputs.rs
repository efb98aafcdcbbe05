//! The tables of anchors and of forecasts, and what is new in them since the last start.

use std::path::PathBuf;

use super::RunContext;
use super::input::OpenedInput;
use crate::checkpoint::manifest::Manifest;
use crate::feed::anchor_log::{AnchorLog, AnchorsByDevice, settle};
use crate::shared::Shared;
use undrift_connectors::records::RejectsByFile;
use undrift_connectors::{anchors, kafka};
use undrift_core::error::{Error, Result};
use undrift_formats::digest;

pub struct SideInputs {
    /// With the new ones entered.
    pub book: AnchorLog,
    pub notices: AnchorsByDevice,
    pub rejects: RejectsByFile,
    pub paths: Vec<PathBuf>,
}

impl SideInputs {
    pub fn read(
        RunContext { pipeline, model, connector, .. }: &RunContext<'_>,
        opened: &OpenedInput,
        shared: &Shared,
        ledger: &Manifest,
    ) -> Result<Self> {
        let (columns, hindsight) = (&shared.schemas.columns, pipeline.correction.hindsight);
        if opened.time_starts_again() && !pipeline.anchors.paths.is_empty() {
            return Err(Error::usage(format!(
                "`{}` starts again in each episode, so an anchor's time would not say which row it is of. Give the logs a time that keeps rising.",
                columns.roles.time
            )));
        }
        let inputs = Vec::from_iter(
            pipeline.anchors.paths.iter().filter(|input| !opened.listens() || !kafka::is_address(input)).cloned(),
        );
        let tables =
            anchors::read(&inputs, model.channels(), &columns.clock, columns.roles.device.is_some(), connector)?;
        let (mut book, paths) = (ledger.book.clone(), [&tables.paths[..], &shared.forecasts.paths].concat());
        let (mut notices, mut rejects) = book.enter_tables(tables)?;
        notices.values_mut().filter(|_| hindsight).for_each(settle);
        rejects.extend(book.enter_forecasts(shared.forecasts.rejects.clone()));
        let forecasts = shared
            .forecasts
            .paths
            .iter()
            .map(|path| digest::of_file(path).map_err(|cause| Error::reading(path, cause)));
        book.forecasts = digest::of_value(&forecasts.collect::<Result<Vec<_>>>()?);
        // They could not be used for the rows that are done, and silence would let the user think so.
        let are_too_late = ledger.states_model.is_some() && (hindsight || opened.is_exhausted());
        if are_too_late && (!notices.is_empty() || book.forecasts != ledger.book.forecasts) {
            return Err(Error::failure(
                "the folder holds results that were made with other anchors or forecasts. New ones are taken up only together with new rows, and not with hindsight. Choose another --out, or replace the results with --overwrite.",
            ));
        }
        Ok(Self { book, notices, rejects, paths })
    }
}
