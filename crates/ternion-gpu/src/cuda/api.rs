//! The part of the CUDA driver API that Ternion uses.

use std::ffi::{CStr, c_char, c_void};
use std::path::Path;
use std::sync::OnceLock;

use ternion_plan::{BackendKind, Error, Result};

use super::bindings;

/// A context, stream, event, module, function or graph. The driver lets any thread use one.
pub type Handle = usize;

pub const MULTIPROCESSOR_COUNT: i32 = 16;
pub const COMPUTE_CAPABILITY_MAJOR: i32 = 75;
pub const COMPUTE_CAPABILITY_MINOR: i32 = 76;
pub const MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: i32 = 97;
pub const FUNCTION_MAX_DYNAMIC_SHARED_BYTES: i32 = 8;
pub const STREAM_NON_BLOCKING: u32 = 1;
pub const EVENT_DISABLE_TIMING: u32 = 2;
pub const CAPTURE_THREAD_LOCAL: i32 = 1;
pub const LAUNCH_PROGRAMMATIC_STREAM_SERIALIZATION: u32 = 6;
pub const PARAMETER_END: usize = 0;
pub const PARAMETER_BUFFER_POINTER: usize = 1;
pub const PARAMETER_BUFFER_SIZE: usize = 2;

const ERROR_OUT_OF_MEMORY: i32 = 2;
const ERROR_STUB_LIBRARY: i32 = 34;
const ERROR_NO_DEVICE: i32 = 100;
/// Dependent launches can be recorded in graphs from CUDA 12.3 on.
const OLDEST_VERSION: i32 = 12_030;
const LIBRARY: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };

#[repr(C)]
pub struct LaunchAttribute {
    pub id: u32,
    pub value: [u64; 8],
}

#[repr(C)]
pub struct LaunchConfig {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub shared_bytes: u32,
    pub stream: Handle,
    pub attributes: *const LaunchAttribute,
    pub attribute_count: u32,
}

bindings!(Api {
    fn cuInit(u32);
    fn cuDriverGetVersion(*mut i32);
    fn cuGetErrorString(i32, *mut *const c_char);
    fn cuDeviceGetCount(*mut i32);
    fn cuDeviceGet(*mut i32, i32);
    fn cuDeviceGetName(*mut c_char, i32, i32);
    fn cuDeviceTotalMem_v2(*mut usize, i32);
    fn cuDeviceGetAttribute(*mut i32, i32, i32);
    fn cuDevicePrimaryCtxRetain(*mut Handle, i32);
    fn cuDevicePrimaryCtxRelease_v2(i32);
    fn cuCtxSetCurrent(Handle);
    fn cuMemGetInfo_v2(*mut usize, *mut usize);
    fn cuMemAlloc_v2(*mut u64, usize);
    fn cuMemFree_v2(u64);
    fn cuMemAllocHost_v2(*mut usize, usize);
    fn cuMemFreeHost(usize);
    fn cuMemcpyHtoDAsync_v2(u64, *const c_void, usize, Handle);
    fn cuMemcpyDtoHAsync_v2(*mut c_void, u64, usize, Handle);
    fn cuStreamCreate(*mut Handle, u32);
    fn cuStreamDestroy_v2(Handle);
    fn cuStreamSynchronize(Handle);
    fn cuStreamBeginCapture_v2(Handle, i32);
    fn cuStreamEndCapture(Handle, *mut Handle);
    fn cuEventCreate(*mut Handle, u32);
    fn cuEventDestroy_v2(Handle);
    fn cuEventRecord(Handle, Handle);
    fn cuEventSynchronize(Handle);
    fn cuEventElapsedTime(*mut f32, Handle, Handle);
    fn cuModuleLoadData(*mut Handle, *const c_void);
    fn cuModuleUnload(Handle);
    fn cuModuleGetFunction(*mut Handle, Handle, *const c_char);
    fn cuFuncSetAttribute(Handle, i32, i32);
    fn cuLaunchKernelEx(*const LaunchConfig, Handle, *mut *mut c_void, *const usize);
    fn cuGraphInstantiateWithFlags(*mut Handle, Handle, u64);
    fn cuGraphLaunch(Handle, Handle);
    fn cuGraphDestroy(Handle);
    fn cuGraphExecDestroy(Handle);
});

/// Calls a driver function and checks its status. The caller supplies the `unsafe`.
macro_rules! call {
    ($api:expr, $function:ident($($argument:expr),*)) => {
        $api.check(stringify!($function), ($api.$function)($($argument),*))
    };
}
pub(super) use call;

impl Api {
    /// The initialized driver. [`Error::Unavailable`] means that the machine has no NVIDIA GPU to speak of.
    pub fn get() -> Result<&'static Self> {
        static API: OnceLock<Result<Api, libloading::Error>> = OnceLock::new();
        let unavailable = |reason: String| Error::Unavailable { backend: BackendKind::Cuda, reason };
        // SAFETY: this is the name of NVIDIA's driver library.
        let api = API.get_or_init(|| unsafe { Self::open(Path::new(LIBRARY)) }).as_ref().map_err(|why| {
            if matches!(why, libloading::Error::DlSym { .. } | libloading::Error::GetProcAddress { .. }) {
                return too_old();
            }
            unavailable(format!("{LIBRARY} cannot be loaded; install NVIDIA's driver, or use --device cpu"))
        })?;
        // SAFETY: it takes no pointer, and may be called again and again.
        match unsafe { (api.cuInit)(0) } {
            ERROR_NO_DEVICE | ERROR_STUB_LIBRARY => return Err(unavailable("the driver sees no NVIDIA GPU".into())),
            status => api.check("cuInit", status)?,
        }
        if api.version()? < OLDEST_VERSION { Err(too_old()) } else { Ok(api) }
    }

    /// Such as 12030 for 12.3.
    pub fn version(&self) -> Result<i32> {
        let mut version = 0;
        // SAFETY: the pointer is to a live integer.
        unsafe { call!(self, cuDriverGetVersion(&mut version)) }.map(|()| version)
    }

    pub fn check(&self, function: &str, status: i32) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        let mut text = std::ptr::null();
        // SAFETY: on success the driver points `text` at a static C string.
        let text = unsafe {
            if (self.cuGetErrorString)(status, &mut text) == 0 { CStr::from_ptr(text) } else { c"unknown error" }
        };
        let message = format!("cuda: {function} failed: {} ({status})", text.to_string_lossy());
        Err(if status == ERROR_OUT_OF_MEMORY { Error::OutOfMemory(message) } else { Error::Device(message) })
    }
}

fn too_old() -> Error {
    Error::Device("cuda: NVIDIA's driver is too old; install 545 or later".into())
}
