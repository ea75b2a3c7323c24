//! The functions that differ between the two drivers only in name. Their flags and statuses agree too.

use std::ffi::{CStr, c_char, c_void};
use std::path::Path;

use ternion_plan::{DeviceInfo, Error, Result};

use crate::bindings::bindings;
use crate::target::Vendor;

/// A context, stream, event, module, function or graph. The drivers let any thread use one.
pub type Handle = usize;

pub const STREAM_NON_BLOCKING: u32 = 1;
pub const EVENT_DISABLE_TIMING: u32 = 2;
pub const CAPTURE_THREAD_LOCAL: i32 = 1;
pub const NOT_READY: i32 = 600;

const ERROR_OUT_OF_MEMORY: i32 = 2;
const ERROR_STUB_LIBRARY: i32 = 34;
const ERROR_NO_DEVICE: i32 = 100;

bindings!(Functions for vendor {
    fn init(u32) as "cuInit" | "hipInit";
    fn version(*mut i32) as "cuDriverGetVersion" | "hipRuntimeGetVersion";
    fn error_text(i32, *mut *const c_char) as "cuGetErrorString" | "hipDrvGetErrorString";
    fn count_devices(*mut i32) as "cuDeviceGetCount" | "hipGetDeviceCount";
    fn get_device(*mut i32, i32) as "cuDeviceGet" | "hipDeviceGet";
    fn device_name(*mut c_char, i32, i32) as "cuDeviceGetName" | "hipDeviceGetName";
    fn total_memory(*mut usize, i32) as "cuDeviceTotalMem_v2" | "hipDeviceTotalMem";
    fn free_memory(*mut usize, *mut usize) as "cuMemGetInfo_v2" | "hipMemGetInfo";
    fn allocate(*mut u64, usize) as "cuMemAlloc_v2" | "hipMalloc";
    fn free(u64) as "cuMemFree_v2" | "hipFree";
    fn allocate_pinned(*mut usize, usize, u32) as "cuMemHostAlloc" | "hipHostMalloc";
    fn free_pinned(usize) as "cuMemFreeHost" | "hipHostFree";
    fn pin(usize, usize, u32) as "cuMemHostRegister_v2" | "hipHostRegister";
    fn unpin(usize) as "cuMemHostUnregister" | "hipHostUnregister";
    fn upload(u64, *const c_void, usize, Handle) as "cuMemcpyHtoDAsync_v2" | "hipMemcpyHtoDAsync";
    fn download(*mut c_void, u64, usize, Handle) as "cuMemcpyDtoHAsync_v2" | "hipMemcpyDtoHAsync";
    fn create_stream(*mut Handle, u32) as "cuStreamCreate" | "hipStreamCreateWithFlags";
    fn destroy_stream(Handle) as "cuStreamDestroy_v2" | "hipStreamDestroy";
    fn query_stream(Handle) as "cuStreamQuery" | "hipStreamQuery";
    fn wait_for_stream(Handle) as "cuStreamSynchronize" | "hipStreamSynchronize";
    fn hold_stream(Handle, Handle, u32) as "cuStreamWaitEvent" | "hipStreamWaitEvent";
    fn begin_capture(Handle, i32) as "cuStreamBeginCapture_v2" | "hipStreamBeginCapture";
    fn end_capture(Handle, *mut Handle) as "cuStreamEndCapture" | "hipStreamEndCapture";
    fn create_event(*mut Handle, u32) as "cuEventCreate" | "hipEventCreateWithFlags";
    fn destroy_event(Handle) as "cuEventDestroy_v2" | "hipEventDestroy";
    fn record_event(Handle, Handle) as "cuEventRecord" | "hipEventRecord";
    fn query_event(Handle) as "cuEventQuery" | "hipEventQuery";
    fn wait_for_event(Handle) as "cuEventSynchronize" | "hipEventSynchronize";
    fn elapsed_time(*mut f32, Handle, Handle) as "cuEventElapsedTime" | "hipEventElapsedTime";
    fn load_module(*mut Handle, *const c_void) as "cuModuleLoadData" | "hipModuleLoadData";
    fn unload_module(Handle) as "cuModuleUnload" | "hipModuleUnload";
    fn get_function(*mut Handle, Handle, *const c_char) as "cuModuleGetFunction" | "hipModuleGetFunction";
    fn instantiate_graph(*mut Handle, Handle, u64) as "cuGraphInstantiateWithFlags" | "hipGraphInstantiateWithFlags";
    fn launch_graph(Handle, Handle) as "cuGraphLaunch" | "hipGraphLaunch";
    fn destroy_graph(Handle) as "cuGraphDestroy" | "hipGraphDestroy";
    fn destroy_runnable_graph(Handle) as "cuGraphExecDestroy" | "hipGraphExecDestroy";
});

