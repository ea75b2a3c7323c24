//! Embeddings of hashed n-grams, which join each residual stream as far as they agree with it.

use ternion_plan::{Activation, Error, Layout, NgramHash, Value};

use super::{Net, Recorded, Streams};

/// The least magnitude of a score whose root is taken.
const LEAST_SCORE: f32 = 1e-6;

#[derive(Clone, Debug)]
pub struct Ngrams {
    pub hash: NgramHash,
    /// Those of its table.
    pub rows: usize,
    pub cols: usize,
    /// Those of the convolution, which lie as far apart as the longest n-gram is long.
    pub taps: usize,
}

impl Ngrams {
    /// What `block` adds to the streams `x`.
    pub fn forward(&self, net: &mut Net<'_>, block: &str, streams: &Streams, x: Value) -> Recorded {
        let Streams { count, width, eps, .. } = *streams;
        let embeddings = self.embed(net, &format!("{block}.ple_embedding"))?;
        let load = |module, width| net.load(&format!("{block}.{module}"), embeddings, width, false);
        let [keys, value] = net.project(embeddings, [load("key_proj", x.width)?, load("value_proj", width)?]);
        let keys = net.group_norm(&format!("{block}.norm_key"), keys, count, eps)?;
        let queries = net.group_norm(&format!("{block}.norm_query"), x, count, eps)?;
        let scores = net.plan.mean_products(keys, queries, count);
        let scores = net.plan.scale(scores, (width as f32).sqrt());

        // The root of a score's magnitude, with its sign.
        let magnitudes = net.plan.magnitude(scores);
        let inverse_roots = net.plan.inverse_root(magnitudes, LEAST_SCORE);
        let roots = net.plan.multiply(scores, inverse_roots);
        let gates = net.plan.activate(Activation::Sigmoid, roots);
        let values = net.plan.weighted_sum(value, gates, 1);

        let normed = net.group_norm(&format!("{block}.norm_conv"), values, count, eps)?;
        let weights = net.convolution(&format!("{block}.conv1d"), x.width, self.taps)?;
        let context = net.plan.convolve(normed, &dilated(&weights, self.taps, self.hash.size()), None, true);
        Ok(net.plan.add(values, context))
    }

    fn embed(&self, net: &mut Net<'_>, module: &str) -> Recorded {
        let NgramHash { multipliers, heads, .. } = &self.hash;
        let [firsts, counts] = [0, 1].map(|which| Vec::from_iter(heads.iter().map(|head| head[which])));
        for (name, own) in
            [("layer_multipliers", multipliers), ("ngram_heads_offsets", &firsts), ("ngram_heads_vocab_sizes", &counts)]
        {
            let name = net.path(&format!("{module}.{name}"));
            if net
                .weights
                .longs(&name)?
                .is_some_and(|stored| !stored.iter().map(|&it| it as u64).eq(own.iter().copied()))
            {
                return Err(Error::Weights(format!(
                    "tensor `{name}` differs from what config.json implies; do they match?"
                )));
            }
        }
        let shards = net.weights.shards(&net.path(&format!("{module}.ngram_embedding")), self.rows, self.cols)?;
        if shards.iter().any(|shard| matches!(shard.layout, Layout::Ternary(_))) {
            return Err(Error::Weights("a table of n-grams cannot be ternary".into()));
        }
        Ok(net.plan.embed_ngrams(self.hash.clone(), shards))
    }
}

/// Each channel's `taps`, so far `apart`, with zeros between them.
fn dilated(weights: &[f32], taps: usize, apart: usize) -> Vec<f32> {
    let spread = |own: &[f32]| {
        Vec::from_iter((0..=(taps - 1) * apart).map(|at| if at % apart == 0 { own[at / apart] } else { 0.0 }))
    };
    weights.chunks(taps).flat_map(spread).collect()
}
