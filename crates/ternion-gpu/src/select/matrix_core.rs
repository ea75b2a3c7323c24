//! Launches for prefill on AMD's matrix instructions.

use ternion_plan::Attention;

use super::Selector;
use super::attention::{attention_source, in_tiles};
use super::product::Product;
use crate::launch::{Arg, Launch, args};
use crate::source::kernel_file;

/// `FRAGMENT` in `matrix_core.cuh`.
const FRAGMENT: usize = 16;
/// For each lane of a wave, the elements of a head whose queries and sums fit in its registers.
const WIDEST_SLICE_PER_LANE: usize = 4;
/// A wider block would leave each thread too few registers.
const MOST_THREADS: usize = 512;

/// How `attention_matrix_core.cu` shares out its work.
#[derive(Clone, Copy)]
struct AttentionTiling {
    tokens: usize,
    keys: usize,
    slices: usize,
}

impl AttentionTiling {
    fn waves(self) -> usize {
        self.slices * self.tokens / FRAGMENT
    }

    /// The staged keys and values, each with its padding, and the scores that slices exchange.
    fn lds_bytes(self, head_dim: usize) -> usize {
        let staged = self.keys * (head_dim + 8) + head_dim * (self.keys + 8);
        let exchanged = if self.slices > 1 { self.slices * self.tokens * self.keys } else { 0 };
        staged * size_of::<u16>() + exchanged * size_of::<f32>()
    }
}

impl Selector {
    /// For tiles of so many `tokens`.
    pub(super) fn gemm_on_matrix_cores(&self, product: Product<'_>, tokens: usize) -> Launch {
        const WAVES: usize = 4;
        let wave = self.target.wave();
        let source = product.source(&[kernel_file!("matrix_core.cuh"), kernel_file!("gemm_matrix_core.cu")]);
        let source = source.define("WAVE", wave).define("WAVES", WAVES).define("TILE_TOKENS", tokens);
        let row_tiles = product.row_tiles(2 * FRAGMENT * WAVES / product.matrices());
        let token_tiles = product.token_tiles(tokens);
        let [narrow, records] = self.prepared_offsets(product).map(Arg::Workspace);
        let args = product.args(args![x: narrow, prepared: records, tokens: Arg::RowsOf(product.linear.x)]);
        Launch::new(source, "gemm_matrix_core", WAVES * wave, args, move |sizes| [row_tiles * token_tiles(sizes), 1])
    }

    /// `None` if the heads cannot be cut into equal slices of whole fragments that fit.
    pub(super) fn attention_on_matrix_cores(&self, attention: &Attention, head_dim: usize) -> Option<Launch> {
        let wave = self.target.wave();
        let mut counts = head_dim.div_ceil(WIDEST_SLICE_PER_LANE * wave)..=head_dim / FRAGMENT;
        let slices = counts.find(|slices| head_dim.is_multiple_of(slices * FRAGMENT))?;
        let tilings = [(64, 32), (64, 16), (32, 16)].map(|(tokens, keys)| AttentionTiling { tokens, keys, slices });
        let tiling = tilings
            .into_iter()
            .find(|it| it.waves() * wave <= MOST_THREADS && it.lds_bytes(head_dim) <= self.target.shared_bytes)?;
        let files =
            [kernel_file!("prefill.cuh"), kernel_file!("matrix_core.cuh"), kernel_file!("attention_matrix_core.cu")];
        let source = attention_source(attention, &files)
            .define("WAVE", wave)
            .define("TILE_TOKENS", tiling.tokens)
            .define("TILE_KEYS", tiling.keys)
            .define("SLICES", slices);
        Some(in_tiles(attention, source, "attention_matrix_core", tiling.waves() * wave, tiling.tokens))
    }
}
