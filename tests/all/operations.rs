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
    let (folder, log) = (Folder::with_model(), two_incidents());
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
    let posted = ids(&server.accepted.lock().unwrap());
    assert!(posted.len() >= 3);
    assert_eq!(posted, alarm_ids(&folder.table("alarms")));
}

fn two_incidents() -> Log {
    Log::healthy(1, 9, 431).biased("flow", ROWS..3 * ROWS, 2.0).biased("heat", 6 * ROWS..9 * ROWS, 2.0)
}

fn ids(bodies: &[String]) -> Vec<String> {
    let id = |body: &String| serde_json::from_str::<Value>(body).unwrap()["undrift_id"].as_str().unwrap().to_owned();
    bodies.iter().map(id).collect()
}

fn alarm_ids(alarms: &Table) -> Vec<String> {
    alarms.texts("id").iter().zip(alarms.texts("state")).map(|(id, state)| format!("{id}/{state}")).collect()
}

#[test]
fn alarms_that_a_webhook_refuses_wait_for_one_that_takes_them() {
    let (folder, log) = (Folder::with_model(), two_incidents());
    let [refusing, taking] = [400, 200].map(|status| Server::start(move |_| (status, String::new())));
    let exit = folder.pipe(log.json_lines(), &format!("--out out --set output.webhook={}", refusing.url)).ok();
    assert!(exit.err.contains("status 400"), "{}", exit.err);
    folder.pipe(log.json_lines(), &format!("--out out --set output.webhook={}", taking.url)).ok();
    let alarms = alarm_ids(&folder.table("alarms"));
    assert!(alarms.len() >= 3);
    assert_eq!(ids(&taking.accepted.lock().unwrap()), alarms);

    // Without a folder there is nowhere to wait.
    let exit = folder.pipe(log.json_lines(), &format!("--out - --set output.webhook={}", refusing.url)).ok();
    assert!(alarms.iter().all(|id| exit.err.contains(id)), "{}", exit.err);
}

