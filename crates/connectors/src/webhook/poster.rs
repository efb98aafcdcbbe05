//! Posts alarms in order from a thread of its own, so that an endpoint that is down delays no rows.
//! An alarm stays queued until the endpoint accepts it, and the queue is part of each checkpoint.

use std::collections::{HashSet, VecDeque};
use std::sync::{Arc, Mutex};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use backon::{BackoffBuilder, BlockingRetryable, ExponentialBuilder};

use crate::sink::Sink;
use undrift_core::error::Error;
use undrift_formats::context::IoContext;
use undrift_formats::write::tables::OutputTable;
use undrift_runtime::halt::locked;

/// The pause doubles from the first to the longest, both in an outage and between rounds of refused alarms.
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// However many alarms have been refused, on average at most one is retried in this time.
const PAUSE_PER_REFUSAL: Duration = Duration::from_millis(100);
/// The end of a run stops waiting once the endpoint has accepted nothing for this long.
const LAST_WAIT: Duration = Duration::from_secs(10);

pub struct Webhook {
    queue: Arc<Mutex<AlarmQueue>>,
    poster: Thread,
    /// Without an output folder, undelivered alarms cannot wait for the next start.
    has_folder: bool,
    io: IoContext,
}

/// The endpoint may object to just one alarm. So a refused alarm is set aside for later, while the others go on.
#[derive(Default)]
struct AlarmQueue {
    /// These are all older than those in `due`.
    refused: Vec<String>,
    /// The incidents in `refused`. Their later alarms are set aside too, so that none is cleared before it is raised.
    incidents: HashSet<String>,
    due: VecDeque<String>,
}

fn incident(alarm: &str) -> String {
    serde_json::from_str::<serde_json::Value>(alarm).map(|alarm| alarm["id"].to_string()).unwrap_or_default()
}

impl AlarmQueue {
    fn len(&self) -> usize {
        self.refused.len() + self.due.len()
    }

    /// The alarm to post next. It stays at the front of `due` until the endpoint has answered.
    fn next(&mut self) -> Option<String> {
        while let Some(alarm) = self.due.pop_front_if(|alarm| self.incidents.contains(&incident(alarm))) {
            self.refused.push(alarm);
        }
        self.due.front().cloned()
    }

    fn set_aside(&mut self) {
        if let Some(alarm) = self.due.pop_front() {
            self.incidents.insert(incident(&alarm));
            self.refused.push(alarm);
        }
    }

    fn retry_refused(&mut self) {
        self.incidents.clear();
        self.refused.drain(..).rev().for_each(|alarm| self.due.push_front(alarm));
    }
}

/// Posts the queue's alarms until the [`Webhook`], which holds the only other reference to the queue, is dropped.
fn post_alarms(host: &str, post: impl Fn(&str) -> Result<u16, String>, queue: &Arc<Mutex<AlarmQueue>>, io: &IoContext) {
    let is_dropped = || Arc::strong_count(queue) == 1;
    let warn = |problem: &str| io.progress.warn("webhook", &format!("The webhook at {host} {problem}"));
    let backoff =
        ExponentialBuilder::new().with_min_delay(FIRST_PAUSE).with_max_delay(LONGEST_PAUSE).without_max_times();
    let mut outage_pauses = backoff.build();
    let mut round_pause = FIRST_PAUSE;
    let mut first_refusal = Instant::now();
    while !is_dropped() {
        let mut alarms = locked(queue);
        let pause = round_pause.max(PAUSE_PER_REFUSAL * alarms.incidents.len() as u32);
        if alarms.len() == 0 {
            round_pause = FIRST_PAUSE;
        } else if alarms.due.is_empty() && first_refusal.elapsed() >= pause {
            alarms.retry_refused();
            round_pause = LONGEST_PAUSE.min(2 * round_pause);
        }
        let next = alarms.next();
        drop(alarms);
        let Some(alarm) = next else {
            thread::park_timeout(FIRST_PAUSE);
            continue;
        };
        // Gives the status that accepts or refuses this alarm, or `None` once the run is over. An error is an outage.
        let attempt = || match (!is_dropped()).then(|| post(&alarm)).transpose()? {
            answer @ (None | Some(200..300 | 400 | 409 | 413 | 415 | 422)) => Ok(answer),
            Some(status) => Err(format!("its status is {status}")),
        };
        let report_outage = |why: &String, pause: Duration| {
            if pause == FIRST_PAUSE {
                warn(&format!("takes no alarms: {why}. Trying again."));
            }
        };
        let Ok(Some(status)) = attempt.retry(&mut outage_pauses).notify(report_outage).call() else { return };
        let mut alarms = locked(queue);
        if status < 300 {
            alarms.due.pop_front();
            io.monitor.webhook_waiting.set(alarms.len() as i64);
            outage_pauses = backoff.build();
            continue;
        }
        if alarms.refused.is_empty() {
            first_refusal = Instant::now();
            if round_pause == FIRST_PAUSE {
                warn(&format!(
                    "refuses an alarm with status {status}. Check that it takes an alarm's row as a JSON object. Refused alarms are kept, and offered again."
                ));
            }
        }
        alarms.set_aside();
    }
}

