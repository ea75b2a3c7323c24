//! A mock of the amdgpu kernel driver (KFD), enough for ROCr. Device addresses are host addresses.

mod allocations;
mod events;
mod hsa;
mod ioctl;
mod queue;
mod system;
mod topology;

/// The device's clock, in nanoseconds.
fn clock() -> u64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is writable.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}
