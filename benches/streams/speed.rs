//! Rows a second from JSON to Parquet, against a consumer that only parses the same messages.

use std::path::Path;
use std::time::{Duration, Instant};

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::{ClientConfig, Message, Offset, TopicPartitionList};
use serde::Deserialize;

use crate::support::{Result, undrift};
use crate::{BROKER, FLEET};

const ROWS: usize = 4_000_000;
const ROUNDS: usize = 3;
const PARTITIONS: i32 = 3;

#[derive(Deserialize)]
#[expect(dead_code, reason = "parsing them is the work that is measured")]
struct Row<'a> {
    device: &'a str,
    episode: i64,
    time: &'a str,
    p1_speed_rpm: f64,
    p1_flow_m3h: f64,
    p1_inlet_bar: f64,
    p1_outlet_bar: f64,
    p1_current_a: f64,
    p1_motor_c: f64,
    p1_bearing_c: f64,
    p1_vibration_mms: f64,
    p2_speed_rpm: f64,
    p2_flow_m3h: f64,
    p2_inlet_bar: f64,
    p2_outlet_bar: f64,
    p2_current_a: f64,
    p2_motor_c: f64,
    p2_bearing_c: f64,
    p2_vibration_mms: f64,
    p1_speed_command: f64,
    p1_valve_command: f64,
    p2_speed_command: f64,
    p2_valve_command: f64,
    ambient_c: f64,
}

/// With undrift's own settings for fetching, since librdkafka's defaults pause for a second whenever the queue is full.
pub fn consumer(topic: &str, partitions: i32) -> Result<BaseConsumer> {
    let (mut config, mut all) = (ClientConfig::new(), TopicPartitionList::new());
    config.set("bootstrap.servers", BROKER).set("group.id", "peer").set("enable.auto.commit", "false");
    let consumer: BaseConsumer = config.set("fetch.wait.max.ms", "20").set("fetch.queue.backoff.ms", "2").create()?;
    (0..partitions).try_for_each(|number| all.add_partition_offset(topic, number, Offset::Beginning))?;
    consumer.assign(&all)?;
    Ok(consumer)
}

fn parse_only() -> Result<f64> {
    let (began, consumer) = (Instant::now(), consumer("speed", PARTITIONS)?);
    for _ in 0..ROWS {
        let message = consumer.poll(Duration::from_secs(30)).ok_or("the topic has too few messages")??;
        std::hint::black_box(serde_json::from_slice::<Row<'_>>(message.payload().unwrap_or_default())?);
    }
    Ok(began.elapsed().as_secs_f64())
}

pub fn measure(folder: &Path) -> Result<()> {
    undrift(folder, &format!("simulate --to kafka://{BROKER}/speed --devices 200 --episodes 20 --rows 1000 {FLEET}"))?;
    let (mut parsing, mut running) = (f64::MAX, f64::MAX);
    for _ in 0..ROUNDS {
        parsing = parsing.min(parse_only()?);
        running = running.min(
            undrift(folder, &format!("run --input kafka://{BROKER}/speed --model model --out speed --until-end"))?.0,
        );
        std::fs::remove_dir_all(folder.join("speed"))?;
    }
    println!("4 million JSON messages of 16 channels, best of {ROUNDS}");
    println!("parse only {parsing:6.2} s  {:4.0} thousand rows/s", ROWS as f64 / parsing / 1e3);
    println!("run        {running:6.2} s  {:4.0} thousand rows/s", ROWS as f64 / running / 1e3);
    println!("run's speed against the parser's: {:.2}", parsing / running);
    Ok(())
}
