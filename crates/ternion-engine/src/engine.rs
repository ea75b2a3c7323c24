//! A loaded model, as other crates see it.

use ternion_plan::Backend;

use crate::executor::Executor;
use crate::guide::{Inline, MaskMaker, MaskPool};
use crate::images;
use crate::pipeline::Pipeline;
use crate::request::check_ids;
use crate::{
    Activity, Blueprint, Error, Event, Memory, Model, Request, Result, Scores, SequenceId, Speculation, Timing, score,
};

/// A model loaded on a device, and the requests that it is serving.
pub struct Engine {
    pipeline: Pipeline<Executor>,
    memory: Memory,
    context: usize,
    vocabulary: usize,
}

impl Engine {
    /// Loads the weights and compiles the kernels. `blueprint` was made for `backend`.
    pub fn load(backend: Box<dyn Backend>, blueprint: Blueprint) -> Result<Self> {
        Self::load_on(vec![backend], blueprint)
    }

    /// Likewise, on the devices of a blueprint that is spread over several.
    pub fn load_on(backends: Vec<Box<dyn Backend>>, blueprint: Blueprint) -> Result<Self> {
        let Blueprint { plan, programs, masks: logit_masks, resources, memory, context, .. } = blueprint;
        let masks: Box<dyn MaskMaker> =
            if resources.serves { Box::new(MaskPool::start()?) } else { Box::new(Inline::default()) };
        let mut executor = Executor::load(backends, plan, programs, logit_masks, resources.step)?;
        if let Some(drafting) = resources.drafting {
            let guesses = drafting.fixed_tokens.unwrap_or(Speculation::MAX_TOKENS).min(drafting.guesses);
            executor.rehearse(Model::Main, drafting.rows.min(1 + guesses))?;
            executor.rehearse(Model::Draft, usize::from(drafting.model.is_some()))?;
        }
        let pipeline = Pipeline::new(executor, masks, resources);
        Ok(Self { memory, context, vocabulary: resources.vocabulary, pipeline })
    }

    /// What it takes on its first device.
    pub fn memory(&self) -> Memory {
        self.memory
    }

    /// The longest sequence, prompt and output together.
    pub fn context(&self) -> usize {
        self.context
    }

    /// The width of the logits.
    pub fn vocabulary(&self) -> usize {
        self.vocabulary
    }

    /// The most sequences that run together.
    pub fn max_batch(&self) -> usize {
        self.pipeline.scheduler.resources.seats
    }

    /// The back end of its first device.
    pub fn backend(&mut self) -> &mut dyn Backend {
        self.pipeline.device.backends().next().expect("there is a device")
    }

    /// Whether every request has finished.
    pub fn is_idle(&self) -> bool {
        self.pipeline.scheduler.is_idle()
    }

    /// How busy it is, and what it has done.
    pub fn activity(&self) -> Activity {
        self.pipeline.scheduler.activity()
    }

    /// Queues a request. It ends at the context's end, if `max_tokens` reaches further.
    pub fn submit(&mut self, mut request: Request) -> Result<SequenceId> {
        request.check(self.context, self.vocabulary)?;
        if request.adapter > self.pipeline.scheduler.resources.adapters {
            return Err(Error::request("adapter", format!("the model has no adapter number {}", request.adapter)));
        }
        let resources = &self.pipeline.scheduler.resources;
        if resources.sight.is_none() && !request.images.is_empty() {
            return Err(Error::request("images", "the model does not see images"));
        }
        images::check(&request.images, &request.prompt, resources.longest_image_run())?;
        request.max_tokens = request.max_tokens.min(self.context - request.prompt.len());
        Ok(self.pipeline.scheduler.submit(request))
    }

    /// Drops a request, which has no further events. Its blocks are free at once.
    pub fn cancel(&mut self, id: SequenceId) {
        self.pipeline.scheduler.remove(id);
    }

    /// Drops every request.
    pub fn cancel_all(&mut self) {
        self.pipeline.scheduler.remove_all();
    }

    /// Advances the requests by a step, and adds what came of it to `events`. A GPU's tokens come a call later.
    /// While all are waiting for their guides or their images, it sleeps for a few milliseconds instead.
    pub fn step(&mut self, events: &mut impl Extend<(SequenceId, Event)>) -> Result<()> {
        Ok(self.pipeline.advance(events)?)
    }

    /// Scores each token after the first, `chunk` tokens a step. The engine must be idle, and not a service's.
    /// `advance` is told how many have been scored so far.
    pub fn score(&mut self, tokens: &[u32], chunk: usize, advance: impl Fn(usize)) -> Result<Scores> {
        assert!(
            self.is_idle() && !self.pipeline.scheduler.resources.serves,
            "scoring overwrites cache blocks and a state slot"
        );
        check_ids(tokens, self.vocabulary)?;
        let resources = self.pipeline.scheduler.resources;
        score::score(&mut self.pipeline.device, self.context, resources, tokens, chunk, &advance)
    }

    /// Runs `work` with each op timed on its own, which is slower.
    pub fn profile<E>(&mut self, work: impl FnOnce(&mut Self) -> Result<(), E>) -> Result<Vec<Timing>, E> {
        self.pipeline.device.profile = Some(Vec::new());
        let done = work(self);
        let timings = self.pipeline.device.profile.take().unwrap_or_default();
        done.map(|()| timings)
    }
}
