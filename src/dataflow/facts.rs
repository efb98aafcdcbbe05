//! What a run is told beside its rows: anchors, and the user's own forecasts.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::PathBuf;

use super::summary::{FactCounts, Findings};
use crate::device::{Notice, settled};
use crate::error::{Error, Result};
use crate::io::anchors;
use crate::io::forecasts::{self, Forecasts};
use crate::io::records::Rejects;
use crate::io::rejects::{Flaw, Reject, Tally};
use crate::io::source::Source;
use crate::model::Model;
use crate::pipeline::Pipeline;
use crate::progress::Progress;

#[derive(Default)]
pub struct Facts {
    /// By device.
    pub notices: BTreeMap<String, Vec<Notice>>,
    pub forecasts: Forecasts,
    pub paths: Vec<Option<PathBuf>>,
    /// Each notice's file and position, by its number.
    places: Vec<(String, u64)>,
    rejects: Rejects,
}

/// Leaves the last word on each id, known from its own time on.
fn settle(notices: &mut Vec<Notice>) {
    let in_time = |notice: &Notice| Notice { received: notice.anchor.seconds, ..notice.clone() };
    *notices = settled(notices.iter()).into_iter().map(in_time).collect();
}

impl Facts {
    pub fn read(pipeline: &Pipeline, model: &Model, source: &Source) -> Result<Self> {
        let (mut facts, columns) = (Self::default(), &source.columns);
        let has_devices = columns.roles.device.is_some();
        if !pipeline.anchors.paths.is_empty() {
            if source.time_starts_again() {
                return Err(Error::usage(format!(
                    "`{}` starts again in each episode, so an anchor's time would not say which row it is of. Give the logs a time that keeps rising.",
                    columns.roles.time
                )));
            }
            let table = anchors::read(&pipeline.anchors.paths, model.channels(), &columns.clock, has_devices)?;
            for (anchors::Notice { device, received, anchor }, number) in table.notices.into_iter().zip(0..) {
                facts.notices.entry(device).or_default().push(Notice { anchor, received, number });
            }
            facts.notices.values_mut().filter(|_| pipeline.correction.hindsight).for_each(settle);
            (facts.places, facts.rejects, facts.paths) = (table.places, table.rejects, table.paths);
        }
        if !pipeline.fleet.forecasts.is_empty() {
            facts.forecasts = forecasts::read(&pipeline.fleet.forecasts, model, has_devices)?;
            facts.paths.append(&mut facts.forecasts.paths);
        }
        Ok(facts)
    }

    /// Every row that was of no use, by file, and the counts for the summary.
    pub fn account(&self, findings: &[Findings], progress: &Progress) -> (Rejects, FactCounts) {
        let mut refused: Vec<&(usize, String)> = findings.iter().flat_map(|part| &part.refused).collect();
        refused.sort();
        let notices: HashMap<usize, (&String, &Notice)> = self
            .notices
            .iter()
            .flat_map(|(device, own)| own.iter().map(move |notice| (notice.number, (device, notice))))
            .collect();
        let mut rejects = self.rejects.clone();
        for &(number, why) in &refused {
            let ((file, position), (device, Notice { anchor, .. })) = (&self.places[*number], notices[number]);
            let original = serde_json::json!({"device": device, "anchor": anchor}).to_string().into_bytes();
            rejects.push((
                file.clone(),
                vec![Reject { position: *position, flaw: Flaw { kind: why.clone(), value: None }, original }],
            ));
        }
        let seen: HashSet<&String> = findings.iter().flat_map(|part| &part.anchored).collect();
        let unseen: Vec<&String> = self.notices.keys().filter(|device| !seen.contains(device)).collect();
        if !unseen.is_empty() {
            progress.note(&format!(
                "There are anchors but no rows for {}. They wait; check the spelling if that is a surprise.",
                crate::text::listed(&unseen)
            ));
        }
        let waiting = findings.iter().map(|part| part.anchors_waiting).sum::<usize>()
            + unseen.iter().map(|device| self.notices[*device].len()).sum::<usize>();
        let mut tally = Tally::default();
        rejects.iter().for_each(|(file, rows)| tally.count(file, rows));
        let anchors_rejected = tally.rejected;
        self.forecasts.rejects.iter().for_each(|(file, rows)| tally.count(file, rows));
        rejects.extend(self.forecasts.rejects.iter().cloned());
        let forecasts_used = findings.iter().map(|part| part.forecasts_used).sum();
        let counts = FactCounts {
            anchors_used: (self.places.len() - waiting - refused.len()) as u64,
            anchors_waiting: waiting as u64,
            anchors_rejected,
            forecasts_used,
            forecasts_unmatched: (self.forecasts.len() as u64).saturating_sub(forecasts_used),
            forecasts_rejected: tally.rejected - anchors_rejected,
            rejections: tally.explanation(),
        };
        (rejects, counts)
    }
}
