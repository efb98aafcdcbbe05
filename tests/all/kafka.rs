//! Topics in and out, on librdkafka's mock. What a mock cannot show is in `broker`.

use apache_avro::writer::datum::GenericDatumWriter;
use rdkafka::producer::{BaseRecord, Producer};
use serde_json::{Value, json};

use crate::support::*;

const FROZEN: &str = "--model model --set fleet.learn=false";

type Speller<'a> = &'a dyn Fn(usize) -> Vec<u8>;

/// Runs the log as a file into `out`, to compare with.
fn prepared(log: &Log) -> (Folder, Kafka) {
    let folder = Folder::with_model();
    folder.run(log, "--set fleet.learn=false");
    (folder, Kafka::mock())
}

#[track_caller]
fn assert_like_the_file(folder: &Folder, name: &str) {
    let (live, file) = (folder.results(name), folder.results("out"));
    assert!(CHANNELS.iter().all(|channel| bits(&live[0].floats(channel)) == bits(&file[0].floats(channel))), "{name}");
    assert!(
        ["bias", "bias_lo", "rows"].iter().all(|column| live[2].floats(column) == file[2].floats(column)),
        "{name}"
    );
    assert_eq!((live[0].texts("device"), live[4].texts("id")), (file[0].texts("device"), file[4].texts("id")));
}

