//! Stops a run with a message before the devices' state exhausts the machine.

use sysinfo::{MemoryRefreshKind, ProcessRefreshKind, ProcessesToUpdate, System};

use crate::error::{Error, Result};

/// The share of the memory free at the start that a run may use, unless the user sets a limit.
const SHARE: f64 = 0.8;

#[derive(Clone, Copy)]
pub struct MemoryLimit {
    bytes: u64,
}

impl MemoryLimit {
    pub fn new(megabytes: Option<u64>) -> Self {
        let free = || {
            let Ok(mut system) = System::new() else { return u64::MAX };
            system.refresh_memory_specifics(MemoryRefreshKind::nothing().with_ram());
            let in_container =
                system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory.saturating_sub(limits.rss));
            match system.available_memory().min(in_container) {
                0 => u64::MAX,
                free => used().saturating_add((SHARE * free as f64) as u64),
            }
        };
        Self { bytes: megabytes.map_or_else(free, |megabytes| megabytes.saturating_mul(1 << 20)) }
    }

    /// How many bytes of rows may be sorted at once.
    pub fn sort_bytes(self) -> usize {
        (self.bytes / 8).min(192 << 20) as usize
    }

    pub fn check(self, devices: usize) -> Result<()> {
        if used() > self.bytes {
            return Err(Error::failure(format!(
                "the run needs more than its {} MB of memory, after about {devices} devices. Run the fleet in parts with --devices, or raise run.memory_mb. If there should be fewer devices, check --device.",
                self.bytes >> 20
            )));
        }
        Ok(())
    }
}

/// This process's resident bytes, or zero where the system does not say.
fn used() -> u64 {
    let (Ok(this), Ok(mut system)) = (sysinfo::get_current_pid(), System::new()) else { return 0 };
    system.refresh_processes_specifics(
        ProcessesToUpdate::Some(&[this]),
        false,
        ProcessRefreshKind::nothing().with_memory(),
    );
    system.process(this).map_or(0, sysinfo::Process::memory)
}