impl Webhook {
    /// `post` gives the response's status, or why there is no response.
    pub fn start(
        host: String,
        post: impl Fn(&str) -> Result<u16, String> + Send + 'static,
        has_folder: bool,
        io: &IoContext,
    ) -> Self {
        let queue = Arc::<Mutex<AlarmQueue>>::default();
        let (poster_queue, poster_io) = (queue.clone(), io.clone());
        let poster = thread::spawn(move || post_alarms(&host, post, &poster_queue, &poster_io));
        Self { queue, poster: poster.thread().clone(), has_folder, io: io.clone() }
    }

    fn enqueue(&self, alarms: impl IntoIterator<Item = String>) {
        let mut queue = locked(&self.queue);
        queue.due.extend(alarms);
        self.io.monitor.webhook_waiting.set(queue.len() as i64);
        self.poster.unpark();
    }
}

impl Sink for Webhook {
    fn send(&self, _: OutputTable, _: &str, alarm: &[u8]) -> Result<(), Error> {
        self.enqueue([String::from_utf8_lossy(alarm).into_owned()]);
        Ok(())
    }

    fn resume(&self, undelivered: &[String]) {
        self.enqueue(undelivered.iter().cloned());
    }

    /// Gives the alarms that have not been accepted. With `is_last`, it first waits while the endpoint accepts some.
    fn prepare(&self, is_last: bool) -> Result<Vec<String>, Error> {
        let mut count = usize::MAX;
        let mut last_progress = Instant::now();
        while is_last && !locked(&self.queue).due.is_empty() && last_progress.elapsed() < LAST_WAIT {
            let left = locked(&self.queue).len();
            // A run that was asked to stop does not wait for a long queue.
            if left < count && !self.io.halt.is_stop_requested() {
                last_progress = Instant::now();
            }
            count = left;
            thread::sleep(Duration::from_millis(10));
        }
        let queue = locked(&self.queue);
        let mut undelivered = Vec::from_iter(queue.refused.iter().chain(&queue.due).cloned());
        if is_last && !self.has_folder {
            for alarm in undelivered.drain(..) {
                self.io.progress.warn("webhook", &format!("The webhook has not taken this alarm: {alarm}"));
            }
        }
        Ok(undelivered)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refused_alarm_is_kept_and_posted_again_after_a_growing_pause() {
        let (sender, posts) = std::sync::mpsc::channel();
        let refuse = move |_: &str| sender.send(Instant::now()).map(|()| 422).map_err(|cause| cause.to_string());
        let webhook = Webhook::start(String::new(), refuse, true, &IoContext::default());
        webhook.send(OutputTable::Alarms, "", b"{}").unwrap();
        let [first, second, third] = [(); 3].map(|()| posts.recv_timeout(LONGEST_PAUSE).unwrap());
        assert!(second - first >= FIRST_PAUSE && third - second >= 2 * FIRST_PAUSE);
        assert_eq!(webhook.prepare(false).unwrap(), ["{}"]);
    }
}
