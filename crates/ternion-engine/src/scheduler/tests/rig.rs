//! The step loop on the pretend device. Every step is audited, and every answer is held to the one given alone.

use std::collections::BTreeMap;
use std::ops::Deref;

use ternion_plan::{BLOCK_TOKENS, Sizes};

use super::device::{Pretend, VOCABULARY, alone};
use crate::pipeline::Pipeline;
use crate::scheduler::{Resources, Scheduler};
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
    Resources {
        step,
        seats: sequences,
        drafting: None,
        vocabulary: VOCABULARY as usize,
        blocks,
        beside_decode: tokens.div_ceil(4),
        recurrent: kind != Kind::Attention,
        serves: true,
    }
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
    pub events: Vec<Event>,
    pub cached: Option<usize>,
    pub output: Vec<u32>,
    pub finished: bool,
}

pub struct Rig {
    pipeline: Pipeline<Pretend>,
    pub records: BTreeMap<SequenceId, Record>,
    /// The sequences that ran in the last step.
    ran: Vec<SequenceId>,
}

impl Deref for Rig {
    type Target = Pipeline<Pretend>;

    fn deref(&self) -> &Self::Target {
        &self.pipeline
    }
}

impl Rig {
    pub fn new(resources: Resources, runs_ahead: bool) -> Self {
        let pipeline = Pipeline::new(Pretend::new(resources, runs_ahead), resources);
        Self { pipeline, records: BTreeMap::new(), ran: Vec::new() }
    }

    pub fn with_draft_errors(mut self, percent: u32) -> Self {
        self.pipeline.device.draft_errors = percent;
        self
    }

    pub fn submit(&mut self, request: Request) -> SequenceId {
        let record = Record { expected: alone(&request), ..Record::default() };
        let id = self.pipeline.scheduler.submit(request);
        self.records.insert(id, record);
        id
    }

    pub fn cancel(&mut self, id: SequenceId) {
        self.pipeline.scheduler.remove(id);
    }

    pub fn advance(&mut self) {
        let mut events = Vec::new();
        self.pipeline.advance(&mut events).unwrap();
        let finished = events.iter().filter(|(_, event)| matches!(event, Event::Finished(_))).map(|(id, _)| id);
        self.check_fairness(self.scheduler.running.keys().chain(finished).copied().collect());
        assert!(self.step.spans.is_sorted_by_key(|&[_, count]| count > 1));
        events.into_iter().for_each(|(id, event)| self.records.get_mut(&id).unwrap().note(event));

        let holdings: Vec<_> = self.scheduler.running.values().map(|sequence| &sequence.holding).collect();
        self.scheduler.cache.audit(&holdings, self.scheduler.resources.step.slots);
    }

    fn check_fairness(&mut self, ran: Vec<SequenceId>) {
        let Scheduler { running, waiting, resources, .. } = &self.scheduler;
        let oldest = ran.iter().min().and_then(|id| running.get(id)).filter(|_| resources.serves);
        assert!(oldest.is_none_or(|it| it.granted > 0 || it.ready() == 0), "the oldest sequence stalled");
        // A request that is older than all that run has nobody to wait for, so none may be admitted past it.
        let was_passed_over = waiting.keys().next().is_some_and(|first| ran.iter().all(|id| id > first));
        assert!(!was_passed_over || ran.iter().all(|id| self.ran.contains(id)), "the oldest request was overtaken");
        self.ran = ran;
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
