//! The command's allocator.

use std::alloc::{GlobalAlloc, Layout};

use mimalloc::MiMalloc;
use undrift_engine::memory::HEADROOM;

const EXHAUSTED: &str = "error: undrift needs more memory than the system lets it allocate. Raise `ulimit -v` or `ulimit -d`, and a run goes on from its last checkpoint. Or split the fleet with --devices, and give each part a new --out.\n";

/// mimalloc, which is quick at the estimator's many small, short-lived matrices. Where an ordinary request fails, the
/// process ends with advice in place of an abort. That is as safe as any crash: the last checkpoint stands.
pub struct Allocator;

// SAFETY: every call goes to mimalloc unchanged, and nothing here allocates or unwinds.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        checked(unsafe { MiMalloc.alloc(layout) }, layout.size())
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        checked(unsafe { MiMalloc.alloc_zeroed(layout) }, layout.size())
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        checked(unsafe { MiMalloc.realloc(block, layout, size) }, size)
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        unsafe { MiMalloc.dealloc(block, layout) }
    }
}

#[inline]
fn checked(block: *mut u8, size: usize) -> *mut u8 {
    if block.is_null() && size < HEADROOM {
        // SAFETY: the text is static. Unlike `eprintln!` and `exit`, these calls take no lock and need no memory.
        unsafe {
            libc::write(libc::STDERR_FILENO, EXHAUSTED.as_ptr().cast(), EXHAUSTED.len());
            libc::_exit(1)
        }
    }
    block
}
