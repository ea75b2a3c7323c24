//! Cuts a plan into pieces that each run on one device, and says which values pass between them.
//!
//! An op follows its weights. One that has none follows the cache or the state that it touches, or else its layer.

use std::collections::HashMap;

use crate::fallback::without_shared_expert;
use crate::{FusedOp, Graph, LentCache, Op, Operands, Role, Rows, Stage, Value, Weight};

/// Where one layer runs. Devices are known by their places in a list.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LayerDevices {
    /// For its cache or state, and all of its weights but the routed experts.
    pub dense: usize,
    /// For those.
    pub experts: usize,
}

/// Where a model runs. What it does not name is on the first device: so always the head, and sampling.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Assignment {
    /// From the first layer.
    pub layers: Vec<LayerDevices>,
    /// The device of each table that is only looked up in, by its id.
    pub tables: HashMap<usize, usize>,
}

impl Assignment {
    /// The device that holds `weight`.
    pub fn of_weight(&self, graph: &Graph, weight: Weight) -> usize {
        let layer = self.layer(graph.layer_of_weight(weight)).unwrap_or_default();
        self.tables.get(&weight.id).copied().unwrap_or(if graph.is_routed(weight) {
            layer.experts
        } else {
            layer.dense
        })
    }

    fn layer(&self, layer: Option<usize>) -> Option<LayerDevices> {
        self.layers.get(layer?).copied()
    }

    fn of_value(&self, graph: &Graph, value: Value) -> Option<usize> {
        Some(self.layer(graph.layer_of(value))?.dense)
    }
}

/// A run of a stage's ops on one device.
#[derive(Clone, Debug, Default)]
pub struct Piece {
    /// Its place in the list of devices.
    pub device: usize,
    /// What it needs from other devices first.
    pub receives: Vec<Value>,
    /// In order.
    pub ops: Vec<Op>,
    /// What it has made for other devices.
    pub sends: Vec<Value>,
    /// The caches of another device that its ops use.
    pub lent_caches: Vec<LentCache>,
}

/// The pieces of each of `stages`. Values pass only within a stage, since what a stage keeps is read where it lies.
pub fn partition(graph: &mut Graph, stages: &[Vec<Op>], assignment: &Assignment) -> Vec<Vec<Piece>> {
    let mut homes = HashMap::new();
    let cut = |(stage, ops): (Stage, &Vec<Op>)| {
        let placed = place_ops(graph, stage, ops, assignment, &mut homes);
        let mut pieces = group(&placed);
        connect(graph, &mut pieces);
        pieces
    };
    Stage::ALL.into_iter().zip(stages).map(cut).collect()
}

/// Each op with its device. `homes` has the device of each kept value that an op has written, by its id.
fn place_ops(
    graph: &mut Graph,
    stage: Stage,
    ops: &[Op],
    assignment: &Assignment,
    homes: &mut HashMap<usize, usize>,
) -> Vec<(usize, Op)> {
    let mut placed: Vec<(usize, Op)> = Vec::new();
    let mut has_met_layers = false;
    for op in ops {
        let Operands { reads, writes, weights, .. } = op.operands();
        let of_layer = writes.first().and_then(|&value| assignment.of_value(graph, value));
        let home = |&value: &Value| match value.rows {
            Rows::Blocks(_) | Rows::Slots => assignment.of_value(graph, value),
            Rows::Tokens | Rows::Sequences | Rows::Outputs | Rows::TableEntries | Rows::Records | Rows::One => {
                homes.get(&value.id).copied()
            }
        };
        // What follows the layers in the body stays with them, so that only the rows of the outputs come back.
        let otherwise = placed.last().filter(|_| stage == Stage::Body && has_met_layers).map_or(0, |&(last, _)| last);
        let device = (weights.first().map(|&weight| assignment.of_weight(graph, weight)))
            .or_else(|| reads.iter().chain(&writes).find_map(home))
            .or(of_layer)
            .unwrap_or(otherwise);
        has_met_layers |= of_layer.is_some();

        let beside = of_layer.unwrap_or(device);
        let mut last = device;
        if let Op::Fused(FusedOp::Moe(moe)) = op
            && moe.shared.is_some()
            && beside != device
        {
            let (routed, rest) = without_shared_expert(graph, *moe);
            placed.push((device, FusedOp::Moe(routed).into()));
            placed.extend(rest.into_iter().map(|op| (beside, op.into())));
            last = beside;
        } else {
            placed.push((device, op.clone()));
        }
        let is_kept = |value: &&Value| graph.values()[value.id].1 == Role::Kept;
        homes.extend(writes.iter().filter(is_kept).map(|value| (value.id, last)));
    }
    placed
}

/// Also cuts a piece where it has made all that the next one needs, so that the rest of it runs beside that.
pub(crate) fn group(placed: &[(usize, Op)]) -> Vec<Piece> {
    let runs = Vec::from_iter(placed.chunk_by(|(a, _), (b, _)| a == b));
    let mut pieces = Vec::new();
    for (index, run) in runs.iter().enumerate() {
        let next = runs.get(index + 1).copied().unwrap_or_default();
        let wanted = Vec::from_iter(next.iter().flat_map(|(_, op)| op.operands().reads));
        let last_wanted = run.iter().rposition(|(_, op)| op.operands().writes.iter().any(|it| wanted.contains(it)));
        let is_worth_it = |&end: &usize| run[end..].iter().any(|(_, op)| !op.operands().weights.is_empty());
        let (first, rest) = run.split_at(last_wanted.map(|at| at + 1).filter(is_worth_it).unwrap_or(run.len()));
        for part in [first, rest].into_iter().filter(|part| !part.is_empty()) {
            let ops = part.iter().map(|(_, op)| op.clone()).collect();
            pieces.push(Piece { device: part[0].0, ops, ..Piece::default() });
        }
    }
    pieces
}

/// Finds what each piece sends and receives. A device receives a value only once.
pub(crate) fn connect(graph: &mut Graph, pieces: &mut [Piece]) {
    // The piece that wrote each value, and the devices that have it.
    let mut sources: HashMap<usize, (usize, Vec<usize>)> = HashMap::new();
    for index in 0..pieces.len() {
        let device = pieces[index].device;
        for operands in Vec::from_iter(pieces[index].ops.iter().map(Op::operands)) {
            for value in operands.reads {
                let Some((source, holders)) = sources.get_mut(&value.id).filter(|(it, _)| *it != index) else {
                    continue;
                };
                graph.let_cross(value);
                if holders.contains(&device) {
                    continue;
                }
                if holders.len() == 1 {
                    pieces[*source].sends.push(value);
                }
                holders.push(device);
                pieces[index].receives.push(value);
            }
            sources.extend(operands.writes.iter().map(|value| (value.id, (index, vec![device]))));
        }
    }
}
