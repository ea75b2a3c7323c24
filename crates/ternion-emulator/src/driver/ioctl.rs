//! The requests of `/dev/kfd`. Numbers and layouts are those of Linux's `kfd_ioctl.h`; unread tails are left out.

use std::ffi::{c_int, c_void};

use super::allocations::allocations;
use super::topology::GPU_ID;
use super::{clock, events, queue};
use crate::gpu::memory::{APERTURE_BYTES, LDS_APERTURE, SCRATCH_APERTURE};
use crate::process::stop;

const GET_VERSION: u8 = 0x01;
const CREATE_QUEUE: u8 = 0x02;
const DESTROY_QUEUE: u8 = 0x03;
const SET_MEMORY_POLICY: u8 = 0x04;
const GET_CLOCK_COUNTERS: u8 = 0x05;
const UPDATE_QUEUE: u8 = 0x07;
const CREATE_EVENT: u8 = 0x08;
const DESTROY_EVENT: u8 = 0x09;
const SET_EVENT: u8 = 0x0a;
const RESET_EVENT: u8 = 0x0b;
const WAIT_EVENTS: u8 = 0x0c;
const SET_SCRATCH_BACKING: u8 = 0x11;
const SET_TRAP_HANDLER: u8 = 0x13;
const GET_APERTURES: u8 = 0x14;
const ACQUIRE_VM: u8 = 0x15;
const ALLOCATE: u8 = 0x16;
const FREE: u8 = 0x17;
const MAP: u8 = 0x18;
const UNMAP: u8 = 0x19;
const SET_CU_MASK: u8 = 0x1a;
const SVM: u8 = 0x20;
const SET_XNACK_MODE: u8 = 0x21;
const AVAILABLE_MEMORY: u8 = 0x23;
const RUNTIME_ENABLE: u8 = 0x25;

#[repr(C)]
struct CreateQueue {
    ring: u64,
    write_index: u64,
    read_index: u64,
    doorbell_offset: u64,
    ring_bytes: u32,
    gpu_id: u32,
    kind: u32,
    percentage: u32,
    priority: u32,
    id: u32,
}

#[repr(C)]
struct CreateEvent {
    page_offset: u64,
    trigger_data: u32,
    kind: u32,
    auto_reset: u32,
    node: u32,
    id: u32,
    slot: u32,
}

#[repr(C)]
struct WaitEvents {
    events: *const EventData,
    count: u32,
    for_all: u32,
    milliseconds: u32,
    timed_out: u32,
}

#[repr(C)]
struct EventData {
    exception: [u64; 5],
    id: u32,
}

#[repr(C)]
struct GetApertures {
    /// The first and last address of LDS, of scratch and of global memory, then the GPU's id.
    apertures: *mut [u64; 7],
    count: u32,
}

#[repr(C)]
struct Allocate {
    address: u64,
    bytes: u64,
    handle: u64,
    mmap_offset: u64,
    gpu_id: u32,
    flags: u32,
}

#[repr(C)]
struct Map {
    handle: u64,
    devices: u64,
    count: u32,
    done: u32,
}

/// Carries out a request, or returns its `errno`.
///
/// # Safety
/// `arguments` points to the request's structure, and the pointers in that are valid, as the real driver requires.
pub unsafe fn handle(request: u8, arguments: *mut c_void) -> Result<(), c_int> {
    // SAFETY: each arm casts to its request's structure, or to the first fields of it.
    unsafe {
        match request {
            GET_VERSION => *arguments.cast() = [1u32, 11],
            GET_CLOCK_COUNTERS => *arguments.cast() = [clock(), clock(), clock(), 1_000_000_000],
            GET_APERTURES => get_apertures(&mut *arguments.cast()),
            SET_XNACK_MODE => *arguments.cast() = 0i32,
            AVAILABLE_MEMORY => *arguments.cast::<u64>() = allocations().available_bytes(),
            ALLOCATE => allocate(&mut *arguments.cast())?,
            FREE => allocations().remove(*arguments.cast()),
            MAP | UNMAP => (*arguments.cast::<Map>()).done = (*arguments.cast::<Map>()).count,
            CREATE_QUEUE => create_queue(&mut *arguments.cast())?,
            DESTROY_QUEUE => queue::destroy(*arguments.cast()),
            CREATE_EVENT => create_event(&mut *arguments.cast())?,
            DESTROY_EVENT => events::destroy(*arguments.cast()),
            SET_EVENT => events::set(*arguments.cast(), true),
            RESET_EVENT => events::set(*arguments.cast(), false),
            WAIT_EVENTS => wait_events(&mut *arguments.cast()),
            // These configure hardware that has no counterpart here.
            SET_MEMORY_POLICY | UPDATE_QUEUE | SET_SCRATCH_BACKING | SET_TRAP_HANDLER | ACQUIRE_VM | SET_CU_MASK
            | SVM | RUNTIME_ENABLE => {}
            _ => stop(format!("unknown driver request {request:#04x}")),
        }
    }
    Ok(())
}

unsafe fn get_apertures(request: &mut GetApertures) {
    request.count = 1;
    // SAFETY: the runtime passes null, or room for every node.
    if let Some(apertures) = unsafe { request.apertures.as_mut() } {
        let lds = LDS_APERTURE;
        let scratch = SCRATCH_APERTURE;
        let last = APERTURE_BYTES - 1;
        *apertures = [lds, lds + last, scratch, scratch + last, 0x10000, (1 << 47) - 1, GPU_ID.into()];
    }
}

unsafe fn allocate(request: &mut Allocate) -> Result<(), c_int> {
    const DEVICE_MEMORY: u32 = 1 << 0;
    const USER_MEMORY: u32 = 1 << 2;
    let on_device = request.flags & DEVICE_MEMORY != 0;
    let mut allocations = allocations();
    if on_device && request.bytes > allocations.available_bytes() {
        return Err(libc::ENOMEM);
    }
    if request.flags & USER_MEMORY == 0 {
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: the runtime has reserved these addresses, as inaccessible pages, for this allocation.
        if unsafe { libc::mprotect(request.address as *mut c_void, request.bytes as usize, access) } != 0 {
            return Err(libc::ENOMEM);
        }
        request.mmap_offset = 4096;
    }
    allocations.insert(request.address, request.bytes, on_device);
    request.handle = request.address;
    Ok(())
}

unsafe fn create_queue(request: &mut CreateQueue) -> Result<(), c_int> {
    const COMPUTE_AQL: u32 = 2;
    if request.kind != COMPUTE_AQL {
        return Err(libc::EINVAL);
    }
    // SAFETY: the runtime keeps the ring and its indices until it has destroyed the queue.
    request.id = unsafe { queue::create(request.ring, request.ring_bytes, request.read_index, request.write_index) };
    request.doorbell_offset = u64::from(request.id) * 8;
    Ok(())
}

fn create_event(request: &mut CreateEvent) -> Result<(), c_int> {
    let id = events::create(request.auto_reset != 0).ok_or(libc::ENOSPC)?;
    (request.id, request.trigger_data, request.slot, request.page_offset) = (id, id, id, 4096);
    Ok(())
}

unsafe fn wait_events(request: &mut WaitEvents) {
    // SAFETY: the runtime passes `count` events.
    let ids: Vec<u32> = (0..request.count as usize).map(|index| unsafe { (*request.events.add(index)).id }).collect();
    request.timed_out = u32::from(!events::wait(&ids, request.for_all != 0, request.milliseconds));
}
