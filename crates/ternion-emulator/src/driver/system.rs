//! The functions of the C library and of libdrm through which ROCr reaches the driver. Other callers pass through.
//!
//! `open` and `ioctl` are variadic in C. On x86-64 their optional argument arrives like a fixed one.

use std::ffi::{CStr, CString, c_char, c_int, c_ulong, c_void};
use std::fs::File;
use std::io::{Seek, Write};
use std::os::fd::{FromRawFd, IntoRawFd};
use std::os::unix::{ffi::OsStringExt, fs::MetadataExt};
use std::sync::OnceLock;

use super::{ioctl, topology};
use crate::process::{function, stop};
use crate::settings::SETTINGS;

/// An empty file, of which every descriptor of a device node is a duplicate, with its device and inode numbers.
static DEVICE: OnceLock<(File, (u64, u64))> = OnceLock::new();

#[used]
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = configure_runtime;

extern "C" fn configure_runtime() {
    // There are no image instructions and no DMA engines. Without the fragment allocator, each allocation has its own
    // pages, so that the driver sees it come and go.
    for (name, value) in [("HSA_DISABLE_IMAGE", "1"), ("HSA_ENABLE_SDMA", "0"), ("HSA_DISABLE_FRAGMENT_ALLOCATOR", "1")]
    {
        // SAFETY: a preloaded library is initialized before the program has a second thread.
        unsafe { std::env::set_var(name, value) };
    }
}

fn memory_file(contents: &str) -> File {
    // SAFETY: the name is a C string.
    let descriptor = unsafe { libc::memfd_create(c"ternion-emulator".as_ptr(), libc::MFD_CLOEXEC) };
    if descriptor < 0 {
        stop(format!("cannot create a file in memory: {}", std::io::Error::last_os_error()));
    }
    // SAFETY: the descriptor is open, and nothing else owns it.
    let mut file = unsafe { File::from_raw_fd(descriptor) };
    file.write_all(contents.as_bytes()).and_then(|()| file.rewind()).unwrap_or_else(|error| stop(error));
    file
}

fn open_device() -> c_int {
    let (file, _) = DEVICE.get_or_init(|| {
        let file = memory_file("");
        let metadata = file.metadata().unwrap_or_else(|error| stop(error));
        (file, (metadata.dev(), metadata.ino()))
    });
    file.try_clone().map_or(-1, IntoRawFd::into_raw_fd)
}

/// Goes by the file rather than the number, which may have been closed and reused.
fn is_device(descriptor: c_int) -> bool {
    let Some((_, identity)) = DEVICE.get().filter(|_| descriptor >= 0) else { return false };
    // SAFETY: zeros are a valid `stat`, and `fstat` writes nothing else.
    unsafe {
        let mut status: libc::stat = std::mem::zeroed();
        libc::fstat(descriptor, &mut status) == 0 && (status.st_dev, status.st_ino) == *identity
    }
}

/// # Safety
/// `path` is null or a C string that outlives the result.
unsafe fn text<'a>(path: *const c_char) -> &'a str {
    // SAFETY: the caller's promise.
    if path.is_null() { "" } else { unsafe { CStr::from_ptr(path) }.to_str().unwrap_or("") }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn open(path: *const c_char, flags: c_int, mode: libc::mode_t) -> c_int {
    // SAFETY: the caller keeps the contract of `open`.
    unsafe {
        match text(path) {
            "/dev/kfd" | "/dev/dri/renderD128" => open_device(),
            _ => libc::openat(libc::AT_FDCWD, path, flags, mode),
        }
    }
}

/// Rust's standard library opens files by this name.
#[unsafe(no_mangle)]
unsafe extern "C" fn open64(path: *const c_char, flags: c_int, mode: libc::mode_t) -> c_int {
    // SAFETY: the caller keeps the contract of `open64`, which on x86-64 is that of `open`.
    unsafe { open(path, flags, mode) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn fopen(path: *const c_char, mode: *const c_char) -> *mut libc::FILE {
    // SAFETY: the caller keeps the contract of `fopen`, which is also that of `fopen64`.
    unsafe {
        let Some(name) = text(path).strip_prefix(topology::ROOT) else { return libc::fopen64(path, mode) };
        let Some(contents) = topology::file(name) else {
            *libc::__errno_location() = libc::ENOENT;
            return std::ptr::null_mut();
        };
        libc::fdopen(memory_file(&contents).into_raw_fd(), mode)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn opendir(path: *const c_char) -> *mut libc::DIR {
    // SAFETY: the caller keeps the contract of `opendir`, and this is its signature.
    unsafe {
        let real: unsafe extern "C" fn(*const c_char) -> *mut libc::DIR = function(None, c"opendir");
        if text(path).strip_prefix(topology::ROOT) != Some("/nodes") {
            return real(path);
        }
        let folder = CString::new(topology::node_folder().into_os_string().into_vec());
        real(folder.expect("a path has no zero byte").as_ptr())
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn mmap(
    address: *mut c_void,
    size: usize,
    protection: c_int,
    flags: c_int,
    descriptor: c_int,
    offset: libc::off_t,
) -> *mut c_void {
    // SAFETY: the caller keeps the contract of `mmap`. Device memory and doorbells become plain memory in its place.
    unsafe {
        if !is_device(descriptor) {
            return libc::mmap64(address, size, protection, flags, descriptor, offset);
        }
        let flags = flags & libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        libc::mmap64(address, size, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ioctl(descriptor: c_int, request: c_ulong, arguments: *mut c_void) -> c_int {
    // SAFETY: the caller passes the arguments that the request takes.
    unsafe {
        if !is_device(descriptor) {
            return libc::syscall(libc::SYS_ioctl, descriptor, request, arguments) as c_int;
        }
        let Err(error) = ioctl::handle(request as u8, arguments) else { return 0 };
        *libc::__errno_location() = error;
        -1
    }
}

#[unsafe(no_mangle)]
extern "C" fn drmOpenRender(_minor: c_int) -> c_int {
    open_device()
}

#[unsafe(no_mangle)]
extern "C" fn amdgpu_device_initialize(_: c_int, major: &mut u32, minor: &mut u32, handle: &mut usize) -> c_int {
    (*major, *minor, *handle) = (3, 57, 1);
    0
}

#[unsafe(no_mangle)]
extern "C" fn amdgpu_device_deinitialize(_handle: usize) -> c_int {
    0
}

#[unsafe(no_mangle)]
extern "C" fn amdgpu_device_get_fd(_handle: usize) -> c_int {
    static DESCRIPTOR: OnceLock<c_int> = OnceLock::new();
    *DESCRIPTOR.get_or_init(open_device)
}

#[unsafe(no_mangle)]
extern "C" fn amdgpu_get_marketing_name(_handle: usize) -> *const c_char {
    c"Emulated AMD GPU".as_ptr()
}

/// Fills a `struct amdgpu_gpu_info`, of which ROCr needs only the counter's frequency and the flag of an APU.
#[unsafe(no_mangle)]
extern "C" fn amdgpu_query_gpu_info(_handle: usize, info: &mut [u32; 104]) -> c_int {
    const FLAGS: usize = 4;
    const COUNTER_KILOHERTZ: usize = 18;
    info.fill(0);
    info[FLAGS] = SETTINGS.target.is_apu.into();
    info[COUNTER_KILOHERTZ] = 100_000;
    0
}
