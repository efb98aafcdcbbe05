//! Stops a run with a message before the devices' state exhausts the machine.

use std::sync::Mutex;

use sysinfo::{CGroupLimits, MemoryRefreshKind, Process, ProcessRefreshKind, ProcessesToUpdate, System};

use undrift_core::error::{Error, Result};
use undrift_runtime::halt::locked;

/// The share of the memory free at the start that a run may use, unless the user sets a limit.
const SHARE: f64 = 0.8;
/// A run regularly tries to allocate a block of this size, to learn early that little memory is left. The allocator
/// must therefore let a request of this size or more fail, and not end the process.
pub const HEADROOM: usize = 96 << 20;
/// The sort buffer is not halved below this many bytes.
const LEAST_SORTED: usize = 1 << 20;

#[derive(Clone, Copy)]
pub struct MemoryLimit {
    bytes: u64,
    /// Whether the user set the limit, with `run.memory_mb`.
    is_chosen: bool,
}

impl MemoryLimit {
    pub fn new(megabytes: Option<u64>) -> Self {
        let usual = || free().map_or(u64::MAX, |free| used().saturating_add((SHARE * free as f64) as u64));
        let bytes = megabytes.map_or_else(usual, |megabytes| megabytes.saturating_mul(1 << 20));
        Self { bytes, is_chosen: megabytes.is_some() }
    }

    /// How many bytes of rows may be sorted at once: an eighth of the limit, at most 192 MB, and less if four times
    /// that cannot be allocated.
    pub fn sort_bytes(self) -> usize {
        let mut bytes = (self.bytes / 8).min(192 << 20) as usize;
        while bytes > LEAST_SORTED && !can_allocate(HEADROOM.max(4 * bytes)) {
            bytes /= 2;
        }
        bytes
    }

    pub fn check(self, devices: usize) -> Result<()> {
        let used = used();
        let megabytes = self.bytes >> 20;
        let (limit, remedy) = if used > self.bytes && self.is_chosen {
            (format!("its {megabytes} MB of memory"), "Raise run.memory_mb")
        } else if used > self.bytes {
            let limit = format!("the {megabytes} MB of memory that are free for it");
            (limit, "Give its machine or its container more memory")
        } else if !can_allocate(HEADROOM) {
            let limit = format!("the system lets it allocate, with {} MB of memory in use", used >> 20);
            (limit, "Raise `ulimit -v` or `ulimit -d`")
        } else {
            return Ok(());
        };
        Err(Error::failure(format!(
            "the run needs more than {limit}, after about {devices} devices. {remedy}, and the same command goes on from the last checkpoint. Or split the fleet with --devices, and give each part a new --out. If there should be fewer devices, name their column with --device, also in a new --out."
        )))
    }
}

/// A limit on the address space counts what the allocator has reserved, which is far more than what it has handed
/// out, so only the allocator can tell what is left. The block is never written, and so takes no memory.
fn can_allocate(bytes: usize) -> bool {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _turn = locked(&ONE_AT_A_TIME);
    let mut block = Vec::<u8>::new();
    let is_given = block.try_reserve_exact(bytes).is_ok();
    std::hint::black_box(&mut block);
    is_given
}

/// The free bytes: the minimum over the machine, the container, this process's control group and the groups above it.
fn free() -> Option<u64> {
    let mut system = System::new().ok()?;
    system.refresh_memory_specifics(MemoryRefreshKind::nothing().with_ram());
    let groups = [system.cgroup_limits(), of_this_process(Process::cgroup_limits).flatten()];
    // A group's own figure counts the page cache as used, though the kernel can reclaim it.
    let left = |group: CGroupLimits| group.total_memory.saturating_sub(group.rss);
    let machine = Some(system.available_memory()).filter(|&bytes| bytes > 0);
    groups.into_iter().flatten().map(left).chain(machine).min()
}

/// This process's resident bytes, or zero where the system does not say.
fn used() -> u64 {
    of_this_process(Process::memory).unwrap_or(0)
}

fn of_this_process<T>(read: impl FnOnce(&Process) -> T) -> Option<T> {
    let this = sysinfo::get_current_pid().ok()?;
    let mut system = System::new().ok()?;
    let memory = ProcessRefreshKind::nothing().with_memory();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[this]), false, memory);
    system.process(this).map(read)
}
