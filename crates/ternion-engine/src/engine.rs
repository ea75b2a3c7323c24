//! The step loop. Where the device runs on its own, the next step is queued before the last one's tokens are read.

use ternion_plan::{Backend, BackendKind};

use crate::executor::{Executor, Results, Tickets};
use crate::request::check_ids;
use crate::scheduler::{Output, Scheduler};
use crate::step::Step;
use crate::{Activity, Blueprint, Event, Memory, Request, Result, Scores, SequenceId, Timing, score};

/// A step that has been queued on the device.
#[derive(Default)]
struct Flight {
    tickets: Option<Tickets>,
    outputs: Vec<Output>,
}

/// A model loaded on a device, and the requests that it is serving.
pub struct Engine {
    executor: Executor,
    scheduler: Scheduler,
    memory: Memory,
    context: usize,
    vocabulary: usize,
    step: Step,
    /// The step whose tokens are read next, and the one queued behind it.
    flights: [Flight; 2],
    results: Results,
}

impl Engine {
    /// Loads the weights and compiles the kernels. `blueprint` was made for `backend`.
    pub fn load(backend: Box<dyn Backend>, blueprint: Blueprint) -> Result<Self> {
        Ok(Self {
            scheduler: Scheduler::new(blueprint.resources),
            memory: blueprint.memory,
            context: blueprint.context,
            vocabulary: blueprint.plan.vocabulary,
            step: Step::new(blueprint.resources.step),
            executor: Executor::load(backend, blueprint)?,
            flights: Default::default(),
            results: Results::default(),
        })
    }

    /// Takes its memory from the system, before any request. A prefix cache would take all of it in time, and
    /// a shortage had better show at the start.
    pub fn claim_memory(&mut self) -> Result<()> {
        assert_eq!(self.activity().prompt_tokens, 0, "this overwrites the cache");
        // A GPU's driver claims its buffers itself, also where they lie in the host's memory.
        let is_lazy = self.executor.backend.info().kind == BackendKind::Cpu;
        if is_lazy { Ok(self.executor.touch_memory()?) } else { Ok(()) }
    }

    /// What it takes on its device.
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
        self.scheduler.resources.step.sequences
    }

    /// The back end.
    pub fn backend(&mut self) -> &mut dyn Backend {
        &mut *self.executor.backend
    }

    /// Whether every request has finished.
    pub fn is_idle(&self) -> bool {
        self.scheduler.is_idle()
    }

    /// How busy it is, and what it has done.
    pub fn activity(&self) -> Activity {
        self.scheduler.activity()
    }

    /// Queues a request. It ends at the context's end, if `max_tokens` reaches further.
    pub fn submit(&mut self, mut request: Request) -> Result<SequenceId> {
        request.check(self.context, self.vocabulary)?;
        request.max_tokens = request.max_tokens.min(self.context - request.prompt.len());
        Ok(self.scheduler.submit(request))
    }

    /// Drops a request, which has no further events. Its blocks are free at once.
    pub fn cancel(&mut self, id: SequenceId) {
        self.scheduler.remove(id);
    }

    /// Drops every request.
    pub fn cancel_all(&mut self) {
        self.scheduler.remove_all();
    }

    /// Advances the requests by a step, and adds what came of it to `events`.
    pub fn step(&mut self, events: &mut impl Extend<(SequenceId, Event)>) -> Result<()> {
        if self.flights[0].tickets.is_none() {
            self.launch(0, events)?;
        }
        if self.executor.backend.runs_ahead() {
            self.launch(1, events)?;
        }
        self.flights.swap(0, 1);
        let Flight { tickets, outputs } = &mut self.flights[1];
        if let Some(tickets) = tickets.take() {
            self.executor.collect(tickets, &mut self.results)?;
            for (row, (&output, &token)) in outputs.iter().zip(&self.results.tokens).enumerate() {
                self.scheduler.accept(output, token, output.scored.then(|| self.results.logprobs(row)), events);
            }
        }
        Ok(())
    }

    /// Scores each token after the first, `chunk` tokens a step. The engine must be idle, and not a service's.
    pub fn score(&mut self, tokens: &[u32], chunk: usize) -> Result<Scores> {
        assert!(self.is_idle() && !self.scheduler.resources.serves, "scoring overwrites cache blocks and a state slot");
        check_ids(tokens, self.vocabulary)?;
        score::score(&mut self.executor, self.context, tokens, chunk)
    }

    /// Runs `work` with each op timed on its own, which is slower.
    pub fn profile<E>(&mut self, work: impl FnOnce(&mut Self) -> Result<(), E>) -> Result<Vec<Timing>, E> {
        self.executor.profile = Some(Vec::new());
        let done = work(self);
        let timings = self.executor.profile.take().unwrap_or_default();
        done.map(|()| timings)
    }

    fn launch(&mut self, flight: usize, events: &mut impl Extend<(SequenceId, Event)>) -> Result<()> {
        self.scheduler.schedule(&mut self.step, &mut self.flights[flight].outputs, events);
        if !self.step.tokens.is_empty() {
            if self.executor.can_screen(&self.step, self.vocabulary) {
                self.step.screen();
            }
            self.executor.forward(&self.step)?;
            self.flights[flight].tickets = Some(self.executor.sample(&self.step)?);
        }
        Ok(())
    }
}
