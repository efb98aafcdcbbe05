//! Posts alarms in their order, from a thread of its own, so that an endpoint that is down holds up
//! no rows. What it has not accepted is part of each checkpoint.

use std::collections::VecDeque;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crate::halt::locked;
use crate::io::connector::{Connector, Endpoint};

/// Beyond so many, new alarms are only in the table.
const MOST_WAITING: usize = 10_000;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// At the end of a run, it gives up once the endpoint has taken nothing for so long.
const LAST_WAIT: Duration = Duration::from_secs(10);

pub struct Webhook {
    waiting: Arc<Mutex<VecDeque<String>>>,
    bell: SyncSender<()>,
    connector: Connector,
}

impl Webhook {
    pub fn start(endpoint: Endpoint, connector: &Connector) -> Self {
        let ((bell, rings), waiting) = (sync_channel(1), Arc::new(Mutex::new(VecDeque::<String>::new())));
        let (queue, Connector { progress, monitor, .. }) = (waiting.clone(), connector.clone());
        std::thread::spawn(move || {
            let (mut pause, host) = (FIRST_PAUSE, &endpoint.host);
            loop {
                let next = locked(&queue).front().cloned();
                let Some(alarm) = next else { if rings.recv().is_err() { return } else { continue } };
                let answer = endpoint.agent.post(&endpoint.url).content_type("application/json").send(&alarm);
                let trouble = match answer.map(|response| response.status().as_u16()) {
                    Ok(200..300) => None,
                    // These are about the alarm itself, which would hold up all others for ever.
                    Ok(status @ (400 | 409 | 413 | 415 | 422)) => {
                        progress.warn("webhook", &format!("The webhook at {host} refused an alarm with status {status}. It is in the alarms table, and is not sent again."));
                        None
                    }
                    Ok(status) => Some(format!("its status is {status}")),
                    Err(cause) => Some(endpoint.trouble(&cause)),
                };
                let Some(why) = trouble else {
                    let mut queue = locked(&queue);
                    queue.pop_front();
                    monitor.webhook_waiting.set(queue.len() as i64);
                    pause = FIRST_PAUSE;
                    continue;
                };
                if pause == FIRST_PAUSE {
                    progress.warn("webhook", &format!("The webhook at {host} takes no alarms: {why}. Trying again."));
                }
                std::thread::sleep(pause);
                pause = LONGEST_PAUSE.min(2 * pause);
            }
        });
        Self { waiting, bell, connector: connector.clone() }
    }

    pub fn post(&self, alarms: impl Iterator<Item = String>) {
        let mut waiting = locked(&self.waiting);
        let had_room = waiting.len() < MOST_WAITING;
        alarms.for_each(|alarm| waiting.push_back(alarm));
        waiting.truncate(MOST_WAITING);
        if had_room && waiting.len() == MOST_WAITING {
            let message = format!(
                "{MOST_WAITING} alarms are waiting for the webhook. Until it takes some, new ones go only to the alarms table."
            );
            self.connector.progress.warn("webhook", &message);
        }
        self.connector.monitor.webhook_waiting.set(waiting.len() as i64);
        let _ = self.bell.try_send(());
    }

    /// With `is_last`, it first lets the endpoint take what it will.
    pub fn waiting(&self, is_last: bool) -> Vec<String> {
        let (mut count, mut since) = (usize::MAX, Instant::now());
        while is_last && count > 0 && since.elapsed() < LAST_WAIT {
            let left = locked(&self.waiting).len();
            // A run that was told to stop does not wait for a long queue.
            since = if left < count && !self.connector.halt.is_asked() { Instant::now() } else { since };
            count = left;
            std::thread::sleep(Duration::from_millis(10));
        }
        locked(&self.waiting).iter().cloned().collect()
    }
}
