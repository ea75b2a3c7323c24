//! A guide travels with its buffers: to whatever makes its next masks, and back to its sequence.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::rules::{MaskRules, allows};
use crate::scheduler::GroupId;
use crate::{Guide, SequenceId};

/// An ordinary schema's masks take a few milliseconds at most, also with a large vocabulary.
const COSTLY: Duration = Duration::from_millis(25);

/// How long a guide has been taking.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Pace {
    /// A step can wait for it.
    Quick,
    /// It takes longer than that, as any may where steps are short.
    Slow,
    /// It would hold up even the slow ones.
    Costly,
}

/// The masks for a sequence's next token, and for the one after each token of its draft.
pub struct MaskJob {
    pub id: SequenceId,
    pub group: GroupId,
    /// Its part of the time that a step can spare for masks.
    pub allowance: Duration,
    /// A moving average of the time that it takes.
    pub(super) cost: Duration,
    /// Why the next token has no mask.
    pub failure: Option<String>,
    /// It dangles once the sequence is gone.
    owner: Weak<()>,
    guide: Box<dyn Guide>,
    rules: MaskRules,
    /// That of the next token.
    position: usize,
    /// The tokens before it that the guide has yet to take.
    unseen: Vec<u32>,
    draft: Vec<u32>,
    /// Room for a mask at each depth, end to end.
    masks: Vec<u32>,
    /// Whether each depth has a mask, as far as the guide went along with the draft.
    is_masked: Vec<bool>,
}

impl MaskJob {
    /// Whether its sequence is still there.
    pub fn is_wanted(&self) -> bool {
        self.owner.strong_count() > 0
    }

    /// How far it should give way to other work.
    pub fn pace(&self) -> Pace {
        match self.cost {
            cost if cost > COSTLY => Pace::Costly,
            cost if cost > self.allowance => Pace::Slow,
            _ => Pace::Quick,
        }
    }

    /// It calls the guide no more once its sequence is gone.
    pub fn run(&mut self) {
        let started = Instant::now();
        let outcome = catch_unwind(AssertUnwindSafe(|| self.make_masks()));
        self.failure = outcome.unwrap_or_else(|_| Err("it met a bug, which standard error describes".into())).err();
        self.cost = (3 * self.cost + started.elapsed()) / 4;
    }

    /// The mask, if any, for the next token and then for each depth of the draft that the guide allows.
    pub fn masks(&self) -> impl Iterator<Item = Option<&[u32]>> {
        self.masks.chunks(self.rules.words()).zip(&self.is_masked).map(|(mask, is_masked)| is_masked.then_some(mask))
    }

    fn make_masks(&mut self) -> Result<(), String> {
        let Self { owner, guide, rules, position, unseen, draft, masks, is_masked, .. } = self;
        let is_wanted = || owner.strong_count() > 0;
        let words = rules.words();
        masks.resize((1 + draft.len()) * words, 0);
        is_masked.clear();
        unseen.iter().take_while(|_| is_wanted()).try_for_each(|&token| guide.advance(token))?;
        if !is_wanted() {
            return Ok(());
        }
        is_masked.push(rules.fill(Some(&mut **guide), *position, &mut masks[..words])?);

        // A failure here only cuts the draft short. If the sequence gets that far, the guide itself will fail.
        let mut fork = None;
        for (depth, &token) in (1..).zip(&*draft) {
            let (before, mask) = masks[(depth - 1) * words..][..2 * words].split_at_mut(words);
            if !is_wanted() || (is_masked[depth - 1] && !allows(before, token)) {
                break;
            }
            let fork = fork.get_or_insert_with(|| guide.fork());
            let filled = fork.advance(token).and_then(|()| rules.fill(Some(&mut **fork), *position + depth, mask));
            let Ok(has_mask) = filled else { break };
            is_masked.push(has_mask);
        }
        Ok(())
    }
}

/// A sequence's end of its guide.
pub struct Guidance {
    /// `None` while it is away.
    job: Option<Box<MaskJob>>,
    /// The position whose mask was asked for last.
    asked: Option<usize>,
    /// The draft that the next job is for.
    pub draft: Vec<u32>,
    _alive: Arc<()>,
}

impl Guidance {
    pub fn new(id: SequenceId, group: GroupId, guide: Box<dyn Guide>, rules: MaskRules, prompt_len: usize) -> Self {
        let alive = Arc::new(());
        let job = MaskJob {
            id,
            group,
            allowance: Duration::ZERO,
            cost: Duration::ZERO,
            failure: None,
            owner: Arc::downgrade(&alive),
            guide,
            rules,
            position: prompt_len,
            unseen: Vec::new(),
            draft: Vec::new(),
            masks: Vec::new(),
            is_masked: Vec::new(),
        };
        Self { job: Some(Box::new(job)), asked: None, draft: Vec::new(), _alive: alive }
    }

    pub fn has_asked(&self, position: usize) -> bool {
        self.asked == Some(position)
    }

    /// The job for the token after `tokens`, unless that has been asked for.
    pub fn ask(&mut self, tokens: &[u32]) -> Option<Box<MaskJob>> {
        if self.asked.replace(tokens.len()) == Some(tokens.len()) {
            return None;
        }
        let mut job = self.job.take().expect("the last token needed its mask");
        tokens[job.position..].clone_into(&mut job.unseen);
        job.position = tokens.len();
        job.draft.clear();
        job.draft.append(&mut self.draft);
        Some(job)
    }

    pub fn take_back(&mut self, job: Box<MaskJob>) {
        self.job = Some(job);
    }

    /// The job for the token at `position`, once it is finished.
    pub fn finished(&self, position: usize) -> Option<&MaskJob> {
        self.job.as_deref().filter(|_| self.has_asked(position))
    }
}
