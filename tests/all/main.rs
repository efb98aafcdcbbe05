//! The integration tests, in one binary since each would link the whole tree.

mod alarms;
mod anchors;
mod bad_input;
mod commands;
mod declared;
mod estimates;
mod evaluate;
mod fleet;
mod formats;
mod guarantees;
mod hindsight;
mod peers;
mod policies;
mod reference;
mod support;
