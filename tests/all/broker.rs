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

fn segment(broker: &Broker, topic: &str) -> std::path::PathBuf {
    broker.folder.join(format!("data/{topic}-0/{:020}.log", 0))
}

#[test]
#[ignore = "needs Java"]
fn a_topic_that_is_recreated_under_a_live_run_loses_no_row() {
    let log = Log::healthy(1, 5, 456);
    for may_skip in [false, true] {
        let (folder, kafka, topic) = fresh(&format!("reborn-{may_skip}"), 1);
        let (admin, options) = kafka.admin();
        let echo = kafka.topic(&format!("echo-{may_skip}"), 1);
        topic.send_log(&log.picked(0..ROWS));
        // No checkpoint falls due, so the old topic's rows are kept only if the failing run commits them.
        let mut run = folder.start(&format!(
            "run --input {} --to {} --model model --out out --set checkpoint.interval=1h --set stream.skip_lost={may_skip}",
            topic.url, echo.url
        ));
        until(|| echo.read().len() == ROWS);
        run.signal("STOP");
        Kafka::done(admin.delete_topics(&[&topic.name], &options)).remove(0).unwrap();
        kafka.topic(&topic.name, 2).send_log(&log.picked(ROWS..log.len()));
        run.signal("CONT");
        until(|| run.has_ended() || echo.read().len() >= log.len());
        if may_skip {
            assert_eq!(run.events("skipped").len(), 1);
            run.stop();
        } else {
            run.fails(&["recreated", "stream.skip_lost"]);
            assert_eq!(folder.table("corrected").len(), ROWS);
            to_end(&folder, &topic, "--set stream.skip_lost=true").ok();
        }
        assert_eq!(bits(&folder.corrected("heat")), bits(log.column("heat")));
    }
}

#[test]
#[ignore = "needs Java"]
fn after_a_truncation_only_what_was_written_since_is_read() {
    let (broker, log) = (Broker::new(), Log::healthy(1, 40, 457));
    let (kept, read) = (5 * ROWS, 20 * ROWS);
    // The log stays shorter than it was, or grows beyond that.
    let cases = [("shorter", read + ROWS), ("longer", log.len())].map(|(name, sent)| {
        let (folder, topic) = (Folder::with_model(), broker.kafka().topic(name, 1));
        topic.send_log(&log.picked(0..kept));
        let length = segment(&broker, name).metadata().unwrap().len();
        topic.send_log(&log.picked(kept..read));
        to_end(&folder, &topic, "").ok();
        (folder, topic, length, sent)
    });
    broker.stop();
    for (_, topic, length, _) in &cases {
        let segment = segment(&broker, &topic.name);
        std::fs::File::options().write(true).open(&segment).unwrap().set_len(*length).unwrap();
        // Without them, the broker goes through the log again.
        let is_derived = |path: &&std::path::PathBuf| {
            path.extension().is_some_and(|ending| ["index", "timeindex", "snapshot"].iter().any(|own| ending == *own))
        };
        files_in(segment.parent().unwrap())
            .iter()
            .filter(is_derived)
            .for_each(|path| std::fs::remove_file(path).unwrap());
    }
    broker.start();
    for (folder, topic, _, sent) in cases {
        topic.send_log(&log.picked(read..sent));
        to_end(&folder, &topic, "").refused(1, &["truncated", "stream.skip_lost"]);
        let exit = to_end(&folder, &topic, "--set stream.skip_lost=true").ok();
        assert!(exit.err.contains(&format!("from offset {kept},")), "{}", exit.err);
        assert_eq!(bits(&folder.corrected("heat")), bits(&log.column("heat")[..sent]));
    }
}

#[test]
#[ignore = "needs Java"]
fn a_message_that_fails_its_checksum_is_not_read() {
    use std::os::unix::fs::FileExt;
    let ((folder, _, topic), log) = (fresh("damaged", 1), Log::healthy(1, 2, 458));
    topic.send_log(&log.picked(0..ROWS));
    topic.send_log(&log.picked(ROWS..2 * ROWS));
    let path = segment(Broker::shared(), "damaged");
    let (bytes, reading) = (std::fs::read(&path).unwrap(), log.object(ROWS)["heat"].to_string());
    let digit = bytes.windows(reading.len()).position(|text| text == reading.as_bytes()).unwrap() + 4;
    let file = std::fs::File::options().write(true).open(&path).unwrap();
    file.write_all_at(&[bytes[digit] ^ 1], digit as u64).unwrap();
    let exit = to_end(&folder, &topic, "");
    exit.refused(1, &["checksum", &format!("offset {ROWS}")]);
    assert_eq!(bits(&folder.corrected("heat")), bits(&log.column("heat")[..ROWS]));
    file.write_all_at(&[bytes[digit]], digit as u64).unwrap();
    to_end(&folder, &topic, "").ok();
    assert_eq!(bits(&folder.corrected("heat")), bits(log.column("heat")));
}

#[test]
#[ignore = "needs Java"]
fn a_compacted_topic_takes_a_shift_of_the_fleet_and_a_small_one_takes_every_row() {
    let (folder, kafka, healthy) = (Folder::with_model(), Broker::shared().kafka(), Log::healthy(12, 8, 459));
    let shifted = |row: usize, value: f64| value + if row / ROWS % 8 >= 5 { 2.0 } else { 0.0 };
    let log = healthy.clone().edited("flow", 0..healthy.len(), shifted);
    let alarms = kafka.configured_topic("compacted", 1, &[("cleanup.policy", "compact")]);
    let rows = kafka.configured_topic("small", 1, &[("max.message.bytes", "5000")]);
    folder.run(&log, &format!("--to {} --set output.alarms_to={}", rows.url, alarms.url));
    assert!(alarms.read().iter().any(|alarm| alarm["kind"] == "fleet_shift"));
    assert_eq!((alarms.read().len(), rows.read().len()), (folder.table("alarms").len(), log.len()));

    let mut outsize = log.object(0);
    outsize["dump"] = "x".repeat(6000).into();
    folder.pipe(format!("{outsize}\n"), &format!("--out other --to {}", rows.url)).ok();
    assert_eq!(rows.read()[log.len()]["undrift_cut"], serde_json::json!(["dump"]));
}

#[test]
#[ignore = "needs Java"]
fn a_restored_backup_is_told_that_it_is_behind_and_how_to_go_on() {
    let ((folder, kafka, topic), log) = (fresh("backed", 1), Log::healthy(1, 2, 460));
    let out = kafka.topic("backed-out", 1);
    let flags = format!("--to {} --set output.delivery=exactly_once", out.url);
    topic.send_log(&log.picked(0..ROWS));
    to_end(&folder, &topic, &flags).ok();
    for path in files_in(&folder.path("out")) {
        let name = path.strip_prefix(folder.path("out")).unwrap().display();
        folder.write(&format!("backup/{name}"), std::fs::read(&path).unwrap());
    }
    topic.send_log(&log.picked(ROWS..2 * ROWS));
    to_end(&folder, &topic, &flags).ok();
    let line = format!("run --input {} --model model --until-end {flags}", topic.url);
    let refusal = folder.undrift(&format!("{line} --out backup"));
    refusal.refused(1, &["older copy"]);
    let advice = &refusal.err[refusal.err.find("--from-checkpoint").unwrap()..];
    folder.undrift(&format!("{line} --out again {advice}")).ok();
    let heat = ["backup", "again"].map(|name| folder.results(name)[0].floats("heat")).concat();
    assert_eq!(bits(&heat), bits(log.column("heat")));
}
