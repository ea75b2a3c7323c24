//! Requests that are batched, preempted and found in the prefix cache, against each of them run alone.

use std::collections::BTreeMap;

use serde_json::json;
use ternion_engine::{Engine, Event, Limits, Logprobs, Request, Workload};
use ternion_models::Checkpoint;
use ternion_plan::{Backend, BackendKind, BasicOp, FusedOp, Moe, Op, ScoreFunction, Stage};

use crate::architectures::tolerance;
use crate::interpreter::interpret;
use crate::limited::Limited;
use crate::support::{Errors, backend, copy_of, data, engine, json, limits, set_key};

const CONTEXT: usize = 256;
/// Rounding may choose another expert where the last one chosen leads by less than this many standard deviations. The
/// fixtures' texts keep the same margin.
const NEAR_TIE: f64 = 0.1;
/// Likewise for an indexer, whose many scores lie closer together.
const NEAR_TIE_OF_GROUPS: f64 = 0.05;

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
    let mut answers = BTreeMap::new();
    let mut events = Vec::new();
    for (index, prompt) in prompts.into_iter().enumerate() {
        let max_tokens = 40 + 9 * index;
        let score_prompt = index % 4 == 3;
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

fn descending(numbers: &[f64]) -> Vec<f64> {
    let mut sorted = numbers.to_vec();
    sorted.sort_by(|a, b| b.total_cmp(a));
    sorted
}

fn is_close_for_groups(scores: &[f64], kept: usize) -> bool {
    let (ranked, count) = (descending(scores), scores.len() as f64);
    let mean = scores.iter().sum::<f64>() / count;
    let deviation = (scores.iter().map(|score| (score - mean).powi(2)).sum::<f64>() / count).sqrt();
    ranked.get(kept).is_some_and(|next| ranked[kept - 1] - next <= NEAR_TIE_OF_GROUPS * deviation)
}

/// Whether a router or an indexer of the scalar reference has a near tie, for each token of `tokens` but the last.
fn near_ties(name: &str, tokens: &[u32]) -> Vec<bool> {
    let checkpoint = Checkpoint::open(&data(name)).unwrap();
    let plan = ternion_models::record(&checkpoint.config, &*checkpoint.weights).unwrap();
    let mut is_close = vec![false; tokens.len() - 1];
    let mut reference = None;
    let body = &plan.stages[Stage::Body as usize];
    for op in body {
        if let Op::Basic(BasicOp::Select(select)) = *op {
            let (_, values) =
                reference.get_or_insert_with(|| interpret(&checkpoint.config, &*checkpoint.weights, tokens));
            for (token, is_close) in is_close.iter_mut().enumerate() {
                *is_close |= is_close_for_groups(&values.group_scores(select, token), select.selection.kept());
            }
        }
        let Op::Fused(FusedOp::Moe(Moe { routing, .. })) = op else { continue };
        let (_, values) = reference.get_or_insert_with(|| interpret(&checkpoint.config, &*checkpoint.weights, tokens));
        let (logits, experts) = (values.get(routing.logits), routing.logits.width);
        let deviation = (logits.iter().map(|logit| logit * logit).sum::<f64>() / logits.len() as f64).sqrt();
        // A sigmoid's slope is at most a quarter.
        let margin = NEAR_TIE * deviation / if routing.score == ScoreFunction::Sigmoid { 4.0 } else { 1.0 };
        let mut mark = |ranks: Vec<f64>, width: usize, chosen: usize| {
            for (ranks, is_close) in ranks.chunks(width).zip(&mut is_close) {
                let ranked = descending(ranks);
                *is_close |= ranked.get(chosen).is_some_and(|next| ranked[chosen - 1] - next < margin);
            }
        };
        let mut ranks = values.get(routing.ranking.unwrap_or(routing.logits)).to_vec();
        if routing.score == ScoreFunction::Sigmoid && routing.ranking.is_none() {
            let bias = routing.bias.map_or(&[0.0][..], |bias| values.get(bias));
            ranks
                .iter_mut()
                .zip(bias.iter().cycle())
                .for_each(|(rank, bias)| *rank = 1.0 / (1.0 + (-*rank).exp()) + bias);
        }
        mark(ranks, experts, routing.chosen.width);
        for op in body {
            if let Op::Basic(BasicOp::KeepGroups { x, groups, out }) = *op
                && routing.ranking == Some(out)
            {
                let worth = |group| descending(group)[..1 + usize::from(groups.sums_best_two)].iter().sum();
                mark(values.get(x).chunks(experts / groups.count).map(worth).collect(), groups.count, groups.kept);
            }
        }
    }
    is_close
}

fn assert_same_as_alone(name: &str) {
    let mut engine = assert_same_on(backend, name);
    // The CPU's peak is that of the whole process. Buffers are padded, and a step's inputs are not counted.
    if engine.backend().info().kind != BackendKind::Cpu {
        let planned = engine.memory().total();
        let peak = engine.backend().peak_memory();
        assert!(peak.abs_diff(planned) < 32 << 10, "{name}: {peak} bytes, where {planned} were planned");
    }
    // Like a GPU, this one has a token in flight when its sequence is preempted.
    assert_same_on(|| Box::new(Limited::new(|_| true)), name);
}

/// Returns the engine that ran the requests together.
fn assert_same_on(backend: fn() -> Box<dyn Backend>, name: &str) -> Engine {
    let service = limits(Workload::Service { sequences: Some(6) }, CONTEXT, 96);
    // A budget with room for less than two contexts. A model with no cache is never short of it.
    let roomy = engine(data(name), backend(), service).0.memory();
    let max_memory = (roomy.cache > 0).then_some(roomy.weights + roomy.working + roomy.states + roomy.cache / 4);
    let (mut shared, _) = engine(data(name), backend(), Limits { max_memory, ..service });

    let prompts = (0..8).map(|index| [letters(index % 2, 45), letters(index + 2, 3 * index)].concat());
    let first = run(&mut shared, prompts.collect());
    let follow_ups = first.iter().rev().take(3).map(|answer| [&answer.tokens[..], &letters(20, 9)].concat());
    let second = run(&mut shared, follow_ups.collect());
    let activity = shared.activity();
    // All of Mistral's layers have a short window, so its sequences stop growing.
    let runs_short = roomy.cache > 0 && name != "mistral";
    assert!(activity.cached_tokens >= 128 && (activity.preemptions > 0) == runs_short, "{name}: {activity:?}");

    let (mut alone, _) = engine(data(name), backend(), limits(Workload::Batch(1), CONTEXT, 512));
    let (mut compared, mut all) = (0, 0);
    for Answer { tokens, logprobs } in first.iter().chain(&second) {
        let expected = alone.score(tokens, 512, drop).unwrap().logprobs;
        // Unlike the fixtures' texts, these do not avoid near ties between experts.
        let scored = logprobs.iter().rev().zip(expected.iter().zip(near_ties(name, tokens)).rev());
        let clear = scored.filter(|(_, (_, is_close))| !is_close);
        let (got, expected): (Vec<_>, Vec<_>) =
            clear.map(|(got, (&expected, _))| (got.logprob, f64::from(expected))).unzip();
        let errors = Errors::between(&got, &expected);
        assert!(!got.is_empty() && errors.are_within(tolerance(name)), "{name}: {errors:?} in {}", got.len());
        (compared, all) = (compared + got.len(), all + logprobs.len());
    }
    assert!(2 * compared > all, "{name}: only {compared} of {all} tokens have no near tie");
    shared
}

#[test]
fn dense() {
    ["qwen3", "mistral"].into_iter().for_each(assert_same_as_alone);
}

#[test]
fn with_latent_attention() {
    ["deepseek-v3", "glm4-moe-lite", "mistral4"].into_iter().for_each(assert_same_as_alone);
}

#[test]
fn with_sparse_attention_and_ngrams() {
    assert_same_as_alone("qwen4");
    // Few tokens would clear its routers and its indexer too with no near tie, and its convolutions carry another choice on
    // to the tokens that follow. So it chooses everything, and every token is compared.
    let copy = copy_of(data("qwen4-exp"));
    set_key(copy.path().join("config.json"), "indexer_budget", json!(CONTEXT));
    set_key(copy.path().join("config.json"), "num_experts_per_tok", json!(4));
    assert_same_as_alone(copy.path().to_str().unwrap());
}

#[test]
fn with_looped_layers() {
    // Few tokens would clear fifteen routers with no near tie, so each takes every expert.
    let copy = copy_of(data("inkling"));
    let path = copy.path().join("config.json");
    let mut text = json(&path)["text_config"].take();
    text["num_experts_per_tok"] = text["n_routed_experts"].clone();
    set_key(path, "text_config", text);
    assert_same_as_alone(copy.path().to_str().unwrap());
}

#[test]
fn with_wide_heads() {
    ["gpt2", "gemma3-vision", "gemma3"].into_iter().for_each(assert_same_as_alone);
}

#[test]
fn with_borrowed_caches_and_heads_of_512() {
    ["gemma4", "gemma4-e"].into_iter().for_each(assert_same_as_alone);
}

#[test]
fn with_short_convolutions() {
    assert_same_as_alone("lfm2");
}

#[test]
fn experts() {
    ["qwen3-moe", "mixtral"].into_iter().for_each(assert_same_as_alone);
}

#[test]
fn with_sigmoid_routers() {
    ["glm4-moe", "minimax-m2"].into_iter().for_each(assert_same_as_alone);
}

#[test]
fn hybrid() {
    ["granitehybrid", "qwen3-next"].into_iter().for_each(assert_same_as_alone);
}

#[test]
fn recurrent() {
    assert_same_as_alone("mamba2");
}
