//! Cases for the paged cache: appending to it, and attending over it.

use super::PAST_GRID;
use crate::verify::case::{Case, CaseBuilder, tolerance};
use crate::{
    Attention, BLOCK_TOKENS, BasicOp, Batch, Cache, CachePool, CacheType, DType, FusedOp, NewKv, Norm, Rows, Store,
    Value,
};

/// Query heads, key heads, and the elements of each.
pub type Heads = (usize, usize, usize);

/// For each sequence, its cached tokens and its tokens in the step.
pub type Sequences<'a> = &'a [(usize, usize)];

/// What sets a model's attention apart.
#[derive(Clone, Copy, Debug)]
struct Variant {
    /// Whether the queries and keys have norms.
    normed: bool,
    /// The elements of a head that are rotated.
    rotated: usize,
    window: Option<usize>,
    cache_type: CacheType,
    /// The elements of a value's head, if they are not as many as a key's.
    value_dim: Option<usize>,
    /// The length of the runs of a span's tokens that see one another both ways.
    two_way: Option<usize>,
    /// Whether the scores have a soft cap, and the heads have sinks.
    capped: bool,
    /// The reach of a relative bias.
    bias: Option<usize>,
    /// Whether each token has its own.
    has_bias_rows: bool,
}

impl Variant {
    fn new(normed: bool, rotated: usize, window: Option<usize>) -> Self {
        Self {
            normed,
            rotated,
            window,
            cache_type: CacheType::F16,
            value_dim: None,
            two_way: None,
            capped: false,
            bias: None,
            has_bias_rows: false,
        }
    }

    fn in_8_bits(self) -> Self {
        Self { cache_type: CacheType::Int8, ..self }
    }
}

