//! Watches HIP's calls to ROCr, for what the driver is never told: exact sizes, pinning, and busy waits.

use std::ffi::{CStr, c_int, c_void};
use std::sync::LazyLock;

use super::allocations::allocations;
use crate::gpu::wave::POISON;
use crate::process::function;

const ROCR: Option<&CStr> = Some(c"libhsa-runtime64.so.1");
const SUCCESS: u32 = 0;
/// Poisoning commits pages, so it stops short of the whole of a large cache.
const MOST_POISONED_BYTES: usize = 64 << 20;

#[unsafe(no_mangle)]
unsafe extern "C" fn hsa_amd_memory_pool_allocate(pool: u64, bytes: usize, flags: u32, result: *mut *mut u32) -> u32 {
    // SAFETY: this is the real function's signature, and the caller keeps its contract. What it allocates is writable,
    // in whole pages, and not yet known to anyone else.
    unsafe {
        let real: unsafe extern "C" fn(u64, usize, u32, *mut *mut u32) -> u32 =
            function(ROCR, c"hsa_amd_memory_pool_allocate");
        let status = real(pool, bytes, flags, result);
        if status == SUCCESS && allocations().narrow(*result as u64, bytes as u64) {
            std::slice::from_raw_parts_mut(*result, bytes.min(MOST_POISONED_BYTES).div_ceil(4)).fill(POISON);
        }
        status
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hsa_amd_memory_lock_to_pool(
    address: u64,
    bytes: u64,
    agents: *mut c_void,
    agent_count: c_int,
    pool: u64,
    flags: u32,
    result: *mut u64,
) -> u32 {
    // SAFETY: this is the real function's signature, and the caller keeps its contract.
    let status = unsafe {
        let real: unsafe extern "C" fn(u64, u64, *mut c_void, c_int, u64, u32, *mut u64) -> u32 =
            function(ROCR, c"hsa_amd_memory_lock_to_pool");
        real(address, bytes, agents, agent_count, pool, flags, result)
    };
    if status == SUCCESS {
        allocations().pin(address..address + bytes);
    }
    status
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hsa_amd_memory_unlock(address: u64) -> u32 {
    allocations().unpin(address);
    // SAFETY: this is the real function's signature, and the caller keeps its contract.
    unsafe { function::<unsafe extern "C" fn(u64) -> u32>(ROCR, c"hsa_amd_memory_unlock")(address) }
}

/// Turns a busy wait into a sleep, since the core that it would spin on is one of the device's.
#[unsafe(no_mangle)]
unsafe extern "C" fn hsa_signal_wait_scacquire(
    signal: u64,
    condition: u32,
    value: i64,
    timeout: u64,
    _how: u32,
) -> i64 {
    const BLOCKED: u32 = 0;
    type Wait = unsafe extern "C" fn(u64, u32, i64, u64, u32) -> i64;
    // SAFETY: this is the real function's signature.
    static REAL: LazyLock<Wait> = LazyLock::new(|| unsafe { function(ROCR, c"hsa_signal_wait_scacquire") });
    // SAFETY: the caller keeps its contract, and the last argument is only a hint.
    unsafe { REAL(signal, condition, value, timeout, BLOCKED) }
}
