//! The step loop. Where the device runs on its own, the next step is queued before the last one's tokens are read.
//!
//! A mask depends on those tokens, but the forward pass does not. So a guided step goes forward first, and the device
//! works on that while the host reads the last tokens and the masks are made. Drafts depend on them too, and
//! a step's length on its drafts, so a step with drafts is never queued behind another, nor another behind it.
//! The device waits for the host only once in such a step, since the last guess is read after the step is queued.

use std::mem::swap;
use std::time::{Duration, Instant};

use ternion_plan::Result;

use crate::executor::Results;
use crate::guide::MaskMaker;
use crate::scheduler::{Output, Resources, Schedule, Scheduler};
use crate::speculation::DraftKind;
use crate::step::Step;
use crate::{Event, Model, SequenceId};

/// How long a call waits for masks while there is nothing else to do, before its caller may look for arrivals.
const IDLE_WAIT: Duration = Duration::from_millis(5);
/// Likewise for the features of an image, whose arrival wakes nothing.
const IMAGE_WAIT: Duration = Duration::from_micros(500);
/// The bounds on how long other sequences wait for a mask. The least is about the time to wake a thread.
const LEAST_PATIENCE: Duration = Duration::from_micros(100);
const MOST_PATIENCE: Duration = Duration::from_millis(20);
/// A guide that takes no longer than this is never counted as slow, however short the steps are.
const QUICK_MASK: Duration = Duration::from_micros(250);

/// What runs steps, in the order that they are queued.
pub trait StepRunner {
    /// Reads of a step's results that have been queued.
    type Tickets;

    /// Whether queueing returns before the work is done.
    fn runs_ahead(&self) -> bool;

    /// Queues as much of `step` as needs no masks.
    fn begin(&mut self, step: &mut Step) -> Result<()>;

    /// Queues the rest of the step that was begun last.
    fn conclude(&mut self, step: &Step) -> Result<Self::Tickets>;

    /// Waits for a step's results.
    fn collect(&mut self, tickets: Self::Tickets, results: &mut Results) -> Result<()>;
}

pub struct Pipeline<D: StepRunner> {
    pub device: D,
    pub scheduler: Scheduler,
    pub step: Step,
    /// What `step` was filled from.
    schedule: Schedule,
    /// For the step that has been queued and not read, if there is one.
    tickets: Option<D::Tickets>,
    in_flight: Vec<Output>,
    results: Results,
    masks: Box<dyn MaskMaker>,
    /// Whether `step` has gone forward, and is waiting for its masks.
    is_begun: bool,
    has_drafts: bool,
    /// For the last guesses of `step`, if those have not been read.
    guesses: Option<D::Tickets>,
    /// When the last step had what masks it would get.
    last_step: Instant,
    /// Half of the time that a step takes, so that waiting for masks leaves others two thirds of their speed.
    patience: Duration,
}

impl<D: StepRunner> Pipeline<D> {
    pub fn new(device: D, masks: Box<dyn MaskMaker>, resources: Resources) -> Self {
        Self {
            device,
            scheduler: Scheduler::new(resources),
            step: Step::new(resources.step),
            schedule: Schedule::default(),
            tickets: None,
            in_flight: Vec::new(),
            results: Results::default(),
            masks,
            is_begun: false,
            has_drafts: false,
            guesses: None,
            last_step: Instant::now(),
            patience: LEAST_PATIENCE,
        }
    }

    /// Queues a step, and reads the one before it, or the same one if the device does not run ahead. If every sequence
    /// is waiting for a mask, it may only sleep for a moment.
    pub fn advance(&mut self, events: &mut impl Extend<(SequenceId, Event)>) -> Result<()> {
        if !self.is_begun && !self.begin(events)? {
            return Ok(());
        }
        if self.step.is_guided {
            self.is_begun = !self.await_masks();
        }
        self.last_step = Instant::now();
        if self.is_begun {
            return Ok(());
        }
        if self.step.is_guided {
            self.scheduler.void_unmasked(&mut self.schedule.outputs);
            self.step.fill_masks(&mut self.schedule.outputs, &mut self.scheduler);
        }
        let tickets = self.device.conclude(&self.step)?;
        let landed = self.read_last_guesses().and_then(|()| self.land(events));
        self.tickets = Some(tickets);
        swap(&mut self.schedule.outputs, &mut self.in_flight);
        landed?;
        if self.device.runs_ahead() && !self.has_drafts { Ok(()) } else { self.land(events) }
    }

