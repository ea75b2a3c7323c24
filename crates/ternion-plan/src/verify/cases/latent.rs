//! Cases for latent attention, and for the products that it takes head by head.

use super::FOUR_BITS;
use super::attention::{Sequences, one_store};
use super::inputs::exact_input;
use crate::verify::case::{Case, CaseBuilder, tolerance};
use crate::{BasicOp, CacheType, DType, FusedOp, LatentAppend, LatentAttention, Layout, Rows};

/// Query heads, and the elements of the rotary key and of the latent.
type Heads = (usize, usize, usize);

const GLM: Heads = (20, 64, 512);

pub fn cases() -> Vec<Case> {
    let batch = Vec::from_iter((0..40).map(|at| (if at == 5 { 700 } else { at * 13 % 50 }, 1)));
    let steps: [(Heads, Sequences<'_>, CacheType); 16] = [
        ((2, 16, 48), &[], CacheType::F16),
        (GLM, &[(100, 1)], CacheType::F16),
        ((3, 64, 512), &[(0, 1), (31, 2), (64, 3)], CacheType::F16),
        ((2, 64, 512), &[(40, 1), (25, 70)], CacheType::F16),
        ((3, 64, 512), &[(130, 1)], CacheType::Int8),
        ((1, 64, 512), &[(9, 1), (50, 20)], CacheType::Int8),
        ((4, 64, 256), &[(33, 1), (0, 66), (5, 3)], CacheType::F16),
        ((40, 64, 128), &[(200, 1), (0, 1)], CacheType::F16),
        ((2, 64, 128), &[(400, 130)], CacheType::F16),
        ((2, 64, 64), &[(9000, 1)], CacheType::F16),
        ((128, 64, 64), &[(70, 1), (3, 2)], CacheType::F16),
        ((70, 32, 64), &[(45, 1)], CacheType::Int8),
        ((5, 64, 128), &batch, CacheType::F16),
        ((3, 16, 32), &[(300, 140)], CacheType::F16),
        ((3, 8, 24), &[(60, 1)], CacheType::F16),
        ((2, 6, 50), &[(7, 1), (20, 19)], CacheType::Int8),
    ];
    let by_heads = [1, 3, 70].into_iter().flat_map(|tokens| {
        [(20, 192, 48, FOUR_BITS), (128, 32, 16, Layout::Dense(DType::BF16))].map(|shape| by_heads(tokens, shape))
    });
    let attending = steps.into_iter().flat_map(|(heads, step, cache_type)| of_step(heads, step, cache_type));
    attending.chain(by_heads).chain([(0, 3), (1, 20), (300, 128)].map(iota)).collect()
}

pub fn quick() -> Vec<Case> {
    let steps: [Sequences<'_>; 2] = [&[(70, 1)], &[(33, 1), (21, 12)]];
    let attending = steps.iter().flat_map(|step| of_step((2, 64, 64), step, CacheType::F16));
    attending.chain([iota((3, 5))]).collect()
}

/// The heads of GLM-4.7-Flash, DeepSeek V3 and Mistral 4.
pub fn at_model_shapes() -> Vec<Case> {
    let batch = Vec::from_iter((0..12).map(|sequence| (100 + 7 * sequence, 1)));
    let steps: [Sequences<'_>; 4] = [&[(575, 1)], &[(4200, 1)], &batch, &[(90, 1), (60, 70)]];
    let of_heads = |heads| steps.into_iter().flat_map(move |step| of_step(heads, step, CacheType::F16));
    let products = [1, 200]
        .into_iter()
        .flat_map(|tokens| [(20, 192, 512, FOUR_BITS), (20, 512, 256, FOUR_BITS)].map(|shape| by_heads(tokens, shape)));
    [GLM, (128, 64, 512), (32, 64, 256)].into_iter().flat_map(of_heads).chain(products).collect()
}

fn of_step((heads, turned, width): Heads, step: Sequences<'_>, cache_type: CacheType) -> [Case; 2] {
    let (mut d, store, batch) = one_store((heads, turned + width), step, cache_type, false);
    let [latent, rotary, rotations] =
        [(width, 3.0), (turned, 2.0), (turned, 1.0)].map(|it| d.input(it.0, DType::F32, it.1));
    let norm = d.norm(width);
    let append = d.finish(FusedOp::LatentAppend(LatentAppend { latent, norm, rotary, rotations, store, batch }));

    let (mut d, store, batch) = one_store((heads, turned + width), step, cache_type, true);
    d.tolerance = tolerance::F16;
    let attention = LatentAttention {
        absorbed: d.input(heads * width, DType::F32, 2.0),
        rotary: d.input(heads * turned, DType::F32, 2.0),
        rotations: d.input(turned, DType::F32, 1.0),
        store,
        batch,
        scale: 1.3 / ((turned + width) as f32).sqrt(),
        out: d.output(heads * width),
    };
    [append, d.finish(FusedOp::LatentAttention(attention))]
}

/// Every token takes each of more matrices than a router can choose.
fn by_heads(tokens: usize, (heads, cols, rows, layout): (usize, usize, usize, Layout)) -> Case {
    let mut d = CaseBuilder::new(format!("{tokens} x {heads} heads of {cols} to {rows} by {layout:?}"), tokens);
    d.allow_rounding_of(layout);
    let x = exact_input(&mut d, heads * cols, DType::F32, layout);
    let weight = d.stack(heads, rows, cols, layout);
    let chosen = d.indices(Rows::Tokens, heads, &Vec::from_iter((0..tokens).flat_map(|_| 0..heads)));
    let out = d.output(heads * rows);
    d.finish(BasicOp::IndexedMatMul { x, weight, chosen, out })
}

fn iota((tokens, width): (usize, usize)) -> Case {
    let mut d = CaseBuilder::new(format!("{tokens} x {width}"), tokens);
    let like = d.indices(Rows::Tokens, 1, &vec![7; tokens]);
    let out = d.typed_output(Rows::Tokens, width, DType::U32);
    d.finish(BasicOp::Iota { like, out })
}
