//! A scheduler on the pretend device. Every step is audited, and every answer is held to the one given alone.

use std::collections::BTreeMap;

use ternion_plan::{BLOCK_TOKENS, Sizes};

use super::device::{Device, Row, VOCABULARY, alone};
use crate::scheduler::{Output, Resources, Scheduler};
use crate::step::Step;
use crate::{Event, Request, SequenceId};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Attention,
    Hybrid,
    Recurrent,
}

pub const KINDS: [Kind; 3] = [Kind::Attention, Kind::Hybrid, Kind::Recurrent];

/// A service's, with the fewest slots and output rows that it may have.
pub fn resources(kind: Kind, sequences: usize, tokens: usize, blocks: usize) -> Resources {
    let on_device = if kind == Kind::Recurrent { 0 } else { blocks };
    let step = Sizes {
        tokens,
        sequences,
        outputs: sequences + 8,
        blocks: on_device,
        table_entries: sequences * on_device,
        slots: 2 * sequences + 4,
        ..Sizes::default()
    };
    Resources { step, blocks, beside_decode: tokens.div_ceil(4), recurrent: kind != Kind::Attention, serves: true }
}

/// Tokens that differ, in every block, from those of any other `topic`.
pub fn text(topic: u32, tokens: usize) -> Vec<u32> {
    let token = |at: usize| if at.is_multiple_of(BLOCK_TOKENS) { topic } else { at as u32 * 7 + topic } % VOCABULARY;
    (0..tokens).map(token).collect()
}

pub fn request(prompt: Vec<u32>, max_tokens: usize) -> Request {
    Request { prompt, max_tokens, ..Request::default() }
}

#[derive(Default)]
pub struct Record {
    expected: Vec<Event>,
    events: Vec<Event>,
    pub cached: Option<usize>,
    pub output: Vec<u32>,
    pub finished: bool,
}

pub struct Rig {
    pub scheduler: Scheduler,
    pub step: Step,
    pub records: BTreeMap<SequenceId, Record>,
    /// The sequences that ran in the last step.
    ran: Vec<SequenceId>,
    device: Device,
    /// The results that have not been read, if steps are queued ahead.
    in_flight: Option<Vec<(Output, Row)>>,
}

impl Rig {
    pub fn new(resources: Resources, runs_ahead: bool) -> Self {
        let (scheduler, step, in_flight) =
            (Scheduler::new(resources), Step::new(resources.step), runs_ahead.then(Vec::new));
        Self { scheduler, step, records: BTreeMap::new(), ran: Vec::new(), device: Device::default(), in_flight }
    }

    pub fn submit(&mut self, request: Request) -> SequenceId {
        let record = Record { expected: alone(&request), ..Record::default() };
        let id = self.scheduler.submit(request);
        self.records.insert(id, record);
        id
    }

    pub fn advance(&mut self) {
        let (mut outputs, mut events) = (Vec::new(), Vec::new());
        self.scheduler.schedule(&mut self.step, &mut outputs, &mut events);
        let oldest = self.scheduler.running.values().next();
        if self.scheduler.resources.serves {
            assert!(oldest.is_none_or(|it| it.granted > 0 || it.ready() == 0), "the oldest sequence stalled");
        }
        self.check_order_of_admission();
        assert!(self.step.spans.is_sorted_by_key(|&[_, count]| count > 1));
        let mut results = outputs.into_iter().zip(self.device.run(&self.step, self.scheduler.resources)).collect();
        if let Some(in_flight) = &mut self.in_flight {
            std::mem::swap(&mut results, in_flight);
        }
        for (output, (token, logprobs)) in results {
            self.scheduler.accept(output, token, logprobs.filter(|_| output.scored), &mut events);
        }
        events.into_iter().for_each(|(id, event)| self.records.get_mut(&id).unwrap().note(event));

        let holdings: Vec<_> = self.scheduler.running.values().map(|sequence| &sequence.holding).collect();
        self.scheduler.cache.audit(&holdings, self.scheduler.resources.step.slots);
    }

    /// A request that is older than all that run has nobody to wait for, so none may be admitted past it.
    fn check_order_of_admission(&mut self) {
        let Scheduler { running, waiting, .. } = &self.scheduler;
        let was_passed_over = waiting.keys().next().is_some_and(|first| running.keys().all(|id| id > first));
        assert!(!was_passed_over || running.keys().all(|id| self.ran.contains(id)), "the oldest request was overtaken");
        self.ran = running.keys().copied().collect();
    }

    /// Runs until nothing is left, which must leave no block held.
    pub fn drain(&mut self) {
        for _ in 0..20_000 {
            if self.scheduler.is_idle() {
                return assert_eq!(self.scheduler.activity().cache_usage, 0.0);
            }
            self.advance();
        }
        panic!("a request starved");
    }

    /// The tokens of the prompt that were cached, and the output.
    pub fn run(&mut self, request: Request) -> (usize, Vec<u32>) {
        let id = self.submit(request);
        self.drain();
        (self.records[&id].cached.unwrap(), self.records[&id].output.clone())
    }
}

impl Record {
    fn note(&mut self, event: Event) {
        match event {
            Event::Started { cached } => return assert_eq!(self.cached.replace(cached), None),
            Event::Scored(_) => {}
            Event::Token(token, _) => self.output.push(token),
            Event::Finished(_) => self.finished = true,
        }
        assert!(self.cached.is_some());
        assert_eq!(Some(&event), self.expected.get(self.events.len()));
        self.events.push(event);
    }
}
