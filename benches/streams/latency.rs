//! The time from topic to topic at a steady rate, against a relay that only copies the messages.

use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, TopicReplication};
use rdkafka::error::KafkaError;
use rdkafka::producer::{BaseRecord, DefaultProducerContext, ThreadedProducer};
use rdkafka::{ClientConfig, Message};

use crate::speed::consumer;
use crate::support::{Result, start};
use crate::{BROKER, FLEET};

const RATE: usize = 10_000;
const DEVICES: usize = 200;
/// The first seconds of a round are not counted. The rest hold episodes' ends and three checkpoints.
const EPISODE: usize = 1000;
const WARM_UP: usize = 12;
const SECONDS: usize = 42;
const ROUNDS: usize = 3;
const PATIENCE: Duration = Duration::from_secs(30);
/// Each row carries the microsecond at which it was sent.
const SENT: &str = "\"sent\":";

fn producer(linger: &str) -> Result<ThreadedProducer<DefaultProducerContext>> {
    let mut config = ClientConfig::new();
    config
        .set("bootstrap.servers", BROKER)
        .set("linger.ms", linger)
        .set("socket.nagle.disable", "true")
        .set("enable.idempotence", "true");
    Ok(config.create()?)
}

/// With one partition, since the broker shares the cores, and each costs it a request.
fn create(topic: &str) -> Result<()> {
    let admin: AdminClient<_> = ClientConfig::new().set("bootstrap.servers", BROKER).create()?;
    drop(admin.create_topics(&[NewTopic::new(topic, 1, TopicReplication::Fixed(1))], &AdminOptions::new()));
    let exists = || {
        Ok::<_, KafkaError>(
            admin.inner().fetch_metadata(None, PATIENCE)?.topics().iter().any(|one| one.name() == topic),
        )
    };
    while !exists()? {
        thread::sleep(Duration::from_millis(100));
    }
    Ok(())
}

fn relay(from: &str, to: &str, is_over: &AtomicBool) -> Result<()> {
    let (consumer, producer) = (consumer(from, 1)?, producer("0")?);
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
    let (producer, consumer, began) = (producer("0.2")?, consumer(to, 1)?, Instant::now());
    let send = || {
        for (number, row) in rows.iter().enumerate() {
            Duration::from_millis((1000 * number / RATE) as u64)
                .checked_sub(began.elapsed())
                .into_iter()
                .for_each(thread::sleep);
            let (key, payload) = (
                row.split('"').nth(3).unwrap_or_default(),
                format!("{{{SENT}{},{}", began.elapsed().as_micros(), &row[1..]),
            );
            producer.send(BaseRecord::to(from).key(key).payload(&payload)).map_err(|(cause, _)| cause)?;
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

fn percentile(values: &[f64], share: f64) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[(share * sorted.len() as f64) as usize]
}

pub fn measure(folder: &Path) -> Result<()> {
    let line = format!("simulate --to - --devices {DEVICES} --episodes 3 --rows {EPISODE} {FLEET}");
    let text = String::from_utf8(Command::new(env!("CARGO_BIN_EXE_undrift")).args(line.split(' ')).output()?.stdout)?;
    // The simulator's devices all end their episodes at once, as a fleet's do not. So they join one by one.
    let (lines, mut delays) = (Vec::from_iter(text.lines()), [Vec::new(), Vec::new()]);
    let staggered = (0..lines.len()).filter_map(|row| Some(lines[row.checked_sub(row % DEVICES * EPISODE)?]));
    let rows = Vec::from_iter(staggered.take(SECONDS * RATE));
    for number in 0..ROUNDS {
        let [from, to, live, corrected] = ["from", "to", "live", "corrected"].map(|name| format!("{name}-{number}"));
        [&from, &to, &live, &corrected].iter().try_for_each(|topic| create(topic))?;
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
        let delays: &Vec<f64> = &delays[index];
        // A pause of the whole machine or of the broker spoils a few seconds, and with them the figure for all.
        let usual = percentile(&Vec::from_iter(delays.chunks(RATE).map(|second| percentile(second, 0.99))), 0.5);
        let [median, high] = [0.5, 0.99].map(|share| percentile(delays, share));
        println!(
            "{name:5}  median {median:5.2} ms  99th percentile {high:6.2} ms, and {usual:5.2} ms in the median second"
        );
        [high, usual]
    });
    println!(
        "run's 99th percentile beyond the relay's: {:.2} ms, and {:.2} ms in the median second",
        run[0] - relay[0],
        run[1] - relay[1]
    );
    Ok(())
}
