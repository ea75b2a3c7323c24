//! An open device. wgpu would panic on a lost device or exhausted memory; here each becomes an error.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use ternion_plan::{DeviceInfo, Error, Result};
use wgpu::{Adapter, Buffer, BufferDescriptor, BufferUsages, CommandEncoder, DeviceDescriptor, ErrorFilter, wgt};

use crate::Api;
use crate::features::{Features, SHARED_BYTES, THREADS};
use crate::turns::{ClosedInTurn, in_turn};

/// The most that a shader binds.
pub const BINDINGS: u32 = 16;

/// What wgpu has reported since it was last asked.
#[derive(Default)]
struct Faults {
    first: Option<Error>,
    /// This is never forgotten.
    lost: Option<String>,
}

/// Whatever is made on it keeps the driver's device alive. So its holders drop it last, for that to be closed in turn.
pub struct Gpu {
    pub info: DeviceInfo,
    pub features: Features,
    pub adapter: Adapter,
    pub queue: wgpu::Queue,
    pub raw: ClosedInTurn<wgpu::Device>,
    faults: Arc<Mutex<Faults>>,
    /// How many there have been. wgpu's own numbers skip some.
    pub submissions: AtomicUsize,
}

impl Gpu {
    pub fn open(api: Api, ordinal: usize) -> Result<Self> {
        let (adapter, info) = api.adapter(ordinal)?;
        let features = Features::of(api, &adapter)?;
        let limits = adapter.limits();
        let kind = info.kind;
        if features.most_threads < THREADS
            || features.shared_bytes < SHARED_BYTES
            || limits.max_storage_buffers_per_shader_stage < BINDINGS
        {
            return Err(Error::Device(format!(
                "{kind}: {} is too small: the shaders need {THREADS} threads and {} KiB in a workgroup, and \
                 {BINDINGS} buffers; use --device cpu",
                info.name,
                SHARED_BYTES >> 10
            )));
        }
        let descriptor = DeviceDescriptor {
            required_features: features.required() | adapter.features() & wgpu::Features::TIMESTAMP_QUERY,
            required_limits: limits,
            // SAFETY: cooperative matrices are the only one used, in shapes that the adapter lists.
            experimental_features: unsafe { wgpu::ExperimentalFeatures::enabled() },
            memory_hints: wgpu::MemoryHints::MemoryUsage,
            ..Default::default()
        };
        let (raw, queue) = in_turn(|| pollster::block_on(adapter.request_device(&descriptor)))
            .map_err(|why| Error::Device(format!("{kind}: cannot open {}: {why}", info.name)))?;

        let faults = Arc::<Mutex<Faults>>::default();
        let on_error = faults.clone();
        let on_loss = faults.clone();
        let described = info.clone();
        raw.on_uncaptured_error(Arc::new(move |error| {
            on_error.lock().unwrap_or_else(PoisonError::into_inner).first.get_or_insert(translate(&described, error));
        }));
        raw.set_device_lost_callback(move |reason, message| {
            let why = if message.is_empty() { format!("{reason:?}").to_lowercase() } else { message };
            on_loss.lock().unwrap_or_else(PoisonError::into_inner).lost = Some(why);
        });
        Ok(Self { info, features, adapter, queue, raw: raw.into(), faults, submissions: AtomicUsize::new(0) })
    }

    /// Whatever has gone wrong since the last check.
    pub fn check(&self) -> Result<()> {
        let mut faults = self.faults.lock().unwrap_or_else(PoisonError::into_inner);
        match (faults.first.take(), &faults.lost) {
            (_, Some(why)) => Err(self.lost(why)),
            (first, None) => first.map_or(Ok(()), Err),
        }
    }

    /// Runs `work`, and takes its errors apart from those of other threads.
    pub fn scoped<T>(&self, work: impl FnOnce(&wgpu::Device) -> T) -> Result<T> {
        let filters = [ErrorFilter::OutOfMemory, ErrorFilter::Internal, ErrorFilter::Validation];
        let scopes = filters.map(|filter| self.raw.push_error_scope(filter));
        let made = work(&self.raw);
        let errors: Vec<_> = scopes.into_iter().rev().filter_map(|scope| pollster::block_on(scope.pop())).collect();
        errors.into_iter().next_back().map_or(Ok(made), |error| Err(translate(&self.info, error)))
    }

    pub fn lost(&self, why: impl std::fmt::Display) -> Error {
        let DeviceInfo { kind, name, .. } = &self.info;
        Error::Device(format!("{kind}: {name} was lost ({why}); start again, or use --device cpu"))
    }

    pub fn buffer(&self, size: u64, usage: BufferUsages) -> Result<Buffer> {
        let (DeviceInfo { kind, name, .. }, most) = (&self.info, self.raw.limits().max_buffer_size);
        let refusal = |why: String| Error::OutOfMemory(format!("{kind}: cannot allocate {size} bytes, since {why}"));
        if size > most {
            return Err(refusal(format!("a buffer of {name} holds at most {most}")));
        }
        let buffer = self.raw.create_buffer(&BufferDescriptor { label: None, size, usage, mapped_at_creation: false });
        match self.check() {
            Err(Error::OutOfMemory(_)) => Err(refusal(format!("{name} is out of memory"))),
            checked => checked.map(|()| buffer),
        }
    }

    /// Submits the writes so far, and then `encoder`. Returns what [`Self::wait`] takes.
    pub fn submit(&self, encoder: Option<CommandEncoder>) -> Result<u64> {
        self.submissions.fetch_add(1, Ordering::Relaxed);
        let commands = encoder.map(CommandEncoder::finish);
        let commands = Vec::from_iter(commands.iter().filter_map(wgpu::CommandBuffer::as_core));
        let submission = self.queue.as_core().and_then(|queue| queue.submit(&commands));
        self.check()?;
        submission.ok_or_else(|| self.lost("it refused work"))
    }

    pub fn wait(&self, submission: u64) -> Result<()> {
        let wait = wgt::PollType::Wait { submission_index: Some(submission), timeout: None };
        // The wrapper's own `poll` panics if the device is lost.
        let polled = self.raw.as_core().map(|device| device.poll(wait)).transpose();
        self.check()?;
        polled.map(drop).map_err(|why| self.lost(why))
    }
}

fn translate(DeviceInfo { kind, name, .. }: &DeviceInfo, error: wgpu::Error) -> Error {
    match error {
        wgpu::Error::OutOfMemory { .. } => Error::OutOfMemory(format!("{kind}: {name} is out of memory")),
        wgpu::Error::Validation { description, .. } | wgpu::Error::Internal { description, .. } => {
            Error::Device(format!("{kind}: {}", description.trim_end()))
        }
    }
}
