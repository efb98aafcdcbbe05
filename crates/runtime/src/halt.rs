//! The two ways in which a run ends early: it is asked to stop, or some part of it fails.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

use undrift_core::error::{Error, Result};

/// After a request to stop, an outage is waited out for so long.
const GRACE: Duration = Duration::from_secs(20);

/// Clones share their state.
#[derive(Clone, Default)]
pub struct Halt(Arc<HaltState>);

struct HaltState {
    asked: Arc<AtomicBool>,
    /// Nothing has been done yet that a stop would have to commit.
    preparing: Arc<AtomicBool>,
    noticed: OnceLock<Instant>,
    failure: OnceLock<Error>,
    sleepers: Mutex<Vec<Thread>>,
}

impl Default for HaltState {
    fn default() -> Self {
        let (asked, noticed, failure, sleepers) = Default::default();
        Self { asked, preparing: Arc::new(true.into()), noticed, failure, sleepers }
    }
}

/// A panic stops the whole run, so what it left half done is never used.
pub fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Halt {
    /// SIGTERM and Ctrl-C ask it to stop. A second Ctrl-C ends the process, which is safe at any moment.
    pub fn on_signals() -> Result<Self> {
        let halt = Self::default();
        let listen = || {
            flag::register_conditional_shutdown(SIGINT, 1, halt.0.asked.clone())?;
            for signal in [SIGINT, SIGTERM] {
                flag::register_conditional_shutdown(signal, 0, halt.0.preparing.clone())?;
                flag::register(signal, halt.0.asked.clone())?;
            }
            std::io::Result::Ok(())
        };
        listen().map_err(|cause| Error::failure(format!("signals cannot be handled: {cause}.")))?;
        Ok(halt)
    }

    /// From now on a signal is a request, and no longer ends the process at once.
    pub fn arm(&self) {
        self.0.preparing.store(false, Ordering::SeqCst);
    }

    pub fn ask(&self) {
        self.0.asked.store(true, Ordering::SeqCst);
        self.wake();
    }

    pub fn is_asked(&self) -> bool {
        self.0.asked.load(Ordering::SeqCst)
    }

    /// The first error is the run's.
    pub fn note<T>(&self, result: Result<T>) -> Option<T> {
        result.map_err(|error| self.fail(error)).ok()
    }

    pub fn fail(&self, error: Error) {
        let _ = self.0.failure.set(error);
        self.wake();
    }

    pub fn has_failed(&self) -> bool {
        self.0.failure.get().is_some()
    }

    pub fn check(&self) -> Result<()> {
        self.0.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// Sleeps during an outage of `what`, unless the run may wait no longer.
    pub fn wait_for(&self, what: &str, pause: Duration) -> Result<()> {
        self.check()?;
        if self.is_asked() && self.0.noticed.get_or_init(Instant::now).elapsed() > GRACE {
            return Err(Error::failure(format!(
                "{what} does not answer, so the run stopped without a last checkpoint. Nothing is lost: the same command goes on from the one before."
            )));
        }
        thread::sleep(pause);
        Ok(())
    }

    /// [`Halt::wake`] is to unpark this thread.
    pub fn enlist(&self) {
        locked(&self.0.sleepers).push(thread::current());
    }

    pub fn wake(&self) {
        locked(&self.0.sleepers).iter().for_each(Thread::unpark);
    }
}
