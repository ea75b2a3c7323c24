//! Cuts a plan into pieces that each run on one device, and says which values pass between them.
//!
//! An op follows its weights. One that has none follows the cache or the state that it touches, or else its layer.

use std::collections::HashMap;

use crate::fallback::without_shared_expert;
use crate::{BasicOp, FusedOp, Graph, Op, Operands, Role, Rows, Stage, Value, Weight};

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
        self.tables.get(&weight.id).copied().unwrap_or(if weight.experts > 1 { layer.experts } else { layer.dense })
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

/// The pieces of a `body`, cut anew so that `borrower` multiplies by the weights of `lender`. Caches, states and tables
/// stay where they are. No piece has the lent weights of two layers, and those are also returned, by layer.
///
/// The pieces that `graph` was last cut into must have been lowered.
pub fn with_loan(graph: &mut Graph, body: &[Piece], lender: usize, borrower: usize) -> (Vec<Piece>, Vec<Vec<Weight>>) {
    let ops = body.iter().flat_map(|piece| piece.ops.iter().map(|op| (piece.device, op.clone())));
    let mut placed = Vec::from_iter(ops);
    let stays = Vec::from_iter(placed.iter().map(|(_, op)| must_stay(graph, op)));
    // What lies between two ops that stay is not worth the trip.
    let nearest = |at: usize| [stays[..at].iter().rev().flatten().next(), stays[at..].iter().flatten().next()];
    let mut lent = HashMap::<_, Vec<Weight>>::new();
    for (at, (device, op)) in placed.iter_mut().enumerate().filter(|(_, (device, _))| *device == lender) {
        if !stays[at].unwrap_or_else(|| nearest(at) == [Some(&true); 2]) {
            *device = borrower;
            for weight in op.operands().weights {
                let of_layer = lent.entry(graph.layer_of_weight(weight)).or_default();
                of_layer.extend(of_layer.iter().all(|it| it.id != weight.id).then_some(weight));
            }
        }
    }

    let mut starts = vec![0];
    let mut layers = Vec::new();
    for (at, (_, op)) in placed.iter().enumerate() {
        if let Some(weights) = lent.remove(&layer_of_op(graph, op)) {
            starts.push(at);
            layers.push(weights);
        }
    }
    starts.push(placed.len());
    let mut pieces = Vec::from_iter(starts.windows(2).flat_map(|ends| group(&placed[ends[0]..ends[1]])));
    graph.forget_crossings();
    connect(graph, &mut pieces);
    (pieces, layers)
}

/// Whether `op` must run where it usually does, or `None` if it has nothing that ties it to any device.
fn must_stay(graph: &Graph, op: &Op) -> Option<bool> {
    let Operands { reads, writes, weights, .. } = op.operands();
    let has_cache = reads.iter().chain(&writes).any(|value| matches!(value.rows, Rows::Blocks(_) | Rows::Slots));
    let layer = layer_of_op(graph, op);
    let is_lendable = |&weight: &Weight| layer.is_some() && graph.layer_of_weight(weight) == layer;
    let stays = has_cache
        || matches!(op, Op::Basic(BasicOp::Embed { .. }))
        || writes.iter().any(|&value| graph.is_lasting(value))
        || !weights.iter().all(is_lendable);
    (stays || !weights.is_empty()).then_some(stays)
}

/// A mixture that has lost its shared expert writes a value of no layer, but still has the room of its own.
fn layer_of_op(graph: &Graph, op: &Op) -> Option<usize> {
    let Operands { writes, room, .. } = op.operands();
    writes.into_iter().chain(room).find_map(|value| graph.layer_of(value))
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
fn group(placed: &[(usize, Op)]) -> Vec<Piece> {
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
fn connect(graph: &mut Graph, pieces: &mut [Piece]) {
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
