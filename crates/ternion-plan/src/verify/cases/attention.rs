//! Cases for the paged cache: appending to it, and attending over it.

use super::PAST_GRID;
use crate::verify::case::{Case, Draft, tolerance};
use crate::{Attention, BLOCK_TOKENS, Batch, Cache, DType, Incoming, Norm, Op, Rows, Value};

/// Query heads, key heads, and the elements of each.
type Heads = (usize, usize, usize);

/// For each sequence, its cached tokens and its tokens in the step.
type Step<'a> = &'a [(usize, usize)];

/// What sets a model's attention apart.
#[derive(Clone, Copy, Debug)]
struct Variant {
    /// Whether the queries and keys have norms.
    normed: bool,
    /// The elements of a head that are rotated.
    rotated: usize,
    window: Option<usize>,
}

pub fn cases() -> Vec<Case> {
    let decode_batch: Vec<_> = (0..21).map(|sequence| (sequence * 13 % 90, 1)).collect();
    let short_sequences = vec![(0, 30); PAST_GRID / 30];
    // More sequences in decode than a tile of prefill has tokens, and then two prompts.
    let mixed: Vec<_> = decode_batch.iter().cycle().take(130).copied().chain([(0, 140), (50, 9)]).collect();
    let steps: [(Heads, Step<'_>); 21] = [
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
        ((8, 2, 64), &decode_batch),
        ((2, 1, 64), &mixed),
        ((4, 1, 256), &[(700, 1), (9, 1), (30, 35), (64, 1)]),
        ((1, 1, 16), &short_sequences),
    ];
    let variants: [(Heads, Step<'_>, Variant); 14] = [
        ((16, 2, 64), &[(2500, 1)], Variant { normed: true, rotated: 64, window: Some(2300) }),
        ((6, 1, 128), &[(2040, 1)], Variant { normed: false, rotated: 128, window: None }),
        ((8, 2, 128), &[(600, 1)], Variant { normed: true, rotated: 128, window: None }),
        ((4, 1, 256), &[(70, 1)], Variant { normed: true, rotated: 64, window: None }),
        ((3, 3, 6), &[(45, 1)], Variant { normed: true, rotated: 2, window: Some(1) }),
        ((4, 2, 64), &[(1300, 1)], Variant { normed: false, rotated: 0, window: Some(700) }),
        ((4, 2, 64), &[(20, 1)], Variant { normed: true, rotated: 0, window: Some(21) }),
        ((4, 2, 80), &[(21, 1)], Variant { normed: false, rotated: 20, window: Some(21) }),
        ((6, 2, 64), &[(300, 1), (0, 2), (62, 4)], Variant { normed: true, rotated: 16, window: Some(40) }),
        ((4, 2, 128), &[(0, 150)], Variant { normed: true, rotated: 128, window: Some(5) }),
        ((2, 1, 64), &[(400, 140), (33, 1), (0, 70)], Variant { normed: false, rotated: 0, window: Some(130) }),
        ((2, 2, 256), &[(50, 40)], Variant { normed: true, rotated: 64, window: Some(32) }),
        ((3, 1, 100), &[(20, 19)], Variant { normed: true, rotated: 50, window: Some(4096) }),
        ((8, 2, 64), &decode_batch, Variant { normed: true, rotated: 64, window: Some(33) }),
    ];
    let usual = steps.map(|(heads, step)| (heads, step, Variant { normed: false, rotated: heads.2, window: None }));
    let random = usual.into_iter().chain(variants).flat_map(|(heads, step, variant)| of_step(heads, step, variant));
    let rising = [((2, 1, 128), (400, 70)), ((2, 2, 80), (150, 20)), ((2, 1, 256), (200, 12)), ((4, 1, 64), (900, 1))];
    random.chain(rising.map(|(heads, sequence)| with_rising_scores(heads, sequence, None))).collect()
}

pub fn quick() -> Vec<Case> {
    let variant = Variant { normed: true, rotated: 32, window: Some(280) };
    let steps: [Step<'_>; 2] = [&[(300, 1)], &[(45, 1), (21, 40), (3, 2)]];
    let wide = of_step((1, 1, 128), &[(60, 10)], variant).pop();
    let rising = with_rising_scores((2, 1, 64), (190, 12), variant.window);
    steps.iter().flat_map(|step| of_step((2, 1, 64), step, variant)).chain(wide).chain([rising]).collect()
}

/// The heads of BitNet 2B, Llama 1B, Llama 8B and Qwen3-30B-A3B, in short and long decode, in a batch, in prefill,
/// and in a step that has both.
pub fn at_model_shapes() -> Vec<Case> {
    let batch: Vec<_> = (0..32).map(|sequence| (400 + 7 * sequence, 1)).collect();
    let mixed = [&batch[..], &[(64, 100)]].concat();
    let steps: [Step<'_>; 5] = [&[(575, 1)], &[(8200, 1)], &batch, &[(300, 200)], &mixed];
    let mut cases = Vec::new();
    for (heads, normed) in [((20, 5, 128), false), ((32, 8, 64), false), ((32, 8, 128), false), ((32, 4, 128), true)] {
        let variant = Variant { normed, rotated: heads.2, window: None };
        cases.extend(steps.iter().flat_map(|step| of_step(heads, step, variant).pop()));
    }
    cases
}

fn of_step(heads: Heads, step: Step<'_>, variant: Variant) -> Vec<Case> {
    let (mut d, cache, batch) = paged(heads, step, variant, false);
    let x = saturating(&mut d, cache);
    let mut cases = vec![d.finish(Op::Append { x, store: cache.values, head_dim: cache.head_dim, batch })];

    let (mut d, cache, batch) = paged(heads, step, variant, false);
    let (q, out) = (d.input(heads.0 * heads.2, DType::F32, 2.0), d.output(heads.0 * heads.2));
    let incoming = Incoming { v: saturating(&mut d, cache), ..new_heads(&mut d, cache, variant) };
    cases.push(d.finish(Op::RopeAppend { q, incoming, cache, batch, out }));

    let (d, attention) = attending(heads, step, variant, true);
    cases.push(d.finish(Op::PlainAttention(attention)));
    let (d, attention) = attending(heads, step, variant, true);
    cases.push(d.finish(Op::Attention { attention, incoming: None }));
    if let [(_, 1)] = step {
        let (mut d, attention) = attending(heads, step, variant, false);
        let incoming = Some(new_heads(&mut d, attention.cache, variant));
        cases.push(d.finish(Op::Attention { attention, incoming }));
    }
    cases
}

/// One sequence in which the scores of every other token climb along the context, and those of the rest fall. Random
/// scores soon reach their top, and would never make a kernel rescale its sums, or those of only some of its rows.
fn with_rising_scores(heads: Heads, (cached, new): (usize, usize), window: Option<usize>) -> Case {
    // Gentle enough that what was summed before a rescaling still counts after it.
    const RISE_PER_POSITION: f64 = 0.1;
    // Exact in f16, to which a kernel may round the queries.
    const FIRST_OF_QUERY: f64 = 2.0;
    let (d, attention) = attending(heads, &[(cached, new)], Variant { normed: false, rotated: 0, window }, true);
    let Attention { q, cache, batch, scale, .. } = attention;
    let mut case = d.finish(Op::Attention { attention, incoming: None });
    case.label += ", rising scores";
    let operands = [q, cache.keys, batch.tables];
    let places = operands.map(|value| case.inputs.iter().position(|(input, _)| *input == value).expect("it is given"));
    let [(_, queries), (_, keys), (_, table)] = case.inputs.get_disjoint_mut(places).expect("the three differ");
    for (index, head) in queries.chunks_mut(cache.head_dim).enumerate() {
        let token = index / attention.heads();
        head[0] = if token.is_multiple_of(2) { FIRST_OF_QUERY } else { -FIRST_OF_QUERY };
    }
    for position in 0..cached + new {
        let block = table[position / BLOCK_TOKENS] as usize;
        for head in 0..cache.heads {
            let slot = (block * cache.heads + head) * BLOCK_TOKENS + position % BLOCK_TOKENS;
            keys[slot * cache.head_dim] = position as f64 * RISE_PER_POSITION / FIRST_OF_QUERY / f64::from(scale);
        }
    }
    *keys = DType::F16.decode(&DType::F16.encode(keys));
    case
}

/// A cache of shuffled blocks, with NaN in every slot that holds no token.
fn paged(
    (heads, kv_heads, head_dim): Heads,
    step: Step<'_>,
    variant: Variant,
    appended: bool,
) -> (Draft, Cache, Batch) {
    let shown = &step[..step.len().min(4)];
    let label = format!("{heads}/{kv_heads} heads of {head_dim}, {} sequences {shown:?}, {variant:?}", step.len());
    let mut d = Draft::new(label, step.iter().map(|&(_, new)| new).sum());
    let entries: usize = step.iter().map(|(cached, new)| (cached + new).div_ceil(BLOCK_TOKENS)).sum();
    (d.sizes.sequences, d.sizes.blocks, d.sizes.table_entries) = (step.len(), entries + 2, entries);
    d.sizes.singles = step.iter().take_while(|&&(_, new)| new == 1).count();
    d.sizes.longest = step.iter().map(|(cached, new)| cached + new).max().unwrap_or(0);
    let tables = &d.random.permutation(d.sizes.blocks)[..entries];

    let width = kv_heads * BLOCK_TOKENS * head_dim;
    let mut stores = [(); 2].map(|()| vec![f64::NAN; d.sizes.blocks * width]);
    let (mut positions, mut table_starts, mut spans, mut table_start) = (vec![], vec![], vec![], 0);
    for &(cached, new) in step {
        spans.extend([positions.len(), new]);
        positions.extend(cached..cached + new);
        table_starts.resize(positions.len(), table_start);
        for position in 0..if appended { cached + new } else { cached } {
            let slot = tables[table_start + position / BLOCK_TOKENS] * width + position % BLOCK_TOKENS * head_dim;
            for (store, head) in (0..2).flat_map(|store| (0..kv_heads).map(move |head| (store, head))) {
                let at = slot + head * BLOCK_TOKENS * head_dim;
                stores[store][at..][..head_dim].copy_from_slice(&d.random.numbers(head_dim, 2.0));
            }
        }
        table_start += (cached + new).div_ceil(BLOCK_TOKENS);
    }
    let [keys, values] = stores.map(|store| d.given(Rows::Blocks, width, DType::F16, &store));
    let batch = Batch {
        positions: d.indices(Rows::Tokens, 1, &positions),
        table_starts: d.indices(Rows::Tokens, 1, &table_starts),
        spans: d.indices(Rows::Sequences, 2, &spans),
        tables: d.indices(Rows::TableEntries, 1, tables),
    };
    (d, Cache { keys, values, heads: kv_heads, head_dim }, batch)
}

fn attending(heads: Heads, step: Step<'_>, variant: Variant, appended: bool) -> (Draft, Attention) {
    let (mut d, cache, batch) = paged(heads, step, variant, appended);
    d.tolerance = tolerance::F16;
    let (q, out) = (d.input(heads.0 * heads.2, DType::F32, 2.0), d.output(heads.0 * heads.2));
    // Not the usual scale, so that a kernel cannot assume it.
    (d, Attention { q, cache, batch, scale: 1.3 / (heads.2 as f32).sqrt(), window: variant.window, out })
}

fn new_heads(d: &mut Draft, cache: Cache, variant: Variant) -> Incoming {
    let [k, v] = [(); 2].map(|()| d.input(cache.heads * cache.head_dim, DType::F32, 2.0));
    let norms = variant.normed.then(|| [d.norm(cache.head_dim), Norm { eps: 0.05, ..d.norm(cache.head_dim) }]);
    Incoming { k, v, norms, rotations: (variant.rotated > 0).then(|| d.input(variant.rotated, DType::F32, 1.0)) }
}

/// Heads of which some elements lie beyond the range of f16.
fn saturating(d: &mut Draft, cache: Cache) -> Value {
    let width = cache.heads * cache.head_dim;
    let mut numbers = d.random.numbers(d.sizes.tokens * width, 2.0);
    numbers.iter_mut().step_by(7).for_each(|number| *number *= 1e5);
    d.given(Rows::Tokens, width, DType::F32, &numbers)
}
