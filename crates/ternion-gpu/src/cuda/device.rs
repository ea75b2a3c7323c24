//! What is particular to CUDA's driver: primary contexts, attributes and dependent launch.

use std::path::Path;
use std::ptr::null;
use std::sync::OnceLock;
use std::time::Duration;

use ternion_gpu_common::Pool;
use ternion_plan::{BackendKind, Error, Result};

use crate::bindings::bindings;
use crate::driver::{Api, Boxes, Function, Geometry, Handle, Parameters, TensorMap, VendorDriver, call};
use crate::target::{Family, Target, Vendor};

const MULTIPROCESSOR_COUNT: i32 = 16;
const INTEGRATED: i32 = 18;
const COMPUTE_CAPABILITY_MAJOR: i32 = 75;
const COMPUTE_CAPABILITY_MINOR: i32 = 76;
const MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: i32 = 97;
const FUNCTION_MAX_DYNAMIC_SHARED_BYTES: i32 = 8;
const FUNCTION_PREFERRED_SHARED_PERCENT: i32 = 9;
const LAUNCH_COOPERATIVE: u32 = 2;
const LAUNCH_CLUSTER_DIMENSION: u32 = 4;
const LAUNCH_PROGRAMMATIC_STREAM_SERIALIZATION: u32 = 6;
const MAP_OF_BYTES: i32 = 0;
const MAP_SWIZZLE_128: i32 = 3;
const MAP_FETCHES_256: i32 = 3;

/// Dependent launches can be recorded in graphs from CUDA 12.3 on.
const OLDEST_VERSION: i32 = 12_030;
const LIBRARY: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };

#[repr(C)]
pub struct LaunchAttribute {
    id: u32,
    value: [u64; 8],
}

impl LaunchAttribute {
    /// `words` are the start of its value.
    fn new(id: u32, words: [u32; 3]) -> Self {
        let mut value = [0; 8];
        bytemuck::cast_slice_mut(&mut value)[..words.len()].copy_from_slice(&words);
        Self { id, value }
    }
}

#[repr(C)]
pub struct LaunchConfig {
    grid: [u32; 3],
    block: [u32; 3],
    shared_bytes: u32,
    stream: Handle,
    attributes: *const LaunchAttribute,
    attribute_count: u32,
}

#[repr(C, align(64))]
pub struct AlignedMap([u8; 128]);

bindings!(Cuda {
    fn cuDeviceGetAttribute(*mut i32, i32, i32);
    fn cuDevicePrimaryCtxRetain(*mut Handle, i32);
    fn cuDevicePrimaryCtxRelease_v2(i32);
    fn cuCtxSetCurrent(Handle);
    fn cuFuncSetAttribute(Handle, i32, i32);
    fn cuTensorMapEncodeTiled(
        *mut AlignedMap, i32, u32, u64, *const [u64; 2], *const u64, *const [u32; 2], *const [u32; 2], i32, i32, i32, i32
    );
    fn cuLaunchKernelEx(*const LaunchConfig, Handle, *const *const u8, *const usize);
});

pub struct Driver {
    pub api: Api,
    cuda: Cuda,
}

impl Driver {
    /// The initialized driver. [`Error::Unavailable`] means that the machine has no NVIDIA GPU to speak of.
    pub fn get() -> Result<&'static Self> {
        static DRIVER: OnceLock<Result<Driver, libloading::Error>> = OnceLock::new();
        let too_old = || Error::Device("cuda: NVIDIA's driver is too old; install 545 or later".into());
        let path = Path::new(LIBRARY);
        // SAFETY: this is the name of NVIDIA's driver library.
        let open = || unsafe { Ok(Self { api: Api::open(path, Vendor::Nvidia)?, cuda: Cuda::open(path)? }) };
        let driver = DRIVER.get_or_init(open).as_ref().map_err(|why| {
            if matches!(why, libloading::Error::DlSym { .. } | libloading::Error::GetProcAddress { .. }) {
                return too_old();
            }
            let reason = format!("{LIBRARY} cannot be loaded; install NVIDIA's driver, or use --device cpu");
            Error::Unavailable { backend: BackendKind::Cuda, reason }
        })?;
        driver.api.init()?;
        if driver.api.version()? < OLDEST_VERSION { Err(too_old()) } else { Ok(driver) }
    }
}

/// A device, with its primary context retained.
pub struct CudaDevice {
    driver: &'static Driver,
    number: i32,
    context: Handle,
}

impl CudaDevice {
    pub fn retain(driver: &'static Driver, number: i32) -> Result<Self> {
        let (Driver { api, cuda }, mut context) = (driver, 0);
        // SAFETY: the pointer is to a live handle.
        unsafe { call!(api, cuda.cuDevicePrimaryCtxRetain(&mut context, number)) }?;
        Ok(Self { driver, number, context })
    }

