//! Posts alarms in their order, from a thread of its own, so that an endpoint that is down holds up
//! no rows. An alarm waits until it has been accepted, and those that wait are part of each checkpoint.

use std::collections::{HashSet, VecDeque};
use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender, sync_channel};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use undrift_formats::context::{Endpoint, IoContext};
use undrift_runtime::halt::locked;

const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// However many alarms have been refused, on average no more than one is offered again in this time.
const PAUSE_PER_REFUSAL: Duration = Duration::from_millis(100);
/// At the end of a run, it gives up once the endpoint has taken nothing for so long.
const LAST_WAIT: Duration = Duration::from_secs(10);

pub struct Webhook {
    queue: Arc<Mutex<AlarmQueue>>,
    bell: SyncSender<()>,
    connector: IoContext,
}

/// A refusal may be about one alarm or about all. So that alarm is set aside, the others go on, and it is offered again.
#[derive(Default)]
struct AlarmQueue {
    /// Each of these came before all that are `due`.
    refused: Vec<String>,
    /// The incidents of those. Their later alarms are set aside too, so that none is cleared before it is raised.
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

    /// The alarm to post, which stays at the front.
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

    fn offer_again(&mut self) {
        self.incidents.clear();
        self.refused.drain(..).rev().for_each(|alarm| self.due.push_front(alarm));
    }
}

struct Poster {
    endpoint: Endpoint,
    queue: Arc<Mutex<AlarmQueue>>,
    connector: IoContext,
    /// After a failure of the endpoint, and between two rounds of the refused alarms.
    outage_pause: Duration,
    round_pause: Duration,
}

impl Poster {
    /// Until the [`Webhook`] is dropped.
    fn run(mut self, rings: &Receiver<()>) {
        let mut round_began = Instant::now();
        while Arc::strong_count(&self.queue) > 1 {
            let mut queue = locked(&self.queue);
            let pause = self.round_pause.max(PAUSE_PER_REFUSAL * queue.incidents.len() as u32);
            if queue.len() == 0 {
                self.round_pause = FIRST_PAUSE;
            }
            if queue.refused.is_empty() {
                round_began = Instant::now();
            } else if queue.due.is_empty() && round_began.elapsed() >= pause {
                queue.offer_again();
                self.round_pause = LONGEST_PAUSE.min(2 * self.round_pause);
            }
            let next = queue.next();
            drop(queue);
            match next {
                Some(alarm) => self.post(&alarm),
                None if rings.recv_timeout(FIRST_PAUSE) == Err(RecvTimeoutError::Disconnected) => return,
                None => {}
            }
        }
    }

    fn post(&mut self, alarm: &str) {
        let (IoContext { progress, monitor, .. }, host) = (&self.connector, &self.endpoint.host);
        let answer = self.endpoint.post(alarm);
        let mut queue = locked(&self.queue);
        let why = match answer {
            Ok(200..300) => {
                queue.due.pop_front();
                monitor.webhook_waiting.set(queue.len() as i64);
                self.outage_pause = FIRST_PAUSE;
                return;
            }
            Ok(status @ (400 | 409 | 413 | 415 | 422)) => {
                if queue.refused.is_empty() && self.round_pause == FIRST_PAUSE {
                    progress.warn("webhook", &format!("The webhook at {host} refuses an alarm with status {status}. Check that it takes an alarm's row as a JSON object. Refused alarms are kept, and offered again."));
                }
                return queue.set_aside();
            }
            Ok(status) => format!("its status is {status}"),
            Err(why) => why,
        };
        drop(queue);
        if self.outage_pause == FIRST_PAUSE {
            progress.warn("webhook", &format!("The webhook at {host} takes no alarms: {why}. Trying again."));
        }
        std::thread::sleep(self.outage_pause);
        self.outage_pause = LONGEST_PAUSE.min(2 * self.outage_pause);
    }
}

impl Webhook {
    pub fn start(endpoint: Endpoint, connector: &IoContext) -> Self {
        let (bell, rings) = sync_channel(1);
        let queue = Arc::<Mutex<AlarmQueue>>::default();
        let poster = Poster {
            endpoint,
            queue: queue.clone(),
            connector: connector.clone(),
            outage_pause: FIRST_PAUSE,
            round_pause: FIRST_PAUSE,
        };
        std::thread::spawn(move || poster.run(&rings));
        Self { queue, bell, connector: connector.clone() }
    }

    pub fn post(&self, alarms: impl Iterator<Item = String>) {
        let mut queue = locked(&self.queue);
        queue.due.extend(alarms);
        self.connector.monitor.webhook_waiting.set(queue.len() as i64);
        let _ = self.bell.try_send(());
    }

    /// With `is_last`, it first lets the endpoint take what it will.
    pub fn waiting(&self, is_last: bool) -> Vec<String> {
        let (mut count, mut since) = (usize::MAX, Instant::now());
        while is_last && !locked(&self.queue).due.is_empty() && since.elapsed() < LAST_WAIT {
            let left = locked(&self.queue).len();
            // A run that was told to stop does not wait for a long queue.
            since = if left < count && !self.connector.halt.is_asked() { Instant::now() } else { since };
            count = left;
            std::thread::sleep(Duration::from_millis(10));
        }
        let queue = locked(&self.queue);
        queue.refused.iter().chain(&queue.due).cloned().collect()
    }
}
