//! What only a real broker shows. These need Java, and run with `cargo test -- --ignored`.

use std::time::Duration;

use rdkafka::admin::NewPartitions;
use rdkafka::producer::{BaseRecord, Producer};
use rdkafka::{Offset, TopicPartitionList};

use crate::support::*;

const PATIENCE: Duration = Duration::from_secs(60);

fn fresh(name: &str, partitions: i32) -> (Folder, Kafka, Topic) {
    let kafka = Broker::shared().kafka();
    let topic = kafka.topic(name, partitions);
    (Folder::with_model(), kafka, topic)
}

fn to_end(folder: &Folder, topic: &Topic, flags: &str) -> Exit {
    folder.undrift(&format!("run --input {} --model model --out out --until-end --json {flags}", topic.url))
}

#[test]
#[ignore = "needs Java"]
fn every_compression_is_read_over_tls_with_plain_and_scram() {
    let ((folder, _, topic), log, broker) = (fresh("secure", 1), Log::healthy(1, 4, 450), Broker::shared());
    for (part, codec) in ["gzip", "snappy", "lz4", "zstd"].into_iter().enumerate() {
        topic.with("compression.type", codec).send_log(&log.picked(part * ROWS..(part + 1) * ROWS));
    }
    let ca = broker.folder.join("ca.pem");
    folder.write(
        "secure.toml",
        format!(
            "[kafka]\nsecurity.protocol = 'sasl_ssl'\n'sasl.username' = 'undrift'\nssl.ca.location = '{}'",
            ca.display()
        ),
    );
    let run = |mechanism: &str, password: &str| {
        let address = format!("kafka://127.0.0.1:{}", broker.port + 2);
        let line = format!(
            "run secure.toml --input {address}/secure --to {address}/secure-out --model model --out out --overwrite --until-end --set kafka.sasl.mechanism={mechanism}"
        );
        finish(folder.command(&line).env("UNDRIFT__KAFKA__SASL_PASSWORD", password))
    };
    for mechanism in ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"] {
        run(mechanism, "undrift-secret").ok();
        assert_eq!(bits(&folder.corrected("heat")), bits(log.column("heat")));
        let refusal = run(mechanism, "hush");
        refusal.refused(1, &["refuses", "password"]);
        assert!(
            !refusal.err.contains("hush")
                && !std::fs::read_to_string(folder.path("out/run.json")).unwrap().contains("undrift-secret")
        );
    }
    folder.run_on(&topic.url.replace("secure", "missing"), "").refused(1, &["no topic `missing`"]);
}

#[test]
#[ignore = "needs Java"]
fn a_bounded_run_ends_after_markers_and_aborted_messages() {
    let ((folder, _, topic), log) = (fresh("marked", 2), Log::healthy(2, 2, 451));
    let producer = topic.with("transactional.id", "marked").producer();
    producer.init_transactions(PATIENCE).unwrap();
    for (episode, is_kept) in [(0, true), (0, false), (1, true), (1, false)] {
        producer.begin_transaction().unwrap();
        topic.send_by(
            &producer,
            topic.messages(&log.picked((0..log.len()).filter(|&row| log.episodes[row] == episode))),
        );
        if is_kept { producer.commit_transaction(PATIENCE) } else { producer.abort_transaction(PATIENCE) }.unwrap();
    }
    for _ in 0..2 {
        to_end(&folder, &topic, "").ok();
        assert_eq!(bits(&folder.corrected("heat")), bits(log.column("heat")));
    }
}

#[test]
#[ignore = "needs Java"]
fn a_run_starts_from_a_time_and_takes_the_device_and_the_time_from_the_message() {
    let ((folder, _, topic), mut log) = (fresh("timed", 1), Log::healthy(1, 2, 452));
    // The broker would delete older messages.
    let shift = chrono::Utc::now().timestamp() * 1000 - log.milliseconds[2 * ROWS - 1];
    log.milliseconds.iter_mut().for_each(|time| *time += shift);
    let producer = topic.producer();
    for row in 0..log.len() {
        let mut object = log.object(row);
        (object["device"], object["time"]) = ("gateway".into(), serde_json::Value::Null);
        producer
            .send(BaseRecord::to("timed").key("pump 7").payload(&object.to_string()).timestamp(log.milliseconds[row]))
            .unwrap();
    }
    producer.flush(PATIENCE).unwrap();
    let flags = format!(
        "--start {}Z --set stream.device_from_key=true --set stream.time_from_message=true",
        log.time(ROWS).replace(' ', "T")
    );
    to_end(&folder, &topic, &flags).ok();
    assert_eq!(
        folder.table("corrected").only("device", "pump 7").floats("time"),
        Vec::from_iter(log.milliseconds[ROWS..].iter().map(|&time| time as f64 * 1e3))
    );
}

