//! One thread's tasks. It takes them from the front, and others steal from the back, so that each reads memory in sequence.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// The next task and the end, as halves of a word. It lies apart from the cache lines of the others and the neighbours that are
/// fetched with them.
#[derive(Default)]
#[repr(align(128))]
pub struct Share(AtomicU64);

fn pack(tasks: Range<usize>) -> u64 {
    let [start, end] =
        [tasks.start, tasks.end].map(|task| u32::try_from(task).expect("each task is thousands of bytes of work"));
    u64::from(end) << 32 | u64::from(start)
}

fn unpack(word: u64) -> Range<usize> {
    word as u32 as usize..(word >> 32) as usize
}

impl Share {
    pub fn set(&self, tasks: Range<usize>) {
        self.0.store(pack(tasks), Relaxed);
    }

    pub fn left(&self) -> Range<usize> {
        unpack(self.0.load(Relaxed))
    }

    /// Up to `most` of them, but fewer towards the end, so that the others need not wait long for a slow thread.
    pub fn take_first(&self, most: usize) -> Option<Range<usize>> {
        let middle = |tasks: &Range<usize>| tasks.start + (tasks.len() / 4).clamp(1, most);
        self.cut(|tasks| middle(&tasks)..tasks.end).map(|before| before.start..middle(&before))
    }

    /// Half of them, which is all if one is left.
    pub fn steal(&self) -> Option<Range<usize>> {
        let middle = |tasks: &Range<usize>| tasks.start + tasks.len() / 2;
        self.cut(|tasks| tasks.start..middle(&tasks)).map(|before| middle(&before)..before.end)
    }

    /// Returns what it had. An empty one is only read, which keeps its cache line from bouncing between the threads that pass by.
    fn cut(&self, kept: impl Fn(Range<usize>) -> Range<usize>) -> Option<Range<usize>> {
        let change = |word| Some(unpack(word)).filter(|tasks| !tasks.is_empty()).map(|tasks| pack(kept(tasks)));
        self.0.fetch_update(Relaxed, Relaxed, change).ok().map(unpack)
    }
}
