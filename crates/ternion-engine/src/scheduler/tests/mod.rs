mod device;
mod drafts;
mod fairness;
mod guide;
mod masks;
mod rig;
mod windows;

use std::collections::BTreeSet;
use std::sync::Arc;

use ternion_plan::{BLOCK_TOKENS, NO_TOKEN};

use self::guide::Whimsical;
use self::rig::{KINDS, Kind, Rig, WINDOW, request, resources, text, with_window_blocks};
use super::*;
use crate::{FinishReason, Guide, Penalties};

const CONTEXT_BLOCKS: usize = 6;

struct Dice(u64);

impl Dice {
    fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (self.0 >> 33) as usize % bound
    }

    /// Most prompts begin like an earlier one, or go on from its answer.
    fn request(&mut self, earlier: &[Vec<u32>], context: usize) -> Request {
        let mut prompt = earlier.get(self.below(earlier.len() + 1)).cloned().unwrap_or_default();
        if self.below(2) == 0 {
            prompt.truncate(self.below(context));
        }
        let more = if prompt.is_empty() { 1 + self.below(80) } else { self.below(3) * self.below(30) };
        prompt.extend(text(self.below(100) as u32, more));
        prompt.truncate([context - 1, context / 3][self.below(2)]);
        Request {
            max_tokens: 1 + self.below(context - prompt.len()),
            min_tokens: self.below(3) * self.below(60),
            cache_salt: (self.below(8) == 0).then(|| ["a", "b"][self.below(2)].into()),
            unsettled: self.below(6),
            penalties: Penalties { repetition: [1.0, 1.5][self.below(2)], ..Penalties::default() },
            guide: (self.below(4) == 0).then(|| Box::new(Whimsical(self.below(1 << 30) as u32)) as Box<dyn Guide>),
            stop_tokens: vec![0],
            logprobs: (self.below(3) == 0).then(|| self.below(4)),
            score_prompt: self.below(5) == 0,
            ..request(prompt, 0)
        }
    }

    fn resources(&mut self, kind: Kind) -> Resources {
        let sequences = 1 + self.below(6);
        let serves = self.below(8) != 0;
        let blocks = if serves { CONTEXT_BLOCKS + self.below(10) } else { CONTEXT_BLOCKS * sequences };
        let mut resources = Resources { serves, ..resources(kind, sequences, sequences + self.below(150), blocks) };
        resources.step.slots = if serves { 2 * sequences + self.below(5) } else { sequences };
        // At the least, the longest history fits.
        resources.step.records = CONTEXT_BLOCKS * BLOCK_TOKENS * (1 + self.below(3));
        resources.prefix_blocks = [0, usize::MAX][self.below(2)];
        // A window and a draft model's lag take at most four blocks.
        with_window_blocks(resources, if serves { 4 + self.below(12) } else { blocks })
    }

    /// Requests come, after `amend`, and some are cancelled. All others must finish. In half of the plays, some come as
    /// groups.
    fn play(&mut self, rig: &mut Rig, amend: impl Fn(&mut Self, Request) -> Request) {
        let mut prompts = Vec::<Vec<u32>>::new();
        let mut cancelled = Vec::new();
        let has_groups = self.below(2) == 0;
        for _ in 0..300 {
            while self.below(16) == 0 {
                let outputs = rig.records.values().map(|record| &record.output[..]);
                let earlier: Vec<_> =
                    prompts.iter().zip(outputs).map(|(prompt, output)| [prompt, output].concat()).collect();
                let request = self.request(&earlier, CONTEXT_BLOCKS * BLOCK_TOKENS);
                let request = amend(self, request);
                let group = has_groups.then(|| self.below(3) as u64);
                for _ in 0..if has_groups && self.below(4) == 0 { 2 + self.below(4) } else { 1 } {
                    prompts.push(request.prompt.clone());
                    rig.submit(Request { group, ..request.clone() });
                }
            }
            if self.below(25) == 0 {
                cancelled.push(SequenceId(prompts.len().saturating_sub(self.below(8)) as u64));
                rig.cancel(cancelled[cancelled.len() - 1]);
            }
            rig.advance();
        }
        rig.drain();
        assert!(rig.records.iter().all(|(id, record)| record.finished || cancelled.contains(id)));
    }
}

