//! Plans that end in hidden states or a pooled vector: packed on the device, against each sequence alone on the scalar
//! reference. The model has one of everything that the builder offers and no family uses yet.

use std::sync::Arc;

use ternion_engine::{Encoder, EncoderBlueprint, EncoderInput, Limits, Workload};
use ternion_plan::{
    Activation, AttentionSpec, Builder, DType, Ending, ExpertGroups, ExpertStacks, Layout, Matrix, Plan, Pooling,
    Projection, Router, ScoreFunction, Stack, Stage, Value,
};

use crate::interpreter::with_inputs;
use crate::support::{backend, limits};

const VOCABULARY: usize = 30;
const WIDTH: usize = 128;
const STEP_TOKENS: usize = 96;

fn numbers(count: usize, seed: usize) -> Vec<f32> {
    (1..=count).map(|at| ((at * at * (2 * seed + 1)) % 2003) as f32 / 1001.0 - 1.0).collect()
}

fn matrix(experts: usize, rows: usize, cols: usize, seed: usize) -> Matrix {
    let scale = 2.0 / (cols as f64).sqrt();
    let weights = Vec::from_iter(numbers(experts * rows * cols, seed).into_iter().map(|it| scale * f64::from(it)));
    Matrix { experts, rows, cols, layout: Layout::Dense(DType::F32), data: Arc::new(DType::F32.encode(&weights)) }
}

fn linear(plan: &mut Builder, x: Value, outputs: usize, seed: usize) -> Value {
    let matrix = matrix(1, outputs, x.width, seed);
    let layer = plan.layer(Projection::new(matrix, None), 1.0);
    let [out] = plan.project(x, [layer]);
    out
}

/// Ungated and biased experts, under a sigmoid router with a bias and groups.
fn experts(plan: &mut Builder, x: Value) -> Value {
    let logits = linear(plan, x, 8, 1);
    let scores = plan.activate(Activation::Sigmoid, logits);
    let bias = plan.vector(numbers(8, 2));
    let scores = plan.add(scores, bias);
    let ranking = Some(plan.keep_groups(scores, ExpertGroups { count: 4, kept: 2, sums_best_two: true }));
    let router = Router {
        logits,
        ranking,
        bias: None,
        score: ScoreFunction::Sigmoid,
        per_token: 3,
        renormalize: true,
        factors: None,
    };
    let up = Stack { matrix: matrix(8, 32, WIDTH, 3), biases: Some(numbers(8 * 32, 5)) };
    let down = Stack { matrix: matrix(8, WIDTH, 32, 4), biases: None };
    let experts = plan.experts(ExpertStacks { gate: None, up, down }, Activation::Gelu, 0.5);
    plan.moe(x, router, experts, None)
}

fn record(pooling: Option<Pooling>) -> Plan {
    let mut plan = Builder::for_encoder();
    let table = plan.matrix(matrix(1, VOCABULARY, WIDTH, 6)).scaled(8.0);
    let x = plan.embed(table);
    let given = plan.given_rows(WIDTH);
    let x = plan.where_given(x, given);
    let h = experts(&mut plan, x);
    let x = plan.add(x, h);

    let pairs = Vec::from_iter((0..16).map(|pair| (pair % 2, 0.7_f32.powi(pair as i32))));
    let spec = AttentionSpec {
        rotations: Some(plan.rotations_on_axes(2, &pairs, 1.0)),
        horizons: Some(plan.horizons()),
        soft_cap: Some(4.0),
        sinks: Some(plan.vector(vec![0.5, -1.0])),
        ..AttentionSpec::new(64, 0.125)
    };
    let qkv = [7, 8, 9].map(|seed| linear(&mut plan, x, WIDTH, seed));
    let (x, cache) = plan.attention(qkv, spec);
    let near = plan.borrowed_attention(x, cache, AttentionSpec { window: Some(6), ..spec });
    let narrow_values = plan.slice(x, 2, 8..40);
    let (far, _) = plan.attention([near, x, narrow_values], spec);
    let x = plan.join(near, far, 2);

    let Some(pooling) = pooling else { return plan.finish_with_hidden_states(x) };
    let pooled = plan.pool(pooling, x);
    let vector = linear(&mut plan, pooled, 24, 10);
    let vector = plan.activate(Activation::Tanh, vector);
    plan.finish_pooled(vector)
}

