//! Requests that are batched, preempted and found in the prefix cache, against each of them run alone.

use std::collections::BTreeMap;

use ternion_engine::{Duty, Engine, Event, Limits, Logprobs, Request};
use ternion_plan::{Backend, BackendKind};

use crate::architectures::tolerance;
use crate::limited::Limited;
use crate::support::{backend, data, engine, limits};

const CONTEXT: usize = 256;
const ROUTED: [&str; 3] = ["qwen3-moe", "mixtral", "qwen3-next"];

#[derive(Default)]
struct Answer {
    /// The prompt, and then the output.
    tokens: Vec<u32>,
    /// For the last of those.
    logprobs: Vec<Logprobs>,
}

fn letters(seed: usize, count: usize) -> Vec<u32> {
    (0..count).map(|at| ((at + 3) * (at + seed) / 5 + seed) as u32 % 29).collect()
}

fn run(engine: &mut Engine, prompts: Vec<Vec<u32>>) -> Vec<Answer> {
    let (mut answers, mut events) = (BTreeMap::new(), Vec::new());
    for (index, prompt) in prompts.into_iter().enumerate() {
        let (max_tokens, score_prompt) = (40 + 9 * index, index % 4 == 3);
        let request =
            Request { prompt: prompt.clone(), max_tokens, logprobs: Some(2), score_prompt, ..Request::default() };
        answers.insert(engine.submit(request).unwrap(), Answer { tokens: prompt, ..Answer::default() });
    }
    while !engine.is_idle() {
        engine.step(&mut events).unwrap();
    }
    for (id, event) in events {
        let answer = answers.get_mut(&id).unwrap();
        match event {
            Event::Scored(logprobs) => answer.logprobs.push(logprobs),
            Event::Token(token, logprobs) => {
                let logprobs = logprobs.unwrap();
                assert!(logprobs.top[0] == (token, logprobs.logprob) && logprobs.top[1].1 <= logprobs.logprob);
                answer.tokens.push(token);
                answer.logprobs.push(logprobs);
            }
            Event::Started { .. } | Event::Finished(_) => {}
        }
    }
    answers.into_values().collect()
}

fn assert_same_as_alone(name: &str) {
    let mut engine = assert_same_on(backend, name);
    // The CPU's peak is that of the whole process. Buffers are padded, and a step's inputs are not counted.
    if engine.backend().info().kind != BackendKind::Cpu {
        let (planned, peak) = (engine.memory().total(), engine.backend().peak_memory());
        assert!(peak.abs_diff(planned) < 32 << 10, "{name}: {peak} bytes, where {planned} were planned");
    }
    // Like a GPU, this one has a token in flight when its sequence is preempted.
    assert_same_on(|| Box::new(Limited::new(|_| true)), name);
}

/// Returns the engine that ran the requests together.
fn assert_same_on(backend: fn() -> Box<dyn Backend>, name: &str) -> Engine {
    let service = limits(Duty::Service { sequences: Some(6) }, CONTEXT, 96);
    // A budget with room for less than two contexts. A model with no cache is never short of it.
    let roomy = engine(data(name), backend(), service).0.memory();
    let max_memory = (roomy.cache > 0).then_some(roomy.weights + roomy.working + roomy.states + roomy.cache / 4);
    let (mut shared, _) = engine(data(name), backend(), Limits { max_memory, ..service });

    let prompts = (0..8).map(|index| [letters(index % 2, 45), letters(index + 2, 3 * index)].concat());
    let first = run(&mut shared, prompts.collect());
    let follow_ups = first.iter().rev().take(3).map(|answer| [&answer.tokens[..], &letters(20, 9)].concat());
    let second = run(&mut shared, follow_ups.collect());
    let activity = shared.activity();
    assert!(activity.cached_tokens >= 128 && (activity.preemptions > 0) == (roomy.cache > 0), "{activity:?}");

    let (mut alone, _) = engine(data(name), backend(), limits(Duty::Batch(1), CONTEXT, 512));
    for Answer { tokens, logprobs } in first.iter().chain(&second) {
        let expected = alone.score(tokens, 512, drop).unwrap().logprobs;
        let pairs = logprobs.iter().rev().zip(expected.iter().rev());
        let mut errors: Vec<f32> = pairs.map(|(got, expected)| (got.logprob - expected).abs()).collect();
        // Unlike the fixtures' texts, these do not avoid near-ties between experts, where rounding picks another.
        errors.sort_by(f32::total_cmp);
        errors.truncate(errors.len() - if ROUTED.contains(&name) { errors.len() / 20 } else { 0 });
        let error = f64::from(errors.iter().sum::<f32>()) / errors.len() as f64;
        assert!(error <= tolerance(name), "{name}: {error}");
    }
    shared
}

#[test]
fn dense() {
    ["qwen3", "mistral"].into_iter().for_each(assert_same_as_alone);
}

#[test]
fn experts() {
    ["qwen3-moe", "mixtral"].into_iter().for_each(assert_same_as_alone);
}

#[test]
fn hybrid() {
    ["granitehybrid", "qwen3-next"].into_iter().for_each(assert_same_as_alone);
}

#[test]
fn recurrent() {
    assert_same_as_alone("mamba2");
}
