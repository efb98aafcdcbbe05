//! A thread that learns, so that the control thread never waits for a refresh of the posterior.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex, PoisonError};

use super::stepper::{LearnerUpdate, Stepper};
use crate::error::{Error, Result};

/// Beyond so many steps that wait, further ones are corrected but not learned from.
const MOST_BEHIND: usize = 16_384;

type LearnerCommand = Box<dyn FnOnce(&mut Stepper, &Mailbox) -> Result<()> + Send>;

#[derive(Default)]
struct Mailbox {
    news: Mutex<LearnerUpdate>,
    behind: AtomicUsize,
}

/// The thread ends once this is dropped.
pub struct Background {
    orders: Sender<LearnerCommand>,
    mailbox: Arc<Mailbox>,
}

fn gone() -> Error {
    Error::from_panic(&"the corrector's thread has ended")
}

impl Mailbox {
    fn post(&self, news: LearnerUpdate) {
        if news.lens.is_some() || !news.alarms.is_empty() || !news.refusals.is_empty() {
            self.news.lock().unwrap_or_else(PoisonError::into_inner).add(news);
        }
    }
}

impl Background {
    pub fn start(mut stepper: Stepper) -> Result<Self> {
        let ((orders, inbox), mailbox) = (mpsc::channel::<LearnerCommand>(), Arc::<Mailbox>::default());
        let shared = mailbox.clone();
        let work = move || inbox.into_iter().try_for_each(|order| order(&mut stepper, &shared));
        let refusal = |cause| Error::failure(format!("the corrector's thread could not be started: {cause}."));
        std::thread::Builder::new().name("undrift".to_owned()).spawn(work).map_err(refusal)?;
        Ok(Self { orders, mailbox })
    }

    pub fn is_swamped(&self) -> bool {
        self.mailbox.behind.load(Ordering::Relaxed) >= MOST_BEHIND
    }

    /// Returns at once.
    pub fn tell(&self, work: impl FnOnce(&mut Stepper) -> Result<LearnerUpdate> + Send + 'static) -> Result<()> {
        self.mailbox.behind.fetch_add(1, Ordering::Relaxed);
        let order = move |stepper: &mut Stepper, mailbox: &Mailbox| {
            mailbox.behind.fetch_sub(1, Ordering::Relaxed);
            work(stepper).map(|news| mailbox.post(news))
        };
        self.orders.send(Box::new(order)).map_err(|_| gone())
    }

    /// Waits until all before it is done. The news then holds all that has come of that.
    pub fn ask<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Stepper) -> T + Send + 'static,
    ) -> Result<(T, LearnerUpdate)> {
        let (reply, answer) = mpsc::channel();
        let order = move |stepper: &mut Stepper, mailbox: &Mailbox| {
            let mut news = std::mem::take(&mut *mailbox.news.lock().unwrap_or_else(PoisonError::into_inner));
            let answer = work(stepper);
            news.add(stepper.news());
            reply.send((answer, news)).map_err(|_| gone())
        };
        self.orders.send(Box::new(order)).map_err(|_| gone())?;
        answer.recv().map_err(|_| gone())
    }

    /// Nothing while the thread is posting; the next call gets it.
    pub fn news(&self) -> LearnerUpdate {
        self.mailbox.news.try_lock().map(|mut news| std::mem::take(&mut *news)).unwrap_or_default()
    }
}