/// Calls a driver function and checks its status. A vendor's own functions are named as `table.function`. The caller
/// supplies the `unsafe`.
macro_rules! call {
    ($api:expr, $function:ident($($argument:expr),*)) => {
        $api.check(stringify!($function), ($api.functions.$function)($($argument),*))
    };
    ($api:expr, $table:ident.$function:ident($($argument:expr),*)) => {
        $api.check(stringify!($function), ($table.$function)($($argument),*))
    };
}
pub(crate) use call;

/// A loaded driver.
pub struct Api {
    pub functions: Functions,
    pub vendor: Vendor,
}

impl Api {
    /// # Safety
    /// `path` must be the vendor's driver library.
    pub unsafe fn open(path: &Path, vendor: Vendor) -> Result<Self, libloading::Error> {
        // SAFETY: the caller's promise.
        Ok(Self { functions: unsafe { Functions::open(path, vendor) }?, vendor })
    }

    /// [`Error::Unavailable`] means that the machine has no GPU of this vendor's to speak of.
    pub fn init(&self) -> Result<()> {
        // SAFETY: it takes no pointer, and may be called again and again.
        match unsafe { (self.functions.init)(0) } {
            ERROR_NO_DEVICE | ERROR_STUB_LIBRARY => {
                Err(self.unavailable(self.vendor.pick("the driver sees no NVIDIA GPU", "HIP sees no AMD GPU").into()))
            }
            status => self.check("init", status),
        }
    }

    /// In the vendor's own encoding.
    pub fn version(&self) -> Result<i32> {
        let mut version = 0;
        // SAFETY: the pointer is to a live integer.
        unsafe { call!(self, version(&mut version)) }.map(|()| version)
    }

    pub fn devices(&self) -> Result<Vec<DeviceInfo>> {
        (0..self.count()?).map(|ordinal| Ok(self.describe(ordinal)?.1)).collect()
    }

    /// The driver's number for a device, and what users see of it.
    pub fn describe(&self, ordinal: usize) -> Result<(i32, DeviceInfo)> {
        let kind = self.vendor.kind();
        let count = self.count()?;
        if ordinal >= count {
            return Err(self.unavailable(format!(
                "there is no {kind}:{ordinal}; the driver sees {count}, and `ternion devices` lists them"
            )));
        }
        let (mut device, mut name, mut memory) = (0, [0u8; 256], 0);
        // SAFETY: the pointers are to live locals, and `name` has the length given.
        unsafe {
            call!(self, get_device(&mut device, ordinal as i32))?;
            call!(self, device_name(name.as_mut_ptr().cast(), name.len() as i32, device))?;
            call!(self, total_memory(&mut memory, device))?;
        }
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned();
        Ok((device, DeviceInfo { kind, ordinal, name, memory_bytes: memory as u64 }))
    }

    pub fn check(&self, function: &str, status: i32) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        let mut text = std::ptr::null();
        // SAFETY: on success the driver points `text` at a static C string.
        let text = unsafe {
            if (self.functions.error_text)(status, &mut text) == 0 { CStr::from_ptr(text) } else { c"unknown error" }
        };
        let message = format!("{}: {function} failed: {} ({status})", self.vendor.kind(), text.to_string_lossy());
        Err(if status == ERROR_OUT_OF_MEMORY { Error::OutOfMemory(message) } else { Error::Device(message) })
    }

    fn count(&self) -> Result<usize> {
        let mut count = 0;
        // SAFETY: the pointer is to a live integer.
        unsafe { call!(self, count_devices(&mut count)) }.map(|()| count as usize)
    }

    fn unavailable(&self, reason: String) -> Error {
        Error::Unavailable { backend: self.vendor.kind(), reason }
    }
}
