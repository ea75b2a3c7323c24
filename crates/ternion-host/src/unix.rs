//! macOS and the BSDs.

pub fn physical_cores() -> Option<usize> {
    sysinfo::System::physical_core_count()
}

/// The most memory that this process has had resident.
pub fn peak_resident_bytes() -> Option<u64> {
    const UNIT_BYTES: u64 = if cfg!(target_vendor = "apple") { 1 } else { 1024 };
    let mut usage = std::mem::MaybeUninit::<libc::rusage>::uninit();
    // SAFETY: the pointer is to a whole `rusage`, which the call fills if it succeeds.
    let usage = unsafe { (libc::getrusage(libc::RUSAGE_SELF, usage.as_mut_ptr()) == 0).then(|| usage.assume_init()) }?;
    Some(usage.ru_maxrss as u64 * UNIT_BYTES)
}
