//! A GPU and the one stream that all work on it goes through.

use std::ffi::CStr;
use std::ptr::null_mut;
use std::sync::Arc;

use ternion_plan::{BackendKind, DeviceInfo, Error, Result};

use super::api::{self, Api, Handle, LaunchAttribute, LaunchConfig, call};
use super::{Function, Nvrtc};
use crate::target::Target;

/// The NVIDIA GPUs, if kernels can be compiled for them.
pub fn devices() -> Result<Vec<DeviceInfo>> {
    let api = Api::get()?;
    Nvrtc::find(api.version()?)?;
    (0..count(api)?).map(|ordinal| Ok(describe(api, ordinal)?.1)).collect()
}

fn count(api: &Api) -> Result<usize> {
    let mut count = 0;
    // SAFETY: the pointer is to a live integer.
    unsafe { call!(api, cuDeviceGetCount(&mut count)) }.map(|()| count as usize)
}

fn describe(api: &Api, ordinal: usize) -> Result<(i32, DeviceInfo)> {
    let (mut device, mut name, mut memory) = (0, [0u8; 256], 0);
    // SAFETY: the pointers are to live locals, and `name` has the length given.
    unsafe {
        call!(api, cuDeviceGet(&mut device, ordinal as i32))?;
        call!(api, cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32, device))?;
        call!(api, cuDeviceTotalMem_v2(&mut memory, device))?;
    }
    let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned();
    Ok((device, DeviceInfo { kind: BackendKind::Cuda, ordinal, name, memory_bytes: memory as u64 }))
}

/// The shape of a launch.
pub struct Geometry {
    pub grid: [u32; 2],
    pub threads: u32,
    pub shared_bytes: u32,
    /// Whether it may start while the kernel before it still runs.
    pub overlaps: bool,
}

/// Every driver object holds on to its context.
pub struct Context {
    pub info: DeviceInfo,
    pub target: Target,
    pub(super) stream: Handle,
    api: &'static Api,
    device: i32,
    handle: Handle,
}

impl Context {
    pub fn open(ordinal: usize) -> Result<(Arc<Self>, Nvrtc)> {
        let api = Api::get()?;
        let count = count(api)?;
        if ordinal >= count {
            let reason =
                format!("there is no cuda:{ordinal}; the driver sees {count}, and `ternion devices` lists them");
            return Err(Error::Unavailable { backend: BackendKind::Cuda, reason });
        }
        let nvrtc = Nvrtc::find(api.version()?)?;
        let (device, info) = describe(api, ordinal)?;
        let attribute = |which| {
            let mut value = 0;
            // SAFETY: the pointer is to a live integer.
            unsafe { call!(api, cuDeviceGetAttribute(&mut value, which, device)) }.map(|()| value as usize)
        };
        let target = Target {
            capability: (10 * attribute(api::COMPUTE_CAPABILITY_MAJOR)? + attribute(api::COMPUTE_CAPABILITY_MINOR)?)
                as u32,
            multiprocessors: attribute(api::MULTIPROCESSOR_COUNT)?,
            shared_bytes: attribute(api::MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
        };
        let mut handle = 0;
        // SAFETY: the pointer is to a live handle.
        unsafe { call!(api, cuDevicePrimaryCtxRetain(&mut handle, device)) }?;
        let mut context = Self { info, target, stream: 0, api, device, handle };
        context.bind()?;
        // SAFETY: the pointer is to a live handle.
        unsafe { call!(api, cuStreamCreate(&mut context.stream, api::STREAM_NON_BLOCKING)) }?;
        Ok((Arc::new(context), nvrtc))
    }

    /// The driver, with this context current on the calling thread.
    pub(super) fn bind(&self) -> Result<&'static Api> {
        // SAFETY: the context is retained for as long as `self` lives.
        unsafe { call!(self.api, cuCtxSetCurrent(self.handle)) }.map(|()| self.api)
    }

    pub fn free_memory(&self) -> Result<u64> {
        let (api, mut free, mut total) = (self.bind()?, 0, 0);
        // SAFETY: the pointers are to live integers.
        unsafe { call!(api, cuMemGetInfo_v2(&mut free, &mut total)) }.map(|()| free as u64)
    }

    /// Waits for everything that has been queued.
    pub fn synchronize(&self) -> Result<()> {
        let api = self.bind()?;
        // SAFETY: the stream lives as long as `self`.
        unsafe { call!(api, cuStreamSynchronize(self.stream)) }
    }

    /// Queues a kernel.
    ///
    /// # Safety
    /// `parameters` must be laid out as the kernel declares them, and `function`'s module must still be loaded.
    pub unsafe fn launch(&self, function: Function, geometry: &Geometry, parameters: &[u8]) -> Result<()> {
        let api = self.bind()?;
        let overlap =
            LaunchAttribute { id: api::LAUNCH_PROGRAMMATIC_STREAM_SERIALIZATION, value: [1, 0, 0, 0, 0, 0, 0, 0] };
        let config = LaunchConfig {
            grid: [geometry.grid[0], geometry.grid[1], 1],
            block: [geometry.threads, 1, 1],
            shared_bytes: geometry.shared_bytes,
            stream: self.stream,
            attributes: &overlap,
            attribute_count: geometry.overlaps.into(),
        };
        let size = parameters.len();
        let (buffer, size) = (parameters.as_ptr().expose_provenance(), (&raw const size).expose_provenance());
        let extra = [api::PARAMETER_BUFFER_POINTER, buffer, api::PARAMETER_BUFFER_SIZE, size, api::PARAMETER_END];
        // SAFETY: everything pointed to outlives the call, which copies it. The rest is the caller's promise.
        unsafe { call!(api, cuLaunchKernelEx(&config, function.0, null_mut(), extra.as_ptr())) }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: both were made in `open`, and every object that used them held this context, so it is gone.
        unsafe {
            if self.stream != 0 && self.bind().is_ok() {
                (self.api.cuStreamDestroy_v2)(self.stream);
            }
            (self.api.cuDevicePrimaryCtxRelease_v2)(self.device);
        }
    }
}
