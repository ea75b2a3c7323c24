//! The step loop. Where the device runs on its own, the next step is queued before the last one's tokens are read.

use bytemuck::cast_slice_mut;
use ternion_plan::Backend;

use crate::executor::Executor;
use crate::scheduler::Scheduler;
use crate::step::Step;
use crate::{Blueprint, Error, Event, Request, Result, Scores, SequenceId, Timing, score};

/// A step that has been queued on the device.
#[derive(Default)]
struct Flight {
    ticket: Option<usize>,
    owners: Vec<SequenceId>,
}

/// A model loaded on a device, and the requests that it is serving.
pub struct Engine {
    executor: Executor,
    scheduler: Scheduler,
    context: usize,
    vocabulary: usize,
    step: Step,
    /// The step whose tokens are read next, and the one queued behind it.
    flights: [Flight; 2],
    sampled: Vec<u32>,
}

impl Engine {
    /// Loads the weights and compiles the kernels. `blueprint` was made for `backend`.
    pub fn load(backend: Box<dyn Backend>, blueprint: Blueprint) -> Result<Self> {
        Ok(Self {
            scheduler: Scheduler::new(blueprint.capacity),
            context: blueprint.context,
            vocabulary: blueprint.plan.vocabulary,
            step: Step::new(blueprint.capacity),
            executor: Executor::load(backend, blueprint)?,
            flights: Default::default(),
            sampled: Vec::new(),
        })
    }

    /// The longest sequence, prompt and output together.
    pub fn context(&self) -> usize {
        self.context
    }

    /// The back end.
    pub fn backend(&mut self) -> &mut dyn Backend {
        &mut *self.executor.backend
    }

    /// Whether every request has finished.
    pub fn is_idle(&self) -> bool {
        self.scheduler.is_idle()
    }

    /// Queues a request. It ends at the context's end, if `max_tokens` reaches further.
    pub fn submit(&mut self, mut request: Request) -> Result<SequenceId> {
        let (length, context) = (request.prompt.len(), self.context);
        if length == 0 || request.max_tokens == 0 {
            return Err(Error::Request("a request needs a prompt of at least one token, and room for one more".into()));
        }
        if length >= context {
            return Err(Error::Request(format!(
                "the prompt has {length} tokens, which leaves no room in a context of {context}; \
                 shorten it, or raise --ctx-size if the model allows"
            )));
        }
        self.check_ids(&request.prompt)?;
        request.penalties.check_for(self.vocabulary)?;
        request.max_tokens = request.max_tokens.min(context - length);
        Ok(self.scheduler.submit(request))
    }

    /// Drops every request.
    pub fn cancel_all(&mut self) {
        self.scheduler.remove_all();
    }

    /// Advances the requests by a step, and adds what came of it to `events`.
    pub fn step(&mut self, events: &mut impl Extend<Event>) -> Result<()> {
        if self.flights[0].ticket.is_none() {
            self.launch(0)?;
        }
        if self.executor.backend.runs_ahead() {
            self.launch(1)?;
        }
        self.flights.swap(0, 1);
        let Flight { ticket, owners } = &mut self.flights[1];
        if let Some(ticket) = ticket.take() {
            self.sampled.resize(owners.len(), 0);
            self.executor.backend.finish_read(ticket, cast_slice_mut(&mut self.sampled))?;
            owners.iter().zip(&self.sampled).for_each(|(&id, &token)| self.scheduler.accept(id, token, events));
        }
        Ok(())
    }

    /// Scores each token after the first, `chunk` tokens a step. No request may be running.
    pub fn score(&mut self, tokens: &[u32], chunk: usize) -> Result<Scores> {
        assert!(self.is_idle(), "scoring uses the cache blocks and the state slot of a sequence");
        self.check_ids(tokens)?;
        score::score(&mut self.executor, self.context, tokens, chunk)
    }

    /// Runs `work` with each op timed on its own, which is slower.
    pub fn profile<E>(&mut self, work: impl FnOnce(&mut Self) -> Result<(), E>) -> Result<Vec<Timing>, E> {
        self.executor.profile = Some(Vec::new());
        let done = work(self);
        let timings = self.executor.profile.take().unwrap_or_default();
        done.map(|()| timings)
    }

    fn launch(&mut self, flight: usize) -> Result<()> {
        self.scheduler.schedule(&mut self.step, &mut self.flights[flight].owners);
        if !self.step.tokens.is_empty() {
            self.executor.forward(&self.step)?;
            self.flights[flight].ticket = Some(self.executor.sample(&self.step)?);
        }
        Ok(())
    }

    fn check_ids(&self, tokens: &[u32]) -> Result<()> {
        match tokens.iter().find(|&&token| token as usize >= self.vocabulary) {
            Some(token) => Err(Error::Request(format!(
                "the tokenizer gave token {token}, and the model's vocab_size is {}; they do not belong together",
                self.vocabulary
            ))),
            None => Ok(()),
        }
    }
}
