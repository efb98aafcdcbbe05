//! Fills each row's peer columns with the [centre](pool) of the other devices at its site.
//!
//! It follows the ordering and precedes the exchange by device, so it sees all rows in one order,
//! whatever the number of workers. Rows of one time are all taken in before any is answered.

mod pool;

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, Float64Array, RecordBatch};
use arrow::compute::{cast, concat_batches, filter_record_batch};
use arrow::datatypes::DataType;
use rustc_hash::FxHashMap;

use crate::columns::{Columns, DEVICE, stamps};
use crate::observations::Observations;
use crate::settings::DurationSetting;
use crate::sort::Batches;
use pool::Pool;
use undrift_core::error::Result;

#[derive(Clone)]
pub struct Peers {
    columns: Arc<Columns>,
    site_column: usize,
    within: Option<f64>,
    /// The devices whose rows go on; all, if there are none.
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

/// Numbers names as they first appear.
fn number(places: &mut FxHashMap<String, usize>, name: &str) -> usize {
    let next = places.len();
    places.get(name).copied().unwrap_or_else(|| *places.entry(name.to_owned()).or_insert(next))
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
        let (mut batches, mut held) = (batches.fuse(), Vec::new());
        let filled = std::iter::from_fn(move || {
            let whole = whole_moments(&mut batches, &mut held).transpose()?;
            Some(whole.and_then(|batch| self.answer(&batch)))
        });
        Box::new(filled.filter(|batch| !batch.as_ref().is_ok_and(|batch| batch.num_rows() == 0)))
    }

    /// The site's place, and the device's place there.
    fn seat(&mut self, site: &str, device: &str) -> (usize, usize) {
        let site = number(&mut self.site_places, site);
        if site == self.sites.len() {
            let pools = vec![Pool::default(); self.columns.roles.channels.len()];
            self.sites.push(Site { members: FxHashMap::default(), pools });
        }
        (site, number(&mut self.sites[site].members, device))
    }

    fn answer(&mut self, batch: &RecordBatch) -> Result<RecordBatch> {
        let (columns, rows) = (self.columns.clone(), batch.num_rows());
        let evidence = Observations::new(batch, &columns)?;
        let values = &evidence.values[..columns.roles.channels.len()];
        let sites = cast(batch.column(self.site_column), &DataType::Utf8)?;
        let (sites, devices) = (sites.as_string::<i32>(), batch.column(DEVICE).as_string::<i32>());
        let (to_seconds, mut centres) = (columns.clock.to_seconds(), vec![vec![None; rows]; values.len()]);
        let (mut first, mut seats) = (0, Vec::new());
        for moment in stamps(batch).chunk_by(i64::eq) {
            // Time starts again in each episode of some inputs.
            if moment[0] < std::mem::replace(&mut self.last_stamp, moment[0]) {
                self.site_places.clear();
                self.sites.clear();
            }
            let placed = (first..first + moment.len()).filter(|&row| sites.is_valid(row));
            seats.clear();
            seats.extend(placed.map(|row| (row, self.seat(sites.value(row), devices.value(row)))));
            let now = to_seconds(moment[0]);
            for (channel, (values, centres)) in values.iter().zip(&mut centres).enumerate() {
                for &(row, (site, member)) in &seats {
                    if values[row].is_finite() && evidence.learns(row) && evidence.is_new(row, channel) {
                        self.sites[site].pools[channel].report(member, now, values[row], self.within);
                    }
                }
                for &(row, (site, member)) in &seats {
                    centres[row] = self.sites[site].pools[channel].centre_without(member, now, values[row]);
                }
            }
            first += moment.len();
        }
        let mut all = batch.columns()[..columns.carried_places().end].to_vec();
        all.extend(centres.into_iter().map(|centres| Arc::new(Float64Array::from(centres)) as ArrayRef));
        let wanted = BooleanArray::from_unary(devices, |name| self.selected.is_empty() || self.selected.contains(name));
        Ok(filter_record_batch(&RecordBatch::try_new(batch.schema(), all)?, &wanted)?)
    }
}

/// The next batch that does not end amid rows of one time. `held` has those that wait for their fellows.
fn whole_moments(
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