#[test]
fn under_arrivals_cancellations_and_memory_pressure_answers_stay_the_same_and_nothing_leaks_or_starves() {
    let (mut totals, mut failures) = ([Activity::default(); KINDS.len()], BTreeSet::new());
    let mut sat_out = 0;
    let mut crowded_out = 0;
    for seed in 0..2400 {
        let dice = &mut Dice(seed as u64);
        let mut rig = Rig::tardy(dice.resources(KINDS[seed / 2 % KINDS.len()]), seed % 2 == 0, seed as u64);
        dice.play(&mut rig, |_, request| request);
        for record in rig.records.values() {
            if let Some(Event::Finished(FinishReason::GuideFailed(reason))) = record.events.last() {
                failures.insert(reason.clone());
            }
        }
        let activity = rig.scheduler.activity();
        let total = &mut totals[seed / 2 % KINDS.len()];
        assert!(rig.scheduler.resources.serves || (activity.preemptions, activity.cached_tokens) == (0, 0));
        sat_out += rig.sat_out;
        crowded_out += rig.crowded_out;
        total.preemptions += activity.preemptions;
        total.cached_tokens += activity.cached_tokens;
    }
    assert!(totals.iter().all(|it| it.preemptions > 200 && it.cached_tokens > 10_000), "too gentle: {totals:?}");
    assert!(sat_out > 10_000 && crowded_out > 1000, "too gentle: {sat_out} {crowded_out}");
    assert_eq!(Vec::from_iter(failures), ["it lost its way", "it stumbled", "no token may come next"]);
}

#[test]
fn a_step_goes_forward_before_the_last_is_read_and_only_a_mask_waits_for_that() {
    let calls = |guide: Option<Box<dyn Guide>>| {
        let mut rig = Rig::new(resources(Kind::Attention, 2, 64, 8), true);
        rig.submit(request(text(1, 10), 2));
        rig.run(Request { guide, stop_tokens: vec![0], ..request(text(2, 10), 2) });
        rig.device.calls.join(" ")
    };
    assert_eq!(calls(None), "begin conclude begin conclude collect collect");
    assert_eq!(calls(Some(Box::new(Whimsical(200)))), "begin conclude begin collect conclude collect");
}

#[test]
fn a_large_request_is_not_starved_by_a_stream_of_small_ones() {
    let mut rig = Rig::new(resources(Kind::Attention, 4, 64, 8), true);
    let mut large = None;
    for turn in 0..400 {
        if turn % 4 == 0 {
            rig.submit(request(text(turn % 100, 20), 20));
        }
        if turn == 20 {
            large = Some(rig.submit(request(text(150, 200), 56)));
        }
        rig.advance();
    }
    assert!(rig.records[&large.unwrap()].finished && !rig.scheduler.is_idle());
}

#[test]
fn requests_that_score_a_prefix_again_and_again_hold_up_none_that_shares_it() {
    for kind in KINDS {
        let mut rig = Rig::new(resources(kind, 8, 64, 200), true);
        rig.run(request(text(1, 230), 1));
        let scoring = || Request { score_prompt: true, ..request(text(1, 230), 1) };
        rig.submit(scoring());
        rig.advance();
        let [plain, _] = [request(text(1, 240), 1), scoring()].map(|request| rig.submit(request));
        rig.advance();
        assert_eq!(rig.records[&plain].cached, Some(224), "{kind:?}");
    }
}

#[test]
fn a_long_prompt_stalls_neither_a_stream_nor_a_short_prompt() {
    for kind in KINDS {
        let mut rig = Rig::new(resources(kind, 4, 512, 200), false);
        let stream = rig.submit(request(text(1, 10), 100));
        rig.advance();
        let long = rig.submit(request(text(2, 4000), 1));
        let short = rig.submit(request(text(3, 50), 1));
        for steps in 1..=20 {
            rig.advance();
            assert_eq!(rig.records[&stream].output.len(), 1 + steps);
            assert!((32..=1 + 128).contains(&rig.step.tokens.len()));
            assert!(steps < 2 || rig.records[&short].finished);
        }
        assert!(!rig.records[&long].finished);
        rig.drain();
    }
}

