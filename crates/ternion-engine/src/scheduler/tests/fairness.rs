//! A request with many sequences gets one request's share.

use super::*;

fn submit_group(rig: &mut Rig, group: u64, requests: impl Iterator<Item = Request>) -> Vec<SequenceId> {
    requests.map(|request| rig.submit(Request { group: Some(group), ..request })).collect()
}

fn running(rig: &Rig, ids: &[SequenceId]) -> usize {
    ids.iter().filter(|id| rig.scheduler.running.contains_key(id)).count()
}

#[test]
fn a_newcomer_gets_an_equal_share_of_the_seats_at_once_and_nobody_is_displaced_twice() {
    for (kind, runs_ahead) in KINDS.into_iter().flat_map(|kind| [(kind, true), (kind, false)]) {
        let mut rig = Rig::new(resources(kind, 8, 128, 200), runs_ahead);
        let first = submit_group(&mut rig, 1, (0..128).map(|_| request(text(1, 40), 100)));
        (0..10).for_each(|_| rig.advance());
        assert_eq!(running(&rig, &first), 8);

        let second = submit_group(&mut rig, 2, (0..128).map(|_| request(text(2, 10), 100)));
        rig.advance();
        assert_eq!([&first, &second].map(|ids| running(&rig, ids)), [4, 4], "{kind:?}");
        let third = [rig.submit(request(text(3, 10), 50))];
        rig.advance();
        assert_eq!([&first[..], &second, &third].map(|ids| running(&rig, ids)), [4, 3, 1], "{kind:?}");
        rig.drain();
        assert_eq!(rig.scheduler.activity().preemptions, 4 + 1, "{kind:?}");
    }
}

#[test]
fn a_newcomer_gets_blocks_at_once_and_keeps_them() {
    for kind in KINDS {
        let mut rig = Rig::new(resources(kind, 16, 512, 30), true);
        submit_group(&mut rig, 1, (0..40).map(|topic| request(text(topic, 70), 200)));
        (0..10).for_each(|_| rig.advance());
        let newcomer = rig.submit(request(text(100, 400), 200));
        while !rig.records[&newcomer].finished {
            rig.advance();
            assert!(running(&rig, &[newcomer]) == 1 || rig.records[&newcomer].finished, "{kind:?}");
        }
        rig.drain();
    }
}

#[test]
fn nobody_is_displaced_for_a_prompt_that_would_not_fit_anyway() {
    let mut rig = Rig::new(resources(Kind::Attention, 8, 512, 20), false);
    submit_group(&mut rig, 1, (0..4).map(|_| request(text(1, 330), 20)));
    (0..3).for_each(|_| rig.advance());
    rig.run(request(text(2, 320), 5));
    assert_eq!(rig.scheduler.activity().preemptions, 0);
}

#[test]
fn many_short_prompts_of_one_request_leave_a_longer_one_half_of_the_prefill() {
    let mut rig = Rig::new(resources(Kind::Attention, 8, 64, 500), false);
    submit_group(&mut rig, 1, (0..128).map(|topic| request(text(topic, 100), 1)));
    (0..10).for_each(|_| rig.advance());
    let newcomer = rig.submit(request(text(150, 320), 1));
    (0..320 / 32).for_each(|_| rig.advance());
    assert!(rig.records[&newcomer].finished);
}

#[test]
fn requests_take_turns_at_a_single_seat() {
    let mut rig = Rig::new(resources(Kind::Attention, 1, 64, 20), false);
    let groups = [1, 2].map(|group| submit_group(&mut rig, group, (0..20).map(|_| request(text(1, 10), 5))));
    rig.advance();
    let newcomer = rig.submit(request(text(2, 10), 5));
    let finished = |rig: &Rig| groups.each_ref().map(|ids| ids.iter().filter(|id| rig.records[id].finished).count());
    while !rig.records[&newcomer].finished {
        rig.advance();
    }
    assert_eq!(finished(&rig), [2, 1]);
    (0..10 * 5).for_each(|_| rig.advance());
    assert_eq!(finished(&rig), [7, 6]);
}
