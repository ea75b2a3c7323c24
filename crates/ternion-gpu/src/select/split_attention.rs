//! Launches for decode attention, which is split along the context.

use ternion_plan::{Attention, NewKv, RowClass, Sizes};

use super::attention::{WIDEST_SLICE, attention_args, attention_source, incoming_args, with_incoming};
use super::{COUNTERS, Selector, WARP};
use crate::launch::{Arg, Launch, args};
use crate::source::kernel_file;

/// Up to here a few tokens' attention is bound by latency, and beyond by reading the cache.
const SHORT_CONTEXT: usize = 2048;
/// The blocks in a cluster, which take all of one context.
const CLUSTER: usize = 8;

/// How `attention_split.cu` divides its work.
#[derive(Clone, Copy)]
struct Division {
    on_tensor_cores: bool,
    /// The most query heads in a block.
    heads: usize,
    warps: usize,
    /// Blocks for each multiprocessor, as far as the context has splits for them. Clusters take no more splits.
    blocks: usize,
    /// How many of them must fit on one at once.
    resident: usize,
    cluster: usize,
}

/// Forgets what no launch looks at, so that more steps share a graph.
pub fn coarsened(sizes: Sizes) -> Sizes {
    Sizes {
        longest: if sizes.tokens <= RowClass::FEW && sizes.longest <= SHORT_CONTEXT { 0 } else { usize::MAX },
        ..sizes
    }
}

impl Selector {
    pub(super) fn split_attention(&self, attention: &Attention, incoming: Option<NewKv>) -> Vec<Launch> {
        let on_tensor_cores = self.has_tensor_cores() && matches!(attention.cache.keys.head_dim, 64 | 128 | 256 | 512);
        let launch = |division| self.divided(attention, incoming, division);
        let alone = Division { on_tensor_cores, heads: 8, warps: 8, blocks: 1, resident: 1, cluster: 1 };
        // A warp has half as many bytes in flight with codes, so it takes twice the warps to hide the latency.
        let keys = attention.cache.keys;
        let is_narrow = keys.scales.is_some() && keys.head_dim <= 128;
        let long = if is_narrow { Division { blocks: 2, resident: 2, ..alone } } else { alone };
        let batched = match is_narrow {
            true => Division { warps: 4, blocks: 4, resident: 4, ..alone },
            false => Division { warps: 4, blocks: 5, ..alone },
        };
        // A cluster merges its splits sooner, but too few clusters fit on a device to read at its full speed.
        let clustered = |heads, long| {
            let warps = if self.beside_chains { 4 } else { 8 };
            let short = Division { heads, warps, blocks: 0, cluster: CLUSTER, ..alone };
            vec![
                launch(short).only_if(|it| it.longest <= SHORT_CONTEXT),
                launch(long).only_if(|it| it.longest > SHORT_CONTEXT),
            ]
        };
        match (self.class, on_tensor_cores) {
            (RowClass::One, true) if self.target.has_clusters() => {
                let heads = (attention.heads() * CLUSTER).div_ceil(self.target.multiprocessors * 3 / 4 + 1);
                clustered(heads.next_power_of_two().min(8), long)
            }
            (RowClass::One, true) => vec![launch(long)],
            (RowClass::One, false) => vec![launch(Division { heads: 2, ..alone })],
            (RowClass::Few, true) if self.target.has_clusters() => clustered(4, batched),
            (RowClass::Few | RowClass::Many, true) => vec![launch(batched)],
            (RowClass::Few | RowClass::Many, false) => vec![launch(Division { heads: 4, blocks: 4, ..alone })],
        }
    }

    fn divided(&self, attention: &Attention, incoming: Option<NewKv>, division: Division) -> Launch {
        let cache = attention.cache;
        let heads = attention.heads();
        let Division { warps, cluster, .. } = division;
        // `Partial` in `split.cuh`. Static shared memory holds one for each head of each warp, and two more.
        let partial_bytes = (cache.keys.head_dim.next_power_of_two().max(WARP) + 4) * size_of::<f32>();
        // Where warps share a head, theirs lie in dynamic shared memory.
        let slices = if division.on_tensor_cores { cache.keys.head_dim.div_ceil(WIDEST_SLICE) } else { 1 };
        let fits = |group: usize| slices > 1 || (warps + 2) * group * partial_bytes <= 46 << 10;
        let suits = |&group: &usize| (heads / cache.heads).is_multiple_of(group) && fits(group);
        let group = (1..=division.heads).rev().find(suits).unwrap_or(1);

        let walker: &[_] = match division.on_tensor_cores {
            true => &[kernel_file!("tensor_core.cuh"), kernel_file!("split_mma.cuh")],
            false => &[kernel_file!("split_lanes.cuh")],
        };
        let headers = [kernel_file!("incoming.cuh"), kernel_file!("arrival.cuh"), kernel_file!("split.cuh")];
        let files = [&headers, walker, &[kernel_file!("attention_split.cu")]].concat();
        let source = with_incoming(attention_source(attention, &files), incoming)
            .define("GROUP", group)
            .define("WARPS", warps)
            .define("SLICES", slices)
            .define("RESIDENT", division.resident)
            .define("CLUSTER", cluster)
            .define("INCOMING", incoming.is_some())
            .define("ALONE", self.class == RowClass::One);
        let own = args![partials: Arg::Workspace(0), arrivals: Arg::Counters];
        let args = attention_args(attention, incoming_args(incoming), own);
        let most_blocks = COUNTERS.min(division.blocks * self.target.multiprocessors);
        let mut launch = Launch::new(source, "attention_split", warps * WARP, args, move |sizes| {
            let groups = sizes.tokens * heads / group;
            [groups, (most_blocks / groups.max(1)).max(cluster)]
        });
        launch.shared_bytes = if slices > 1 { warps / slices * group * partial_bytes } else { 0 };
        launch.workspace_bytes = (most_blocks * group * partial_bytes) as u64;
        launch
    }
}
