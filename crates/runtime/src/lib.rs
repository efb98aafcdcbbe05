//! What all long work needs: a way to be stopped, and ways to say how far it has got.

pub mod halt;
pub mod interrupt;
pub mod monitor;
pub mod progress;