#[test]
fn json_arrow_and_avro_give_the_values_that_a_file_does() {
    let log = Log::drifting(3, 4, 440).in_time_order();
    let (folder, kafka) = prepared(&log);
    let fields = json!([{"name": "episode", "type": "long"}, {"name": "time", "type": {"type": "long", "logicalType": "timestamp-millis"}}]);
    let values = log.columns.iter().map(|(name, _)| json!({"name": name, "type": ["null", "double"]}));
    let schema = json!({"type": "record", "name": "Row", "fields": Vec::from_iter(fields.as_array().unwrap().iter().cloned().chain(values))}).to_string();
    folder.write("row.avsc", &schema);
    let (parsed, answer) = (apache_avro::Schema::parse_str(&schema).unwrap(), json!({"schema": schema}).to_string());
    let registry = Server::start(move |path| {
        if path == "/schemas/ids/7" { (200, answer.clone()) } else { (404, json!({"error_code": 40403}).to_string()) }
    });
    let avro = |row: usize| {
        use apache_avro::types::Value as Avro;
        let keys = [
            ("episode".to_owned(), Avro::Long(log.episodes[row])),
            ("time".to_owned(), Avro::TimestampMillis(log.milliseconds[row])),
        ];
        let values = log
            .columns
            .iter()
            .map(|(name, values)| (name.clone(), Avro::Union(1, Box::new(Avro::Double(values[row])))));
        let body = GenericDatumWriter::builder(&parsed)
            .build()
            .unwrap()
            .write_value_to_vec(Avro::Record(keys.into_iter().chain(values).collect()));
        [vec![0, 0, 0, 0, 7], body.unwrap()].concat()
    };
    let nested = |row: usize| {
        let mut data = log.object(row);
        let (flow, _) = (data.as_object_mut().unwrap().remove("flow"), data.as_object_mut().unwrap().remove("device"));
        json!({"payload": {"data": data}, "meter": {"value": flow}}).to_string().into_bytes()
    };
    let arrow = |row: usize| {
        let batch = log.picked(row..row + 40).batch();
        let mut writer = arrow::ipc::writer::StreamWriter::try_new(Vec::new(), batch.schema_ref()).unwrap();
        writer.write(&batch).and_then(|()| writer.into_inner()).unwrap()
    };
    let cases: [(Speller<'_>, usize, String); 4] = [
        (&nested, 1, "--set stream.path=payload.data --set stream.fields.flow=meter.value".to_owned()),
        (&arrow, 40, String::new()),
        (&avro, 1, "--set stream.avro_schema=row.avsc".to_owned()),
        (&avro, 1, format!("--set stream.schema_registry={}", registry.url)),
    ];
    for (number, (spell, step, flags)) in cases.iter().enumerate() {
        let topic = kafka.topic(&format!("rows{number}"), 1);
        let unreadable = [vec![0, 255, 0, 0, 8, 255], spell(0).repeat(2)].map(|bytes| (0, String::new(), Some(bytes)));
        topic.send(
            unreadable
                .into_iter()
                .chain((0..log.len()).step_by(*step).map(|row| (0, log.devices[row].clone(), Some(spell(row))))),
        );
        topic.send([(0, log.devices[0].clone(), Some([&[0, 0, 0, 0, 8], &avro(0)[5..]].concat()))]);
        folder.undrift(&format!("run --input {} {FROZEN} --until-end --out {} {flags}", topic.url, topic.name)).ok();
        assert_like_the_file(&folder, &topic.name);
        let rejected = &folder.results(&topic.name)[5];
        assert_eq!(
            (rejected.texts("topic"), rejected.floats("partition"), rejected.floats("offset")),
            (vec![topic.name; 3], vec![0.0; 3], vec![0.0, 1.0, (2 + log.len() / step) as f64])
        );
    }
}

#[test]
fn a_topic_is_a_batch_input_for_train_and_for_hindsight() {
    let (folder, kafka, log) = (Folder::with_model(), Kafka::mock(), Log::drifting(2, 5, 441));
    let [reference, field] = [("reference", &Log::reference()), ("field", &log)].map(|(name, log)| {
        let topic = kafka.topic(name, 4);
        topic.send_log(log);
        topic.url
    });
    folder.run(&log, "--hindsight");
    folder.undrift(&format!("train {reference} --model model --actions load")).ok();
    let line = format!("run --input {field} --model model --out live --hindsight");
    folder.undrift(&line).refused(2, &["--until-end"]);
    folder.undrift(&format!("{line} --until-end")).ok();
    assert_like_the_file(&folder, "live");
}

#[test]
fn rows_spread_over_partitions_keep_their_order_and_an_idle_partition_holds_up_nothing() {
    let log = Log::drifting(2, 4, 442).in_time_order();
    let (folder, kafka) = prepared(&log);
    let (topic, [corrected, posteriors, alarms]) =
        (kafka.topic("rows", 4), ["corrected", "posteriors", "alarms"].map(|name| kafka.topic(name, 2)));
    topic.send(topic.messages(&log).zip(0..).map(|((_, key, payload), row)| (row % 3, key, payload)));
    topic.send([(0, "unit-000".to_owned(), None), (1, String::new(), Some(Vec::new()))]);
    let outlets = format!(
        "--to {} --set output.posteriors_to={} --set output.alarms_to={}",
        corrected.url, posteriors.url, alarms.url
    );
    let mut run = folder.start(&format!("run --input {} {FROZEN} --out live {outlets}", topic.url));
    run.commits(log.len() + 2);
    assert_eq!(corrected.read().len(), log.len());
    assert_eq!(run.stop()["rows_skipped"], 2);
    assert_eq!(topic.committed_by("undrift"), log.len() as i64 + 2);
    folder.undrift(&format!("run --input {} {FROZEN} --out live {outlets} --until-end", topic.url)).ok();
    assert_like_the_file(&folder, "live");

    let message: Value =
        serde_json::from_slice(&std::fs::read(project("schemas/message.schema.json")).unwrap()).unwrap();
    for (topic, table) in
        [corrected, posteriors, alarms].iter().zip([0, 2, 4].map(|table| folder.results("live").remove(table)))
    {
        let (sent, columns) = (topic.read(), table.0.schema_ref().fields().iter().map(|field| field.name().as_str()));
        assert!(sent[0].as_object().unwrap().keys().eq(columns.chain(message["required"][0].as_str())));
        assert_eq!(
            std::collections::HashSet::<_>::from_iter(sent.iter().map(|row| row["undrift_id"].as_str())).len(),
            table.len()
        );
    }
}

#[test]
fn a_quiet_partition_is_checkpointed_at_a_real_offset() {
    let (folder, kafka, log) = (Folder::with_model(), Kafka::mock(), Log::healthy(2, 2, 443));
    let topic = kafka.topic("rows", 2);
    topic.send_log(&log.picked(0..ROWS));
    let line = format!("run --input {} --model model --out out --start end", topic.url);
    folder.start(&line).commits(0);
    topic.send_log(&log.picked(ROWS..4 * ROWS));
    folder.undrift(&format!("{line} --until-end")).ok();
    assert_eq!(bits(&folder.corrected("heat")), bits(&log.column("heat")[ROWS..]));
}

#[test]
fn no_episode_is_closed_as_idle_while_its_rows_are_queued() {
    // The first device's last rows lie behind all of the others'.
    let log = Log::healthy(12, 8, 444);
    let log = log.picked((0..60).chain(8 * ROWS..log.len()).chain(60..ROWS));
    let (folder, kafka) = (Folder::with_model(), Kafka::mock());
    // The file shows that the first device's rows end early. On the stream, its queued rows must raise no `silent`.
    folder.run(&log, "--set fleet.learn=false --set alarms.silent_after=0");
    let topic = kafka.topic("rows", 1);
    topic.with("batch.num.messages", "500").send_log(&log);
    kafka.mock.as_ref().unwrap().broker_round_trip_time(1, std::time::Duration::from_millis(150)).unwrap();
    let slowly = "--set kafka.max.partition.fetch.bytes=100000 --set stream.idle=1s";
    folder.undrift(&format!("run --input {} {FROZEN} --out live --until-end {slowly}", topic.url)).ok();
    assert_like_the_file(&folder, "live");
}

#[test]
fn no_checkpoint_passes_a_message_that_the_broker_has_not_taken() {
    let (folder, kafka, log) = (Folder::with_model(), Kafka::mock(), Log::healthy(1, 4, 445));
    let topic = kafka.topic("corrected", 1);
    let mut run = folder.start(&format!(
        "run --input - --model model --out out --to {} --set kafka.queue.buffering.max.messages=50",
        topic.url
    ));
    run.send(&log.picked(0..2 * ROWS).json_lines());
    run.commits(2 * ROWS);
    kafka.mock.as_ref().unwrap().broker_down(1).unwrap();
    run.send(&log.picked(2 * ROWS..2 * ROWS + 10).json_lines());
    run.wait(|run| !run.events("outage").is_empty());
    run.send(&log.picked(2 * ROWS + 10..4 * ROWS).json_lines());
    assert_eq!(run.events("checkpoint").last().unwrap()["rows_in"], 2 * ROWS);
    kafka.mock.as_ref().unwrap().broker_up(1).unwrap();
    run.finish().ok();
    assert!(topic.read().iter().map(|row| row["heat"].as_f64().unwrap()).eq(log.column("heat").iter().copied()));
}

#[test]
fn anchors_come_from_a_topic_early_or_late_and_are_taken_once() {
    let (folder, kafka) = (Folder::with_model(), Kafka::mock());
    let (log, [rows, anchors]) = (
        Log::healthy(2, 4, 446).biased("heat", 0..8 * ROWS, 0.05),
        ["rows", "anchors"].map(|name| kafka.topic(name, 1)),
    );
    let anchor = |device: &str| {
        (
            0,
            device.to_owned(),
            Some(
                json!({"channel": "heat", "time": log.time(ROWS), "kind": "measured", "offset": 0.05})
                    .to_string()
                    .into_bytes(),
            ),
        )
    };
    anchors.send([
        anchor("unit-000"),
        (
            0,
            "unit-001".to_owned(),
            Some(
                json!({"chanel": "heat", "time": log.time(0), "kind": "measured", "offset": 5})
                    .to_string()
                    .into_bytes(),
            ),
        ),
    ]);
    let [early, late] =
        [0..3, 3..4].map(|episodes| log.picked((0..log.len()).filter(|&row| episodes.contains(&log.episodes[row]))));
    rows.send_log(&early);
    let line = format!("run --input {} --anchors {} {FROZEN} --out out", rows.url, anchors.url);
    let mut run = folder.start(&line);
    let before = run.commits(early.len())["number"].as_u64();
    anchors.send([anchor("unit-001")]);
    run.wait(|run| run.events("checkpoint").last().unwrap()["number"].as_u64() > before);
    drop(run);
    rows.send_log(&late);
    let facts = &folder.undrift(&format!("{line} --until-end --json")).ok().json()["facts"];
    assert_eq!([&facts["anchors_used"], &facts["anchors_rejected"]], [2, 1]);
    let first = |device: &str| {
        folder.table("corrected").only("device", device).texts("status").iter().position(|status| status == "corrected")
    };
    assert_eq!([first("unit-000"), first("unit-001")], [Some(ROWS), Some(3 * ROWS)]);
}

#[test]
fn an_unreachable_broker_is_named() {
    let (folder, address) = (Folder::with_model(), format!("127.0.0.1:{}", free_ports(1)));
    folder.run_on(&format!("kafka://{address}/rows"), "").refused(1, &["cannot reach", &address]);
    folder.run_on(&format!("kafka://{address}/rows"), "--set kafka.sasl.pasword=hush").refused(2, &["sasl.pasword"]);
    assert!(!folder.path("out").exists());
}

#[test]
fn neither_much_junk_at_the_start_nor_an_outsize_row_stalls_a_topic() {
    let (folder, kafka, log) = (Folder::with_model(), Kafka::mock(), Log::healthy(1, 1, 447));
    let ([rows, corrected], mut outsize) =
        (["rows", "corrected"].map(|name| kafka.topic(name, 1)), log.object(ROWS - 1));
    rows.send(std::iter::repeat_n((0, String::new(), Some(b"junk".to_vec())), 3000));
    let run = |to: &Topic| {
        folder.undrift(&format!("run --input {} --to {} --model model --out out --until-end --json", rows.url, to.url))
    };
    run(&rows).refused(2, &["both read and written"]);
    run(&corrected).refused(1, &["none of the first messages", "not a JSON object"]);
    // The first row has the field too, so that it is a column however many messages are sampled.
    let mut first = log.object(0);
    (first["dump"], outsize["dump"]) = ("x".into(), "x".repeat(1_100_000).into());
    let objects = [first].into_iter().chain((1..ROWS - 1).map(|row| log.object(row))).chain([outsize.clone()]);
    rows.send(objects.map(|object| (0, String::new(), Some(object.to_string().into_bytes()))));
    assert_eq!(run(&corrected).ok().json()["rows_rejected"], 3000);
    let last = &corrected.read()[ROWS - 1];
    assert_eq!((&last["heat"], &last["undrift_cut"]), (&outsize["heat"], &json!(["dump"])));
    assert_eq!(folder.table("corrected").texts("dump")[ROWS - 1].len(), 1_100_000);
}

#[test]
fn a_schema_with_references_and_unfit_defaults_is_read_from_a_registry_that_forbids_others() {
    let (folder, kafka, log) = (Folder::with_model(), Kafka::mock(), Log::healthy(1, 1, 448));
    let field = |name: &str, kind: Value| json!({"name": name, "type": kind, "default": null});
    let record = |name: &str, fields: Vec<Value>| json!({"type": "record", "name": name, "namespace": "plant", "fields": fields});
    let registered = |schema: Value, references: &[&str]| {
        let references =
            references.iter().map(|name| json!({"name": format!("plant.{name}"), "subject": name, "version": 1}));
        json!({"schema": schema.to_string(), "references": Vec::from_iter(references)}).to_string()
    };
    let unit = json!({"type": "enum", "name": "Unit", "namespace": "plant", "symbols": ["C", "F"]});
    let keys = [("unit", "Unit"), ("meta", "plant.Meta"), ("episode", "long"), ("time", "long")];
    let values = log.columns.iter().map(|(name, _)| (name.as_str(), "double"));
    let row = record("Row", keys.into_iter().chain(values).map(|(name, kind)| field(name, kind.into())).collect());
    let schemas = [
        ("/schemas/ids/7", registered(row, &["Unit", "Meta"])),
        ("/subjects/Unit/versions/1", registered(unit, &[])),
        ("/subjects/Meta/versions/1", registered(record("Meta", vec![field("unit", "Unit".into())]), &["Unit"])),
    ];
    let registry = Server::start(move |path| {
        schemas.iter().find(|(own, _)| *own == path).map_or((403, String::new()), |(_, text)| (200, text.clone()))
    });
    // Avro writes a whole number that is not negative as its double, seven bits to a byte.
    let long = |value: i64| {
        let groups = (0..10).map(move |group| (2 * value) >> (7 * group));
        let bytes = groups.enumerate().take_while(|&(place, rest)| place == 0 || rest > 0);
        bytes.map(|(_, rest)| (rest & 127) as u8 | u8::from(rest > 127) << 7)
    };
    let message = |id: u8, row: usize| {
        let wholes = [0, 1, log.episodes[row], log.milliseconds[row]].into_iter().flat_map(long);
        let reals = log.columns.iter().flat_map(|(_, values)| values[row].to_le_bytes());
        (0, log.devices[row].clone(), Some([0, 0, 0, 0, id].into_iter().chain(wholes).chain(reals).collect()))
    };
    let topic = kafka.topic("rows", 1);
    topic.send((0..ROWS).map(|row| message(7, row)));
    let line = format!(
        "run --input {} --model model --out out --until-end --set stream.schema_registry={}",
        topic.url, registry.url
    );
    folder.undrift(&line).ok();
    let table = folder.table("corrected").only("unit", "C").only("meta.unit", "F");
    assert_eq!(bits(&table.floats("heat")), bits(log.column("heat")));

    topic.send([message(8, 0)]);
    folder.undrift(&line).refused(1, &["403", "schemas/ids/8", "stream.skip_rejected"]);
    folder.undrift(&format!("{line} --set stream.skip_rejected=true")).ok();
    assert_eq!(folder.table("rejected").floats("offset"), [ROWS as f64]);
}

#[test]
fn a_topic_whose_messages_are_now_rejected_is_read_again_once_the_settings_fit() {
    let (folder, kafka, log) = (Folder::with_model(), Kafka::mock(), Log::healthy(1, 14, 449));
    let topic = kafka.topic("rows", 1);
    topic.send_log(&log.picked(0..2 * ROWS));
    let line = format!("run --input {} --model model --out out", topic.url);
    let mut run = folder.start(&line);
    run.commits(2 * ROWS);
    let wrapped = |row: usize| (0, String::new(), Some(json!({"data": log.object(row)}).to_string().into_bytes()));
    topic.send((2 * ROWS..log.len()).map(wrapped));
    run.fails(&["most messages", "time is missing", "stream.path"]);
    folder.undrift(&format!("{line} --until-end --set stream.path=data")).ok();
    // Fewer than a hundred may have been committed before it was plain that the stream had changed.
    let passed = folder.table("rejected").len();
    assert!(passed < 100, "{passed}");
    let rest = log.picked((0..2 * ROWS).chain(2 * ROWS + passed..log.len()));
    assert_eq!(bits(&folder.corrected("heat")), bits(rest.column("heat")));
}

#[test]
fn a_topic_on_another_cluster_is_the_same_only_if_its_messages_are() {
    let (folder, log) = (Folder::with_model(), Log::healthy(1, 4, 461));
    let run = |rows: std::ops::Range<usize>, flags: &str| {
        let kafka = Kafka::mock();
        let topic = kafka.topic("rows", 1);
        let producer = topic.producer();
        for row in rows {
            let payload = log.object(row).to_string();
            let record = BaseRecord::<(), _>::to("rows").payload(&payload).timestamp(log.milliseconds[row]);
            producer.send(record).unwrap();
        }
        producer.flush(std::time::Duration::from_secs(60)).unwrap();
        folder.undrift(&format!("run --input {} --model model --out out --until-end {flags}", topic.url))
    };
    run(0..ROWS / 2, "").ok();
    run(0..ROWS, "").ok();
    run(ROWS..4 * ROWS, "").refused(1, &["another cluster"]);
    run(ROWS..4 * ROWS, "--set stream.skip_lost=true").ok();
    assert_eq!(bits(&folder.corrected("heat")), bits(log.column("heat")));
}