    /// Its compute capability, and its model.
    pub fn target(&self) -> Result<(u32, Target)> {
        let major = self.attribute(COMPUTE_CAPABILITY_MAJOR)?;
        let minor = self.attribute(COMPUTE_CAPABILITY_MINOR)?;
        let capability = (10 * major + minor) as u32;
        let target = Target {
            family: Family::Nvidia { capability },
            multiprocessors: self.attribute(MULTIPROCESSOR_COUNT)?,
            shared_bytes: self.attribute(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
        };
        Ok((capability, target))
    }

    fn attribute(&self, which: i32) -> Result<usize> {
        let (Driver { api, cuda }, mut value) = (self.driver, 0);
        // SAFETY: the pointer is to a live integer.
        unsafe { call!(api, cuda.cuDeviceGetAttribute(&mut value, which, self.number)) }.map(|()| value as usize)
    }
}

impl VendorDriver for CudaDevice {
    fn api(&self) -> &'static Api {
        &self.driver.api
    }

    fn make_current(&self) -> Result<()> {
        let Driver { api, cuda } = self.driver;
        // SAFETY: the context is retained for as long as `self` lives.
        unsafe { call!(api, cuda.cuCtxSetCurrent(self.context)) }
    }

    /// This driver ends every wait with an error after a fault.
    fn patience(&self) -> Option<(Duration, &'static str)> {
        None
    }

    fn pool(&self) -> Result<Pool> {
        Ok(if self.attribute(INTEGRATED)? == 0 { Pool::Discrete } else { Pool::Unified })
    }

    fn allow_shared(&self, function: Function, bytes: usize) -> Result<()> {
        let Driver { api, cuda } = self.driver;
        // SAFETY: the function's module is loaded.
        unsafe { call!(api, cuda.cuFuncSetAttribute(function.0, FUNCTION_MAX_DYNAMIC_SHARED_BYTES, bytes as i32)) }
    }

    fn prefer_shared(&self, function: Function) -> Result<()> {
        let Driver { api, cuda } = self.driver;
        // SAFETY: the function's module is loaded.
        unsafe { call!(api, cuda.cuFuncSetAttribute(function.0, FUNCTION_PREFERRED_SHARED_PERCENT, 100)) }
    }

    fn encode_map(&self, pointer: u64, boxes: Boxes) -> Result<TensorMap> {
        let Driver { api, cuda } = self.driver;
        let mut map = AlignedMap([0; 128]);
        let (start, pitch) = (pointer + boxes.offset, boxes.pitch as u64);
        let shape = [boxes.row_bytes, boxes.rows].map(|length| length.max(1) as u64);
        let box_shape = [boxes.box_bytes, boxes.box_rows].map(|length| length as u32);
        let swizzle = if boxes.box_bytes == 128 { MAP_SWIZZLE_128 } else { 0 };
        // SAFETY: the pointers are to live locals, with an entry for each of two axes, or for each but the first.
        unsafe {
            call!(
                api,
                cuda.cuTensorMapEncodeTiled(
                    &mut map,
                    MAP_OF_BYTES,
                    2,
                    start,
                    &shape,
                    &pitch,
                    &box_shape,
                    &[1; 2],
                    0,
                    swizzle,
                    MAP_FETCHES_256,
                    0
                )
            )
        }?;
        Ok(TensorMap(map.0))
    }

    unsafe fn launch(
        &self,
        function: Function,
        geometry: &Geometry,
        parameters: Parameters<'_>,
        stream: Handle,
    ) -> Result<()> {
        let Driver { api, cuda } = self.driver;
        let wanted = [
            (LAUNCH_PROGRAMMATIC_STREAM_SERIALIZATION, geometry.overlaps, [1, 0, 0]),
            (LAUNCH_COOPERATIVE, geometry.is_cooperative, [1, 0, 0]),
            (LAUNCH_CLUSTER_DIMENSION, geometry.is_clustered, [1, geometry.grid[1], 1]),
        ];
        let set = wanted.into_iter().filter(|&(_, is_set, _)| is_set);
        let attributes = Vec::from_iter(set.map(|(id, _, words)| LaunchAttribute::new(id, words)));
        let config = LaunchConfig {
            grid: [geometry.grid[0], geometry.grid[1], 1],
            block: [geometry.threads, 1, 1],
            shared_bytes: geometry.shared_bytes,
            stream,
            attributes: attributes.as_ptr(),
            attribute_count: attributes.len() as _,
        };
        let pointers = Vec::from_iter(parameters.starts.iter().map(|&start| parameters.bytes[start..].as_ptr()));
        // SAFETY: everything pointed to outlives the call, which copies it. The rest is the caller's promise.
        unsafe { call!(api, cuda.cuLaunchKernelEx(&config, function.0, pointers.as_ptr(), null())) }
    }
}

impl Drop for CudaDevice {
    fn drop(&mut self) {
        // SAFETY: it was retained in `retain`, and the `Context` that used it is gone.
        unsafe { (self.driver.cuda.cuDevicePrimaryCtxRelease_v2)(self.number) };
    }
}
