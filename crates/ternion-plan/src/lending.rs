//! Cuts a body anew for long steps, in which a GPU does the work of the CPU's layers with their weights and caches on loan.

use std::collections::HashMap;

use crate::partition::{connect, group};
use crate::{
    Attention, BasicOp, Cache, FusedOp, Graph, LatentAppend, LatentAttention, Op, Operands, Piece, Role, Rows, Select,
    Store, Value, Weight,
};

/// A part of a cache whose blocks a piece uses on another device than their own.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LentCache {
    /// Where they last.
    pub home: Value,
    /// What the piece's ops have in its place. Every lent layer has it in its turn.
    pub stand_in: Value,
    /// Whether the piece appends to it.
    pub is_written: bool,
}

/// The pieces of a `body`, cut anew so that `borrower` multiplies by the weights of `lender` and attends to its caches.
/// States and tables stay where they are. No piece has the lent weights of two layers, and those are also returned, by layer.
///
/// The pieces that `graph` was last cut into must have been lowered.
pub fn with_loan(graph: &mut Graph, body: &[Piece], lender: usize, borrower: usize) -> (Vec<Piece>, Vec<Vec<Weight>>) {
    let ops = body.iter().flat_map(|piece| piece.ops.iter().map(|op| (piece.device, op.clone())));
    let mut placed = Vec::from_iter(ops);
    let stays = Vec::from_iter(placed.iter().map(|(_, op)| must_stay(graph, op)));
    // What lies between two ops that stay is not worth the trip.
    let nearest = |at: usize| [stays[..at].iter().rev().flatten().next(), stays[at..].iter().flatten().next()];
    let mut lent = HashMap::<_, Vec<Weight>>::new();
    let mut caches = Vec::new();
    for (at, (device, op)) in placed.iter_mut().enumerate().filter(|(_, (device, _))| *device == lender) {
        if !stays[at].unwrap_or_else(|| nearest(at) == [Some(&true); 2]) {
            *device = borrower;
            caches.extend(cache_parts(op).into_iter().map(|part| *part));
            for weight in op.operands().weights {
                let of_layer = lent.entry(graph.layer_of_weight(weight)).or_default();
                of_layer.extend(of_layer.iter().all(|it| it.id != weight.id).then_some(weight));
            }
        }
    }

    let mut starts = vec![0];
    // A layer that a loop comes back to starts a piece each time.
    let (mut order, mut current) = (Vec::new(), None);
    for (at, (_, op)) in placed.iter().enumerate() {
        let layer = layer_of_op(graph, op);
        if lent.contains_key(&layer) && current.replace(layer) != Some(layer) {
            starts.push(at);
            order.push(layer);
        }
    }
    let layers = order.iter().filter_map(|layer| lent.remove(layer)).collect();
    starts.push(placed.len());
    let mut pieces = Vec::from_iter(starts.windows(2).flat_map(|ends| group(&placed[ends[0]..ends[1]])));
    let mut stand_ins = Vec::new();
    for piece in pieces.iter_mut().filter(|piece| piece.device == borrower) {
        stand_in_for_caches(graph, piece, &caches, &mut stand_ins);
    }
    graph.forget_crossings();
    connect(graph, &mut pieces);
    (pieces, layers)
}

/// Whether `op` must run where it usually does, or `None` if it has nothing that ties it to any device.
fn must_stay(graph: &Graph, op: &Op) -> Option<bool> {
    let Operands { reads, writes, weights, .. } = op.operands();
    let is_cache = |value: &Value| matches!(value.rows, Rows::Blocks(_));
    let has_state = reads.iter().chain(&writes).any(|value| value.rows == Rows::Slots);
    let layer = layer_of_op(graph, op);
    let is_lendable = |&weight: &Weight| layer.is_some() && graph.layer_of_weight(weight) == layer;
    let stays = has_state
        || matches!(op, Op::Basic(BasicOp::Embed { .. }))
        || writes.iter().any(|value| graph.is_lasting(*value) && !is_cache(value))
        || !weights.iter().all(is_lendable);
    (stays || !weights.is_empty() || reads.iter().chain(&writes).any(is_cache)).then_some(stays)
}

/// A mixture that has lost its shared expert writes a value of no layer, but still has the room of its own.
fn layer_of_op(graph: &Graph, op: &Op) -> Option<usize> {
    let Operands { writes, room, .. } = op.operands();
    writes.into_iter().chain(room).find_map(|value| graph.layer_of(value))
}

/// Gives the ops of `piece` stand-ins for the caches among `lent`. Those in `stand_ins` are used again where they fit.
fn stand_in_for_caches(graph: &mut Graph, piece: &mut Piece, lent: &[Value], stand_ins: &mut Vec<Value>) {
    let Piece { ops, lent_caches, .. } = piece;
    for op in ops {
        let written = op.operands().writes;
        for home in cache_parts(op).into_iter().filter(|part| lent.contains(part)) {
            let index = lent_caches.iter().position(|it| it.home == *home).unwrap_or_else(|| {
                let is_free = |it: &Value| lent_caches.iter().all(|taken| taken.stand_in != *it);
                let free = stand_ins.iter().copied().find(|it| Value { id: home.id, ..*it } == *home && is_free(it));
                let stand_in = free.unwrap_or_else(|| graph.value(Role::Kept, home.rows, home.width, home.dtype));
                stand_ins.extend(free.is_none().then_some(stand_in));
                lent_caches.push(LentCache { home: *home, stand_in, is_written: false });
                lent_caches.len() - 1
            });
            lent_caches[index].is_written |= written.contains(home);
            *home = lent_caches[index].stand_in;
        }
    }
}

fn cache_parts(op: &mut Op) -> Vec<&mut Value> {
    let stores = match op {
        Op::Basic(BasicOp::Append { store, .. } | BasicOp::Select(Select { keys: store, .. }))
        | Op::Fused(
            FusedOp::LatentAppend(LatentAppend { store, .. }) | FusedOp::LatentAttention(LatentAttention { store, .. }),
        ) => vec![store],
        Op::Basic(BasicOp::PlainAttention(Attention { cache: Cache { keys, values, .. }, .. }))
        | Op::Fused(
            FusedOp::RopeAppend { cache: Cache { keys, values, .. }, .. }
            | FusedOp::Attention { attention: Attention { cache: Cache { keys, values, .. }, .. }, .. },
        ) => vec![keys, values],
        Op::Basic(_) | Op::Fused(_) => Vec::new(),
    };
    stores.into_iter().flat_map(|Store { elements, scales, .. }| [elements].into_iter().chain(scales)).collect()
}
