//! An engine on the test device, running a model whose logits are given.

use std::sync::Arc;

use ternion_engine::{Blueprint, Engine, Event, FinishReason, Limits, Request, Speculation, Workload};
use ternion_plan::{Builder, DType, Layout, Matrix, NoFuse, Plan, Projection, SamplingRow};

use crate::support::{backend, limits};

/// Makes the logits after it NaN. It is never sampled if its own logit is masked.
pub const POISON: u32 = 0;
pub const PROMPT: [u32; 2] = [1, 4];
pub const MASKED: f32 = f32::NEG_INFINITY;

const BATCH: usize = 48;
const CONTEXT: usize = 4096;

/// The head's weights are zero, and its bias is `logits`.
fn plan(mut builder: Builder, logits: &[f32]) -> Plan {
    const WIDTH: usize = 8;
    let matrix = |first: f32| {
        let mut numbers = vec![0.0; logits.len() * WIDTH];
        numbers[POISON as usize * WIDTH] = first;
        let bytes: Vec<u8> = bytemuck::cast_slice(&numbers).to_vec();
        Matrix::new(logits.len(), WIDTH, Layout::Dense(DType::F32), Arc::new(bytes))
    };
    let table = builder.matrix(matrix(f32::NAN));
    let head = Projection::new(matrix(0.0), Some(logits.to_vec()));
    let head = builder.layer(head, 1.0);
    let x = builder.embed(table);
    let x = builder.outputs(x);
    let [logits] = builder.project(x, [head]);
    builder.finish(logits)
}

/// One that samples fused, and one that takes the fallback.
pub fn engines(logits: &[f32]) -> [Engine; 2] {
    let limits = |no_fuse| Limits { no_fuse, ..limits(Workload::Batch(BATCH), CONTEXT, Limits::STEP_TOKENS) };
    [NoFuse::default(), "sample".parse().unwrap()]
        .map(|no_fuse| load(plan(Builder::default(), logits), Speculation::default(), limits(no_fuse)))
}

/// One that always drafts: with a model whose logits are `draft`, or else by look-up.
pub fn speculating(logits: &[f32], draft: Option<&[f32]>) -> Engine {
    let main = plan(Builder::default(), logits);
    let draft_model = draft.map(|draft| plan(Builder::beside(&main), draft));
    let speculation = Speculation { prompt_lookup: draft.is_none(), draft_model, draft_tokens: Some(3) };
    load(main, speculation, limits(Workload::Batch(2), CONTEXT, Limits::STEP_TOKENS))
}

fn load(plan: Plan, speculation: Speculation, limits: Limits) -> Engine {
    let backend = backend();
    let blueprint = Blueprint::speculating(plan, speculation, &*backend, limits).unwrap();
    Engine::load(backend, blueprint).unwrap()
}

pub fn request(temperature: f32, top_k: u32, top_p: f32, min_p: f32) -> Request {
    Request {
        prompt: PROMPT.to_vec(),
        max_tokens: 1,
        sampling: SamplingRow { temperature, top_k, top_p, min_p, ..SamplingRow::default() },
        ..Request::default()
    }
}

/// `request` for `max_tokens` tokens, with each of the seeds below `seeds`.
pub fn seeded(request: &Request, max_tokens: usize, seeds: u32) -> Vec<Request> {
    let sampling = |seed| SamplingRow { seed: [seed, 0], ..request.sampling };
    (0..seeds).map(|seed| Request { max_tokens, sampling: sampling(seed), ..request.clone() }).collect()
}

/// Runs the requests together.
pub fn run(engine: &mut Engine, requests: &[Request]) -> Vec<(Vec<u32>, FinishReason)> {
    let ids = requests.iter().map(|request| engine.submit(request.clone()).unwrap());
    let index_of: std::collections::HashMap<_, _> = ids.zip(0..).collect();
    let (mut events, mut results) = (Vec::new(), vec![(Vec::new(), FinishReason::Stop); requests.len()]);
    while !engine.is_idle() {
        engine.step(&mut events).unwrap();
    }
    for (id, event) in events {
        match event {
            Event::Started { .. } | Event::Scored(_) => {}
            Event::Token(token, _) => results[index_of[&id]].0.push(token),
            Event::Finished(finish) => results[index_of[&id]].1 = finish,
        }
    }
    results
}

/// The tokens of each request, which must be the same on both engines.
pub fn outputs(engines: &mut [Engine; 2], requests: &[Request]) -> Vec<Vec<u32>> {
    let [fused, fallback] = engines.each_mut().map(|engine| run(engine, requests));
    for ((fused, fallback), request) in fused.iter().zip(&fallback).zip(requests) {
        assert_eq!((fused, &fused.1), (fallback, &FinishReason::Length), "{request:?}");
    }
    fused.into_iter().map(|(tokens, _)| tokens).collect()
}
