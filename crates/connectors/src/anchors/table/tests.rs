use std::sync::Arc;

use arrow_array::{Float64Array, StringArray, TimestampMicrosecondArray};

use super::*;
use crate::records::fixtures::{assert_rejected, csv, inputs, parquet};

fn channels() -> Vec<String> {
    vec!["flow".to_owned(), "heat".to_owned()]
}

fn dated() -> Clock {
    Clock::plain(utc(TimeUnit::Millisecond))
}

fn counted() -> Clock {
    Clock::plain(DataType::Int64)
}

fn from_csv(text: &str, clock: &Clock) -> Result<AnchorTable> {
    read_tables(&inputs(&csv(text)), &channels(), clock, true)
}

fn outline(anchors: &AnchorTable) -> Vec<(&str, f64, f64, AnchorValue)> {
    let records = anchors.records.iter();
    records.map(|record| (record.device.as_str(), record.anchor.seconds, record.received, record.anchor.fact)).collect()
}

#[test]
fn every_kind_is_read_and_every_bad_row_is_rejected_with_its_reason() {
    let text = "device,channel,time,kind,reference,gain,offset,uncertainty,received
007,flow,10,Reading,2.5,,,0.1,12
007,heat,11.5,MEASURED,,1.1,,,3
007,heat,12,measured,,,-2,,
8,,13,not drift,,,,,
8,flwo,14,calibrated,,,,,
8,flow,14,calibrted,,,,,
8,flow,14,reading,,,,,
8,flow,14,reading,high,,,,
8,flow,soon,replaced,,,,,
8,flow,14,measured,,,,,
,flow,14,replaced,,,,,
8,flow
";
    let anchors = from_csv(text, &counted()).unwrap();
    let expected = [
        ("007", 10.0, 12.0, AnchorValue::Reading(2.5)),
        ("007", 11.5, 11.5, AnchorValue::Measured { gain: 1.1, offset: 0.0 }),
        ("007", 12.0, 12.0, AnchorValue::Measured { gain: 1.0, offset: -2.0 }),
        ("8", 13.0, 13.0, AnchorValue::NotDrift),
    ];
    assert_eq!(outline(&anchors), expected);
    assert_eq!((anchors.records[0].anchor.uncertainty, &anchors.records[3].anchor.channel), (Some(0.1), &None));
    let reasons = [
        (6, "Did you mean `flow`"),
        (7, "Did you mean `calibrated`"),
        (8, "needs a `reference`"),
        (9, "not a number: \"high\""),
        (10, "`time` cannot be read"),
        (11, "needs a `gain`"),
        (12, "device is missing"),
        (13, "kind is missing"),
    ];
    assert_rejected(&anchors.rejects, &reasons);
    assert_eq!(anchors.rejects[0].1[0].original, b"8,flwo,14,calibrated,,,,,");
}

#[test]
fn times_and_devices_come_out_as_the_logs_have_them() {
    let times = TimestampMicrosecondArray::from(vec![Some(1_800_000_000_123_000), None]).with_timezone("Asia/Tokyo");
    let file = parquet(vec![
        ("device", Arc::new(Float64Array::from(vec![Some(7.0), None]))),
        ("channel", Arc::new(StringArray::from(vec![Some("flow"), None]))),
        ("time", Arc::new(times)),
        ("kind", Arc::new(StringArray::from(vec!["replaced", "withdrawn"]))),
        ("id", Arc::new(StringArray::from(vec!["a", "a"]))),
    ]);
    let at = dated().to_seconds()(1_800_000_000_123);
    let anchors = read_tables(&inputs(&file), &channels(), &dated(), true).unwrap();
    assert_eq!(outline(&anchors), [("7", at, at, AnchorValue::Replaced), ("7", at, at, AnchorValue::Withdrawn)]);

    let clock = Clock { format: Some("%d.%m.%Y".to_owned()), ..dated() };
    let file = csv("channel,time,kind\nflow,02.01.1970,replaced\nflow,1970-01-03,replaced\n");
    let anchors = read_tables(&inputs(&file), &channels(), &clock, false).unwrap();
    let day = |days: f64| ("device", days * 86_400.0, days * 86_400.0, AnchorValue::Replaced);
    assert_eq!(outline(&anchors), [day(1.0), day(2.0)]);
}

#[test]
fn a_table_that_is_wrong_as_a_whole_is_an_error() {
    let refused = |text: &str, clock: Clock, words: &str| {
        let message = from_csv(text, &clock).err().unwrap().to_string();
        assert!(message.contains(words), "{message}");
    };
    refused("device,channel,time,kind\na,flow,5,replaced\n", dated(), "holds numbers, but the logs' times are dates");
    refused("device,channel,time,kind\na,flow,2026-01-01,replaced\n", counted(), "holds dates");
    refused("device,chanel,time,kind\na,flow,5,replaced\n", counted(), "Did you mean `chanel`");
    let two = csv("device,channel,time,kind\na,flow,5,replaced\nb,flow,5,replaced\n");
    let message = read_tables(&inputs(&two), &channels(), &counted(), false).err().unwrap().to_string();
    assert!(message.contains("several devices"));
}

#[test]
fn an_id_replaces_moves_and_withdraws() {
    let text = "id,device,channel,time,kind
x,a,flow,20,calibrated
x,a,flow,10,calibrated
x,b,flow,30,calibrated
x,,,40,withdrawn
y,,,,withdrawn
x,c,,,withdrawn
";
    let anchors = from_csv(text, &counted()).unwrap();
    let expected = [
        ("a", 20.0, 20.0, AnchorValue::Calibrated),
        ("a", 10.0, 20.0, AnchorValue::Calibrated),
        ("a", 10.0, 30.0, AnchorValue::Withdrawn),
        ("b", 30.0, 30.0, AnchorValue::Calibrated),
        ("b", 40.0, 40.0, AnchorValue::Withdrawn),
    ];
    assert_eq!(outline(&anchors), expected);
    assert_rejected(&anchors.rejects, &[(6, "no earlier anchor has"), (7, "of this device")]);
}

#[test]
fn devices_that_each_count_their_own_anchors_keep_them() {
    let text = "id,device,channel,time,kind
1,a,,1,replaced
2,a,,2,replaced
1,b,,3,replaced
2,b,,4,replaced
1,,,,withdrawn
1,a,,,withdrawn
";
    let anchors = from_csv(text, &counted()).unwrap();
    assert_eq!(
        outline(&anchors)[3..],
        [("b", 4.0, 4.0, AnchorValue::Replaced), ("a", 1.0, 1.0, AnchorValue::Withdrawn)]
    );
    assert_rejected(&anchors.rejects, &[(6, "needs a `device`")]);
}
