//! The work of the commands other than `run`.

pub mod check;
#[cfg(test)]
mod device_tests;
pub mod evaluate;
pub mod report;
pub mod simulate;
pub mod train;