#[test]
fn a_conversation_stays_cached_across_an_unrelated_request_whether_or_not_its_answers_are_kept() {
    for (kind, keeps_answers) in KINDS.into_iter().flat_map(|kind| [(kind, true), (kind, false)]) {
        let mut rig = Rig::new(resources(kind, 1, 512, 200), true);
        // The header crosses a block boundary in the first turn.
        let header = text(9, 7);
        let mut settled = text(1, 1020);
        let mut reusable = 0;
        for turn in 0..5 {
            let prompt = [&settled[..], &header].concat();
            let (cached, answer) = rig.run(Request { unsettled: header.len(), ..request(prompt.clone(), 150) });
            assert_eq!(cached, reusable / BLOCK_TOKENS * BLOCK_TOKENS, "{kind:?}, turn {turn}");
            if keeps_answers {
                settled = [prompt, answer].concat();
            }
            reusable = settled.len() - usize::from(keeps_answers);
            settled.extend(text(20 + turn, 45));
            rig.run(request(text(50 + turn, 300), 100));
        }
    }
}

#[test]
fn a_recurrent_state_is_saved_where_requests_branch() {
    let mut rig = Rig::new(resources(Kind::Hybrid, 2, 512, 100), true);
    let cached = [2, 3, 4].map(|user| rig.run(request([text(1, 200), text(user, 100)].concat(), 5)).0);
    assert_eq!(cached, [0, 0, 192]);
}

#[test]
fn what_a_cancelled_request_had_prefilled_stays_cached() {
    for kind in KINDS {
        let mut rig = Rig::new(resources(kind, 2, 128, 100), true);
        let id = rig.submit(request(text(1, 2000), 5));
        (0..3).for_each(|_| rig.advance());
        rig.cancel(id);
        assert_eq!(rig.scheduler.activity().cache_usage, 0.0);
        assert_eq!(rig.run(request(text(1, 2000), 5)).0, 3 * 128, "{kind:?}");
    }
}

#[test]
fn requests_that_arrive_together_compute_their_common_prompt_once() {
    for kind in KINDS {
        let mut rig = Rig::new(resources(kind, 4, 128, 100), true);
        let prompts =
            [(330, 0), (330, 0), (330, 100), (200, 100)].map(|(same, own)| [text(1, same), text(2, own)].concat());
        let ids = prompts.map(|prompt| rig.submit(request(prompt, 5)));
        rig.drain();
        assert_eq!(ids.map(|id| rig.records[&id].cached.unwrap()), [0, 320, 320, 192], "{kind:?}");
    }
}

fn salted(salt: Option<&str>) -> Request {
    Request { cache_salt: salt.map(Arc::from), ..request(text(1, 330), 5) }
}

#[test]
fn only_requests_with_the_same_salt_share_a_prefix() {
    for kind in KINDS {
        let mut rig = Rig::new(resources(kind, 4, 128, 100), true);
        let salts = [None, Some("a"), Some(""), Some("A")];
        assert_eq!(salts.map(|salt| rig.run(salted(salt)).0), [0; 4], "{kind:?}");
        assert_eq!(salts.map(|salt| rig.run(salted(salt)).0), [320; 4], "{kind:?}");
    }
}

#[test]
fn a_request_does_not_wait_for_a_prefix_of_another_salt() {
    for kind in KINDS {
        let mut rig = Rig::new(resources(kind, 4, 128, 100), true);
        let ids = [Some("a"), Some("b"), None, Some("a")].map(|salt| rig.submit(salted(salt)));
        rig.advance();
        assert_eq!(ids.map(|id| rig.records[&id].cached), [Some(0), Some(0), Some(0), None], "{kind:?}");
    }
}

#[test]
fn a_salt_goes_with_its_last_block() {
    let mut rig = Rig::new(resources(Kind::Hybrid, 1, 128, 11), true);
    let first = salted(Some("a"));
    let salt = Arc::downgrade(first.cache_salt.as_ref().unwrap());
    rig.run(first);
    assert!(salt.strong_count() > 0);
    rig.run(salted(None));
    assert_eq!(salt.strong_count(), 0);
}

