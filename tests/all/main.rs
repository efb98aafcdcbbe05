//! The integration tests, in one binary since each would link the whole tree.

mod alarms;
mod bad_input;
mod commands;
mod declared;
mod estimates;
mod evaluate;
mod formats;
mod guarantees;
mod peers;
mod policies;
mod reference;
mod support;
