//! The step loop. Where the device runs on its own, the next step is queued before the last one's tokens are read.
//!
//! A mask depends on those tokens, but the forward pass does not. So a guided step goes forward first, and the device
//! works on that while the host reads the last tokens and makes the masks. Drafts depend on them too, and
//! a step's length on its drafts, so a step with drafts is never queued behind another, nor another behind it.

use std::mem::swap;

use ternion_plan::Result;

use crate::executor::Results;
use crate::scheduler::{Output, Resources, Scheduler};
use crate::step::Step;
use crate::{Event, SequenceId};

/// What runs steps, in the order that they are queued.
pub trait Device {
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

pub struct Pipeline<D: Device> {
    pub device: D,
    pub scheduler: Scheduler,
    pub step: Step,
    /// What the rows of `step` are for.
    outputs: Vec<Output>,
    /// For the step that has been queued and not read, if there is one.
    tickets: Option<D::Tickets>,
    in_flight: Vec<Output>,
    results: Results,
}

impl<D: Device> Pipeline<D> {
    pub fn new(device: D, resources: Resources) -> Self {
        let (scheduler, step, results) = (Scheduler::new(resources), Step::new(resources.step), Results::default());
        Self { device, scheduler, step, outputs: Vec::new(), tickets: None, in_flight: Vec::new(), results }
    }

    /// Queues a step, and reads the one before it, or the same one if the device does not run ahead.
    pub fn advance(&mut self, events: &mut impl Extend<(SequenceId, Event)>) -> Result<()> {
        if self.tickets.is_some() && self.scheduler.choose_drafts() {
            return self.land(events);
        }
        self.scheduler.schedule(events);
        let has_drafts = self.tickets.is_none() && self.scheduler.start_drafts();
        self.run_draft_model()?;
        self.scheduler.lay_out(&mut self.step, &mut self.outputs);
        if self.step.tokens.is_empty() {
            return self.land(events);
        }
        self.device.begin(&mut self.step)?;
        if self.step.is_guided {
            self.land(events)?;
            self.scheduler.make_masks(&mut self.step, &mut self.outputs);
        }
        let tickets = self.device.conclude(&self.step)?;
        let landed = self.land(events);
        self.tickets = Some(tickets);
        swap(&mut self.outputs, &mut self.in_flight);
        landed?;
        if self.device.runs_ahead() && !has_drafts { Ok(()) } else { self.land(events) }
    }

    /// Each of its steps takes its input from the one before on the device, so the host waits only once.
    fn run_draft_model(&mut self) -> Result<()> {
        if self.scheduler.resources.drafting.is_none_or(|drafting| drafting.model.is_none()) {
            return Ok(());
        }
        while self.scheduler.lay_out_backlog(&mut self.step) {
            self.device.begin(&mut self.step)?;
        }
        let mut depths = Vec::new();
        while self.scheduler.lay_out_guesses(&mut self.step, depths.len()) {
            self.device.begin(&mut self.step)?;
            depths.push(self.device.conclude(&self.step)?);
        }
        for (depth, tickets) in depths.into_iter().enumerate() {
            self.device.collect(tickets, &mut self.results)?;
            self.scheduler.take_guesses(depth, &self.results.tokens);
        }
        Ok(())
    }

    /// Gives the scheduler the results of the step in flight.
    fn land(&mut self, events: &mut impl Extend<(SequenceId, Event)>) -> Result<()> {
        let Some(tickets) = self.tickets.take() else { return Ok(()) };
        self.device.collect(tickets, &mut self.results)?;
        for (row, (&output, &token)) in self.in_flight.iter().zip(&self.results.tokens).enumerate() {
            self.scheduler.accept(output, token, output.scored.then(|| self.results.logprobs(row)), events);
        }
        Ok(())
    }
}
