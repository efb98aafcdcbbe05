//! What one worker is told at one time: mostly, its own devices' rows of an epoch.

use arrow::array::{AsArray, RecordBatch, UInt32Array};
use arrow::compute::{concat_batches, take_record_batch};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use undrift_core::device::anchors::ReceivedAnchor;
use undrift_core::error::Result;
use undrift_core::numeric::stable_hash;
use undrift_formats::columns::DEVICE;
use undrift_formats::wire::WireBatch;

/// Devices are closed so many shards apart, which bounds what one epoch gives.
pub const SHARDS: u8 = 32;
/// A parcel is full with so many rows, or devices. The rest of the dataflow gets its turn between parcels, and the
/// fleet's news takes several turns of every worker to come round.
const FULL_ROWS: usize = 4096;
const MOST_DEVICES: usize = 512;

#[derive(Clone, Serialize, Deserialize)]
pub struct WorkerMessage {
    pub worker: usize,
    pub order: Command,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Command {
    Rows(KeyedBatch),
    /// A device's new anchors.
    Anchors(String, Vec<ReceivedAnchor>),
    /// Ends the episodes of a shard's devices that were last heard before a moment.
    Close {
        shard: u8,
        heard_before: i64,
        /// On a stream, the shard's devices are also held against the wall clock.
        listened: Option<ListeningPeriod>,
    },
    /// Moves a shard's devices to the run's new model.
    Adopt {
        shard: u8,
    },
    /// Hindsight's first pass is over.
    Turn,
    Report(ReportRequest),
    /// Holds all devices against this reading of the fleet's clock.
    RollCall(f64),
}

/// The time in which this start has had all that the stream brought, in milliseconds since 1970.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct ListeningPeriod {
    pub from: i64,
    pub until: i64,
}

/// What a [report](crate::report) is to hold.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct ReportRequest {
    /// Every device is saved, and not only those that have changed.
    pub whole: bool,
    pub is_last: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct KeyedBatch {
    /// Each device's rows are together and in order.
    pub rows: WireBatch,
    /// Where each device's rows end.
    pub ends: Vec<usize>,
    /// Each row's place in its epoch.
    pub places: Vec<u32>,
    /// In milliseconds since 1970.
    pub read_at: i64,
}

pub fn owner(device: &str, workers: usize) -> usize {
    (stable_hash(device.as_bytes(), 0) % workers as u64) as usize
}

pub fn shard(device: &str) -> u8 {
    (stable_hash(device.as_bytes(), 1) % u64::from(SHARDS)) as u8
}

/// The rows of each device, in the order in which they and the devices come.
pub fn by_device(rows: &RecordBatch) -> Vec<(&str, Vec<u32>)> {
    let (names, mut places) = (rows.column(DEVICE).as_string::<i32>(), FxHashMap::<&str, usize>::default());
    let mut devices: Vec<(&str, Vec<u32>)> = Vec::new();
    // Devices mostly come in runs or in turns, so the one that followed the last time spares most hashing.
    let (mut followers, mut last) = (Vec::<usize>::new(), 0);
    let (mut counts, mut owners) = (Vec::<usize>::new(), Vec::with_capacity(rows.num_rows()));
    for row in 0..rows.num_rows() {
        let name = names.value(row);
        let place = followers.get(last).copied().filter(|&guess| devices[guess].0 == name).unwrap_or_else(|| {
            *places.entry(name).or_insert_with(|| {
                devices.push((name, Vec::new()));
                followers.push(0);
                counts.push(0);
                devices.len() - 1
            })
        });
        (followers[last], last) = (place, place);
        counts[place] += 1;
        owners.push(place);
    }
    devices.iter_mut().zip(counts).for_each(|((_, own), count)| own.reserve_exact(count));
    owners.into_iter().zip(0..).for_each(|(place, row)| devices[place].1.push(row));
    devices
}

impl WorkerMessage {
    pub fn for_all(order: &Command, workers: usize) -> Vec<Self> {
        (0..workers).map(|worker| Self { worker, order: order.clone() }).collect()
    }

    pub fn split(epoch: &[RecordBatch], workers: usize, read_at: i64) -> Result<Vec<Self>> {
        let rows = match epoch {
            [] => return Ok(Vec::new()),
            [only] => only.clone(),
            [first, ..] => concat_batches(first.schema_ref(), epoch)?,
        };
        let mut devices = Vec::from_iter(by_device(&rows).into_iter().map(|(name, own)| (owner(name, workers), own)));
        devices.sort_by_key(|(worker, _)| *worker);
        let mut parcels = Vec::new();
        // A worker's parcels are slices of one batch, which keeps no other worker's rows in memory.
        for devices in devices.chunk_by(|a, b| a.0 == b.0) {
            let order = UInt32Array::from(Vec::from_iter(devices.iter().map(|(_, own)| own.as_slice())).concat());
            let (rows, mut start, mut ends) = (take_record_batch(&rows, &order)?, 0, Vec::new());
            for &(worker, ref own) in devices {
                let count = ends.last().unwrap_or(&0) + own.len();
                ends.push(count);
                if count >= FULL_ROWS || ends.len() == MOST_DEVICES || start + count == order.len() {
                    let (rows, places) = (rows.slice(start, count).into(), order.values()[start..][..count].to_vec());
                    let share = KeyedBatch { rows, ends: std::mem::take(&mut ends), places, read_at };
                    parcels.push(Self { worker, order: Command::Rows(share) });
                    start += count;
                }
            }
        }
        Ok(parcels)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow::array::{ArrayRef, StringArray};

    use super::*;

    #[test]
    fn every_row_is_in_one_parcel_with_the_rest_of_its_device() {
        let name = |row: usize| if row.is_multiple_of(2) { "giant".to_owned() } else { (row % 4001).to_string() };
        let devices = Arc::new(StringArray::from_iter_values((0..20_000).map(name))) as ArrayRef;
        let (mut places, mut names) = (Vec::new(), Vec::new());
        for WorkerMessage { worker, order } in
            WorkerMessage::split(&[RecordBatch::try_from_iter([("device", devices)]).unwrap()], 3, 0).unwrap()
        {
            let Command::Rows(share) = order else { panic!("these are rows") };
            let column = share.rows.batch.column(DEVICE).as_string::<i32>();
            assert!(share.ends.len() <= MOST_DEVICES && share.ends.last() == Some(&share.places.len()));
            assert!(column.iter().zip(&share.places).all(|(own, &place)| own.unwrap() == name(place as usize)));
            names.extend(share.ends.iter().map(|end| column.value(end - 1).to_owned()));
            assert!(column.iter().all(|own| owner(own.unwrap(), 3) == worker));
            places.extend(share.places);
        }
        places.sort_unstable();
        assert_eq!((places, names.len()), (Vec::from_iter(0..20_000), 4002));
    }

    #[test]
    fn a_parcel_survives_the_trip_between_processes() {
        let devices = Arc::new(StringArray::from(vec!["b", "a", "b"])) as ArrayRef;
        let parcels =
            WorkerMessage::split(&[RecordBatch::try_from_iter([("device", devices)]).unwrap()], 1, 0).unwrap();
        let back: WorkerMessage = postcard::from_bytes(&postcard::to_stdvec(&parcels[0]).unwrap()).unwrap();
        let Command::Rows(share) = back.order else { panic!("these are rows") };
        assert_eq!(share.rows.batch.column(DEVICE).as_string::<i32>(), &StringArray::from(vec!["b", "b", "a"]));
        assert_eq!((share.ends, share.places), (vec![2, 3], vec![0, 2, 1]));
    }
}
