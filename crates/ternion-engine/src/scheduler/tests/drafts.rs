use std::array::from_fn;

use ternion_plan::SamplingRow;

use super::device::VOCABULARY;
use super::*;
use crate::speculation::{DraftModel, Prices};

/// A row costs a tenth of a step, and so does a step of the draft model.
fn speculating(mut resources: Resources, looks_up: bool, has_model: bool, fixed_tokens: Option<usize>) -> Resources {
    let prices = |scale: f32| {
        let by_rows = from_fn(|rows| if rows == 0 { 0.0 } else { scale * (9 + rows) as f32 });
        Prices { by_rows, per_position: 0.0, waiting: scale }
    };
    let rows = resources.step.outputs.min(resources.step.tokens);
    let model = has_model.then(|| DraftModel { vocabulary: VOCABULARY as usize, prices: prices(0.1) });
    resources.drafting = Some(Drafting { looks_up, model, fixed_tokens, rows, prices: prices(1.0) });
    resources.step.sequences = rows;
    resources
}

/// Its output has only so many distinct tokens, or any number if that is zero.
fn limited_to(top_k: usize, request: Request) -> Request {
    Request { sampling: SamplingRow { top_k: top_k as u32, ..request.sampling }, ..request }
}

#[test]
fn drafts_change_no_answer_whatever_else_happens() {
    let mut totals = [[0; 4]; 3];
    for seed in 0..900 {
        let (dice, [looks_up, has_model]) = (&mut Dice(seed as u64), [seed % 3 != 0, seed % 3 != 1]);
        let fixed_tokens = (dice.below(2) == 0).then(|| 1 + dice.below(9));
        let resources = speculating(dice.resources(STATELESS_KINDS[seed / 3 % 3]), looks_up, has_model, fixed_tokens);
        let mut rig = Rig::tardy(resources, seed % 2 == 0, seed as u64).with_draft_errors(dice.below(60) as u32);
        dice.play(&mut rig, |dice, request| limited_to(dice.below(4), request));
        let Activity { accepted_tokens, drafted_tokens, preemptions, cached_tokens, .. } = rig.scheduler.activity();
        let counts = [accepted_tokens, drafted_tokens - accepted_tokens, preemptions, cached_tokens];
        totals[seed % 3].iter_mut().zip(counts).for_each(|(total, count)| *total += count);
    }
    let is_rough = |counts: &[u64; 4]| counts.iter().zip([10_000, 10_000, 100, 10_000]).all(|(&it, least)| it > least);
    assert!(totals.iter().all(is_rough), "too gentle: {totals:?}");
}

/// A flaw in the draft model's cache would change no answer, and shows only here.
#[test]
fn a_draft_model_that_equals_the_main_one_is_never_wrong() {
    let mut drafted = 0;
    for seed in 0..400 {
        let dice = &mut Dice(seed);
        let mut rig =
            Rig::new(speculating(dice.resources(STATELESS_KINDS[seed as usize % 3]), false, true, None), seed % 2 == 0);
        dice.play(&mut rig, |_, request| Request { penalties: Penalties::default(), guide: None, ..request });
        let activity = rig.scheduler.activity();
        assert_eq!(activity.accepted_tokens, activity.drafted_tokens, "seed {seed}");
        drafted += activity.drafted_tokens;
    }
    assert!(drafted > 100_000, "too gentle: {drafted}");
}

/// What became of 2,000 tokens for each of `sequences`, and in how many of the device's calls.
fn decode(sequences: usize, looks_up: bool, draft_errors: Option<u32>, top_k: usize) -> (Activity, Vec<&'static str>) {
    let resources = speculating(resources(Kind::Attention, sequences, 8, 600), looks_up, draft_errors.is_some(), None);
    let mut rig = Rig::new(resources, true).with_draft_errors(draft_errors.unwrap_or(0));
    (0..sequences).for_each(|topic| _ = rig.submit(limited_to(top_k, request(text(topic as u32, 1), 2000))));
    rig.drain();
    (rig.scheduler.activity(), rig.device.calls.clone())
}

#[test]
fn drafts_grow_while_they_are_accepted_and_all_but_stop_while_they_are_not() {
    for (good, bad) in [((true, None, 1), (true, None, 20)), ((false, Some(2), 0), (false, Some(100), 0))] {
        let [good, bad] = [good, bad].map(|(looks_up, errors, top_k)| decode(1, looks_up, errors, top_k).0);
        assert!(good.accepted_tokens > 1600 && bad.drafted_tokens < 200, "{good:?} {bad:?}");
    }
}

#[test]
fn a_draft_model_that_was_given_up_is_tried_again() {
    let mut rig = Rig::new(speculating(resources(Kind::Attention, 1, 64, 99), false, true, None), false);
    rig = rig.with_draft_errors(100);
    rig.submit(request(text(1, 10), 2000));
    (0..1000).for_each(|_| rig.advance());
    rig = rig.with_draft_errors(0);
    rig.drain();
    assert!(rig.scheduler.activity().accepted_tokens > 700);
}

#[test]
fn a_full_batch_has_no_drafts_and_steps_with_none_are_queued_ahead() {
    for (activity, calls) in [decode(8, true, None, 1), decode(1, true, None, 0)] {
        assert_eq!(activity.drafted_tokens, 0);
        assert!(!calls.windows(2).rev().skip(1).any(|pair| pair == ["collect"; 2]), "the device ran dry");
    }
}
