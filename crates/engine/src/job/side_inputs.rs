//! The tables of anchors and of forecasts, and what is new in them since the last start.

use std::path::PathBuf;

use super::context::RunContext;
use super::input::OpenedInput;
use crate::checkpoint::manifest::Manifest;
use crate::feed::anchor_log::{AnchorLog, AnchorsByDevice, settle};
use crate::shared::Shared;
use undrift_connectors::records::RejectsByFile;
use undrift_connectors::{anchors, registry};
use undrift_core::error::{Error, Result};
use undrift_formats::digest;

pub struct SideInputs {
    /// The checkpoint's log, with the new anchors entered.
    pub anchor_log: AnchorLog,
    pub anchors: AnchorsByDevice,
    pub rejects: RejectsByFile,
    pub paths: Vec<PathBuf>,
}

impl SideInputs {
    pub fn read(
        RunContext { pipeline, model, io, .. }: &RunContext<'_>,
        opened: &OpenedInput,
        shared: &Shared,
        manifest: &Manifest,
    ) -> Result<Self> {
        let columns = &shared.schemas.columns;
        let hindsight = pipeline.correction.hindsight;
        if opened.time_starts_again() && !pipeline.anchors.paths.is_empty() {
            return Err(Error::usage(format!(
                "`{}` starts again in each episode, so an anchor's time would not say which row it is of. Give the logs a time that keeps rising.",
                columns.roles.time
            )));
        }
        let inputs = Vec::from_iter(
            pipeline.anchors.paths.iter().filter(|input| !opened.listens() || !registry::is_topic(input)).cloned(),
        );
        let tables = anchors::read(&inputs, model.channels(), &columns.clock, columns.roles.device.is_some(), io)?;
        let mut anchor_log = manifest.anchor_log.clone();
        let paths = [&tables.paths[..], &shared.forecasts.paths].concat();
        let (mut anchors, mut rejects) = anchor_log.enter_tables(tables)?;
        if hindsight {
            anchors.values_mut().for_each(settle);
        }
        rejects.extend(anchor_log.enter_forecasts(shared.forecasts.rejects.clone()));
        let of_file = |path: &PathBuf| digest::of_file(path).map_err(|cause| Error::reading(path, cause));
        anchor_log.forecasts =
            digest::of_value(&shared.forecasts.paths.iter().map(of_file).collect::<Result<Vec<_>>>()?);
        // New anchors and forecasts cannot be applied to rows that are done, so they are refused and not ignored.
        let are_too_late = manifest.states_model.is_some() && (hindsight || opened.is_exhausted());
        if are_too_late && (!anchors.is_empty() || anchor_log.forecasts != manifest.anchor_log.forecasts) {
            return Err(Error::failure(
                "the folder holds results that were made with other anchors or forecasts. New ones are taken up only together with new rows, and not with hindsight. Choose another --out, or replace the results with --overwrite.",
            ));
        }
        Ok(Self { anchor_log, anchors, rejects, paths })
    }
}