/// A server that answers by a request's body and its `authorization` header. It lists the bodies that it has taken.
fn picky_server(answer: impl Fn(&str, &str) -> u16 + Send + 'static) -> Server {
    let server = tiny_http::Server::http("127.0.0.1:0").unwrap();
    let this = Server { url: format!("http://{}", server.server_addr()), accepted: Arc::default() };
    let accepted = this.accepted.clone();
    std::thread::spawn(move || {
        for mut request in server.incoming_requests() {
            let body = std::io::read_to_string(request.as_reader()).unwrap();
            let login = request.headers().iter().find(|header| header.field.equiv("authorization"));
            let status = answer(&body, login.map_or("", |header| header.value.as_str()));
            accepted.lock().unwrap().extend((status == 200 && !body.is_empty()).then_some(body));
            let _ = request.respond(tiny_http::Response::from_string(r#"{"schema": ""}"#).with_status_code(status));
        }
    });
    this
}

#[test]
fn one_refused_alarm_holds_up_only_its_own_incident_and_is_offered_again() {
    let (folder, log, refusals) = (Folder::with_model(), two_incidents(), Arc::new(AtomicI32::new(i32::MAX)));
    let left = refusals.clone();
    let server = picky_server(move |body, _| {
        let alarm: Value = serde_json::from_str(body).unwrap();
        let is_unwanted = alarm["channel"] == "flow" && alarm["state"] == "raised";
        if is_unwanted && left.fetch_sub(1, Ordering::SeqCst) > 0 { 422 } else { 200 }
    });
    let mut run = folder.start(&format!("run --input - --model model --out out --set output.webhook={}", server.url));
    run.send(&log.json_lines());
    let taken = |channel: &str| {
        let own = |body: &String| serde_json::from_str::<Value>(body).unwrap()["channel"] == channel;
        ids(&Vec::from_iter(server.accepted.lock().unwrap().iter().filter(|body| own(body)).cloned()))
    };
    run.wait(|_| !taken("heat").is_empty());
    assert!(taken("flow").is_empty());
    refusals.store(0, Ordering::SeqCst);
    run.wait(|_| !taken("flow").is_empty());
    run.finish().ok();
    assert_eq!(taken("flow"), alarm_ids(&folder.table("alarms").only("channel", "flow")));
}

#[test]
fn a_password_goes_to_its_own_host_as_it_is_meant_and_is_never_printed() {
    let (folder, log) = (Folder::with_model(), two_incidents());
    // The login `key:hush/+=` in base 64.
    let server = picky_server(|_, login| if login == "Basic a2V5Omh1c2gvKz0=" { 200 } else { 401 });
    let host = server.url.trim_start_matches("http://");
    let run = |setting: &str, address: &str| {
        let exit = folder.pipe(log.json_lines(), &format!("--out out --overwrite --set {setting}={address}"));
        assert!(!exit.err.contains("hush") && !exit.out.contains("hush"), "{}", exit.err);
        exit
    };
    for password in ["hush%2F%2B%3D", "hush/+="] {
        run("stream.schema_registry", &format!("http://key:{password}@{host}")).ok();
        run("output.webhook", &format!("http://key:{password}@{host}/hook")).ok();
        let taken = std::mem::take(&mut *server.accepted.lock().unwrap());
        assert_eq!(ids(&taken), alarm_ids(&folder.table("alarms")));
    }
    run("stream.schema_registry", &format!("http://key:hush/wrong@{host}")).refused(1, &[host, "401"]);
    // Read as an address, the login would name a host: here, the test's own server.
    for setting in ["stream.schema_registry", "output.webhook"] {
        run(setting, &format!("http://{host}/hush@{host}")).refused(2, &[setting, "%2F"]);
        run(setting, &format!("http://key:hush@{host}/hush@{host}")).refused(2, &[setting, "%40"]);
    }
}

#[test]
fn the_lag_grows_while_reading_stalls() {
    let (folder, log, port) = (Folder::with_model(), Log::healthy(1, 4, 432), free_ports(1));
    let kafka = Kafka::mock();
    let topic = kafka.topic("rows", 1);
    let registry = Server::start(|path| if path.ends_with("/1") { (403, String::new()) } else { (503, String::new()) });
    topic.send_log(&log.picked(0..ROWS));
    let flags = format!("--listen {port} --set stream.schema_registry={}", registry.url);
    let mut run = folder.start(&format!("run --input {} --model model --out out {flags}", topic.url));
    run.commits(ROWS);
    topic.send([(0, String::new(), Some(vec![0, 0, 0, 0, 7]))]);
    run.wait(|run| !run.events("outage").is_empty());
    topic.send_log(&log.picked(ROWS..4 * ROWS));
    run.wait(|_| get(port, "/metrics").unwrap().1.contains(&format!("undrift_lag_messages {}\n", 3 * ROWS)));
}

#[test]
#[cfg(target_os = "linux")]
fn a_limit_on_the_address_space_stops_a_run_with_advice_that_works() {
    let (folder, mut crowd) = (Folder::with_model(), Log::healthy(1, 1000, 433));
    crowd.devices = (0..crowd.len()).map(|row| row.to_string()).collect();
    write_parquet(&folder.path("crowd.parquet"), &crowd.batch());
    let run = |flags: &str| {
        let line = format!("ulimit -v 800000; exec \"$0\" run --input crowd.parquet --model model --workers 2 {flags}");
        let mut shell = std::process::Command::new("sh");
        finish(shell.current_dir(folder.path("")).args(["-c", &line, env!("CARGO_BIN_EXE_undrift")]))
    };
    run("--out out").refused(1, &["ulimit -v", "--devices", "a new --out"]);
    run("--out part --devices 7").ok();
    assert_eq!(folder.results("part")[0].floats("heat"), [crowd.column("heat")[7]]);
}
