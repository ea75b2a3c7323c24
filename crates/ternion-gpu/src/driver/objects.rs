//! The driver's objects, each freed when it is dropped.

use std::ffi::CString;
use std::sync::Arc;
use std::time::Duration;

use ternion_plan::{Error, Result};

use super::api::{self, Api, Functions, Handle, call};
use super::{Context, Copier};

/// A handle, and the function that frees it.
pub(super) struct Owned<T: Copy> {
    pub context: Arc<Context>,
    pub handle: T,
    free: unsafe extern "C" fn(T) -> i32,
}

impl<T: Copy + Default> Owned<T> {
    pub fn new(
        context: &Arc<Context>,
        free: fn(&Functions) -> unsafe extern "C" fn(T) -> i32,
        create: impl FnOnce(&Api, &mut T) -> Result<()>,
    ) -> Result<Self> {
        let api = context.bind()?;
        let mut handle = T::default();
        create(api, &mut handle)?;
        Ok(Self { context: context.clone(), handle, free: free(&api.functions) })
    }
}

impl<T: Copy> Drop for Owned<T> {
    fn drop(&mut self) {
        // Queued work may still use the object. If the wait fails, that work may never end, so the object is left.
        if self.context.synchronize().is_ok() {
            // SAFETY: `free` goes with the call that made the handle, and this is its only owner.
            unsafe { (self.free)(self.handle) };
        }
    }
}

pub struct DeviceMemory {
    pointer: Owned<u64>,
    pub bytes: u64,
}

impl DeviceMemory {
    pub fn new(context: &Arc<Context>, bytes: u64) -> Result<Self> {
        // SAFETY: the pointer is to a live handle.
        let create = |api: &Api, pointer: &mut u64| unsafe { call!(api, allocate(pointer, bytes.max(1) as usize)) };
        Ok(Self { pointer: Owned::new(context, |api| api.free, create)?, bytes })
    }

    /// The device pointer to `length` bytes at `offset`, if they lie within the allocation.
    pub fn pointer(&self, offset: u64, length: u64) -> Result<u64> {
        match offset.checked_add(length) {
            Some(end) if end <= self.bytes => Ok(self.pointer.handle + offset),
            Some(_) | None => {
                Err(Error::Invalid(format!("{length} bytes at {offset} lie outside a buffer of {}", self.bytes)))
            }
        }
    }
}

/// Host memory that the GPU copies to and from on its own. Its contents are reached only once that is done.
pub struct PinnedMemory {
    pointer: Owned<usize>,
    copied: Event,
    pub bytes: usize,
}

impl PinnedMemory {
    pub fn new(context: &Arc<Context>, bytes: usize) -> Result<Self> {
        // SAFETY: the pointer is to a live handle.
        let create = |api: &Api, pointer: &mut usize| unsafe { call!(api, allocate_pinned(pointer, bytes.max(1), 0)) };
        let memory = Self {
            pointer: Owned::new(context, |api| api.free_pinned, create)?,
            copied: Event::new(context, false)?,
            bytes,
        };
        // SAFETY: the allocation has this many bytes, and nothing else refers to it yet.
        unsafe { memory.start().write_bytes(0, bytes) };
        Ok(memory)
    }

    /// Waits for the last copy.
    pub fn contents(&mut self) -> Result<&mut [u8]> {
        self.copied.wait()?;
        // SAFETY: the bytes are initialized, the GPU is done with them, and the borrow bars another copy.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.start(), self.bytes) })
    }

    /// Queues a copy of the first `length` bytes to the device.
    pub fn upload(&mut self, to: &DeviceMemory, offset: u64, length: usize, copier: Option<&Copier>) -> Result<()> {
        assert!(length <= self.bytes);
        let context = &self.pointer.context;
        let to = to.pointer(offset, length as u64)?;
        let api = context.bind()?;
        // SAFETY: both ranges were checked, and both allocations wait for the stream before they are freed.
        unsafe {
            match copier.filter(|copier| copier.suits(to, length)) {
                Some(copier) => copier.copy(context, to, self.pointer.handle as u64, length),
                None => call!(api, upload(to, self.start().cast(), length, context.stream)),
            }
        }?;
        self.copied.record()
    }

    /// Queues a copy from the device to the first `length` bytes.
    pub fn download(&mut self, from: &DeviceMemory, offset: u64, length: usize, copier: Option<&Copier>) -> Result<()> {
        assert!(length <= self.bytes);
        let context = &self.pointer.context;
        let from = from.pointer(offset, length as u64)?;
        let api = context.bind()?;
        // SAFETY: as in `upload`.
        unsafe {
            match copier.filter(|copier| copier.suits(from, length)) {
                Some(copier) => copier.copy(context, self.pointer.handle as u64, from, length),
                None => call!(api, download(self.start().cast(), from, length, context.stream)),
            }
        }?;
        self.copied.record()
    }