#[test]
#[ignore = "needs Java"]
fn an_added_partition_is_read_from_its_beginning() {
    let ((folder, kafka, topic), log) = (fresh("growing", 1), Log::healthy(3, 1, 453));
    let line = format!("run --input {} --model model --out out --start end", topic.url);
    let add = |number: usize| {
        let (admin, options) = kafka.admin();
        Kafka::done(admin.create_partitions(&[NewPartitions::new("growing", number + 1)], &options)).remove(0).unwrap();
        topic.send(
            topic
                .messages(&log.picked(number * ROWS..(number + 1) * ROWS))
                .map(|(_, key, payload)| (number as i32, key, payload)),
        );
    };
    let mut run = folder.start(&line);
    run.commits(0);
    topic.send_log(&log.picked(0..ROWS));
    add(1);
    run.commits(2 * ROWS);
    drop(run);
    add(2);
    folder.undrift(&format!("{line} --until-end")).ok();
    assert_eq!(bits(&folder.corrected("heat")), bits(log.column("heat")));
}

#[test]
#[ignore = "needs Java"]
fn expired_offsets_and_a_recreated_topic_stop_the_run_unless_it_may_skip() {
    let ((folder, kafka, topic), log) = (fresh("lossy", 1), Log::healthy(1, 7, 454));
    let ((admin, options), mut before) = (kafka.admin(), TopicPartitionList::new());
    topic.send_log(&log.picked(0..ROWS));
    to_end(&folder, &topic, "").ok();
    topic.send_log(&log.picked(ROWS..3 * ROWS));
    before.add_partition_offset("lossy", 0, Offset::Offset(2 * ROWS as i64)).unwrap();
    Kafka::done(admin.delete_records(&before, &options));
    to_end(&folder, &topic, "").refused(1, &["offsets 120 to 239", "expired", "stream.skip_lost"]);
    assert_eq!(to_end(&folder, &topic, "--set stream.skip_lost=true").ok().json()["rows_out"], 2 * ROWS);

    // The new topic is longer than the old one, so its offsets alone would not show it.
    Kafka::done(admin.delete_topics(&["lossy"], &options)).remove(0).unwrap();
    kafka.topic("lossy", 1).send_log(&log.picked(3 * ROWS..7 * ROWS));
    to_end(&folder, &topic, "").refused(1, &["recreated", "stream.skip_lost"]);
    assert_eq!(to_end(&folder, &topic, "--set stream.skip_lost=true").ok().json()["rows_out"], 6 * ROWS);
}

#[test]
#[ignore = "needs Java"]
fn a_transaction_that_committed_just_before_a_crash_is_not_repeated() {
    let ((folder, kafka, topic), log) = (fresh("doubt", 1), Log::healthy(1, 2, 455));
    let out = kafka.topic("doubt-out", 1);
    let flags = format!("--to {} --set output.delivery=exactly_once", out.url);
    topic.send_log(&log.picked(0..ROWS));
    to_end(&folder, &topic, &flags).ok();
    let last = files_in(&folder.path("out/checkpoints"))
        .into_iter()
        .filter(|path| path.extension().unwrap() == "checkpoint")
        .max()
        .unwrap();
    std::fs::rename(&last, last.with_extension("prepared")).unwrap();
    topic.send_log(&log.picked(ROWS..2 * ROWS));
    to_end(&folder, &topic, "").refused(1, &["amid the Kafka transaction"]);
    to_end(&folder, &topic, &flags).ok();
    until(|| out.read().len() >= log.len());
    assert!(out.read().iter().map(|row| row["heat"].as_f64().unwrap()).eq(log.column("heat").iter().copied()));
}
