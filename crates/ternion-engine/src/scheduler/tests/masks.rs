//! Guides on the real pool of threads, which block until the test lets them go on.

use std::sync::{Condvar, Mutex};
use std::time::{Duration, Instant};

use super::device::alone;
use super::*;
use crate::guide::MaskPool;

#[derive(Debug, Default)]
struct Gate {
    /// Whether it is open, and how many calls have reached it.
    state: Mutex<(bool, usize)>,
    changed: Condvar,
}

impl Gate {
    fn pass(&self) {
        let mut state = self.state.lock().unwrap();
        state.1 += 1;
        let waited = self.changed.wait_timeout_while(state, Duration::from_secs(20), |(is_open, _)| !*is_open);
        assert!(!waited.unwrap().1.timed_out(), "nobody opened the gate");
    }

    fn open(&self) {
        self.state.lock().unwrap().0 = true;
        self.changed.notify_all();
    }

    fn calls(&self) -> usize {
        self.state.lock().unwrap().1
    }
}

/// Allows a third of the tokens. Once it has taken `free_tokens`, each call goes through the gate.
#[derive(Clone, Debug)]
struct Gated {
    gate: Arc<Gate>,
    free_tokens: usize,
    last: u32,
}

impl Guide for Gated {
    fn allow(&mut self, mask: &mut [u32]) -> Result<bool, String> {
        if self.free_tokens == 0 {
            self.gate.pass();
        }
        mask.fill(0x4924_9249 << (self.last % 3));
        Ok(true)
    }

    fn advance(&mut self, token: u32) -> Result<(), String> {
        self.free_tokens = self.free_tokens.saturating_sub(1);
        if self.free_tokens == 0 {
            self.gate.pass();
        }
        self.last = token;
        Ok(())
    }

    fn fork(&self) -> Box<dyn Guide> {
        Box::new(self.clone())
    }
}

fn pooled(kind: Kind, runs_ahead: bool) -> Rig {
    Rig::with_masks(resources(kind, 32, 128, 200), runs_ahead, Box::new(MaskPool::start().unwrap()))
}

fn submit_gated(rig: &mut Rig, gate: &Arc<Gate>, free_tokens: usize, group: u64) -> SequenceId {
    let with = |free_tokens| {
        let guide = Box::new(Gated { gate: gate.clone(), free_tokens, last: 0 });
        Request { guide: Some(guide), group: Some(group), ..request(text(1, 60), 20) }
    };
    rig.submit_expecting(alone(&with(usize::MAX)), with(free_tokens))
}

fn advance_until(rig: &mut Rig, has_happened: impl Fn(&Rig) -> bool) {
    let started = Instant::now();
    while !has_happened(rig) {
        assert!(started.elapsed() < Duration::from_secs(15), "it never happened");
        rig.advance();
    }
}

#[test]
fn choices_whose_guides_block_hold_up_neither_a_plain_request_nor_a_guided_one() {
    for (kind, runs_ahead) in KINDS.into_iter().flat_map(|kind| [(kind, true), (kind, false)]) {
        for free_tokens in [0, 4] {
            let mut rig = pooled(kind, runs_ahead);
            let gate = Arc::default();
            let blocked = [(); 20].map(|()| submit_gated(&mut rig, &gate, free_tokens, 1));
            advance_until(&mut rig, |_| gate.calls() > 0);
            // They have the same prompt as those that are blocked.
            let plain = rig.submit(request(text(1, 60), 30));
            advance_until(&mut rig, |rig| rig.records[&plain].finished);
            let guided = submit_gated(&mut rig, &gate, usize::MAX, 2);
            advance_until(&mut rig, |rig| rig.records[&guided].finished);
            assert!(blocked.iter().all(|id| rig.records[id].output.len() <= free_tokens));
            gate.open();
            advance_until(&mut rig, |rig| rig.scheduler.is_idle());
        }
    }
}

#[test]
fn a_request_alone_sleeps_until_its_mask_comes_and_repeats_no_step() {
    for free_tokens in [0, 4] {
        let mut rig = pooled(Kind::Hybrid, true);
        let gate = Arc::default();
        submit_gated(&mut rig, &gate, free_tokens, 1);
        advance_until(&mut rig, |_| gate.calls() > 0);
        let started = Instant::now();
        (0..10).for_each(|_| rig.advance());
        assert!(started.elapsed() >= Duration::from_millis(10), "the loop spins");
        gate.open();
        advance_until(&mut rig, |rig| rig.scheduler.is_idle());
        // The prompt has two chunks, so that a state is saved.
        assert_eq!(rig.device.calls.iter().filter(|&&call| call == "begin").count(), 1 + 20);
    }
}

#[test]
fn the_guide_of_a_cancelled_sequence_is_called_no_more_and_is_dropped() {
    let mut rig = pooled(Kind::Hybrid, true);
    let gate = Arc::default();
    let id = submit_gated(&mut rig, &gate, 4, 1);
    advance_until(&mut rig, |_| gate.calls() > 0);
    rig.cancel(id);
    gate.open();
    advance_until(&mut rig, |_| Arc::strong_count(&gate) == 1);
    assert_eq!(gate.calls(), 1);
    rig.run(request(text(2, 40), 5));
}

#[test]
fn a_guide_that_panics_fails_only_its_own_request() {
    #[derive(Debug)]
    struct Buggy;
    impl Guide for Buggy {
        fn allow(&mut self, _: &mut [u32]) -> Result<bool, String> {
            panic!("planned")
        }
        fn advance(&mut self, _: u32) -> Result<(), String> {
            Ok(())
        }
        fn fork(&self) -> Box<dyn Guide> {
            Box::new(Self)
        }
    }
    let mut rig = pooled(Kind::Attention, true);
    let failure = Event::Finished(FinishReason::GuideFailed("it met a bug, which standard error describes".into()));
    rig.submit_expecting(vec![failure], Request { guide: Some(Box::new(Buggy)), ..request(text(1, 10), 5) });
    submit_gated(&mut rig, &Arc::default(), usize::MAX, 1);
    advance_until(&mut rig, |rig| rig.records.values().all(|record| record.finished));
}

#[test]
fn once_one_choice_proves_slow_all_give_way() {
    /// Counts its calls at the usual priority.
    #[derive(Clone, Debug)]
    struct Sleepy(Arc<Mutex<usize>>);
    impl Guide for Sleepy {
        fn allow(&mut self, _: &mut [u32]) -> Result<bool, String> {
            *self.0.lock().unwrap() += usize::from(std::thread::current().name().unwrap().starts_with("ternion-mask"));
            std::thread::sleep(Duration::from_millis(10));
            Ok(false)
        }
        fn advance(&mut self, _: u32) -> Result<(), String> {
            Ok(())
        }
        fn fork(&self) -> Box<dyn Guide> {
            Box::new(self.clone())
        }
    }
    let mut rig = pooled(Kind::Attention, false);
    let guide = Sleepy(Arc::default());
    for _ in 0..30 {
        let plain = Request { group: Some(1), ..request(text(1, 3), 2) };
        rig.submit_expecting(alone(&plain), Request { guide: Some(guide.fork()), ..plain });
    }
    advance_until(&mut rig, |rig| rig.scheduler.is_idle());
    assert!((1..30).contains(&*guide.0.lock().unwrap()), "{guide:?}");
}
