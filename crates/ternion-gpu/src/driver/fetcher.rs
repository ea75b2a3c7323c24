//! Copies from the CPU's weights on a stream of their own, so that they go on beside the kernels.

use std::ops::Range;
use std::sync::Arc;

use ternion_plan::Result;

use super::api::{self, Api, Handle, call};
use super::objects::Owned;
use super::{Context, DeviceMemory, Event};

pub struct Fetcher {
    stream: Owned<Handle>,
    /// Orders one stream after the other. A stream waits for the point that it marked when the wait was queued.
    mark: Event,
    _pinned: Option<Owned<usize>>,
    /// Where the copies go.
    pub landing: DeviceMemory,
    /// Dropped last, once it is no longer pinned or read.
    memory: Arc<dyn AsRef<[u8]> + Send + Sync>,
}

impl Fetcher {
    pub fn new(context: &Arc<Context>, memory: Arc<dyn AsRef<[u8]> + Send + Sync>, landing_bytes: u64) -> Result<Self> {
        let bytes = (*memory).as_ref();
        let pin = |api: &Api, start: &mut usize| {
            *start = bytes.as_ptr().expose_provenance();
            // SAFETY: the range is live until it has been unpinned, and the GPU only reads it.
            unsafe { call!(api, pin(*start, bytes.len(), 0)) }
        };
        let pinned = Owned::new(context, |api| api.unpin, pin)
            .inspect_err(|why| tracing::warn!("the CPU's weights cannot be pinned, so long prompts are slower: {why}"));
        // SAFETY: the pointer is to a live handle.
        let create = |api: &Api, it: &mut Handle| unsafe { call!(api, create_stream(it, api::STREAM_NON_BLOCKING)) };
        Ok(Self {
            _pinned: pinned.ok(),
            stream: Owned::new(context, |api| api.destroy_stream, create)?,
            mark: Event::new(context, false)?,
            landing: DeviceMemory::new(context, landing_bytes)?,
            memory,
        })
    }

    /// Copies each range of the memory to its offset in `landing`, once the kernels that are queued have finished.
    pub fn fetch(&self, parts: &[(Range<usize>, u64)]) -> Result<()> {
        let context = &self.stream.context;
        self.order(context.stream, self.stream.handle)?;
        let api = context.bind()?;
        for (range, offset) in parts {
            let from = &(*self.memory).as_ref()[range.clone()];
            let to = self.landing.pointer(*offset, from.len() as u64)?;
            // SAFETY: both ranges were checked, and neither is freed before `drop` has waited for the copy.
            unsafe { call!(api, upload(to, from.as_ptr().cast(), from.len(), self.stream.handle)) }?;
        }
        Ok(())
    }

    /// Has the kernels that are queued from now on wait for the copies so far.
    pub fn join(&self) -> Result<()> {
        self.order(self.stream.handle, self.stream.context.stream)
    }

    fn order(&self, earlier: Handle, later: Handle) -> Result<()> {
        let api = self.stream.context.bind()?;
        // SAFETY: the event and both streams are live.
        unsafe {
            call!(api, record_event(self.mark.0.handle, earlier))?;
            call!(api, hold_stream(later, self.mark.0.handle, 0))
        }
    }
}

impl Drop for Fetcher {
    fn drop(&mut self) {
        // Each field waits for the kernels' stream before it is freed. If this fails, so do those waits.
        let _ = self.join();
    }
}
