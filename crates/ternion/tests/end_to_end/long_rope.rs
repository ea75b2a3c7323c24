//! LongRoPE, under which a sequence that outgrows the original context has other keys for all of its tokens.

use ternion_engine::{Engine, Event, Request, Workload};
use ternion_plan::Backend;

use crate::architectures::tolerance;
use crate::limited::Limited;
use crate::speculation::speculating;
use crate::support::{Errors, backend, data, engine, limits};

const MODEL: &str = "phi3-long";
const ORIGINAL_CONTEXT: usize = 100;

fn alone() -> Engine {
    engine(data(MODEL), backend(), limits(Workload::Batch(1), 256, 64)).0
}

/// Each token must have the score that it has when the sequence before it is read at once, as in transformers.
fn assert_scored_by_length(engine: &mut Engine, prompts: &[usize]) {
    let mut sequences = Vec::from_iter(prompts.iter().map(|&length| {
        let prompt = Vec::from_iter((0..length as u32).map(|at| at * at % 29));
        let request = Request { prompt: prompt.clone(), max_tokens: 20, logprobs: Some(0), ..Request::default() };
        (engine.submit(request).unwrap(), prompt, Vec::new())
    }));
    let mut events = Vec::new();
    while !engine.is_idle() {
        engine.step(&mut events).unwrap();
    }
    for (id, event) in events {
        let (_, tokens, scores) = sequences.iter_mut().find(|(own, ..)| *own == id).unwrap();
        if let Event::Token(token, Some(logprobs)) = event {
            tokens.push(token);
            scores.push(logprobs.logprob);
        }
    }
    let mut reference = alone();
    for ((_, tokens, scores), &prompt) in sequences.iter().zip(prompts) {
        // The token at a position comes from a sequence of that length.
        let mut score_within =
            |length: usize| reference.score(&tokens[..length.min(tokens.len())], 64, drop).unwrap().logprobs;
        let [short, long] = [ORIGINAL_CONTEXT, usize::MAX].map(&mut score_within);
        let (got, expected): (Vec<f32>, Vec<f64>) = (prompt..)
            .zip(scores)
            .filter(|&(position, _)| position != ORIGINAL_CONTEXT)
            .map(|(position, &score)| {
                (score, f64::from(short.get(position - 1).unwrap_or(&long[position - 1]).to_owned()))
            })
            .unzip();
        let errors = Errors::between(&got, &expected);
        assert!(scores.len() == 20 && errors.are_within(tolerance(MODEL)), "after {prompt}: {errors:?}");
    }
}

#[test]
fn a_sequence_changes_its_frequencies_as_it_grows_and_shares_no_prefix_across_that() {
    let service = limits(Workload::Service { sequences: Some(3) }, 256, 64);
    let backends: [fn() -> Box<dyn Backend>; 2] = [backend, || Box::new(Limited::new(|_| true))];
    for backend in backends {
        let batch = engine(data(MODEL), backend(), limits(Workload::Batch(1), 256, 64)).0;
        for mut engine in
            [batch, engine(data(MODEL), backend(), service).0, speculating(MODEL, Some(MODEL), backend(), service)]
        {
            // The prompts all begin alike.
            assert_scored_by_length(&mut engine, &[90]);
            assert_scored_by_length(&mut engine, &[130, 70, 100, 101, 99]);
        }
    }
}
