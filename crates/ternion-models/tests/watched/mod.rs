//! Running readers on mutated files, with an eye on panics and on what they allocate.

use std::alloc::{GlobalAlloc, Layout, System};
use std::fmt::Display;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// The widest vector within the limits on sizes is that of 1,024 gated heads of 1,024.
const MAX_ALLOCATION: usize = 16 << 20;

static LARGEST_ALLOCATION: AtomicUsize = AtomicUsize::new(0);

struct Watched;

#[global_allocator]
static ALLOCATOR: Watched = Watched;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Watched {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        LARGEST_ALLOCATION.fetch_max(layout.size(), Relaxed);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises are passed on.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// The mutations of each fixture. `TERNION_FUZZ_ROUNDS` makes a longer search of it.
pub fn rounds() -> usize {
    std::env::var("TERNION_FUZZ_ROUNDS").map_or(150, |rounds| rounds.parse().unwrap())
}

pub fn survive<T>(read: impl FnOnce() -> T, input: impl Display) -> T {
    let outcome = panic::catch_unwind(AssertUnwindSafe(read)).unwrap_or_else(|_| panic!("a panic with {input}"));
    let largest = LARGEST_ALLOCATION.load(Relaxed);
    assert!(largest <= MAX_ALLOCATION, "{largest} bytes are allocated with {input}");
    outcome
}

/// The mutations must be neither all harmless nor all fatal.
pub fn assert_mixed(were_read: &[bool]) {
    let percent = 100 * were_read.iter().filter(|&&was_read| was_read).count() / were_read.len();
    assert!((10..90).contains(&percent), "{percent}% were read");
}