pub fn cases() -> Vec<Case> {
    let decode_batch: Vec<_> = (0..21).map(|sequence| (sequence * 13 % 90, 1)).collect();
    let short_sequences = vec![(0, 30); PAST_GRID / 30];
    // More sequences in decode than a tile of prefill has tokens, and then two prompts.
    let mixed: Vec<_> = decode_batch.iter().cycle().take(130).copied().chain([(0, 140), (50, 9)]).collect();
    // A few long contexts among many short ones, so that only some are split, and over more than a warp of tokens.
    let uneven = |count: usize| Vec::from_iter((0..count).map(|at| (if at % 37 == 5 { 900 + at } else { at % 20 }, 1)));
    let uneven = [44, 60, 140].map(uneven);
    let steps: [(Heads, Sequences<'_>); 25] = [
        ((2, 1, 64), &[]),
        ((4, 2, 128), &[(0, 1)]),
        ((20, 5, 128), &[(600, 1)]),
        ((9, 3, 64), &[(31, 1)]),
        ((7, 1, 64), &[(32, 1)]),
        ((2, 2, 80), &[(97, 1)]),
        ((8, 1, 256), &[(70, 1)]),
        ((3, 3, 6), &[(45, 1)]),
        ((2, 1, 32), &[(9000, 1)]),
        ((4, 2, 128), &[(0, 5)]),
        ((6, 2, 64), &[(300, 1), (0, 2), (62, 4)]),
        ((4, 2, 128), &[(0, 150)]),
        ((9, 3, 64), &[(75, 37)]),
        ((2, 1, 96), &[(200, 70), (33, 1), (0, 65), (5, 3)]),
        ((2, 2, 256), &[(10, 40)]),
        ((3, 1, 100), &[(20, 19)]),
        ((2, 1, 32), &[(1500, 12)]),
        // More tiles than a large GPU has blocks.
        ((36, 2, 64), &[(130, 6), (0, 9), (260, 3), (0, 5)]),
        ((8, 2, 64), &decode_batch),
        ((2, 1, 64), &mixed),
        ((2, 1, 64), &uneven[0]),
        ((2, 2, 128), &uneven[1]),
        ((4, 4, 64), &uneven[2]),
        ((4, 1, 256), &[(700, 1), (9, 1), (30, 35), (64, 1)]),
        ((1, 1, 16), &short_sequences),
    ];
    let variants: [(Heads, Sequences<'_>, Variant); 14] = [
        ((16, 2, 64), &[(2500, 1)], Variant::new(true, 64, Some(2300))),
        ((6, 1, 128), &[(2040, 1)], Variant::new(false, 128, None)),
        ((8, 2, 128), &[(600, 1)], Variant::new(true, 128, None)),
        ((4, 1, 256), &[(70, 1)], Variant::new(true, 64, None)),
        ((3, 3, 6), &[(45, 1)], Variant::new(true, 2, Some(1))),
        ((4, 2, 64), &[(1300, 1)], Variant::new(false, 0, Some(700))),
        ((4, 2, 64), &[(20, 1)], Variant::new(true, 0, Some(21))),
        ((4, 2, 80), &[(21, 1)], Variant::new(false, 20, Some(21))),
        ((6, 2, 64), &[(300, 1), (0, 2), (62, 4)], Variant::new(true, 16, Some(40))),
        ((4, 2, 128), &[(0, 150)], Variant::new(true, 128, Some(5))),
        ((2, 1, 64), &[(400, 140), (33, 1), (0, 70)], Variant::new(false, 0, Some(130))),
        ((2, 2, 256), &[(50, 40)], Variant::new(true, 64, Some(32))),
        ((3, 1, 100), &[(20, 19)], Variant::new(true, 50, Some(4096))),
        ((8, 2, 64), &decode_batch, Variant::new(true, 64, Some(33))),
    ];
    let usual = steps.map(|(heads, step)| (heads, step, Variant::new(false, heads.2, None)));
    let random = usual.into_iter().chain(variants).flat_map(|(heads, step, variant)| of_step(heads, step, variant));
    let rising = [((2, 1, 128), (400, 70)), ((2, 2, 80), (150, 20)), ((2, 1, 256), (200, 12)), ((4, 1, 64), (900, 1))];
    let rising = rising.map(|(heads, sequence)| with_rising_scores(heads, sequence, None));
    let narrowed: [(Heads, Sequences<'_>); 3] =
        [((4, 2, 128), &[(40, 1), (0, 30)]), ((2, 1, 96), &[(7, 20)]), ((6, 2, 64), &[(300, 1), (62, 4)])];
    let narrowed = narrowed.map(|(heads, step)| {
        let (d, attention) = attending(heads, step, Variant::new(false, 0, None), true);
        d.finish(FusedOp::Attention { attention, incoming: None }).narrowed()
    });
    // Some cross a block's end, or that of a kernel's share of the context.
    let drafts: [(Heads, Sequences<'_>, Variant); 4] = [
        ((8, 2, 128), &[(125, 6), (30, 2)], Variant::new(true, 128, None)),
        ((4, 2, 64), &[(2300, 4)], Variant::new(false, 64, Some(3)).in_8_bits()),
        ((4, 1, 256), &[(0, 16), (250, 9), (70, 1)], Variant::new(true, 64, None)),
        ((2, 2, 80), &[(60, 7), (1020, 12)], Variant::new(false, 20, None)),
    ];
    random
        .chain(drafts.map(|(heads, step, variant)| as_drafts(heads, step, variant)))
        .chain(rising)
        .chain(narrowed)
        .chain(in_8_bits())
        .chain(with_other_scores())
        .chain(with_widest_heads())
        .collect()
}

fn in_8_bits() -> Vec<Case> {
    let steps: [(Heads, Sequences<'_>, Variant); 10] = [
        ((8, 2, 128), &[(2200, 1)], Variant::new(true, 128, None)),
        ((9, 3, 64), &[(331, 1)], Variant::new(false, 64, Some(200))),
        ((4, 1, 256), &[(70, 1)], Variant::new(true, 64, None)),
        ((2, 2, 80), &[(97, 1)], Variant::new(false, 20, None)),
        ((3, 3, 6), &[(45, 1)], Variant::new(true, 2, Some(9))),
        ((6, 2, 64), &[(300, 1), (0, 2), (62, 4)], Variant::new(true, 16, None)),
        ((4, 2, 128), &[(500, 1), (270, 150)], Variant::new(true, 128, Some(200))),
        ((2, 1, 256), &[(9, 1), (50, 40)], Variant::new(false, 256, None)),
        ((2, 1, 96), &[(200, 70), (0, 65)], Variant::new(false, 96, None)),
        ((3, 1, 100), &[(20, 19)], Variant::new(true, 50, None)),
    ];
    steps.into_iter().flat_map(|(heads, step, variant)| of_step(heads, step, variant.in_8_bits())).collect()
}

/// Heads of 512, which some kernels share among warps.
fn with_widest_heads() -> Vec<Case> {
    let normed = Variant::new(true, 512, None);
    let steps: [(Heads, Sequences<'_>, Variant); 7] = [
        ((2, 1, 576), &[(40, 1)], Variant::new(true, 64, None)),
        ((8, 1, 512), &[(150, 1)], normed),
        ((4, 2, 512), &[(2100, 1)], normed.in_8_bits()),
        ((3, 1, 512), &[(70, 1), (0, 3)], Variant { capped: true, ..normed }),
        ((2, 1, 512), &[(40, 1), (35, 70)], normed),
        ((2, 2, 512), &[(90, 20)], Variant { window: Some(50), ..normed.in_8_bits() }),
        ((2, 1, 384), &[(30, 1), (0, 12)], Variant::new(false, 64, None)),
    ];
    steps.into_iter().flat_map(|(heads, step, variant)| of_step(heads, step, variant)).collect()
}

/// Soft caps, sinks and biases, attention that looks both ways, and heads that only the plain kernels take.
fn with_other_scores() -> Vec<Case> {
    let plain = Variant::new(false, 0, None);
    let capped = Variant { capped: true, ..plain };
    let two_way = |run, window| Variant { two_way: Some(run), window, ..plain };
    let by_token = |reach, window| Variant { bias: Some(reach), has_bias_rows: true, window, ..capped };
    let steps: [(Heads, Sequences<'_>, Variant); 21] = [
        ((6, 2, 128), &[(300, 1)], by_token(100, None)),
        ((6, 2, 128), &[(2100, 1), (5, 2)], by_token(64, Some(64)).in_8_bits()),
        ((3, 1, 128), &[(40, 1), (70, 140)], by_token(33, None)),
        ((2, 2, 64), &[(0, 70), (90, 12)], by_token(20, Some(20))),
        ((5, 1, 24), &[(50, 1), (0, 11)], by_token(7, None)),
        ((3, 3, 64), &[(0, 1), (0, 300), (0, 5), (0, 20)], Variant { bias: Some(128), ..two_way(usize::MAX, None) }),
        ((4, 2, 32), &[(0, 70)], Variant { bias: Some(9), ..two_way(usize::MAX, Some(20)) }),
        ((2, 1, 128), &[(30, 1), (0, 1)], Variant { bias: Some(5), ..capped }),
        ((2, 2, 64), &[(0, 4), (9, 2)], Variant { bias: Some(1), ..two_way(3, None) }),
        ((12, 12, 32), &[(0, 2), (0, 33), (0, 130), (0, 9)], two_way(usize::MAX, None)),
        ((8, 2, 64), &[(700, 1)], capped),
        ((4, 2, 128), &[(5, 1), (0, 140)], Variant { window: Some(30), ..capped }),
        ((2, 1, 80), &[(3, 2), (20, 30)], capped.in_8_bits()),
        ((2, 2, 64), &[(0, 1), (0, 300), (0, 20)], two_way(usize::MAX, None)),
        ((2, 2, 80), &[(0, 400), (0, 130)], two_way(usize::MAX, None)),
        ((2, 1, 128), &[(0, 270)], two_way(usize::MAX, Some(65))),
        ((2, 1, 256), &[(40, 100)], two_way(45, Some(50))),
        ((4, 2, 64), &[(0, 3), (30, 5)], two_way(4, None)),
        ((3, 1, 6), &[(0, 50)], two_way(usize::MAX, Some(7))),
        ((4, 1, 576), &[(70, 1), (0, 9)], Variant { value_dim: Some(512), ..plain }),
        ((2, 2, 48), &[(40, 12)], Variant { value_dim: Some(80), ..capped.in_8_bits() }),
    ];
    steps.into_iter().flat_map(|(heads, step, variant)| attention_of_step(heads, step, variant)).collect()
}

pub fn quick() -> Vec<Case> {
    let variant = Variant::new(true, 32, Some(280));
    let steps: [Sequences<'_>; 2] = [&[(300, 1)], &[(45, 1), (21, 40), (3, 2)]];
    let wide = of_step((1, 1, 128), &[(60, 10)], variant).pop();
    // No matrix instruction takes such a head.
    let ragged = of_step((1, 1, 40), &[(5, 10)], variant).pop();
    let rising = with_rising_scores((2, 1, 64), (190, 12), variant.window);
    let usual = steps.iter().flat_map(|step| of_step((2, 1, 64), step, variant));
    let quantized = steps.iter().flat_map(|step| of_step((2, 1, 64), step, variant.in_8_bits()));
    let unusual = Variant { two_way: Some(16), capped: true, ..variant };
    let narrow_values = Variant { value_dim: Some(32), ..variant };
    let others = [unusual, narrow_values, Variant { bias: Some(7), ..unusual }]
        .map(|variant| attention_of_step((2, 1, 64), steps[1], variant));
    let widest = [&[(40, 1)][..], &[(25, 10)]].map(|step| of_step((2, 1, 512), step, variant).pop());
    usual
        .chain(wide)
        .chain(ragged)
        .chain(widest.into_iter().flatten())
        .chain([rising, as_drafts((2, 1, 64), &[(30, 4), (9, 1)], variant)])
        .chain(quantized)
        .chain(others.into_iter().flatten())
        .collect()
}

/// The heads of BitNet 2B, Llama 1B, Llama 8B and Qwen3-30B-A3B, in short and long decode, in a batch, in prefill,
/// and in a step that has both.
pub fn at_model_shapes() -> Vec<Case> {
    let batch: Vec<_> = (0..32).map(|sequence| (400 + 7 * sequence, 1)).collect();
    let mixed = [&batch[..], &[(64, 100)]].concat();
    let steps: [Sequences<'_>; 6] = [&[(575, 1)], &[(8200, 1)], &batch[..4], &batch, &[(300, 200)], &mixed];
    let mut cases = Vec::new();
    for (heads, normed) in [((20, 5, 128), false), ((32, 8, 64), false), ((32, 8, 128), false), ((32, 4, 128), true)] {
        let variant = Variant::new(normed, heads.2, None);
        cases.extend(steps.iter().flat_map(|step| of_step(heads, step, variant).pop()));
    }
    let quantized = Variant::new(false, 128, None).in_8_bits();
    cases.extend(steps.iter().flat_map(|step| of_step((32, 8, 128), step, quantized).pop()));
    cases
}

fn of_step(heads: Heads, step: Sequences<'_>, variant: Variant) -> Vec<Case> {
    let (mut d, cache, batch) = paged(heads, step, variant, false);
    let x = saturating(&mut d, cache);
    let mut cases = vec![d.finish(BasicOp::Append { x, store: cache.values, batch })];

    let (mut d, cache, batch) = paged(heads, step, variant, false);
    let q = d.input(heads.0 * heads.2, DType::F32, 2.0);
    let out = d.output(heads.0 * heads.2);
    let incoming = NewKv { v: saturating(&mut d, cache), ..new_heads(&mut d, cache, variant) };
    cases.push(d.finish(FusedOp::RopeAppend { q, incoming, cache, batch, out }));

    cases.extend(attention_of_step(heads, step, variant));
    cases
}

fn attention_of_step(heads: Heads, step: Sequences<'_>, variant: Variant) -> Vec<Case> {
    let (d, attention) = attending(heads, step, variant, true);
    let mut cases = vec![d.finish(BasicOp::PlainAttention(attention))];
    let (d, attention) = attending(heads, step, variant, true);
    cases.push(d.finish(FusedOp::Attention { attention, incoming: None }));
    if variant.two_way.is_none() && variant.value_dim.is_none() {
        let (mut d, attention) = attending(heads, step, variant, false);
        let incoming = Some(new_heads(&mut d, attention.cache, variant));
        cases.push(d.finish(FusedOp::Attention { attention, incoming }));
    }
    cases
}

/// Each token is a sequence of its own, and sees those before it that have its blocks.
fn as_drafts(heads: Heads, step: Sequences<'_>, variant: Variant) -> Case {
    let (mut d, attention) = attending(heads, step, variant, false);
    let incoming = Some(new_heads(&mut d, attention.cache, variant));
    let mut case = d.finish(FusedOp::Attention { attention, incoming });
    case.label += ", as drafts";
    let tokens = case.sizes.tokens;
    (case.sizes.sequences, case.sizes.singles) = (tokens, tokens);
    let (_, spans) = case.inputs.iter_mut().find(|(input, _)| *input == attention.batch.spans).expect("it is given");
    *spans = (0..tokens).flat_map(|token| [token as f64, 1.0]).collect();
    case
}

/// One sequence in which the scores of every other token climb along the context, and those of the rest fall. Random
/// scores soon reach their top, and would never make a kernel rescale its sums, or those of only some of its rows.
fn with_rising_scores(heads: Heads, (cached, new): (usize, usize), window: Option<usize>) -> Case {
    // Gentle enough that what was summed before a rescaling still counts after it.
    const RISE_PER_POSITION: f64 = 0.1;
    // Exact in f16, to which a kernel may round the queries.
    const FIRST_OF_QUERY: f64 = 2.0;
    let (d, attention) = attending(heads, &[(cached, new)], Variant::new(false, 0, window), true);
    let Attention { q, cache, batch, scale, .. } = attention;
    let mut case = d.finish(FusedOp::Attention { attention, incoming: None });
    case.label += ", rising scores";
    let operands = [q, cache.keys.elements, batch.tables];
    let places = operands.map(|value| case.inputs.iter().position(|(input, _)| *input == value).expect("it is given"));
    let [(_, queries), (_, keys), (_, table)] = case.inputs.get_disjoint_mut(places).expect("the three differ");
    for (index, head) in queries.chunks_mut(cache.keys.head_dim).enumerate() {
        let token = index / attention.heads();
        head[0] = if token.is_multiple_of(2) { FIRST_OF_QUERY } else { -FIRST_OF_QUERY };
    }
    for position in 0..cached + new {
        let block = table[position / BLOCK_TOKENS] as usize;
        for head in 0..cache.heads {
            let slot = (block * cache.heads + head) * BLOCK_TOKENS + position % BLOCK_TOKENS;
            keys[slot * cache.keys.head_dim] = position as f64 * RISE_PER_POSITION / FIRST_OF_QUERY / f64::from(scale);
        }
    }
    *keys = DType::F16.decode(&DType::F16.encode(keys));
    case
}

/// A cache of shuffled blocks, with NaN in every slot that holds no token or that the window has left a block behind.
fn paged(heads: Heads, step: Sequences<'_>, variant: Variant, appended: bool) -> (CaseBuilder, Cache, Batch) {
    let (heads, kv_heads, head_dim) = heads;
    let shown = &step[..step.len().min(4)];
    let label = format!("{heads}/{kv_heads} heads of {head_dim}, {} sequences {shown:?}, {variant:?}", step.len());
    let mut d = CaseBuilder::new(label, step.iter().map(|&(_, new)| new).sum());
    let entries: usize = step.iter().map(|(cached, new)| (cached + new).div_ceil(BLOCK_TOKENS)).sum();
    d.sizes.sequences = step.len();
    d.sizes.blocks[CachePool::Full as usize] = entries + 2;
    d.sizes.table_entries = entries;
    d.sizes.singles = step.iter().take_while(|&&(_, new)| new == 1).count();
    d.sizes.longest = step.iter().map(|(cached, new)| cached + new).max().unwrap_or(0);
    let tables = &d.random.permutation(entries + 2)[..entries];

    let [mut positions, mut table_starts, mut spans, mut filled]: [Vec<usize>; 4] = Default::default();
    let mut table_start = 0;
    for &(cached, new) in step {
        spans.extend([positions.len(), new]);
        positions.extend(cached..cached + new);
        table_starts.resize(positions.len(), table_start);
        let oldest = Attention::seen(variant.window, cached, cached).start() / BLOCK_TOKENS * BLOCK_TOKENS;
        for position in oldest..if appended { cached + new } else { cached } {
            let block = tables[table_start + position / BLOCK_TOKENS];
            filled.extend((0..kv_heads).map(|head| (block * kv_heads + head) * BLOCK_TOKENS + position % BLOCK_TOKENS));
        }
        table_start += (cached + new).div_ceil(BLOCK_TOKENS);
    }
    let [keys, values] = [head_dim, variant.value_dim.unwrap_or(head_dim)]
        .map(|head_dim| store(&mut d, variant.cache_type, [kv_heads, head_dim], &filled));
    let batch = Batch {
        positions: d.indices(Rows::Tokens, 1, &positions),
        table_starts: d.indices(Rows::Tokens, 1, &table_starts),
        spans: d.indices(Rows::Sequences, 2, &spans),
        tables: d.indices(Rows::TableEntries, 1, tables),
    };
    (d, Cache { keys, values, heads: kv_heads }, batch)
}

/// Likewise, with only one store of one head, for so many query heads.
pub fn one_store(
    (heads, head_dim): (usize, usize),
    step: Sequences<'_>,
    cache_type: CacheType,
    appended: bool,
) -> (CaseBuilder, Store, Batch) {
    let variant = Variant { cache_type, value_dim: Some(1), ..Variant::new(false, 0, None) };
    let (d, cache, batch) = paged((heads, 1, head_dim), step, variant, appended);
    (d, cache.keys, batch)
}

/// Has numbers within ±2 in the slots that are `filled`.
fn store(d: &mut CaseBuilder, cache_type: CacheType, [heads, head_dim]: [usize; 2], filled: &[usize]) -> Store {
    let mut fill = |each: usize, dtype, [least, most]: [f64; 2]| {
        let width = heads * BLOCK_TOKENS * each;
        let mut numbers = vec![f64::NAN; d.sizes.blocks[CachePool::Full as usize] * width];
        for at in filled.iter().flat_map(|slot| slot * each..(slot + 1) * each) {
            numbers[at] = d.random.between(least, most);
        }
        d.given(Rows::Blocks(CachePool::Full), width, dtype, &numbers)
    };
    match cache_type {
        CacheType::F16 => Store { elements: fill(head_dim, DType::F16, [-2.0, 2.0]), scales: None, head_dim },
        CacheType::Int8 => {
            let elements = fill(head_dim, DType::I8, [-127.9, 127.9]);
            Store { elements, scales: Some(fill(head_dim.div_ceil(Store::GROUP), DType::F16, [0.5, 2.0])), head_dim }
        }
    }
}

/// Causal attention over a cache that has the step's keys already.
pub fn plainly_attending(heads: Heads, step: Sequences<'_>, cache_type: CacheType) -> (CaseBuilder, Attention) {
    attending(heads, step, Variant { cache_type, ..Variant::new(false, 0, None) }, true)
}

fn attending(heads: Heads, step: Sequences<'_>, variant: Variant, appended: bool) -> (CaseBuilder, Attention) {
    let (mut d, cache, batch) = paged(heads, step, variant, appended);
    d.tolerance = tolerance::F16;
    // Among so many narrow rows, some have no element of the usual size. Their errors still follow that of the values.
    if d.sizes.tokens * heads.0 >= PAST_GRID / 2 {
        d.terms = 1.0;
    }
    let horizons = variant.two_way.map(|run| {
        let of_span = |&(cached, new): &(usize, usize)| {
            (0..new).map(move |token| cached + (token / run * run).saturating_add(run).min(new) - 1)
        };
        d.indices(Rows::Tokens, 1, &Vec::from_iter(step.iter().flat_map(of_span)))
    });
    let attention = Attention {
        q: d.input(heads.0 * heads.2, DType::F32, 2.0),
        cache,
        batch,
        // Not the usual scale, so that a kernel cannot assume it.
        scale: 1.3 / (heads.2 as f32).sqrt(),
        window: variant.window,
        horizons,
        // Low enough to bend most scores.
        soft_cap: variant.capped.then_some(2.5),
        sinks: variant.capped.then(|| d.vector(heads.0)),
        relative_bias: variant.bias.map(|reach| match variant.has_bias_rows {
            true => d.input(heads.0 * (reach + 1), DType::F32, 2.0),
            false => d.vector(heads.0 * (2 * reach + 1)),
        }),
        selection: None,
        out: d.output(heads.0 * cache.values.head_dim),
    };
    (d, attention)
}

fn new_heads(d: &mut CaseBuilder, cache: Cache, variant: Variant) -> NewKv {
    let [k, v] = [(); 2].map(|()| d.input(cache.heads * cache.keys.head_dim, DType::F32, 2.0));
    let norms =
        variant.normed.then(|| [d.norm(cache.keys.head_dim), Norm { eps: 0.05, ..d.norm(cache.keys.head_dim) }]);
    // As in Gemma 4, whose heads are the wide ones.
    let value_norm = (variant.normed && cache.values.head_dim >= 256).then(|| d.norm(cache.values.head_dim));
    NewKv {
        k,
        v,
        norms,
        value_norm,
        rotations: (variant.rotated > 0).then(|| d.input(variant.rotated, DType::F32, 1.0)),
    }
}

/// Heads of which some elements lie beyond the range of f16.
fn saturating(d: &mut CaseBuilder, cache: Cache) -> Value {
    let width = cache.heads * cache.keys.head_dim;
    let mut numbers = d.random.numbers(d.sizes.tokens * width, 2.0);
    // An outlier would leave the rest of its group with codes of zero, so there most groups have none.
    let spacing = if cache.keys.scales.is_some() { 101 } else { 7 };
    numbers.iter_mut().step_by(spacing).for_each(|number| *number *= 1e5);
    d.given(Rows::Tokens, width, DType::F32, &numbers)
}
