//! The integration tests, in one binary since each would link the whole tree.

mod alarms;
mod anchors;
mod bad_input;
mod broker;
mod chaos;
mod checkpoints;
mod cluster;
mod commands;
mod declared;
mod estimates;
mod evaluate;
mod fleet;
mod formats;
mod gains;
mod guarantees;
mod hindsight;
mod kafka;
mod loops;
mod networks;
mod operations;
mod peers;
mod policies;
mod reference;
mod streams;
mod support;
