use std::array::from_fn;

use ternion_plan::SamplingRow;

use super::device::VOCABULARY;
use super::*;
use crate::speculation::{DraftModel, Prices};

/// The first stands for one that is in step too, as it is where a model is recurrent.
const DRAFT_KINDS: [DraftKind; 3] = [DraftKind::Lagging, DraftKind::Head, DraftKind::BorrowingHead];

/// A row costs a tenth of a step, and so does a step of the draft model.
fn speculating(
    mut resources: Resources,
    looks_up: bool,
    kind: Option<DraftKind>,
    fixed_tokens: Option<usize>,
) -> Resources {
    let prices = |scale: f32| {
        let by_rows = from_fn(|rows| if rows == 0 { 0.0 } else { scale * (9 + rows) as f32 });
        Prices { by_rows, per_position: 0.0, waiting: scale }
    };
    let rows = resources.step.outputs.min(resources.step.tokens);
    let kind =
        kind.map(|kind| if kind == DraftKind::Lagging && resources.recurrent { DraftKind::InStep } else { kind });
    let model = kind.map(|kind| DraftModel { kind, vocabulary: VOCABULARY as usize, prices: prices(0.1) });
    resources.draft_slots = resources.seats + 2;
    resources.step.slots += resources.draft_slots;
    let guesses = if resources.recurrent { resources.draft_slots } else { usize::MAX };
    resources.drafting = Some(Drafting { looks_up, model, fixed_tokens, rows, guesses, prices: prices(1.0) });
    resources.step.sequences = rows;
    if kind == Some(DraftKind::Head) && resources.step.blocks[0] == 0 {
        resources.step.blocks[0] = resources.blocks[0];
        resources.step.table_entries += resources.seats * resources.blocks[0];
    }
    resources
}

/// Its output has only so many distinct tokens, or any number if that is zero.
fn limited_to(top_k: usize, request: Request) -> Request {
    Request { sampling: SamplingRow { top_k: top_k as u32, ..request.sampling }, ..request }
}

#[test]
fn drafts_change_no_answer_whatever_else_happens() {
    let mut totals = [[[0; 4]; 3]; KINDS.len()];
    for seed in 0..1800 {
        let (dice, [looks_up, has_model]) = (&mut Dice(seed as u64), [seed % 3 != 0, seed % 3 != 1]);
        let fixed_tokens = (dice.below(2) == 0).then(|| 1 + dice.below(9));
        let (kind, draft_kind) = (seed / 3 % KINDS.len(), has_model.then(|| DRAFT_KINDS[dice.below(3)]));
        let resources = speculating(dice.resources(KINDS[kind]), looks_up, draft_kind, fixed_tokens);
        let mut rig = Rig::tardy(resources, dice.below(2) == 0, seed as u64).with_draft_errors(dice.below(60) as u32);
        dice.play(&mut rig, |dice, request| limited_to(dice.below(4), request));
        let Activity { accepted_tokens, drafted_tokens, preemptions, cached_tokens, .. } = rig.scheduler.activity();
        let counts = [accepted_tokens, drafted_tokens - accepted_tokens, preemptions, cached_tokens];
        totals[kind][seed % 3].iter_mut().zip(counts).for_each(|(total, count)| *total += count);
    }
    let is_rough = |counts: &[u64; 4]| counts.iter().zip([3000, 3000, 30, 3000]).all(|(&it, least)| it > least);
    assert!(totals.iter().flatten().all(is_rough), "too gentle: {totals:?}");
}

/// A flaw in the draft model's cache or state would change no answer, and shows only here.
#[test]
fn a_draft_model_that_equals_the_main_one_is_never_wrong() {
    let mut drafted = [0; DRAFT_KINDS.len()];
    for seed in 0..1080 {
        let (dice, kind) = (&mut Dice(seed as u64), seed / 2 % DRAFT_KINDS.len());
        let resources =
            speculating(dice.resources(KINDS[seed / 6 % KINDS.len()]), false, Some(DRAFT_KINDS[kind]), None);
        let mut rig = Rig::new(resources, seed % 2 == 0);
        dice.play(&mut rig, |_, request| Request { penalties: Penalties::default(), guide: None, ..request });
        let activity = rig.scheduler.activity();
        assert_eq!(activity.accepted_tokens, activity.drafted_tokens, "seed {seed}");
        drafted[kind] += activity.drafted_tokens;
    }
    assert!(drafted.iter().all(|&tokens| tokens > 100_000), "too gentle: {drafted:?}");
}

#[test]
fn a_state_is_saved_at_the_end_of_a_block_that_a_draft_runs_past() {
    for draft_kind in DRAFT_KINDS {
        let mut rig = Rig::new(speculating(resources(Kind::Hybrid, 1, 64, 20), false, Some(draft_kind), Some(3)), true);
        let (_, answer) = rig.run(request(text(1, 10), 100));
        assert!(rig.scheduler.activity().accepted_tokens > 70);
        assert_eq!(rig.run(request([text(1, 10), answer].concat(), 1)).0, 96, "{draft_kind:?}");
    }
}

#[test]
fn the_last_guess_is_read_only_once_the_step_that_tries_it_is_queued() {
    let mut rig = Rig::new(speculating(resources(Kind::Hybrid, 1, 64, 4), false, Some(DraftKind::Head), Some(2)), true);
    rig.run(request(text(1, 10), 4));
    let guesses = "begin conclude begin conclude collect";
    assert_eq!(rig.device.calls.join(" "), format!("begin conclude collect {guesses} begin conclude collect collect"));
}

/// What became of 2,000 tokens for each of `sequences`, and in how many of the device's calls.
fn decode(sequences: usize, looks_up: bool, draft_errors: Option<u32>, top_k: usize) -> (Activity, Vec<&'static str>) {
    let kind = draft_errors.map(|_| DraftKind::Lagging);
    let resources = speculating(resources(Kind::Attention, sequences, 8, 600), looks_up, kind, None);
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
    let mut rig =
        Rig::new(speculating(resources(Kind::Attention, 1, 64, 99), false, Some(DraftKind::Lagging), None), false);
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
