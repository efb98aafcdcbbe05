//! Notices that a field has changed its name or its shape: a new number keeps coming, and never beside a usual column.

use std::collections::HashMap;

use super::fields::{FieldValue, Fields};
use super::layout::StreamColumn;
use crate::text_values::number;
use undrift_core::text::listed;
use undrift_runtime::progress::Progress;

/// So many rows must show it.
const EVIDENCE: u32 = 20;
const MOST_STRANGERS: usize = 1024;

pub struct RenameDetector {
    watched: Vec<WatchedColumn>,
    rows: u64,
    /// By the path of a field that fills no column.
    strangers: HashMap<String, UnknownField>,
    progress: Progress,
}

struct WatchedColumn {
    slot: usize,
    name: String,
    /// How many rows have had a value in it.
    rows: u64,
    is_reported: bool,
}

struct UnknownField {
    rows: u32,
    /// The watched columns that most rows had before it came, and that none has had beside it.
    replaced: Vec<usize>,
}

impl RenameDetector {
    pub fn new(slots: &[StreamColumn], is_watched: impl Fn(&StreamColumn) -> bool, progress: &Progress) -> Self {
        let watched = slots.iter().enumerate().filter(|(_, slot)| is_watched(slot));
        let watched = watched.map(|(slot, StreamColumn { name, .. })| WatchedColumn {
            slot,
            name: name.clone(),
            rows: 0,
            is_reported: false,
        });
        Self { watched: watched.collect(), rows: 0, strangers: HashMap::new(), progress: progress.clone() }
    }

    /// `spare` are the places of the row's fields that fill no slot.
    pub fn look_at(&mut self, fields: &Fields, spare: &[usize], is_filled: impl Fn(usize) -> bool) {
        let is_number = |cell: &FieldValue| match cell {
            FieldValue::Text(text) => number(fields.at(text), false).is_some(),
            other => matches!(other, FieldValue::Whole(_) | FieldValue::Real(_) | FieldValue::Flag(_)),
        };
        for (path, _) in spare.iter().map(|&place| &fields.cells[place]).filter(|(_, cell)| is_number(cell)) {
            let path = fields.at(path);
            if !self.strangers.contains_key(path) && self.strangers.len() < MOST_STRANGERS {
                let usual = (0..self.watched.len()).filter(|&place| 2 * self.watched[place].rows >= self.rows);
                self.strangers.insert(path.to_owned(), UnknownField { rows: 0, replaced: usual.collect() });
            }
            let Some(stranger) = self.strangers.get_mut(path) else { continue };
            stranger.replaced.retain(|&place| !is_filled(self.watched[place].slot) && !self.watched[place].is_reported);
            stranger.rows = stranger.rows.saturating_add(1);
            if stranger.rows == EVIDENCE && !stranger.replaced.is_empty() {
                // A name that is part of the path, as `flow` is of `flow.value`, is the likely one.
                let is_part = |place: &usize| path.split('.').any(|part| part == self.watched[*place].name);
                if stranger.replaced.iter().any(is_part) {
                    stranger.replaced.retain(is_part);
                }
                let names = Vec::from_iter(stranger.replaced.iter().map(|&place| &self.watched[place].name));
                let message = format!(
                    "Messages have begun to lack {}, and to have the field `{path}`, which goes to extra_fields. If a field has changed its name or its shape, restart with a setting such as stream.fields.{}={path}",
                    listed(&names),
                    names[0]
                );
                self.progress.warn("field", &message);
                if let [only] = stranger.replaced[..] {
                    self.watched[only].is_reported = true;
                }
            }
        }
        self.rows += 1;
        self.watched.iter_mut().for_each(|watched| watched.rows += u64::from(is_filled(watched.slot)));
    }
}
