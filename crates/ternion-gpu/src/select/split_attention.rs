//! Launches for decode attention, which is split along the context.

use ternion_plan::{Attention, NewKv, RowClass, Sizes};

use super::attention::{WIDEST_HEAD, WIDEST_SLICE, attention_args, attention_source, incoming_args, with_incoming};
use super::chain::LEFT_BYTES;
use super::{COUNTERS, Selector, WARP};
use crate::launch::{Arg, Launch, args};
use crate::source::kernel_file;

/// Up to here a few tokens' attention is bound by latency, and beyond by reading the cache.
pub const SHORT_CONTEXT: usize = 2048;
/// The most blocks in a cluster, which takes all of one context.
const CLUSTER: usize = 8;
/// Static shared memory may hold a little more.
const STATIC_SHARED_BYTES: usize = 46 << 10;

/// How `attention_split.cu` divides its work.
#[derive(Clone, Copy)]
struct Division {
    on_tensor_cores: bool,
    /// The most query heads in a block.
    heads: usize,
    warps: usize,
    /// The most of a head that one warp takes on tensor cores.
    slice: usize,
    /// The blocks that the splits are to give each multiprocessor, or `None` if clusters take them.
    blocks: Option<usize>,
    /// How many must fit on one at once.
    resident: usize,
    shared_bytes: usize,
}

/// Forgets what no launch looks at, so that more steps share a graph.
pub fn coarsened(sizes: Sizes) -> Sizes {
    let is_large_batch = sizes.tokens > RowClass::FEW && sizes.tokens == sizes.sequences;
    Sizes { longest: if !is_large_batch && sizes.longest <= SHORT_CONTEXT { 0 } else { usize::MAX }, ..sizes }
}

impl Selector {
    pub(super) fn split_attention(&self, attention: &Attention, incoming: Option<NewKv>) -> Vec<Launch> {
        let on_tensor_cores = self.has_tensor_cores() && matches!(attention.cache.keys.head_dim, 64 | 128 | 256 | 512);
        let launch = |division| self.divided(attention, incoming, division);
        let alone = Division {
            on_tensor_cores,
            heads: 8,
            warps: 8,
            slice: WIDEST_SLICE,
            blocks: Some(1),
            resident: 1,
            shared_bytes: STATIC_SHARED_BYTES,
        };
        // A warp has half as many bytes in flight with codes, so it takes twice the warps to hide the latency.
        let keys = attention.cache.keys;
        let is_narrow = keys.scales.is_some() && keys.head_dim <= 128;
        let long = if is_narrow { Division { blocks: Some(2), resident: 2, ..alone } } else { alone };
        // As many as have registers. Blocks that waited for others to end would leave memory idle while they start.
        let resident = match keys.head_dim {
            _ if is_narrow => 4,
            ..=64 => 4,
            128 => 3,
            _ => 2,
        };
        let batched = Division { warps: 4, blocks: Some(resident), resident, ..alone };
        // A cluster merges its splits sooner, but too few clusters fit on a device to read at its full speed.
        let clustered = |heads, long| {
            let short = Division { heads, blocks: None, ..alone };
            let short = match self.beside_chains && keys.head_dim <= 256 {
                true => Division { warps: 4, slice: 128, resident: 3, shared_bytes: LEFT_BYTES - (2 << 10), ..short },
                false => short,
            };
            vec![
                launch(short).only_if(|it| it.longest <= SHORT_CONTEXT),
                launch(long).only_if(|it| it.longest > SHORT_CONTEXT),
            ]
        };
        match (self.class, on_tensor_cores) {
            (RowClass::One, true) if self.target.has_clusters() => {
                let heads = (attention.heads() * CLUSTER).div_ceil(clustered_blocks(self.target.multiprocessors));
                clustered(heads.next_power_of_two().min(8), long)
            }
            (RowClass::One, true) => vec![launch(long)],
            (RowClass::One, false) => vec![launch(Division { heads: 2, ..alone })],
            (RowClass::Few, true) if self.target.has_clusters() => {
                // More of the widest heads would not fit in every such GPU's shared memory.
                clustered(if keys.head_dim > WIDEST_SLICE { 4 } else { 8 }, batched)
            }
            (RowClass::Few, true) => vec![launch(batched)],
            // The more contexts there are, the fewer warps each gets, so that all run at once with no splits to merge.
            (RowClass::Many, true) => {
                let groups = attention.heads() / self.group(attention, batched);
                let most_tokens = |blocks: usize| blocks * self.target.multiprocessors / groups;
                let narrow = Division { warps: 2, blocks: Some(2 * resident), resident: 2 * resident, ..alone };
                let [wide_end, end] = [long.resident, resident].map(most_tokens);
                let is_wide = move |it: &Sizes| (wide_end * 3 / 4..=wide_end).contains(&it.tokens);
                vec![
                    launch(long).only_if(is_wide),
                    launch(batched).only_if(move |it| it.tokens <= end && !is_wide(it)),
                    launch(narrow).only_if(move |it| it.tokens > end),
                ]
            }
            (RowClass::Few | RowClass::Many, false) => vec![launch(Division { heads: 4, blocks: Some(4), ..alone })],
        }
    }

