//! Launches for sparse attention, and for the choice of what it sees.

use ternion_plan::{Attention, RowClass, Select};

use super::attention::{batch_args, source, store_args};
use super::split_attention::SHORT_CONTEXT;
use super::{COUNTERS, Selector};
use crate::launch::{Arg, Launch, args};
use crate::source::kernel_file;

/// As in `select.cu`.
const THREADS: usize = 256;
/// For the scores of the tokens that are being served at once.
const MOST_WORKSPACE_BYTES: usize = 64 << 20;

impl Selector {
    pub(super) fn select(&self, it: &Select) -> Launch {
        let Select { q, keys, batch, selection } = *it;
        let source = source(keys.head_dim, Some(keys), None, &[kernel_file!("arrival.cuh"), kernel_file!("select.cu")]);
        let source = source.define("HEADS", it.heads()).define("KEPT", selection.kept()).define("SIZE", selection.size);
        let stride = (self.capacity.longest / selection.size).max(1);
        let blocks = 4 * self.target.multiprocessors;
        let at_once = (MOST_WORKSPACE_BYTES / size_of::<u32>() / stride)
            .min(blocks.min(COUNTERS))
            .min(self.capacity.tokens)
            .max(1);
        let own = args![out: selection.groups, ranks: Arg::Workspace(0), arrivals: Arg::Counters, tokens: Arg::RowsOf(q), stride];
        let args = [batch_args(Some(batch), None), args![q], store_args("keys", Some(keys)), own].concat();
        let mut launch = Launch::new(source, "select_groups", THREADS, args, move |sizes| {
            // A token's blocks may share its room only if no later token takes that over.
            let splits = if sizes.tokens <= at_once { blocks / 4 / sizes.tokens.max(1) } else { 1 };
            let groups = stride.min(sizes.longest / selection.size);
            [sizes.tokens.min(at_once), splits.min(groups / THREADS).max(1)]
        });
        launch.workspace_bytes = (at_once * stride * size_of::<u32>()) as u64;
        launch
    }

    /// Tokens share no keys, so each walks its own as in decode. A step in which all still see everything takes tiles.
    pub(super) fn sparse_attention(&self, attention: &Attention) -> Vec<Launch> {
        let sparse = self.split_attention(attention, None);
        let is_dense_while_short = attention.selection.is_some_and(|it| it.kept() * it.size >= SHORT_CONTEXT);
        let dense = self.attention(&Attention { selection: None, ..*attention }, None);
        let Some(dense) = dense.filter(|_| is_dense_while_short && self.class == RowClass::Many) else { return sparse };
        let dense = dense.into_iter().map(|launch| launch.only_if(|it| it.longest <= SHORT_CONTEXT));
        dense.chain(sparse.into_iter().map(|launch| launch.only_if(|it| it.longest > SHORT_CONTEXT))).collect()
    }
}
