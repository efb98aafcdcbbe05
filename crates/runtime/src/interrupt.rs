//! Cancels long work without ending the process, as the Python package needs.
//!
//! Training has no partial result to keep, so its threads unwind from their next call of [`check`].

use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use crate::halt::Halt;
use undrift_core::error::{Error, Result};

thread_local! {
    static CURRENT: RefCell<Option<Halt>> = const { RefCell::new(None) };
}

/// Does the work, and unwinds it at its next [`check`] if `halt` fails.
pub fn interruptible<T>(halt: &Halt, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let earlier = CURRENT.replace(Some(halt.clone()));
    let outcome = catch_unwind(AssertUnwindSafe(work));
    CURRENT.set(earlier);
    outcome.unwrap_or_else(|panic| halt.check().and(Err(Error::from_panic(&*panic))))
}

/// Returns a function that makes the thread that calls it obey the same [`Halt`] as this thread.
pub fn propagate() -> impl Fn() + Send + Sync + 'static {
    let halt = CURRENT.with_borrow(Clone::clone);
    move || CURRENT.set(halt.clone())
}

pub fn check() {
    if CURRENT.with_borrow(|halt| halt.as_ref().is_some_and(Halt::has_failed)) {
        resume_unwind(Box::new("interrupted"));
    }
}
