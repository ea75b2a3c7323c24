//! Launches for decode attention, which is split along the context.

use ternion_plan::{Attention, Incoming, RowClass, Sizes};

use super::attention::{batch_args, incoming_args, incoming_source};
use super::{COUNTERS, Selector, WARP};
use crate::launch::{Arg, Launch, args};
use crate::source::kernel_file;

/// Up to here one token's attention is bound by latency, and beyond by reading the cache.
const SHORT_CONTEXT: usize = 2048;

/// How `attention_split.cu` divides its work.
#[derive(Clone, Copy)]
struct Division {
    on_tensor_cores: bool,
    /// The most query heads in a block.
    heads: usize,
    warps: usize,
    /// Blocks for each multiprocessor, as far as the context has splits for them.
    blocks: usize,
    cluster: usize,
}

/// Forgets what no launch looks at, so that more steps share a graph.
pub fn coarsened(sizes: Sizes) -> Sizes {
    Sizes { longest: if sizes.tokens == 1 && sizes.longest <= SHORT_CONTEXT { 0 } else { usize::MAX }, ..sizes }
}

impl Selector {
    pub(super) fn split_attention(&self, attention: &Attention, incoming: Option<Incoming>) -> Vec<Launch> {
        let on_tensor_cores = self.has_tensor_cores() && matches!(attention.cache.head_dim, 64 | 128 | 256);
        let launch = |[heads, warps, blocks, cluster]: [usize; 4]| {
            self.divided(attention, incoming, Division { on_tensor_cores, heads, warps, blocks, cluster })
        };
        match (self.class, on_tensor_cores) {
            // A cluster merges its splits sooner, but too few clusters fit on a device to read at its full speed.
            (RowClass::One, true) if self.target.has_clusters() => {
                const CLUSTER: usize = 8;
                let heads = (attention.heads() * CLUSTER).div_ceil(self.target.multiprocessors * 3 / 4 + 1);
                vec![
                    launch([heads.next_power_of_two().min(8), 8, 2, CLUSTER]).only_if(|it| it.longest <= SHORT_CONTEXT),
                    launch([8, 8, 1, 1]).only_if(|it| it.longest > SHORT_CONTEXT),
                ]
            }
            (RowClass::One, true) => vec![launch([8, 8, 1, 1])],
            (RowClass::One, false) => vec![launch([2, 8, 1, 1])],
            (RowClass::Few | RowClass::Many, true) => vec![launch([8, 4, 5, 1])],
            (RowClass::Few | RowClass::Many, false) => vec![launch([4, 8, 4, 1])],
        }
    }

    fn divided(&self, attention: &Attention, incoming: Option<Incoming>, division: Division) -> Launch {
        let (Attention { q, cache, batch, scale, window, out }, heads) = (*attention, attention.heads());
        let Division { warps, cluster, .. } = division;
        // `Partial` in `split.cuh`. Static shared memory holds one for each head of each warp, and two more.
        let partial_bytes = (cache.head_dim.next_power_of_two().max(WARP) + 4) * size_of::<f32>();
        let suits = |group: &usize| {
            (heads / cache.heads).is_multiple_of(*group) && (warps + 2) * group * partial_bytes <= 46 << 10
        };
        let group = (1..=division.heads).rev().find(suits).unwrap_or(1);

        let walker: &[_] = match division.on_tensor_cores {
            true => &[kernel_file!("tensor_core.cuh"), kernel_file!("split_mma.cuh")],
            false => &[kernel_file!("split_lanes.cuh")],
        };
        let headers = [kernel_file!("arrival.cuh"), kernel_file!("split.cuh")];
        let files = [&headers, walker, &[kernel_file!("attention_split.cu")]].concat();
        let source = incoming_source(cache.head_dim, window, incoming, &files)
            .define("GROUP", group)
            .define("WARPS", warps)
            .define("CLUSTER", cluster)
            .define("INCOMING", incoming.is_some());
        let rest = args![q, cache.keys, cache.values, out, Arg::Workspace(0), Arg::Counters, heads, cache.heads, scale];
        let args = [batch_args(Some(batch)), incoming_args(incoming), rest].concat();
        let most_blocks = COUNTERS.min(division.blocks * self.target.multiprocessors);
        let mut launch = Launch::new(source, "attention_split", warps * WARP, args, move |sizes| {
            let groups = sizes.tokens * heads / group;
            [groups, (most_blocks / groups.max(1) / cluster).max(1) * cluster]
        });
        launch.workspace_bytes = (most_blocks * group * partial_bytes) as u64;
        launch
    }
}