fn load(plan: Plan, no_fuse: &str) -> Encoder {
    let backend = backend();
    let limits = Limits { no_fuse: no_fuse.parse().unwrap(), ..limits(Workload::Batch(1), STEP_TOKENS, STEP_TOKENS) };
    let blueprint = EncoderBlueprint::new(plan, &*backend, limits).unwrap();
    Encoder::load(backend, blueprint, VOCABULARY).unwrap()
}

fn on_the_reference(plan: &Plan, input: EncoderInput<'_>) -> Vec<f64> {
    let count = input.tokens.len();
    let mut values = with_inputs(plan, input.tokens);
    values.set(plan.inputs.horizons.unwrap(), vec![(count - 1) as f64; count]);
    values.set(plan.inputs.coordinates.unwrap(), input.coordinates.iter().map(|&it| it.into()).collect());
    plan.inputs.unpooled.into_iter().for_each(|port| values.set(port, vec![input.unpooled as f64]));
    let given = |index| input.embeddings.iter().find(|(at, _)| *at == index).map(|&(_, row)| row);
    let [flags, rows] = plan.inputs.given_embeddings.unwrap();
    values.set(flags, (0..count).map(|index| given(index).is_some().into()).collect());
    values.set(rows, (0..count).flat_map(|index| given(index).unwrap_or(&[0.0; WIDTH])).map(|&it| it.into()).collect());
    plan.stages[..=Stage::Head as usize].concat().iter().for_each(|op| values.run(op));
    let (Ending::HiddenStates(result) | Ending::Pooled(result)) = plan.ending else { unreachable!() };
    values.get(result).to_vec()
}

#[test]
fn packed_sequences_give_what_each_gives_alone_on_the_reference() {
    let tokens = Vec::from_iter((0..200).map(|at| at * at % VOCABULARY as u32));
    let coordinates = Vec::from_iter((0..400).map(|at| at / 2 % [7, 50][at as usize % 2]));
    let patch = numbers(WIDTH, 11);
    let embeddings = [(0, &patch[..])];
    // They take five steps, of every class of rows.
    let inputs =
        [(0, 40), (3, 1), (9, 50), (1, STEP_TOKENS), (5, 1), (2, STEP_TOKENS), (7, 3), (8, 2)].map(|(first, count)| {
            EncoderInput {
                tokens: &tokens[first..first + count],
                coordinates: &coordinates[..2 * count],
                embeddings: &embeddings[..first % 2],
                unpooled: count / 3,
                ..EncoderInput::default()
            }
        });
    for (pooling, no_fuse) in
        [(None, ""), (Some(Pooling::Mean), ""), (Some(Pooling::First), "all"), (Some(Pooling::Last), "")]
    {
        let plan = record(pooling);
        let mut encoder = load(plan.clone(), no_fuse);
        for (got, input) in encoder.encode(&inputs).unwrap().into_iter().zip(inputs) {
            let expected = on_the_reference(&plan, input);
            assert_eq!(got.len(), expected.len());
            let largest = expected.iter().fold(0.0, |top: f64, it| top.max(it.abs()));
            let error =
                got.iter().zip(&expected).fold(0.0, |top: f64, (&got, it)| top.max((f64::from(got) - it).abs()));
            // Attention rounds to f16, and the result has been through it three times.
            assert!(
                largest > 0.01 && error < 5e-3 * largest,
                "{pooling:?}, {} tokens: {error} of {largest}",
                input.tokens.len()
            );
        }
    }
}

#[test]
fn a_token_sees_those_after_it_and_an_input_that_does_not_fit_is_refused() {
    let mut encoder = load(record(Some(Pooling::First)), "");
    let input = |tokens| EncoderInput { tokens, coordinates: &[0; 6], ..EncoderInput::default() };
    let vectors = encoder.encode(&[input(&[1, 2, 3]), input(&[1, 2, 4])]).unwrap();
    assert!(vectors[0].iter().zip(&vectors[1]).any(|(a, b)| (a - b).abs() > 0.02));
    for (bad, words) in [
        (input(&[]), "from 1 to 96 tokens, not 0"),
        (input(&[0; STEP_TOKENS + 1]), "not 97"),
        (input(&[1, 2]), "needs 4 coordinates"),
        (input(&[1, 2, 30]), "has token 30"),
        (EncoderInput { embeddings: &[(3, &[0.0; WIDTH])], ..input(&[1, 2, 3]) }, "for token 3"),
    ] {
        let refusal = encoder.encode(&[bad]).unwrap_err().to_string();
        assert!(refusal.contains(words), "{refusal}");
    }
}