    /// The heads that a block takes.
    fn group(&self, attention: &Attention, division: Division) -> usize {
        // The walkers' parts of the widest heads would not fit in static shared memory, and lie outside it.
        let is_unbounded = division.on_tensor_cores && attention.cache.keys.head_dim > WIDEST_SLICE;
        // It holds one for each head of each walker, and less than two more.
        let bytes = |group: usize| (division.warps + 2) * group * partial_bytes(attention);
        let divides = |group: &usize| (attention.heads() / attention.cache.heads).is_multiple_of(*group);
        let mut groups = (1..=division.heads).rev().filter(divides);
        groups.find(|&group| is_unbounded || bytes(group) <= division.shared_bytes).unwrap_or(1)
    }

    fn divided(&self, attention: &Attention, incoming: Option<NewKv>, division: Division) -> Launch {
        let (heads, warps, partial_bytes) = (attention.heads(), division.warps, partial_bytes(attention));
        let slices = if division.on_tensor_cores { attention.cache.keys.head_dim.div_ceil(division.slice) } else { 1 };
        let group = self.group(attention, division);
        let multiprocessors = self.target.multiprocessors;
        let spare_blocks = division.blocks.map_or(0, |blocks| COUNTERS.min(blocks * multiprocessors));

        let walker: &[_] = match division.on_tensor_cores {
            true => &[kernel_file!("tensor_core.cuh"), kernel_file!("split_mma.cuh")],
            false => &[kernel_file!("split_lanes.cuh")],
        };
        let headers = [
            kernel_file!("incoming.cuh"),
            kernel_file!("arrival.cuh"),
            kernel_file!("split.cuh"),
            kernel_file!("split_share.cuh"),
        ];
        let files = [&headers, walker, &[kernel_file!("attention_split.cu")]].concat();
        let source = with_incoming(attention_source(attention, &files), incoming)
            .define("GROUP", group)
            .define("WARPS", warps)
            .define("SLICES", slices)
            .define("RESIDENT", division.resident)
            .define("CLUSTER", if spare_blocks == 0 { CLUSTER } else { 1 })
            .define("SPARE_BLOCKS", spare_blocks)
            .define("INCOMING", incoming.is_some())
            .define("ALONE", self.class == RowClass::One);
        let own = args![partials: Arg::Workspace(0), arrivals: Arg::Counters];
        let args = attention_args(attention, incoming_args(incoming), own);
        let mut launch = Launch::new(source, "attention_split", warps * WARP, args, move |sizes| {
            match (sizes.tokens * heads / group, spare_blocks) {
                (0, _) => [0; 2],
                (groups, 0) => [groups, cluster_size(groups, multiprocessors)],
                (groups, _) => [groups + spare_blocks, 1],
            }
        });
        launch.is_clustered = spare_blocks == 0;
        launch.shared_bytes = if slices > 1 { warps / slices * group * partial_bytes } else { 0 };
        launch.workspace_bytes = (spare_blocks * group * partial_bytes) as u64;
        launch
    }
}

/// `Partial` in `split.cuh`.
fn partial_bytes(attention: &Attention) -> usize {
    (attention.cache.keys.head_dim.next_power_of_two().clamp(WARP, WIDEST_HEAD) + 4) * size_of::<f32>()
}

/// About how many blocks of large clusters get a multiprocessor each. A cluster lies within one part of the device.
fn clustered_blocks(multiprocessors: usize) -> usize {
    multiprocessors * 3 / 4 + 1
}

/// Only one block fits beside a chain's, and any more would wait for it to end.
fn cluster_size(groups: usize, multiprocessors: usize) -> usize {
    let least = if 2 * groups <= multiprocessors { 2 } else { 1 };
    (clustered_blocks(multiprocessors) / groups).clamp(least, CLUSTER)
}
