//! Ends long work from outside, where the process must live on.
//!
//! Training has no partial result to keep, so its threads simply unwind from the next [`point`].

use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use crate::halt::Halt;
use undrift_core::error::{Error, Result};

thread_local! {
    static HEEDED: RefCell<Option<Halt>> = const { RefCell::new(None) };
}

/// Does the work, which ends early if `halt` fails.
pub fn heeding<T>(halt: &Halt, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let earlier = HEEDED.replace(Some(halt.clone()));
    let outcome = catch_unwind(AssertUnwindSafe(work));
    HEEDED.set(earlier);
    outcome.unwrap_or_else(|panic| halt.check().and(Err(Error::from_panic(&*panic))))
}

/// What another thread must call to heed the same as this one.
pub fn heritage() -> impl Fn() + Send + Sync + 'static {
    let halt = HEEDED.with_borrow(Clone::clone);
    move || HEEDED.set(halt.clone())
}

pub fn point() {
    if HEEDED.with_borrow(|halt| halt.as_ref().is_some_and(Halt::has_failed)) {
        resume_unwind(Box::new("interrupted"));
    }
}