    fn start(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.pointer.handle)
    }
}

/// A point in the stream.
pub struct Event(pub(super) Owned<Handle>);

impl Event {
    pub fn new(context: &Arc<Context>, timed: bool) -> Result<Self> {
        let flags = if timed { 0 } else { api::EVENT_DISABLE_TIMING };
        // SAFETY: the pointer is to a live handle.
        let create = |api: &Api, event: &mut Handle| unsafe { call!(api, create_event(event, flags)) };
        Owned::new(context, |api| api.destroy_event, create).map(Self)
    }

    pub fn record(&self) -> Result<()> {
        let api = self.0.context.bind()?;
        // SAFETY: the event and the stream are live.
        unsafe { call!(api, record_event(self.0.handle, self.0.context.stream)) }
    }

    /// Returns at once if it was never recorded.
    pub fn wait(&self) -> Result<()> {
        let api = self.0.context.bind()?;
        // SAFETY: the event is live.
        self.0.context.poll(|| unsafe { (api.functions.query_event)(self.0.handle) })?;
        // SAFETY: likewise.
        unsafe { call!(api, wait_for_event(self.0.handle)) }
    }

    /// Waits for this event, and gives the device's time from an earlier one. Both are timed.
    pub fn since(&self, earlier: &Self) -> Result<Duration> {
        self.wait()?;
        let api = self.0.context.bind()?;
        let mut milliseconds = 0.0;
        // SAFETY: the events and the float are live.
        unsafe { call!(api, elapsed_time(&mut milliseconds, earlier.0.handle, self.0.handle)) }?;
        Ok(Duration::from_secs_f32(milliseconds.max(0.0) / 1e3))
    }
}

/// Loaded machine code.
pub struct Module(Owned<Handle>);

/// A kernel, valid while its module is loaded.
#[derive(Clone, Copy)]
pub struct Function(pub Handle);

impl Module {
    /// # Safety
    /// `binary` must be whole, as the compiler gave it: the driver is not told its length.
    pub unsafe fn load(context: &Arc<Context>, binary: &[u8]) -> Result<Self> {
        // SAFETY: the handle is live, and the caller vouches for the image.
        let create =
            |api: &Api, module: &mut Handle| unsafe { call!(api, load_module(module, binary.as_ptr().cast())) };
        Owned::new(context, |api| api.unload_module, create).map(Self)
    }

    /// The kernel `entry`, allowed `shared_bytes` of dynamic shared memory. See `Launch::leaves_room`.
    pub fn function(&self, entry: &str, shared_bytes: usize, leaves_room: bool) -> Result<Function> {
        let api = self.0.context.bind()?;
        let entry = CString::new(entry).expect("names have no NUL");
        let mut function = 0;
        // SAFETY: the module, the name and the handle are live.
        unsafe { call!(api, get_function(&mut function, self.0.handle, entry.as_ptr())) }?;
        if shared_bytes > 0 {
            self.0.context.device.allow_shared(Function(function), shared_bytes)?;
        }
        if leaves_room {
            self.0.context.device.prefer_shared(Function(function))?;
        }
        Ok(Function(function))
    }
}

/// Recorded launches.
pub struct Graph(Owned<Handle>);

impl Graph {
    /// Records what `launch` queues, without running it.
    pub fn record(context: &Arc<Context>, launch: impl FnOnce() -> Result<()>) -> Result<Self> {
        let mut launched = Ok(());
        let capture = |api: &Api, graph: &mut Handle| {
            // SAFETY: the stream is live.
            unsafe { call!(api, begin_capture(context.stream, api::CAPTURE_THREAD_LOCAL)) }?;
            launched = launch();
            // SAFETY: the stream and the handle are live. The capture must end even if a launch failed.
            unsafe { call!(api, end_capture(context.stream, graph)) }
        };
        let graph = Owned::new(context, |api| api.destroy_graph, capture);
        // HIP ends a capture well after it has refused a launch, and that graph would run without the kernel.
        let graph = launched.and(graph)?;
        // SAFETY: the graph and the handle are live.
        let create =
            |api: &Api, runnable: &mut Handle| unsafe { call!(api, instantiate_graph(runnable, graph.handle, 0)) };
        Owned::new(context, |api| api.destroy_runnable_graph, create).map(Self)
    }

    pub fn replay(&self) -> Result<()> {
        let api = self.0.context.bind()?;
        // SAFETY: the graph and the stream are live.
        unsafe { call!(api, launch_graph(self.0.handle, self.0.context.stream)) }
    }
}
