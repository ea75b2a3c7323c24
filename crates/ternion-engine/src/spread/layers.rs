//! A model as layers with sizes, and their division among devices.

use std::collections::{HashMap, HashSet};

use ternion_plan::{Assignment, BLOCK_TOKENS, Backend, BasicOp, CachePool, LayerDevices, Op, Plan, Rows};

/// The bytes of one layer.
#[derive(Clone, Copy, Default)]
struct Layer {
    /// With its cache or its states.
    dense: u64,
    experts: u64,
}

/// What is moved to the CPU. Each part costs more speed for its bytes than the one before.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Overflow {
    /// The tables that are only looked up in.
    pub tables: bool,
    /// The routed experts of so many of the last layers that have any.
    pub experts: usize,
    /// So many of the last layers, whole.
    pub layers: usize,
}

pub struct Layers {
    layers: Vec<Layer>,
    /// The ids of the tables that nothing multiplies by.
    tables: Vec<usize>,
    table_bytes: u64,
    /// What the first device has in any case.
    outer_bytes: u64,
}

impl Layers {
    /// As `backend` packs them, with room for so many `sequences` of so many `tokens`. The graph has `draft` too.
    pub fn of(plan: &Plan, draft: Option<&Plan>, backend: &dyn Backend, sequences: usize, tokens: usize) -> Self {
        let graph = &plan.graph;
        let (mut weights, mut values, mut pinned) = (HashMap::new(), HashMap::new(), HashSet::new());
        for op in plan.stages.iter().flatten() {
            let operands = op.operands();
            values.extend(operands.writes.iter().map(|&value| (value.id, value)));
            weights.extend(operands.weights.iter().map(|&weight| (weight.id, weight)));
            if !matches!(op, Op::Basic(BasicOp::Embed { .. })) {
                pinned.extend(operands.weights.iter().map(|weight| weight.id));
            }
        }
        // A draft head's steps feed one another on the first device, so the table that it shares must be there.
        let of_draft = draft.iter().flat_map(|draft| draft.stages.iter().flatten());
        pinned.extend(of_draft.flat_map(|op| op.operands().weights).map(|weight| weight.id));
        let last = weights.values().filter_map(|&weight| graph.layer_of_weight(weight)).max();
        let mut all = Self {
            layers: vec![Layer::default(); last.map_or(0, |it| it + 1)],
            tables: Vec::new(),
            table_bytes: 0,
            outer_bytes: 0,
        };
        for weight in graph.weights() {
            let (bytes, is_own) = (backend.packed_bytes(weight), weights.contains_key(&weight.id));
            match graph.layer_of_weight(weight).filter(|_| is_own) {
                Some(layer) if graph.is_routed(weight) => all.layers[layer].experts += bytes,
                Some(layer) => all.layers[layer].dense += bytes,
                None if is_own && !pinned.contains(&weight.id) => {
                    all.tables.push(weight.id);
                    all.table_bytes += bytes;
                }
                None => all.outer_bytes += bytes,
            }
        }
        for value in values.into_values() {
            let rows = match value.rows {
                Rows::Blocks(CachePool::Full) => tokens.div_ceil(BLOCK_TOKENS),
                Rows::Blocks(CachePool::Window) => tokens.min(plan.window.unwrap_or(0)).div_ceil(BLOCK_TOKENS),
                Rows::Slots => 1,
                Rows::Tokens | Rows::Sequences | Rows::Outputs | Rows::TableEntries | Rows::Records | Rows::One => 0,
            };
            if let Some(layer) = graph.layer_of(value).and_then(|layer| all.layers.get_mut(layer)) {
                layer.dense += (sequences * rows * value.row_bytes()) as u64;
            }
        }
        all
    }

    pub fn total_bytes(&self) -> u64 {
        self.outer_bytes + self.table_bytes + self.layers.iter().map(|it| it.dense + it.experts).sum::<u64>()
    }

    pub fn has_experts(&self, layer: usize) -> bool {
        self.layers[layer].experts > 0
    }

    /// Every amount that may be moved, from the least. `experts` fixes their part of it.
    pub fn overflows(&self, experts: Option<usize>) -> Vec<Overflow> {
        let sparse = (0..self.layers.len()).filter(|&layer| self.has_experts(layer)).count();
        let [least, most] = experts.map_or([0, sparse], |count| [count.min(sparse); 2]);
        let start = Overflow { experts: least, ..Overflow::default() };
        let of_experts = (least..=most).map(|experts| Overflow { tables: true, experts, layers: 0 });
        let of_layers = (1..=self.layers.len()).map(|layers| Overflow { tables: true, experts: most, layers });
        [start].into_iter().chain(of_experts).chain(of_layers).collect()
    }

    /// Divides what does not overflow among devices that have these `rooms`, so that the fullest is least full. The CPU
    /// comes after those.
    pub fn assign(&self, rooms: &[u64], overflow: Overflow) -> Assignment {
        let cpu = rooms.len();
        let sparse = Vec::from_iter((0..self.layers.len()).filter(|&layer| self.has_experts(layer)));
        let moved = &sparse[sparse.len() - overflow.experts..];
        let kept = self.layers[..self.layers.len() - overflow.layers].iter().enumerate();
        let sizes = Vec::from_iter(kept.map(|(at, it)| it.dense + if moved.contains(&at) { 0 } else { it.experts }));
        let first_load = self.outer_bytes + if overflow.tables { 0 } else { self.table_bytes };

        // Each device is filled in turn, up to this share of its room.
        let fill = |share: f64| {
            let (mut device, mut load) = (0, first_load);
            let place = |&bytes: &u64| {
                while (load + bytes) as f64 > share * *rooms.get(device)? as f64 {
                    (device, load) = (device + 1, 0);
                }
                load += bytes;
                Some(device)
            };
            sizes.iter().map(place).collect::<Option<Vec<_>>>()
        };
        let (mut low, mut high) = (0.0, self.total_bytes() as f64);
        for _ in 0..80 {
            let middle = f64::midpoint(low, high);
            *(if fill(middle).is_some() { &mut high } else { &mut low }) = middle;
        }
        let mut devices = fill(high).unwrap_or_else(|| vec![0; sizes.len()]);
        devices.resize(self.layers.len(), cpu);
        let of_layer = |(at, dense)| LayerDevices { dense, experts: if moved.contains(&at) { cpu } else { dense } };
        Assignment {
            layers: devices.into_iter().enumerate().map(of_layer).collect(),
            tables: self.tables.iter().filter(|_| overflow.tables).map(|&id| (id, cpu)).collect(),
        }
    }
}
