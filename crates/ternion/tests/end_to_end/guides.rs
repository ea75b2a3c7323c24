//! Token masks through a real model, with the screened head and the full one, and with steps queued ahead.

use ternion_engine::{Engine, Event, FinishReason, Guide, Penalties, Request, Workload};
use ternion_plan::{Backend, SamplingRow};

use crate::limited::Limited;
use crate::support::{STORY, backend, engine, limits, outcomes};

const CLASSES: u32 = 7;

/// Allows the tokens of one class, which the tokens so far decide.
#[derive(Clone, Debug)]
struct InClass(u32);

impl Guide for InClass {
    fn allow(&mut self, mask: &mut [u32]) -> Result<bool, String> {
        mask.fill(0);
        for token in (self.0 as usize..32 * mask.len()).step_by(CLASSES as usize) {
            mask[token / 32] |= 1 << (token % 32);
        }
        Ok(true)
    }

    fn advance(&mut self, token: u32) -> Result<(), String> {
        self.0 = token / CLASSES % CLASSES;
        Ok(())
    }

    fn fork(&self) -> Box<dyn Guide> {
        Box::new(self.clone())
    }
}

fn engines() -> [Engine; 2] {
    let backends: [Box<dyn Backend>; 2] = [backend(), Box::new(Limited::new(|_| true))];
    backends.map(|backend| engine(STORY, backend, limits(Workload::Batch(3), 64, 64)).0)
}

fn request(guide: Option<InClass>) -> Request {
    let guide = guide.map(|guide| Box::new(guide) as Box<dyn Guide>);
    Request { prompt: vec![1, 300, 400], max_tokens: 20, guide, ..Request::default() }
}

fn tokens(events: &[Event]) -> Vec<u32> {
    events.iter().filter_map(|event| if let Event::Token(token, _) = event { Some(*token) } else { None }).collect()
}

fn obeys(tokens: &[u32]) -> bool {
    tokens[0] % CLASSES == 3 && tokens.windows(2).all(|pair| pair[1] % CLASSES == pair[0] / CLASSES % CLASSES)
}

#[test]
fn a_mask_binds_its_own_row_and_both_heads_agree() {
    for engine in &mut engines() {
        // Log-probabilities need the full head.
        let [screened, full] = [None, Some(5)].map(|logprobs| {
            let sampling = SamplingRow { temperature: 1.5, ..SamplingRow::default() };
            let guided = || Request { logprobs, ..request(Some(InClass(3))) };
            outcomes(engine, [guided(), request(None), Request { sampling, ..guided() }])
        });
        for ((screened, full), is_guided) in screened.iter().zip(&full).zip([true, false, true]) {
            assert_eq!((tokens(screened), obeys(&tokens(full))), (tokens(full), is_guided));
        }
        for event in &full[0] {
            let Event::Token(token, Some(logprobs)) = event else { continue };
            assert!(logprobs.top.iter().all(|(other, _)| other % CLASSES == token % CLASSES));
        }
    }
}

#[test]
fn a_bias_that_bans_all_that_the_guide_allows_fails_only_its_request() {
    for engine in &mut engines() {
        let class = (3..engine.vocabulary() as u32).step_by(CLASSES as usize);
        let penalties = Penalties { biases: class.map(|it| (it, f32::NEG_INFINITY)).collect(), ..Penalties::default() };
        let guided = || request(Some(InClass(3)));
        let [banned, other] = outcomes(engine, [Request { penalties, ..guided() }, guided()]);
        assert!(
            matches!(&banned[..], [_, Event::Finished(FinishReason::GuideFailed(why))] if why.contains("logit bias"))
        );
        assert!(obeys(&tokens(&other)) && other.ends_with(&[Event::Finished(FinishReason::Length)]));
    }
}
