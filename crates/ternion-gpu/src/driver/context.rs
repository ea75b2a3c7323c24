//! A GPU and the one stream that all of its kernels go through.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use ternion_gpu_common::Pool;
use ternion_plan::{DeviceInfo, Error, Result};

use super::api::{self, Api, Handle, call};
use super::{Boxes, Function, TensorMap};
use crate::target::Target;

static ANY_HUNG: AtomicBool = AtomicBool::new(false);

/// Whether a GPU was given up with work unfinished. Its runtime's exit handlers may then wait for ever, or free what
/// that work still uses.
pub fn any_gpu_hung() -> bool {
    ANY_HUNG.load(Ordering::Relaxed)
}

/// The shape of a launch.
#[derive(Default)]
pub struct Geometry {
    pub grid: [u32; 2],
    pub threads: u32,
    pub shared_bytes: u32,
    /// Whether it may start while the kernel before it still runs.
    pub overlaps: bool,
    /// Whether the driver must have all of its blocks resident at once.
    pub is_cooperative: bool,
    /// Whether those along the grid's second axis form a cluster.
    pub is_clustered: bool,
}

/// A launch's arguments, laid out as its kernel declares them.
#[derive(Clone, Copy)]
pub struct Parameters<'a> {
    pub bytes: &'a [u8],
    /// Where each parameter starts. CUDA places those itself, since it aligns a tensor map within memory of its own.
    pub starts: &'a [usize],
}

/// What the two drivers do differently.
pub trait VendorDriver: Send + Sync {
    fn api(&self) -> &'static Api;

    /// Directs the calling thread's driver calls to this device.
    fn make_current(&self) -> Result<()>;

    /// For a driver that may wait for ever on a GPU that has faulted: how long to wait, and the setting for that.
    fn patience(&self) -> Option<(Duration, &'static str)>;

    /// What it allocates from.
    fn pool(&self) -> Result<Pool>;

    /// Lets a kernel of a loaded module have this much dynamic shared memory.
    fn allow_shared(&self, function: Function, bytes: usize) -> Result<()>;

    /// Asks that its multiprocessors keep the most shared memory while a kernel of a loaded module runs.
    fn prefer_shared(&self, _function: Function) -> Result<()> {
        Ok(())
    }

    /// Describes the matrix at `pointer`. Only Hopper's kernels ask.
    fn encode_map(&self, _pointer: u64, _boxes: Boxes) -> Result<TensorMap> {
        Err(Error::Invalid("this GPU has no copy engine for boxes".into()))
    }

    /// # Safety
    /// As for [`Context::launch`], and the stream is this device's, which is current.
    unsafe fn launch(
        &self,
        function: Function,
        geometry: &Geometry,
        parameters: Parameters<'_>,
        stream: Handle,
    ) -> Result<()>;
}

/// Every driver object holds on to its context.
pub struct Context {
    pub info: DeviceInfo,
    pub target: Target,
    pub pool: Pool,
    /// The driver's name and version.
    pub driver: String,
    pub(super) stream: Handle,
    pub(super) device: Box<dyn VendorDriver>,
    /// A wait ran out of time. The driver is not called again, since even freeing memory would wait for the GPU.
    hung: AtomicBool,
}

impl Context {
    pub fn new(
        device: impl VendorDriver + 'static,
        info: DeviceInfo,
        target: Target,
        driver: String,
    ) -> Result<Arc<Self>> {
        let pool = device.pool()?;
        let mut stream = 0;
        device.make_current()?;
        // SAFETY: the pointer is to a live handle.
        unsafe { call!(device.api(), create_stream(&mut stream, api::STREAM_NON_BLOCKING)) }?;
        Ok(Arc::new(Self {
            info,
            target,
            pool,
            driver,
            stream,
            device: Box::new(device),
            hung: AtomicBool::new(false),
        }))
    }

    /// The driver, with this context current on the calling thread.
    pub(super) fn bind(&self) -> Result<&'static Api> {
        match self.device.patience() {
            Some((patience, setting)) if self.hung.load(Ordering::Relaxed) => Err(Error::Device(format!(
                "{}: the GPU did not finish its work within {} s, and may have faulted; {setting} sets that limit",
                self.info.kind,
                patience.as_secs_f64()
            ))),
            Some(_) | None => self.device.make_current().map(|()| self.device.api()),
        }
    }

    pub fn encode_map(&self, pointer: u64, boxes: Boxes) -> Result<TensorMap> {
        self.bind().and_then(|_| self.device.encode_map(pointer, boxes))
    }

    /// What can still be allocated.
    pub fn free_memory(&self) -> Result<u64> {
        let api = self.bind()?;
        let mut free = 0;
        let mut total = 0;
        // SAFETY: the pointers are to live integers.
        unsafe { call!(api, free_memory(&mut free, &mut total)) }?;
        Ok(self.pool.available(free as u64, ternion_host::memory().available))
    }

    /// Waits for everything that has been queued.
    pub fn synchronize(&self) -> Result<()> {
        let api = self.bind()?;
        // SAFETY: the stream lives as long as `self`.
        self.poll(|| unsafe { (api.functions.query_stream)(self.stream) })?;
        // SAFETY: likewise.
        unsafe { call!(api, wait_for_stream(self.stream)) }
    }

    /// Comes before each blocking wait. If the device's patience is bounded, it asks until the work is done or has
    /// failed, so that the wait returns at once.
    pub(super) fn poll(&self, query: impl Fn() -> i32) -> Result<()> {
        let Some((patience, _)) = self.device.patience() else { return Ok(()) };
        let start = Instant::now();
        while query() == api::NOT_READY {
            let waited = start.elapsed();
            if waited > patience {
                self.hung.store(true, Ordering::Relaxed);
                ANY_HUNG.store(true, Ordering::Relaxed);
                return self.bind().map(drop);
            }
            // A sleep overshoots by some 60 µs, so short waits only yield. Longer ones lose at most about 3%.
            match waited < Duration::from_millis(2) {
                true => thread::yield_now(),
                false => thread::sleep((waited / 64).min(Duration::from_millis(1))),
            }
        }
        Ok(())
    }

    /// Queues a kernel.
    ///
    /// # Safety
    /// `parameters` must be laid out as the kernel declares them, and `function`'s module must still be loaded.
    pub unsafe fn launch(&self, function: Function, geometry: &Geometry, parameters: Parameters<'_>) -> Result<()> {
        self.bind()?;
        // SAFETY: the caller's promise, and the device has just been made current.
        unsafe { self.device.launch(function, geometry, parameters, self.stream) }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if let Ok(api) = self.bind() {
            // SAFETY: it was made in `new`, and every object that used it held this context, so it is gone.
            unsafe { (api.functions.destroy_stream)(self.stream) };
        }
    }
}
