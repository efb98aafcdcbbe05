//! An input as a whole: its files, and their usable rows in order.

use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use super::columns::{Columns, union};
use super::listing::Listing;
use super::normalise::{Selection, normalise};
use super::order::Order;
use super::peers::Peers;
pub use super::read::Column;
use super::read::Table;
use super::rejects::{Reject, Tally};
use super::settings::InputSettings;
pub use super::sort::Batches;
use super::sort::Sorter;
use crate::error::Result;
use crate::model::Roles;
use crate::text::listed;

/// A batch holds at most this many rows, and about this many values.
const BATCH_ROWS: usize = 65_536;
const BATCH_VALUES: usize = 2 << 20;

/// Files whose columns are known, but not yet their roles.
pub struct Files {
    tables: Vec<Table>,
    /// What the user should know about how the input was understood.
    pub notes: Vec<String>,
}

#[derive(Clone)]
pub struct Source {
    tables: Arc<Vec<Table>>,
    pub columns: Arc<Columns>,
    pub notes: Vec<String>,
    selection: Selection,
    order: Order,
    in_order: bool,
    peers: Option<Peers>,
}

/// The counts so far; they are final once the batches have ended.
#[derive(Clone, Default)]
pub struct SharedTally(Arc<Mutex<Tally>>);

impl SharedTally {
    pub fn get(&self) -> Tally {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }
}

impl Files {
    pub fn open(inputs: &[String], settings: &InputSettings, output: Option<&Path>) -> Result<Self> {
        let Listing { files, ignored, .. } = Listing::new(inputs, output)?;
        let tables = files.into_iter().map(|file| Table::open(file, settings)).collect::<Result<_>>()?;
        let notes =
            (!ignored.is_empty()).then(|| format!("Not read, being empty or of other kinds: {}.", listed(&ignored)));
        Ok(Self { tables, notes: notes.into_iter().collect() })
    }

    pub fn columns(&self) -> Result<Vec<Column>> {
        union(&self.tables)
    }

    /// Each file's path, unless it is a pipe.
    pub fn paths(&self) -> Vec<Option<&Path>> {
        self.tables.iter().map(|table| table.file.spooled.is_none().then_some(table.file.path.as_path())).collect()
    }

    pub fn with_roles(mut self, roles: Roles, settings: &InputSettings) -> Result<Source> {
        let columns = Arc::new(Columns::new(&self.tables, roles, settings)?);
        let selection = Selection::new(settings, &columns)?;
        let mut order = Order::choose(&self.tables, &columns)?;
        if order.is_by_episode() {
            self.notes.push(format!(
                "`{}` starts again in each episode, so rows are ordered by episode first.",
                columns.roles.time
            ));
        }
        let in_order = order.holds_in(&self.tables, &columns)?;
        Ok(Source {
            tables: Arc::new(self.tables),
            peers: Peers::new(&columns, settings.peers_within.as_ref(), selection.devices())?,
            columns,
            notes: self.notes,
            selection,
            order,
            in_order,
        })
    }
}

impl Source {
    /// The number of rows, if every file states it.
    pub fn rows(&self) -> Option<u64> {
        self.tables.iter().map(|table| table.rows).sum()
    }

    pub fn time_starts_again(&self) -> bool {
        self.order.is_by_episode()
    }

    pub fn batch_rows(&self) -> usize {
        (BATCH_VALUES / self.columns.schema.fields().len()).min(BATCH_ROWS)
    }

    /// Rows out of order are sorted first, `sort_bytes` at a time, with the overflow in `scratch`.
    /// `on_rejects` gets a file's name and some of its rejected rows.
    pub fn read(
        self,
        scratch: &Path,
        sort_bytes: usize,
        mut on_rejects: impl FnMut(&str, Vec<Reject>) -> Result<()> + Send + 'static,
    ) -> Result<(Batches, SharedTally)> {
        let (batch_rows, tally) = (self.batch_rows(), SharedTally::default());
        let (Self { tables, columns, selection, order, in_order, peers, .. }, counts) = (self, tally.clone());
        let opened = tables.clone();
        let chunks = (0..tables.len()).flat_map(move |index| {
            let chunks =
                opened[index].read(None, batch_rows).unwrap_or_else(|error| Box::new(std::iter::once(Err(error))));
            chunks.map(move |chunk| (index, chunk))
        });
        let batches = chunks.map(move |(index, chunk)| {
            let mut counts = counts.0.lock().unwrap_or_else(PoisonError::into_inner);
            let (batch, rejects) = normalise(chunk?, &tables[index], &columns, &selection, &mut counts)?;
            if !rejects.is_empty() {
                on_rejects(&tables[index].file.name, rejects)?;
            }
            Ok(batch)
        });
        let batches: Batches =
            Box::new(batches.filter(|batch| !batch.as_ref().is_ok_and(|batch| batch.num_rows() == 0)));
        let sorter = Sorter {
            order: Arc::new(Mutex::new(order)),
            scratch: scratch.to_owned(),
            run_bytes: sort_bytes,
            batch_rows,
        };
        let batches = if in_order { batches } else { sorter.sort(batches)? };
        Ok((if let Some(peers) = peers { peers.fill(batches) } else { batches }, tally))
    }
}
