//! Metrics, health, logs and the webhook.

use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering};

use serde_json::Value;

use crate::support::*;

#[test]
fn metrics_and_health_follow_the_run_and_its_broker() {
    let (folder, log, kafka, port) =
        (Folder::with_model(), Log::drifting(6, 14, 430).in_time_order(), Kafka::mock(), free_ports(1));
    let topic = kafka.topic("rows", 2);
    topic.send_log(&log);
    topic.send([(0, String::new(), None), (1, String::new(), Some(b"?".to_vec()))]);
    let mut run = folder.start(&format!("run --input {} --model model --out out --listen {port}", topic.url));
    run.commits(log.len() + 2);
    let metrics = get(port, "/metrics").unwrap().1;
    let value = |name: &str| {
        metrics.lines().find_map(|line| line.strip_prefix(&format!("undrift_{name} "))).unwrap().parse::<f64>().unwrap()
    };
    let counted =
        ["rows_in_total", "rows_done_total", "rows_rejected_total", "rows_skipped_total", "lag_messages", "devices"]
            .map(value);
    assert_eq!(counted, [log.len() + 2, log.len(), 1, 1, 0, 6].map(|count| count as f64));
    assert!(value("latency_seconds_count") > 0.0 && value("checkpoint_age_seconds") >= 0.0);
    assert_eq!(["/healthz", "/readyz", "/"].map(|path| get(port, path).unwrap().0), [200, 200, 404]);

    kafka.mock.as_ref().unwrap().broker_down(1).unwrap();
    until(|| get(port, "/readyz").unwrap().0 == 503);
    assert_eq!(get(port, "/healthz").unwrap().0, 200);
    kafka.mock.as_ref().unwrap().broker_up(1).unwrap();
    until(|| get(port, "/readyz").unwrap().0 == 200);
    assert_eq!((run.events("outage")[0]["level"].as_str(), run.events("rejected").len()), (Some("warning"), 1));
    let summary = run.stop();
    let drifted = summary["attention"].as_array().unwrap().iter().filter(|item| item["kind"] == "drift").count();
    assert_eq!((value("open_alarms{kind=\"drift\"}"), drifted), (2.0, 2));
    assert!((value("conformal_coverage") - summary["conformal_coverage"].as_f64().unwrap()).abs() < 1e-12);
}

#[test]
fn the_webhook_gets_every_alarm_in_order_through_failures_and_a_kill() {
    let (folder, log) = (
        Folder::with_model(),
        Log::healthy(1, 9, 431).biased("flow", ROWS..3 * ROWS, 2.0).biased("heat", 6 * ROWS..9 * ROWS, 2.0),
    );
    let failures = Arc::new(AtomicI32::new(i32::MAX));
    let left = failures.clone();
    let server =
        Server::start(move |_| (if left.fetch_sub(1, Ordering::SeqCst) > 0 { 503 } else { 200 }, String::new()));
    folder.write("secret", format!("{}/hook?token=hush\n", server.url));
    let mut run = folder.start("run --input - --model model --out out --set output.webhook=file:secret");
    run.send(&log.picked(0..5 * ROWS).json_lines());
    run.commits(5 * ROWS);
    run.wait(|run| !run.events("webhook").is_empty());
    assert!(!run.events("webhook")[0].to_string().contains("hush"));
    drop(run);
    failures.store(2, Ordering::SeqCst);
    folder.pipe(log.json_lines(), "--out out --set output.webhook=file:secret").ok();
    let id = |body: &String| serde_json::from_str::<Value>(body).unwrap()["undrift_id"].as_str().unwrap().to_owned();
    let (posted, alarms) = (Vec::from_iter(server.accepted.lock().unwrap().iter().map(id)), folder.table("alarms"));
    assert!(posted.len() >= 3);
    assert_eq!(
        posted,
        Vec::from_iter(alarms.texts("id").iter().zip(alarms.texts("state")).map(|(id, state)| format!("{id}/{state}")))
    );
}
