//! macOS and the BSDs.

/// The most memory that this process has had resident.
pub fn peak_resident_bytes() -> Option<u64> {
    const UNIT_BYTES: u64 = if cfg!(target_vendor = "apple") { 1 } else { 1024 };
    let mut usage = std::mem::MaybeUninit::<libc::rusage>::uninit();
    // SAFETY: the pointer is to a whole `rusage`, which the call fills if it succeeds.
    let usage = unsafe { (libc::getrusage(libc::RUSAGE_SELF, usage.as_mut_ptr()) == 0).then(|| usage.assume_init()) }?;
    Some(usage.ru_maxrss as u64 * UNIT_BYTES)
}

/// Has the calling thread give way to others from now on, without starving. A refusal costs only their speed.
pub fn lower_priority() {
    // The BSDs have a nice value only for the whole process.
    #[cfg(target_vendor = "apple")]
    // SAFETY: it takes only numbers.
    unsafe {
        libc::pthread_set_qos_class_self_np(libc::qos_class_t::QOS_CLASS_UTILITY, 0);
    }
}
