//! The step loop on the pretend device. Every step is audited, and every answer is held to the one given alone.

use std::collections::BTreeMap;
use std::ops::Deref;

use ternion_plan::{BLOCK_TOKENS, Sizes};

use super::device::{Pretend, VOCABULARY, alone};
use super::guide::Tardy;
use crate::guide::{Inline, MaskMaker};
use crate::pipeline::Pipeline;
use crate::scheduler::{Resources, Scheduler};
use crate::{Event, Request, SequenceId};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Attention,
    Hybrid,
    Recurrent,
    /// Some layers have a window, and the others full attention.
    Sliding,
    WindowOnly,
    /// Like `Hybrid`, with windows too.
    SlidingHybrid,
}

pub const KINDS: [Kind; 6] =
    [Kind::Attention, Kind::Sliding, Kind::WindowOnly, Kind::Hybrid, Kind::Recurrent, Kind::SlidingHybrid];
pub const WINDOW: usize = 40;

/// A service's, with the fewest slots and output rows that it may have.
pub fn resources(kind: Kind, sequences: usize, tokens: usize, blocks: usize) -> Resources {
    let window = matches!(kind, Kind::Sliding | Kind::WindowOnly | Kind::SlidingHybrid).then_some(WINDOW);
    let blocks = [blocks, window.map_or(0, |_| blocks)];
    let on_device = [if matches!(kind, Kind::Recurrent | Kind::WindowOnly) { 0 } else { blocks[0] }, blocks[1]];
    let step = Sizes {
        tokens,
        sequences,
        outputs: sequences + 8,
        blocks: on_device,
        table_entries: sequences * (on_device[0] + on_device[1]),
        slots: 2 * sequences + 4,
        records: usize::from(u16::MAX),
        ..Sizes::default()
    };
    Resources {
        step,
        seats: sequences,
        drafting: None,
        vocabulary: VOCABULARY as usize,
        blocks,
        window,
        long_from: None,
        adapters: 0,
        ngram_size: 0,
        sight: None,
        prefix_blocks: usize::MAX,
        beside_decode: tokens.div_ceil(4),
        recurrent: matches!(kind, Kind::Hybrid | Kind::Recurrent | Kind::SlidingHybrid),
        draft_slots: 0,
        serves: true,
    }
}

pub fn with_window_blocks(mut resources: Resources, blocks: usize) -> Resources {
    if resources.window.is_some() {
        resources.blocks[1] = blocks;
        resources.step.blocks[1] = blocks;
    }
    resources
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
    /// Age alone then no longer decides who goes first.
    has_groups: bool,
    /// How often a sequence has been without a step for its mask, and for its penalty records.
    pub sat_out: usize,
    pub crowded_out: usize,
}

impl Deref for Rig {
    type Target = Pipeline<Pretend>;

    fn deref(&self) -> &Self::Target {
        &self.pipeline
    }
}

impl Rig {
    pub fn new(resources: Resources, runs_ahead: bool) -> Self {
        Self::with_masks(resources, runs_ahead, Box::new(Inline::default()))
    }

    /// Masks come late, if it is a service.
    pub fn tardy(resources: Resources, runs_ahead: bool, seed: u64) -> Self {
        if resources.serves {
            Self::with_masks(resources, runs_ahead, Box::new(Tardy::new(seed)))
        } else {
            Self::new(resources, runs_ahead)
        }
    }

    pub fn with_masks(resources: Resources, runs_ahead: bool, masks: Box<dyn MaskMaker>) -> Self {
        let pipeline = Pipeline::new(Pretend::new(resources, runs_ahead), masks, resources);
        Self { pipeline, records: BTreeMap::new(), ran: Vec::new(), has_groups: false, sat_out: 0, crowded_out: 0 }
    }

    pub fn with_draft_errors(mut self, percent: u32) -> Self {
        self.pipeline.device.draft_errors = percent;
        self
    }

    pub fn submit(&mut self, request: Request) -> SequenceId {
        self.submit_expecting(alone(&request), request)
    }

    pub fn submit_expecting(&mut self, expected: Vec<Event>, request: Request) -> SequenceId {
        self.has_groups |= request.group.is_some();
        let record = Record { expected, ..Record::default() };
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
        if !self.has_groups {
            self.check_fairness(self.scheduler.running.keys().chain(finished).copied().collect());
        }
        self.check_groups();
        self.sat_out += self.scheduler.running.values().filter(|it| it.held_back > 0).count();
        self.crowded_out += self.scheduler.running.values().filter(|it| it.crowded_out > 0).count();
        assert!(self.step.spans.is_sorted_by_key(|&[_, count]| count > 1));
        events.into_iter().for_each(|(id, event)| self.records.get_mut(&id).unwrap().note(event));

        let holdings: Vec<_> = self.scheduler.running.values().map(|sequence| &sequence.holding).collect();
        self.scheduler.cache.audit(&holdings, self.scheduler.resources.step.slots);
    }

    fn check_fairness(&mut self, ran: Vec<SequenceId>) {
        let Scheduler { running, waiting, resources, .. } = &self.scheduler;
        let oldest = ran.iter().min().and_then(|id| running.get(id)).filter(|_| resources.serves);
        let oldest = oldest.filter(|it| it.guidance.is_none() && it.crowded_out == 0);
        assert!(oldest.is_none_or(|it| it.granted > 0 || it.ready() == 0), "the oldest sequence stalled");
        // A request that is older than all that run has nobody to wait for, so none may be admitted past it.
        let was_passed_over = waiting.keys().next().is_some_and(|first| ran.iter().all(|id| id > first));
        assert!(!was_passed_over || ran.iter().all(|id| self.ran.contains(id)), "the oldest request was overtaken");
        self.ran = ran;
    }

    fn check_groups(&self) {
        let Scheduler { running, waiting, groups, resources, .. } = &self.scheduler;
        assert!(running.len() <= resources.seats);
        for (&id, group) in groups {
            assert_eq!(group.running, running.values().filter(|it| it.group == id).count());
            assert!(group.waiting.iter().all(|member| waiting[member].group == id));
            assert!(group.running + group.waiting.len() > 0);
        }
        assert_eq!(groups.values().map(|group| group.waiting.len()).sum::<usize>(), waiting.len());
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
