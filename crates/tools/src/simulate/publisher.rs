//! Sends simulated rows to a topic or to standard output, as JSON objects and at a set rate.

use std::io::Write;
use std::time::{Duration, Instant};

use super::machine::Names;
use super::writer::SimulatedRow;
use super::{REFERENCE_EPISODES, SimulatedFleet};
use undrift_connectors::kafka::address::TopicAddress;
use undrift_connectors::kafka::producer::Producer;
use undrift_core::error::{Error, Result};
use undrift_formats::context::IoContext;

impl SimulatedFleet {
    /// The field's rows, each with its device as the key. `rate` is in rows a second.
    pub fn publish(&self, to: &str, rate: Option<f64>, io: &IoContext) -> Result<()> {
        let address = (to != "-").then(|| TopicAddress::parse(to)).transpose()?;
        let connect = |address| Producer::connect(std::slice::from_ref(address), &Default::default(), None, io);
        let producer = address.as_ref().map(connect).transpose()?;
        let names = Names::new(self.pumps);
        let mut stdout = std::io::BufWriter::new(std::io::stdout());
        let columns = [names.channels, names.actions, names.trusted].concat();
        let keys = Vec::from_iter(columns.iter().map(|name| format!(",\"{name}\":")));
        let closed = |cause| {
            Error::failure(format!("cannot write to standard output: {cause}. Check the program that reads it."))
        };
        let began = Instant::now();
        let mut sent = 0.0;
        let mut line = Vec::new();
        let mut observed = Vec::new();
        io.progress.begin("Publishing", Some((self.devices * self.episodes * self.rows) as u64));
        self.operate("station", REFERENCE_EPISODES, &io.progress, |row| {
            let early =
                rate.and_then(|rate| Duration::try_from_secs_f64(sent / rate).ok()?.checked_sub(began.elapsed()));
            if let Some(early) = early {
                stdout.flush().map_err(closed)?;
                std::thread::sleep(early);
            }
            sent += 1.0;
            row.observe(&mut observed);
            spell(row, &keys, &observed, &mut line).map_err(closed)?;
            match producer.as_ref().zip(address.as_ref()) {
                Some((producer, address)) => producer.send(&address.topic, row.device, &line),
                None => stdout.write_all(&line).and_then(|()| stdout.write_all(b"\n")).map_err(closed),
            }
        })?;
        stdout.flush().map_err(closed)?;
        producer.iter().try_for_each(Producer::flush).and_then(|()| io.halt.check())
    }
}

fn spell(row: &SimulatedRow<'_>, keys: &[String], values: &[f64], line: &mut Vec<u8>) -> std::io::Result<()> {
    let time = chrono::DateTime::from_timestamp_millis(row.millisecond).unwrap_or_default();
    let time = time.to_rfc3339_opts(chrono::SecondsFormat::AutoSi, true);
    line.clear();
    write!(line, "{{\"device\":\"{}\",\"episode\":{},\"time\":\"{time}\"", row.device, row.episode)?;
    for (key, value) in keys.iter().zip(values) {
        line.extend_from_slice(key.as_bytes());
        serde_json::to_writer(&mut *line, value)?;
    }
    line.write_all(b"}")
}
