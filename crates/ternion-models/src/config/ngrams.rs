//! The hashes of Qwen4's n-grams, which follow from a few keys.

use serde::Deserialize;
use ternion_formats::Result;
use ternion_formats::json::Object;
use ternion_plan::NgramHash;

use super::values::{HiddenSize, LayerList, Size, Taps};
use crate::layers::{Decoder, Ngrams};

pub type NgramSize = Size<4, 2>;
pub type NgramHeads = Size<64>;
const MOST_LAYERS: usize = 16;
const LAYERS_KEY: &str = "ple_layer_ids";

#[derive(Deserialize)]
struct Keys {
    ple_embed_dim: Option<HiddenSize>,
    ple_conv_kernel_size: Taps,
    ngram_size: NgramSize,
    heads_per_ngram: NgramHeads,
    ngram_vocab_size_base: Size<{ 1 << 30 }>,
    make_ngram_vocab_size_divisible_by: Size<{ 1 << 20 }>,
    seed: Size<{ u32::MAX as usize }, 0>,
}

/// Each layer's n-grams, if it has any.
pub fn ngrams(json: &Object, decoder: &Decoder) -> Result<Vec<Option<Ngrams>>> {
    let mut of_layers = vec![None; decoder.layers];
    let mut listed = json.field::<LayerList>(LAYERS_KEY)?.map_or(Vec::new(), |list| list.0);
    listed.sort_unstable();
    listed.dedup();
    if listed.is_empty() {
        return Ok(of_layers);
    }
    if listed.len() > MOST_LAYERS || listed.iter().any(|layer| !(1..=decoder.layers).contains(layer)) {
        let problem = format_args!("must list at most {MOST_LAYERS} layers, numbered from 1 to {}", decoder.layers);
        return Err(json.error(LAYERS_KEY, problem));
    }
    let keys: Keys = json.parse()?;
    let (size, width) = (keys.ngram_size.0, keys.ple_embed_dim.map_or(decoder.hidden_size, |width| width.0));
    let count = (size - 1) * keys.heads_per_ngram.0;
    if !width.is_multiple_of(count) {
        return Err(json.error("ple_embed_dim", format_args!("is {width}, which does not divide into {count} heads")));
    }
    let first_of = |ids: &serde_json::Value| u32::try_from(ids.get(0).unwrap_or(ids).as_u64()?).ok();
    let boundary = json.typed("eos_token_id", "a token's id, or a list of them", first_of)?;
    let boundary = boundary.ok_or_else(|| json.missing("eos_token_id"))?;

    // Every head of every layer has another prime number of rows.
    let mut primes =
        (keys.ngram_vocab_size_base.0.max(2) as u64..).filter(|&it| (2..=it.isqrt()).all(|by| it % by != 0));
    for (index, layer) in listed.into_iter().enumerate() {
        let (mut heads, mut rows) = (Vec::new(), 0);
        for prime in primes.by_ref().take(count) {
            heads.push([rows, prime]);
            rows += prime;
        }
        let multipliers = multipliers((keys.seed.0 + 10_007 * index) as u64, size, decoder.vocab_size);
        of_layers[layer - 1] = Some(Ngrams {
            hash: NgramHash { multipliers, heads, boundary },
            rows: (rows as usize).next_multiple_of(keys.make_ngram_vocab_size_divisible_by.0),
            cols: width / count,
            taps: keys.ple_conv_kernel_size.0,
        });
    }
    Ok(of_layers)
}

/// Odd numbers from SplitMix64, whose products with any token stay below 2^63.
fn multipliers(seed: u64, count: usize, vocabulary: usize) -> Vec<u64> {
    let bound = i64::MAX as u64 / vocabulary as u64 / 2;
    (2..).take(count).map(|index| 2 * (crate::random::split_mix(seed, index) % bound) + 1).collect()
}
