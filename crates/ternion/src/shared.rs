//! A model that many callers use at once.

use ternion_engine::Engine;
use ternion_service::{Prompter, Service};

use crate::{Device, Error, Reply, Request, Result};

/// A handle to a model that runs on a thread of its own, from [`crate::ModelBuilder::load_shared`]. Clone it for each
/// thread or task. Their requests run as one batch, and reuse whatever earlier prompts had in common with theirs.
///
/// ```
/// use ternion::{Model, Request};
///
/// # std::env::set_current_dir("../..")?;
/// let model = Model::builder("models/story-bitnet").load_shared()?;
/// let writers = ["fox", "cat"].map(|hero| {
///     let model = model.clone();
///     let request = Request::chat(format!("Tell me a story about a {hero}.")).max_tokens(20);
///     std::thread::spawn(move || model.generate(&request)?.blocking().collect::<ternion::Result<String>>())
/// });
/// for writer in writers {
///     assert!(writer.join().unwrap()?.starts_with("Once upon a time"));
/// }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// The model is unloaded when the last handle and the last [`Reply`] are dropped.
#[derive(Clone)]
pub struct SharedModel {
    pub(crate) service: Service,
    device: Device,
}

impl SharedModel {
    pub(crate) fn new(mut engine: Engine, prompter: Prompter, max_queue: usize) -> Result<Self> {
        let device = Device::of(engine.backend());
        Ok(Self { service: Service::start(engine, prompter, max_queue).map_err(Error::service)?, device })
    }

    /// The device that it runs on, and so its back end.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The longest sequence in tokens, prompt and output together.
    pub fn context_size(&self) -> usize {
        self.service.shape().context
    }

    /// The most requests that run together. Others wait their turn.
    pub fn max_batch(&self) -> usize {
        self.service.max_batch()
    }

    /// Tokenizes a request and queues it, without waiting for the model. It fails with [`crate::ErrorKind::Busy`] if
    /// the queue is full.
    pub fn generate(&self, request: &Request) -> Result<Reply> {
        let request = request.resolve(self.service.prompter())?;
        Ok(Reply::new(self.service.admit(&[request], 1).map_err(Error::service)?.queue().remove(0)))
    }
}
