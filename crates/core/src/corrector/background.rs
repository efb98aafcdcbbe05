//! A thread that learns, so that the control thread never waits for a refresh of the posterior.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex, PoisonError};

use super::stepper::{LearnerUpdate, Stepper};
use crate::error::{Error, Result};

/// While this many steps are queued, further steps are corrected but not learned from.
const MOST_BEHIND: usize = 16_384;

type LearnerCommand = Box<dyn FnOnce(&mut Stepper, &Mailbox) -> Result<()> + Send>;

#[derive(Default)]
struct Mailbox {
    update: Mutex<LearnerUpdate>,
    behind: AtomicUsize,
}

/// The thread ends once this is dropped.
pub struct Background {
    commands: Sender<LearnerCommand>,
    mailbox: Arc<Mailbox>,
}

fn gone() -> Error {
    Error::from_panic(&"the corrector's thread has ended")
}

impl Mailbox {
    fn post(&self, update: LearnerUpdate) {
        if update.snapshot.is_some() || !update.alarms.is_empty() || !update.refusals.is_empty() {
            self.update.lock().unwrap_or_else(PoisonError::into_inner).add(update);
        }
    }
}

impl Background {
    pub fn start(mut stepper: Stepper) -> Result<Self> {
        let (commands, inbox) = mpsc::channel::<LearnerCommand>();
        let mailbox = Arc::<Mailbox>::default();
        let shared = mailbox.clone();
        let work = move || inbox.into_iter().try_for_each(|command| command(&mut stepper, &shared));
        let refusal = |cause| Error::failure(format!("the corrector's thread could not be started: {cause}."));
        std::thread::Builder::new().name("undrift".to_owned()).spawn(work).map_err(refusal)?;
        Ok(Self { commands, mailbox })
    }

    pub fn is_swamped(&self) -> bool {
        self.mailbox.behind.load(Ordering::Relaxed) >= MOST_BEHIND
    }

    /// Queues work, and returns at once.
    pub fn send(&self, work: impl FnOnce(&mut Stepper) -> Result<LearnerUpdate> + Send + 'static) -> Result<()> {
        self.mailbox.behind.fetch_add(1, Ordering::Relaxed);
        let command = move |stepper: &mut Stepper, mailbox: &Mailbox| {
            mailbox.behind.fetch_sub(1, Ordering::Relaxed);
            work(stepper).map(|update| mailbox.post(update))
        };
        self.commands.send(Box::new(command)).map_err(|_| gone())
    }

    /// Queues work, and waits for its answer. The update covers it and all the work before it.
    pub fn call<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Stepper) -> T + Send + 'static,
    ) -> Result<(T, LearnerUpdate)> {
        let (reply, answer) = mpsc::channel();
        let command = move |stepper: &mut Stepper, mailbox: &Mailbox| {
            let mut update = std::mem::take(&mut *mailbox.update.lock().unwrap_or_else(PoisonError::into_inner));
            let answer = work(stepper);
            update.add(stepper.update());
            reply.send((answer, update)).map_err(|_| gone())
        };
        self.commands.send(Box::new(command)).map_err(|_| gone())?;
        answer.recv().map_err(|_| gone())
    }

    /// The pending update. It is empty while the thread holds the lock, and the next call gets it.
    pub fn update(&self) -> LearnerUpdate {
        self.mailbox.update.try_lock().map(|mut update| std::mem::take(&mut *update)).unwrap_or_default()
    }
}
