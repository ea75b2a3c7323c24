//! What only models with a sliding window do.

use super::*;

/// Room for a step of 128 tokens beside a window, and for this many more blocks.
fn rig(spare_blocks: usize) -> Rig {
    let blocks = (WINDOW + 128).div_ceil(BLOCK_TOKENS) + 1 + spare_blocks;
    Rig::new(with_window_blocks(resources(Kind::Sliding, 2, 128, 400), blocks), true)
}

#[test]
fn a_long_sequence_holds_only_its_window_and_takes_whole_steps() {
    let mut rig = rig(0);
    let id = rig.submit(request(text(1, 128 * 30), 500));
    for _ in 0..30 {
        rig.advance();
        assert_eq!(rig.step.tokens.len(), 128);
    }
    rig.drain();
    assert_eq!((rig.records[&id].output.len(), rig.scheduler.activity().preemptions), (500, 0));
}

#[test]
fn a_long_prompt_passing_through_spares_the_windows_that_conversations_go_on_from() {
    let mut rig = rig(8);
    let (_, answer) = rig.run(request(text(1, 1000), 300));
    rig.run(request(text(2, 4000), 1));
    // One client drops the answer, and another keeps it.
    assert_eq!(rig.run(request([text(1, 1000), text(3, 10)].concat(), 1)).0, 992);
    assert_eq!(rig.run(request([text(1, 1000), answer, text(3, 10)].concat(), 1)).0, 1280);
}

#[test]
fn a_prefix_whose_window_is_gone_is_computed_again_and_then_kept() {
    let mut rig = rig(8);
    let cached = [2, 3, 4].map(|user| rig.run(request([text(1, 640), text(user, 2000)].concat(), 1)).0);
    assert_eq!(cached, [0, 0, 640]);
}