#[test]
fn no_stop_token_comes_before_the_least_length_unless_nothing_else_may() {
    for runs_ahead in [false, true] {
        let mut rig = Rig::new(resources(Kind::Attention, 1, 64, 8), runs_ahead);
        let mut length = |stop_tokens: std::ops::Range<u32>, min_tokens| {
            rig.run(Request { min_tokens, stop_tokens: stop_tokens.collect(), ..request(text(1, 10), 50) }).1.len()
        };
        assert_eq!([0, 1, 7, 50, usize::MAX].map(|least| length(1..300, least)), [0, 1, 7, 50, 50]);
        assert_eq!(length(0..300, 7), 0);
    }
}

#[test]
fn the_prefix_that_was_used_longest_ago_is_evicted_first_and_from_its_end() {
    let mut rig = Rig::new(resources(Kind::Attention, 1, 512, 9), false);
    let mut cached = |topic| rig.run(request(text(topic, 97), 1)).0;
    assert_eq!([1, 2, 1, 3, 1, 2].map(&mut cached), [0, 0, 96, 0, 96, 64]);
}

#[test]
fn old_prefixes_give_way_before_a_light_load_touches_more_of_the_pool() {
    let mut resources = Resources { prefix_blocks: 16, ..resources(Kind::Hybrid, 4, 512, 1000) };
    resources.step.slots = 200;
    let mut rig = Rig::new(resources, false);
    let mut touched = [0; 2];
    for topic in 0..60 {
        rig.submit(request(text(topic, 100), 5));
        while !rig.scheduler.is_idle() {
            rig.advance();
            touched[0] = rig.step.tables.iter().map(|block| block + 1).fold(touched[0], u32::max);
            touched[1] = rig.step.slots.iter().map(|[_, slot]| slot + 1).fold(touched[1], u32::max);
        }
    }
    assert!(touched[0] == 16 + 2 * 4 && touched[1] <= 6, "{touched:?}");
    assert_eq!(rig.run(request(text(58, 100), 5)).0, 96);

    // A heavier load still gets all that it needs.
    (60..64).for_each(|topic| _ = rig.submit(request(text(topic, 3000), 5)));
    rig.drain();
    assert_eq!(rig.scheduler.activity().preemptions, 0);
}

#[test]
fn histories_that_overflow_a_step_take_turns() {
    let mut resources = resources(Kind::Attention, 4, 512, 100);
    resources.step.records = 400;
    let mut rig = Rig::new(resources, true);
    let penalties = Penalties { repetition: 1.5, ..Penalties::default() };
    let penalized = |topic| Request { penalties: penalties.clone(), ..request(text(topic, 190), 200) };
    let ids = [penalized(1), penalized(2), penalized(3), request(text(4, 10), 200)].map(|it| rig.submit(it));
    (0..100).for_each(|_| rig.advance());
    let lengths = ids.map(|id| rig.records[&id].output.len());
    // Two of the three fit, and none sits out twice in a row.
    assert!(lengths[..3].iter().all(|&length| length > 45) && lengths[..3].iter().sum::<usize>() <= 200, "{lengths:?}");
    assert_eq!(lengths[3], 99);
    rig.drain();
}

#[test]
fn logits_without_an_answer_end_the_sequence_with_a_fault() {
    let resources = resources(Kind::Hybrid, 1, 64, 4);
    let mut scheduler = Scheduler::new(resources);
    let id = scheduler.submit(request(text(1, 31), 5));
    let mut schedule = Schedule::default();
    let mut events = Vec::new();
    for _ in 0..2 {
        scheduler.schedule(&mut Vec::new());
        scheduler.grant_tokens();
        scheduler.lay_out(&mut schedule);
    }
    scheduler.accept(&schedule.outputs[0], NO_TOKEN, None, &mut events);
    assert_eq!(events, [(id, Event::Finished(FinishReason::Fault))]);
    assert!(scheduler.is_idle());
    scheduler.cache.audit(&[], resources.step.slots);
}
