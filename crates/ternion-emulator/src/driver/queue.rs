//! The command processor: a thread for each queue, which carries out its AQL packets in order.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU16, AtomicU64};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::allocations::allocations;
use super::{clock, events};
use crate::gpu::dispatch::{Dispatch, DispatchPacket};
use crate::process::{note, stop};
use crate::settings::SETTINGS;

const PACKET_BYTES: u64 = 64;

// The low byte of a packet's header.
const VENDOR: u8 = 0;
const INVALID: u8 = 1;
const KERNEL_DISPATCH: u8 = 2;
const BARRIER_AND: u8 = 3;
const BARRIER_OR: u8 = 5;

// The byte after a vendor packet's header.
const PM4_COMMANDS: u8 = 1;
const BARRIER_VALUE: u8 = 2;

/// The start of an `amd_signal_t`.
#[repr(C)]
struct Signal {
    kind: i64,
    value: AtomicI64,
    event_mailbox: u64,
    event_id: u32,
    started_at: AtomicU64,
    ended_at: AtomicU64,
}

struct Queue {
    ring: u64,
    packets: u64,
    read_index: &'static AtomicU64,
    write_index: &'static AtomicU64,
    destroyed: AtomicBool,
}

type Processor = (Arc<Queue>, JoinHandle<()>);

static PROCESSORS: Mutex<BTreeMap<u32, Processor>> = Mutex::new(BTreeMap::new());

/// Starts a queue, and returns its id.
///
/// # Safety
/// The ring and both indices stay valid until `destroy`, and the ring is filled as the HSA specification says.
pub unsafe fn create(ring: u64, ring_bytes: u32, read_index: u64, write_index: u64) -> u32 {
    // SAFETY: the caller's promise, and `destroy` joins the only thread that holds the references.
    let [read_index, write_index] = [read_index, write_index].map(|at| unsafe { AtomicU64::from_ptr(at as *mut u64) });
    let packets = u64::from(ring_bytes) / PACKET_BYTES;
    let queue = Arc::new(Queue { ring, packets, read_index, write_index, destroyed: AtomicBool::new(false) });
    let processed = queue.clone();
    let thread = std::thread::spawn(move || {
        // The host would wait for ever on a queue whose thread had died.
        if std::panic::catch_unwind(|| while processed.process_next().is_some() {}).is_err() {
            stop("the emulator panicked");
        }
    });
    let mut processors = PROCESSORS.lock().unwrap();
    let id = (0..u32::MAX).find(|id| !processors.contains_key(id)).expect("there are fewer queues than ids");
    processors.insert(id, (queue, thread));
    id
}

pub fn destroy(id: u32) {
    let Some((queue, thread)) = PROCESSORS.lock().unwrap().remove(&id) else { return };
    queue.destroyed.store(true, Relaxed);
    thread.join().expect("a panic stops the process");
}

impl Queue {
    /// Polls, since doorbells and signals are plain memory. The pause grows with the wait, so that idling is cheap.
    /// Gives `None` if the queue is destroyed first.
    fn wait_until(&self, ready: impl Fn() -> bool) -> Option<()> {
        let start = Instant::now();
        while !ready() {
            if self.destroyed.load(Relaxed) {
                return None;
            }
            std::thread::sleep((start.elapsed() / 8).clamp(Duration::from_micros(10), Duration::from_millis(4)));
        }
        Some(())
    }

    fn process_next(&self) -> Option<()> {
        let index = self.read_index.load(Relaxed);
        let address = self.ring + index % self.packets * PACKET_BYTES;
        // SAFETY: the address is in the ring.
        let header = unsafe { AtomicU16::from_ptr(address as *mut u16) };
        self.wait_until(|| self.write_index.load(Acquire) > index && header.load(Acquire) as u8 != INVALID)?;
        // SAFETY: a packet with a valid header is the device's until the read index passes it.
        let words = unsafe { *(address as *const [u64; 8]) };
        // SAFETY: a signal's handle is null or its address, and it outlives the packets that name it.
        let signal = |word: usize| unsafe { (words[word] as *const Signal).as_ref() };
        let dependencies = || (1..=5).filter_map(signal).map(|signal| signal.value.load(Acquire) == 0);

        let started_at = clock();
        match (words[0] as u8, (words[0] >> 16) as u8) {
            // SAFETY: as for `words`.
            (KERNEL_DISPATCH, _) => dispatch(unsafe { &*(address as *const DispatchPacket) }, index),
            (BARRIER_AND, _) => self.wait_until(|| dependencies().all(|done| done))?,
            (BARRIER_OR, _) => self.wait_until(|| dependencies().any(|done| done))?,
            (VENDOR, BARRIER_VALUE) => self.wait_until(|| signal(1).is_none_or(|signal| signal.meets(&words)))?,
            // The runtime sends these only to flush caches.
            (VENDOR, PM4_COMMANDS) => {}
            _ => stop(format!("unknown packet {words:#x?}")),
        }
        header.store(INVALID.into(), Release);
        self.read_index.store(index + 1, Release);
        if let Some(completion) = signal(7) {
            completion.complete(started_at);
        }
        Some(())
    }
}

impl Signal {
    /// Whether the condition of a barrier-value packet holds.
    fn meets(&self, packet: &[u64; 8]) -> bool {
        let value = self.value.load(Acquire) & packet[3] as i64;
        let wanted = packet[2] as i64;
        match packet[4] as u32 {
            0 => value == wanted,
            1 => value != wanted,
            2 => value < wanted,
            _ => value >= wanted,
        }
    }

    fn complete(&self, started_at: u64) {
        self.started_at.store(started_at, Relaxed);
        self.ended_at.store(clock(), Relaxed);
        // The host may destroy the signal as soon as it sees the new value.
        let event = (self.event_mailbox != 0).then_some(self.event_id);
        self.value.fetch_sub(1, SeqCst);
        if let Some(event) = event {
            events::set(event, true);
        }
    }
}

fn dispatch(packet: &DispatchPacket, id: u64) {
    let kernel = allocations().kernel(packet.kernel_descriptor).unwrap_or_else(|reason| stop(reason));
    if kernel.belongs_to_runtime() || SETTINGS.executes(&kernel.name) {
        let memory = allocations().map();
        let start = Instant::now();
        let dispatch = Dispatch { kernel: &kernel, packet, id, seed: SETTINGS.seed, memory };
        if SETTINGS.count && !kernel.belongs_to_runtime() {
            note(dispatch.run_counted(SETTINGS.target.generation, |reason| stop(reason)));
        } else {
            dispatch.run(|reason| stop(reason));
        }
        if SETTINGS.trace {
            let microseconds = start.elapsed().as_micros();
            let grid = packet.grid;
            note(format_args!("{microseconds} us for {grid:?} work-items of {}", kernel.name));
        }
    }
}
