//! The process that the emulator is a guest in.

use std::ffi::{CStr, c_void};
use std::fmt::Display;
use std::io::Write;

/// Far from the statuses that programs choose for themselves.
const STOP_STATUS: i32 = 97;

/// A line on standard error, in one write so that threads do not mix theirs.
pub fn note(message: impl Display) {
    let _ = std::io::stderr().write_all(format!("ternion-emulator: {message}\n").as_bytes());
}

/// Ends the process. Exit handlers are skipped, since the runtime's would wait for the queue that stopped.
pub fn stop(reason: impl Display) -> ! {
    note(reason);
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(STOP_STATUS) }
}

pub fn is_loaded(library: &CStr) -> bool {
    // SAFETY: the name is a C string, and RTLD_NOLOAD runs no initializer.
    !unsafe { libc::dlopen(library.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) }.is_null()
}

/// A function of a library that is already loaded, or of its dependencies. With no library, the function that one of
/// ours hides.
///
/// # Safety
/// `F` is a function pointer with the symbol's signature.
pub unsafe fn function<F: Copy>(library: Option<&CStr>, name: &CStr) -> F {
    // SAFETY: the names are C strings, and RTLD_NOLOAD runs no initializer.
    let address = unsafe {
        match library.map(|library| libc::dlopen(library.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD)) {
            Some(handle) if handle.is_null() => std::ptr::null_mut(),
            handle => libc::dlsym(handle.unwrap_or(libc::RTLD_NEXT), name.as_ptr()),
        }
    };
    if address.is_null() {
        stop(format!("{name:?} was not found in {:?}: HIP 6.3 or 7 is needed", library.unwrap_or(c"the C library")));
    }
    // SAFETY: the caller vouches for the type.
    unsafe { std::mem::transmute_copy::<*mut c_void, F>(&address) }
}