    /// Forms a step and queues its forward pass, unless none can be formed yet.
    fn begin(&mut self, events: &mut impl Extend<(SequenceId, Event)>) -> Result<bool> {
        if self.tickets.is_some() && self.scheduler.choose_drafts() {
            return self.land(events).map(|()| false);
        }
        self.scheduler.schedule(events);
        self.exchange_masks();
        self.scheduler.grant_tokens();
        self.has_drafts = self.tickets.is_none() && self.scheduler.start_drafts();
        self.run_draft_model()?;
        self.scheduler.lay_out(&mut self.schedule);
        if self.schedule.tokens > 0 && self.scheduler.resources.draft_kind() == Some(DraftKind::InStep) {
            self.step.fill_body(Model::Draft, &self.schedule, &self.scheduler);
            self.device.begin(&mut self.step)?;
        }
        self.step.fill(&self.schedule, &self.scheduler);
        if self.step.tokens.is_empty() {
            if self.tickets.is_none() && self.scheduler.is_held_back() {
                self.receive_masks(IDLE_WAIT);
                self.last_step = Instant::now();
            } else if self.tickets.is_none() && self.scheduler.awaits_image() {
                std::thread::sleep(IMAGE_WAIT);
                self.last_step = Instant::now();
            }
            return self.land(events).map(|()| false);
        }
        if !self.step.is_guided {
            return self.device.begin(&mut self.step).map(|()| true);
        }
        // Some masks can be made during the forward pass even where that takes this thread.
        self.exchange_masks();
        self.device.begin(&mut self.step)?;
        self.land(events)?;
        self.exchange_masks();
        self.patience = (self.last_step.elapsed() / 2).clamp(LEAST_PATIENCE, MOST_PATIENCE);
        Ok(true)
    }

    /// Asks for the masks that are due, and takes those that are ready.
    fn exchange_masks(&mut self) {
        let guided = self.scheduler.guided() as u32;
        let allowance = (self.patience / guided.max(1)).max(QUICK_MASK);
        for mut job in self.scheduler.ask_for_masks() {
            job.allowance = allowance;
            self.masks.submit(job);
        }
        self.receive_masks(Duration::ZERO);
    }

    /// Waits up to `timeout` for a job, takes all that are finished, and says whether there was any.
    fn receive_masks(&mut self, timeout: Duration) -> bool {
        let Some(first) = self.masks.receive(timeout) else { return false };
        self.scheduler.take_masks(first);
        while let Some(job) = self.masks.receive(Duration::ZERO) {
            self.scheduler.take_masks(job);
        }
        true
    }

    /// Waits for the masks of the step that was begun, and says whether to conclude it. It gives up on them only if that
    /// helps another sequence, so a sequence alone takes the same steps however long its masks take.
    fn await_masks(&mut self) -> bool {
        let mut deadline = None;
        while self.scheduler.awaits_masks() {
            if deadline.is_none() && self.scheduler.has_other_work() {
                deadline = Some(Instant::now() + self.patience);
            }
            if !self.receive_masks(deadline.map_or(IDLE_WAIT, |it| it.saturating_duration_since(Instant::now()))) {
                return deadline.is_some();
            }
        }
        true
    }

    /// Each of its steps takes its input from the one before on the device, so they are all queued before any is read.
    fn run_draft_model(&mut self) -> Result<()> {
        if self.scheduler.resources.draft_kind().is_none() {
            return Ok(());
        }
        while self.scheduler.lay_out_backlog(&mut self.schedule) {
            self.step.fill(&self.schedule, &self.scheduler);
            self.device.begin(&mut self.step)?;
        }
        let mut depths = Vec::new();
        while self.scheduler.lay_out_guesses(&mut self.schedule, depths.len()) {
            self.step.fill(&self.schedule, &self.scheduler);
            self.device.begin(&mut self.step)?;
            depths.push(self.device.conclude(&self.step)?);
        }
        // A guide needs all of a draft's tokens for its masks.
        if self.device.runs_ahead() && self.scheduler.guided() == 0 {
            self.guesses = depths.pop().inspect(|_| self.scheduler.leave_guesses(depths.len()));
        }
        for (depth, tickets) in depths.into_iter().enumerate() {
            self.device.collect(tickets, &mut self.results)?;
            self.scheduler.take_guesses(depth, &self.results.tokens);
        }
        Ok(())
    }

    fn read_last_guesses(&mut self) -> Result<()> {
        let Some(tickets) = self.guesses.take() else { return Ok(()) };
        self.device.collect(tickets, &mut self.results)?;
        self.scheduler.fill_in_guesses(&mut self.schedule.outputs, &self.results.tokens);
        Ok(())
    }

    /// Gives the scheduler the results of the step in flight.
    fn land(&mut self, events: &mut impl Extend<(SequenceId, Event)>) -> Result<()> {
        let Some(tickets) = self.tickets.take() else { return Ok(()) };
        self.device.collect(tickets, &mut self.results)?;
        for (row, (output, &token)) in self.in_flight.iter().zip(&self.results.tokens).enumerate() {
            self.scheduler.accept(output, token, output.scored.then(|| self.results.logprobs(row)), events);
        }
        Ok(())
    }
}
