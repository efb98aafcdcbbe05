//! An input as a whole: its files, and their usable rows in order.

use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use super::columns::{Columns, union};
use super::connector::Connector;
use super::kafka::source::{Start, Topics};
use super::kafka::{self, Address};
use super::lines::{self, Lines};
use super::listing::{InputFile, Listing};
use super::message::Position;
use super::message::layout::Hints;
use super::normalise::{Selection, normalise};
use super::order::Order;
use super::peers::Peers;
pub use super::read::Column;
use super::read::{Header, Table, spool};
use super::rejects::{Reject, Tally};
use super::settings::InputSettings;
pub use super::sort::Batches;
use super::sort::Sorter;
use super::zone::Paces;
use crate::error::Result;
use crate::model::{Model, Roles};
use crate::text::listed;

/// A batch holds at most this many rows, and about this many values.
const BATCH_ROWS: usize = 65_536;
const BATCH_VALUES: usize = 2 << 20;

pub fn batch_rows(columns: &Columns) -> usize {
    (BATCH_VALUES / columns.schema.fields().len()).min(BATCH_ROWS)
}

/// Files whose columns are known, but not yet their roles.
pub struct Files {
    tables: Vec<Table>,
    /// The columns that the results have already, if these files add to some.
    pub earlier: Option<Header>,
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

/// The files that the inputs name. A stream is read to its present end, and becomes one.
pub fn list(
    inputs: &[String],
    connector: &Connector,
    model: Option<&Model>,
    output: Option<&Path>,
) -> Result<Vec<InputFile>> {
    let (topics, mut paths): (Vec<String>, Vec<String>) =
        inputs.iter().cloned().partition(|input| kafka::is_address(input));
    let has_lines = paths.iter().any(|path| path == "-") && lines::is_json();
    paths.retain(|path| !has_lines || path != "-");
    let (Listing { mut files, ignored, .. }, hints) =
        (Listing::new(&paths, output)?, Hints::new(&connector.input, model));
    if !ignored.is_empty() {
        connector.progress.note(&format!("Not read, being empty or of other kinds: {}.", listed(&ignored)));
    }
    if has_lines {
        let mut stream = Lines::open(&Position::default(), &connector.halt);
        files.push(spool::write(lines::NAME.to_owned(), &mut stream, hints.clone(), connector)?);
    }
    if !topics.is_empty() {
        let addresses: Vec<Address> = topics.iter().map(|topic| Address::parse(topic)).collect::<Result<_>>()?;
        let start = Start::parse(connector.stream.start.as_deref())?;
        let mut stream = Topics::open(&addresses, &Position::default(), start, true, connector)?;
        files.push(spool::write(topics.join(", "), &mut stream, hints, connector)?);
    }
    Ok(files)
}

impl Files {
    /// `model` tells how a stream is to be understood, unless one is being trained.
    pub fn open(inputs: &[String], connector: &Connector, model: Option<&Model>) -> Result<Self> {
        Self::of(list(inputs, connector, model, None)?, connector)
    }

    pub fn of(files: Vec<InputFile>, connector: &Connector) -> Result<Self> {
        let tables = files.into_iter().map(|file| Table::open(file, connector)).collect::<Result<_>>()?;
        Ok(Self { tables, earlier: None, notes: Vec::new() })
    }

    fn headers(&self) -> Vec<Header> {
        self.earlier.iter().chain(self.tables.iter().map(|table| &table.header)).cloned().collect()
    }

    pub fn columns(&self) -> Result<Vec<Column>> {
        union(&self.headers())
    }

    /// Each file's path, unless it is a pipe.
    pub fn paths(&self) -> Vec<Option<&Path>> {
        self.tables.iter().map(|table| table.file.spooled.is_none().then_some(table.file.path.as_path())).collect()
    }

    pub fn with_roles(mut self, roles: Roles, settings: &InputSettings) -> Result<Source> {
        let columns = Arc::new(Columns::new(&self.headers(), roles, settings)?);
        let selection = Selection::new(settings, &columns)?;
        let mut order = Order::choose(&self.tables, &columns)?;
        if order.is_by_episode() {
            self.notes.push(format!(
                "`{}` starts again in each episode, so rows are ordered by episode first.",
                columns.roles.time
            ));
        }
        // Local times are in order only once they have been placed.
        let in_order = columns.clock.zone.is_none() && order.holds_in(&self.tables, &columns)?;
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

    /// Rows out of order are sorted first, `sort_bytes` at a time, with the overflow in `scratch`.
    /// `on_rejects` gets a file's name and some of its rejected rows.
    pub fn read(
        self,
        scratch: &Path,
        sort_bytes: usize,
        mut on_rejects: impl FnMut(&str, Vec<Reject>) -> Result<()> + Send + 'static,
    ) -> Result<(Batches, SharedTally)> {
        let (batch_rows, tally) = (batch_rows(&self.columns), SharedTally::default());
        let (Self { tables, columns, selection, order, in_order, peers, .. }, counts) = (self, tally.clone());
        let (opened, mut paces) = (tables.clone(), Paces::default());
        let chunks = (0..tables.len()).flat_map(move |index| {
            let chunks =
                opened[index].read(None, batch_rows).unwrap_or_else(|error| Box::new(std::iter::once(Err(error))));
            chunks.map(move |chunk| (index, chunk))
        });
        let batches = chunks.map(move |(index, chunk)| {
            let mut counts = counts.0.lock().unwrap_or_else(PoisonError::into_inner);
            let (batch, rejects) =
                normalise(chunk?, &tables[index].header, &columns, &selection, (&mut counts, &mut paces))?;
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
