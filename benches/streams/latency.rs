//! The time from topic to topic at a steady rate, against a relay that only copies the messages.

use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use rdkafka::producer::{BaseRecord, DefaultProducerContext, Producer, ThreadedProducer};
use rdkafka::{ClientConfig, Message, Offset};

use crate::speed::consumer;
use crate::support::{Result, start};
use crate::{BROKER, FLEET};

const RATE: usize = 10_000;
const DEVICES: usize = 200;
/// The first seconds of a round are not counted. The rest hold episodes' ends and three checkpoints.
const WARM_UP: usize = 3;
const SECONDS: usize = 33;
const ROUNDS: usize = 3;
const PATIENCE: Duration = Duration::from_secs(30);
/// Each row carries the microsecond at which it was sent.
const SENT: &str = "\"sent\":";

fn producer(topic: &str) -> Result<ThreadedProducer<DefaultProducerContext>> {
    let mut config = ClientConfig::new();
    config
        .set("bootstrap.servers", BROKER)
        .set("linger.ms", "0")
        .set("socket.nagle.disable", "true")
        .set("enable.idempotence", "true");
    let producer: ThreadedProducer<_> = config.create()?;
    while producer.client().fetch_metadata(Some(topic), PATIENCE)?.topics()[0].partitions().is_empty() {
        thread::sleep(Duration::from_millis(100));
    }
    Ok(producer)
}

fn relay(from: &str, to: &str, is_over: &AtomicBool) -> Result<()> {
    let (consumer, producer) = (consumer(from, Offset::Beginning)?, producer(to)?);
    while !is_over.load(Ordering::Relaxed) {
        let Some(message) = consumer.poll(Duration::from_millis(100)).transpose()? else { continue };
        let record =
            BaseRecord::to(to).key(message.key().unwrap_or_default()).payload(message.payload().unwrap_or_default());
        producer.send(record).map_err(|(cause, _)| cause)?;
    }
    Ok(())
}

/// Sends the rows to one topic, and returns the milliseconds until each was read from the other.
fn round(rows: &[&str], from: &str, to: &str) -> Result<Vec<f64>> {
    let (producer, consumer, began) = (producer(from)?, consumer(to, Offset::Beginning)?, Instant::now());
    let send = || {
        for (number, row) in rows.iter().enumerate() {
            Duration::from_secs_f64(number as f64 / RATE as f64)
                .checked_sub(began.elapsed())
                .into_iter()
                .for_each(thread::sleep);
            let (key, payload) =
                ((number % DEVICES).to_string(), format!("{{{SENT}{},{}", began.elapsed().as_micros(), &row[1..]));
            producer.send(BaseRecord::to(from).key(&key).payload(&payload)).map_err(|(cause, _)| cause)?;
        }
        Result::Ok(())
    };
    let receive = |_| {
        let message = consumer.poll(PATIENCE).ok_or("a row never came")??;
        let text =
            message.payload_view::<str>().transpose()?.and_then(|text| text.split_once(SENT)?.1.split(',').next());
        Result::Ok((began.elapsed().as_micros() as f64 - text.ok_or("a row has lost its time")?.parse::<f64>()?) / 1e3)
    };
    thread::scope(|scope| {
        let (sender, delays) = (scope.spawn(send), (0..rows.len()).map(receive).collect::<Result<Vec<f64>>>());
        sender.join().map_err(|_| "the sender panicked")??;
        Ok(delays?.split_off(WARM_UP * RATE))
    })
}

pub fn measure(folder: &Path) -> Result<()> {
    let line = format!("simulate --to - --devices {DEVICES} --episodes 2 --rows 1000 {FLEET}");
    let text = String::from_utf8(Command::new(env!("CARGO_BIN_EXE_undrift")).args(line.split(' ')).output()?.stdout)?;
    let (rows, mut delays) = (Vec::from_iter(text.lines().take(SECONDS * RATE)), [Vec::new(), Vec::new()]);
    for number in 0..ROUNDS {
        let [from, to, live, corrected] = ["from", "to", "live", "corrected"].map(|name| format!("{name}-{number}"));
        [&from, &to, &live, &corrected].iter().try_for_each(|topic| producer(topic).map(drop))?;
        let is_over = AtomicBool::new(false);
        delays[0].extend(thread::scope(|scope| {
            let (relay, delays) = (scope.spawn(|| relay(&from, &to, &is_over)), round(&rows, &from, &to));
            is_over.store(true, Ordering::Relaxed);
            relay.join().map_err(|_| "the relay panicked")?.and(delays)
        })?);
        let line = format!(
            "run --input kafka://{BROKER}/{live} --to kafka://{BROKER}/{corrected} --model model --out {live} --set kafka_output.linger.ms=0"
        );
        let (mut child, measured) = (start(folder, &line)?, round(&rows, &live, &corrected));
        child.kill().and_then(|()| child.wait())?;
        delays[1].extend(measured?);
    }
    println!("{RATE} rows/s of 16 channels from topic to topic, {ROUNDS} rounds of {} s each", SECONDS - WARM_UP);
    let [relay, run] = [("relay", 0), ("run", 1)].map(|(name, index)| {
        let delays: &mut Vec<f64> = &mut delays[index];
        delays.sort_by(f64::total_cmp);
        let [median, high, highest] = [0.5, 0.99, 0.999].map(|share| delays[(share * delays.len() as f64) as usize]);
        println!("{name:5}  median {median:5.2} ms  99th percentile {high:5.2} ms  99.9th {highest:5.2} ms");
        high
    });
    println!("run's 99th percentile beyond the relay's: {:.2} ms", run - relay);
    Ok(())
}
