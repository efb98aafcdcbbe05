//! Reads format version 1, which was the types' layout in postcard, and gives the named values of
//! version 2. It uses none of the live types, so they may change while it stays as it is.

mod device;
mod layout;

use ciborium::{Value, cbor};

use super::DecodeError;
use device::ChannelPlaces;
use layout::read;

/// The signature, the version and the checksum of a sealed file.
const HEADER_BYTES: usize = 8 + 4 + 32;

/// The constants that every model of version 1 was trained with.
fn features() -> Result<Value, DecodeError> {
    Ok(cbor!({
        "views" => [0.0, 1.0, 2.0, 3.0, 7.0, 10.0],
        "memories" => [0.0, 1.0, 2.0, 3.0, 4.0, 5.0],
        "memory_rates" => [1.0, 0.25, 0.35, 1.0, 0.25],
        "jump_block" => [4.0],
        "coupling_rows" => [3.0],
        "network_window" => [0.25, 5.0, 1.0, 4.0],
        "transition_rates" => [14.0],
        "score_bins" => [0.01, 1e-3, 32.0],
    })?)
}

fn field<'a>(record: &'a mut Value, name: &str) -> Result<&'a mut (Value, Value), DecodeError> {
    let found = record.as_map_mut().into_iter().flatten().find(|(key, _)| key.as_text() == Some(name));
    found.ok_or_else(|| format!("there is no `{name}`").into())
}

pub fn model(bytes: &[u8]) -> Result<Value, DecodeError> {
    let mut contents = read("Contents", bytes)?;
    // Version 1 has no measured baseline, so its risks are never low and the usual thresholds are out of reach.
    let tuning = cbor!({ "clear_risk" => 0.03, "evidence_needed" => 16.0 })?;
    contents.as_map_mut().ok_or("the model is no record")?.push(("tuning".into(), tuning));
    Ok(Value::Map(vec![("features".into(), features()?), ("contents".into(), contents)]))
}

pub fn manifest(bytes: &[u8]) -> Result<Value, DecodeError> {
    read("Ledger", bytes)
}

pub fn replica(bytes: &[u8]) -> Result<Value, DecodeError> {
    read("Replica", bytes)
}

pub fn aggregator(bytes: &[u8]) -> Result<Value, DecodeError> {
    read("Intake", bytes)
}

/// One device of a checkpoint. `places` are of the model that it was saved with.
pub fn device_state(bytes: &[u8], places: &ChannelPlaces) -> Result<Value, DecodeError> {
    let mut state = read("Keyed", bytes)?;
    // A checkpoint drains the dataflow, so the device's pending update holds nothing but its cohort.
    let update = field(&mut state, "bulletin")?;
    *update = field(&mut update.1, "cohort")?.clone();
    if let Ok((_, causal)) = field(&mut field(&mut state, "machine")?.1, "Causal") {
        *causal = device::durable(causal, places)?;
    }
    Ok(state)
}

pub fn corrector(bytes: &[u8]) -> Result<Value, DecodeError> {
    let mut saved = read("Saved", bytes)?;
    let model = field(&mut saved, "model")?.1.as_bytes().and_then(|file| file.get(HEADER_BYTES..));
    let places = places(read("Contents", model.ok_or("the model is cut short")?)?)?;
    let (_, device) = field(&mut saved, "device")?;
    *device = device::durable(device, &places)?;
    Ok(saved)
}

fn places(mut model: Value) -> Result<Vec<Option<(usize, usize)>>, DecodeError> {
    let (_, observation) = field(&mut model, "observation")?;
    let channels = field(observation, "channels")?.1.deserialized()?;
    let mut members = Vec::new();
    for group in field(observation, "groups")?.1.as_array_mut().into_iter().flatten() {
        members.push(field(group, "columns")?.1.deserialized::<Vec<usize>>()?);
    }
    // A group's columns begin with its channels, and its inputs are numbered after all channels.
    let place = |channel: usize| {
        let within = |columns: &Vec<usize>| columns.iter().position(|&column| column == channel);
        members.iter().enumerate().find_map(|(group, columns)| Some((group, within(columns)?)))
    };
    Ok((0..channels).map(place).collect())
}
