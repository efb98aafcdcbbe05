//! Repeats a request at a fixed interval, until it succeeds, its time is up, or the run is halted.

use std::time::{Duration, Instant};

use backon::BlockingRetryable;

use undrift_core::error::{Error, Result};
use undrift_runtime::halt::Halt;

pub struct RetryPolicy<'a> {
    /// What the error message calls the other side, if the run is halted meanwhile.
    pub peer: &'a str,
    pub pause: Duration,
    pub timeout: Duration,
    pub halt: &'a Halt,
}

impl RetryPolicy<'_> {
    /// `give_up` turns the last failure into the run's error.
    pub fn call<T, E>(
        self,
        attempt: impl FnMut() -> std::result::Result<T, E>,
        give_up: impl FnOnce(E) -> Error,
    ) -> Result<T> {
        let began = Instant::now();
        let mut running = Ok(());
        let may_retry = |_: &E| {
            if began.elapsed() > self.timeout {
                return false;
            }
            running = self.halt.wait_for(self.peer, Duration::ZERO);
            running.is_ok()
        };
        let outcome = attempt.retry(std::iter::repeat(self.pause)).when(may_retry).call();
        running.and(outcome.map_err(give_up))
    }
}
