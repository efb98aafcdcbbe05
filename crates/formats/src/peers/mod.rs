//! Fills each row's peer columns with the median of the other devices at its site.
//!
//! This follows the ordering and precedes the exchange by device, so it sees all rows in one order, whatever the number
//! of workers. All rows of one time enter the pools before any of them gets its centres.

mod pool;

use std::collections::HashSet;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, BooleanArray, Float64Array, RecordBatch};
use arrow_select::concat::concat_batches;
use arrow_select::filter::filter_record_batch;
use rustc_hash::FxHashMap;

use crate::order::sort::Batches;
use crate::settings::DurationSetting;
use crate::table::cells::strings;
use crate::table::columns::{Columns, DEVICE, stamps};
use crate::table::observations::Observations;
use crate::values::text::number_of;
use pool::Pool;
use undrift_core::error::Result;

#[derive(Clone)]
pub struct Peers {
    columns: Arc<Columns>,
    site_column: usize,
    within: Option<f64>,
    /// The devices whose rows are passed on. An empty set selects all.
    selected: HashSet<String>,
    site_places: FxHashMap<String, usize>,
    sites: Vec<Site>,
    last_stamp: i64,
}

#[derive(Clone)]
struct Site {
    members: FxHashMap<String, usize>,
    /// One for each channel.
    pools: Vec<Pool>,
}

struct PeerRow {
    row: usize,
    site: usize,
    member: usize,
}

impl Peers {
    /// `None` if no peer columns are to be computed.
    pub fn new(
        columns: &Arc<Columns>,
        within: Option<&DurationSetting>,
        selected: &HashSet<String>,
    ) -> Result<Option<Self>> {
        let within = within.map(|span| columns.clock.length(span, "input.peers_within")).transpose()?;
        Ok(columns.site.map(|site_column| Self {
            columns: columns.clone(),
            site_column,
            within,
            selected: selected.clone(),
            site_places: FxHashMap::default(),
            sites: Vec::new(),
            last_stamp: i64::MIN,
        }))
    }

    pub fn fill(mut self, batches: Batches) -> Batches {
        let mut batches = batches.fuse();
        let mut held = Vec::new();
        let filled = std::iter::from_fn(move || {
            let whole = next_whole_times(&mut batches, &mut held).transpose()?;
            Some(whole.and_then(|batch| self.with_centres(&batch)))
        });
        Box::new(filled.filter(|batch| !batch.as_ref().is_ok_and(|batch| batch.num_rows() == 0)))
    }

    /// Numbers the site, and the device within it, if they are new.
    fn locate(&mut self, row: usize, site: &str, device: &str) -> PeerRow {
        let site = number_of(&mut self.site_places, site);
        if site == self.sites.len() {
            let pools = vec![Pool::default(); self.columns.roles.channels.len()];
            self.sites.push(Site { members: FxHashMap::default(), pools });
        }
        PeerRow { row, site, member: number_of(&mut self.sites[site].members, device) }
    }

    fn with_centres(&mut self, batch: &RecordBatch) -> Result<RecordBatch> {
        let columns = self.columns.clone();
        let rows = batch.num_rows();
        let observations = Observations::new(batch, &columns)?;
        let values = &observations.values[..columns.roles.channels.len()];
        let sites = strings(batch.column(self.site_column))?;
        let devices = batch.column(DEVICE).as_string::<i32>();
        let to_seconds = columns.clock.to_seconds();
        let mut centres = vec![vec![None; rows]; values.len()];
        let mut first = 0;
        let mut located = Vec::new();
        for same_time in stamps(batch).chunk_by(i64::eq) {
            // Time starts again in each episode of some inputs.
            if same_time[0] < std::mem::replace(&mut self.last_stamp, same_time[0]) {
                self.site_places.clear();
                self.sites.clear();
            }
            let placed = (first..first + same_time.len()).filter(|&row| sites.is_valid(row));
            located.clear();
            located.extend(placed.map(|row| self.locate(row, sites.value(row), devices.value(row))));
            let now = to_seconds(same_time[0]);
            for (channel, (values, centres)) in values.iter().zip(&mut centres).enumerate() {
                for &PeerRow { row, site, member } in &located {
                    if values[row].is_finite() && observations.learns(row) && observations.is_new(row, channel) {
                        self.sites[site].pools[channel].report(member, now, values[row], self.within);
                    }
                }
                for &PeerRow { row, site, member } in &located {
                    centres[row] = self.sites[site].pools[channel].centre_without(member, now, values[row]);
                }
            }
            first += same_time.len();
        }
        let mut all = batch.columns()[..columns.carried_places().end].to_vec();
        all.extend(centres.into_iter().map(|centres| Arc::new(Float64Array::from(centres)) as ArrayRef));
        let wanted = BooleanArray::from_unary(devices, |name| self.selected.is_empty() || self.selected.contains(name));
        Ok(filter_record_batch(&RecordBatch::try_new(batch.schema(), all)?, &wanted)?)
    }
}

/// The next batch that does not end amid rows of one time. `held` keeps the rows whose time may continue.
fn next_whole_times(
    batches: &mut impl Iterator<Item = Result<RecordBatch>>,
    held: &mut Vec<RecordBatch>,
) -> Result<Option<RecordBatch>> {
    let joined =
        |parts: Vec<RecordBatch>| parts.first().map(|first| concat_batches(first.schema_ref(), &parts)).transpose();
    for batch in batches {
        let batch = batch?;
        let Some(last) = stamps(&batch).last() else { continue };
        let settled = stamps(&batch).iter().rposition(|stamp| stamp != last).map_or(0, |row| row + 1);
        if settled == 0 && held.last().is_none_or(|waiting| stamps(waiting)[0] == *last) {
            held.push(batch);
            continue;
        }
        held.push(batch.slice(0, settled));
        return Ok(joined(std::mem::replace(held, vec![batch.slice(settled, batch.num_rows() - settled)]))?);
    }
    Ok(joined(std::mem::take(held))?)
}
