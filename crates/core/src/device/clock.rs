//! The position of a device in its rows and in time.

use serde::{Deserialize, Serialize};

use crate::estimate::segment::ReadoutTime;

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct DeviceClock {
    pub row: u64,
    pub seconds: f64,
    pub time: ReadoutTime,
}
