//! The fusion pass: it proposes merges of neighbouring ops, and the back end accepts or declines each.

use std::collections::HashMap;

use crate::{Attention, Finish, FusedOp, Graph, Linear, NoFuse, Op, Operator, RowClass, Value};

/// Merges each op into the one before it wherever a rule applies and `accepts` agrees.
pub fn fuse(graph: &Graph, ops: &[Op], class: RowClass, no_fuse: NoFuse, accepts: impl Fn(&Op) -> bool) -> Vec<Op> {
    let mut readers = HashMap::new();
    for value in ops.iter().flat_map(|op| op.operands().reads) {
        *readers.entry(value.id).or_insert(0) += 1;
    }
    // A merge does away with the value between two ops, so nothing else may need it.
    let private = |value: Value| graph.is_scratch(value) && readers.get(&value.id) == Some(&1);
    let mut fused: Vec<Op> = Vec::new();
    for op in ops {
        if let Some(last) = fused.last_mut()
            && let Some(merged) = merge(last, op, class, no_fuse, private)
            && accepts(&merged)
        {
            *last = merged;
        } else {
            fused.push(op.clone());
        }
    }
    fused
}

fn merge(first: &Op, second: &Op, class: RowClass, no_fuse: NoFuse, private: impl Fn(Value) -> bool) -> Option<Op> {
    let stores = |linear: &Linear, values: &[Value]| {
        matches!(&linear.finish, Finish::Store(outs) if outs == values) && values.iter().all(|&value| private(value))
    };
    let same_shape = |a: Value, b: Value| (a.rows, a.width) == (b.rows, b.width);
    match (first, second) {
        (&Op::RmsNorm { x, norm, out }, Op::Linear(linear))
            if linear.x == out && linear.norm.is_none() && private(out) && !no_fuse.contains(FusedOp::RmsNorm) =>
        {
            Some(Op::Linear(Linear { x, norm: Some(norm), ..linear.clone() }))
        }
        (Op::Linear(linear), &Op::Gate { activation, gate, up, out })
            if stores(linear, &[gate, up]) && !no_fuse.contains(FusedOp::Gate) =>
        {
            Some(Op::Linear(Linear { finish: Finish::Gate { activation, out }, ..linear.clone() }))
        }
        (Op::Linear(linear), &Op::Binary { operator: Operator::Add, a, b, out })
            if stores(linear, &[b]) && same_shape(a, b) =>
        {
            Some(Op::Linear(Linear { finish: Finish::Residual { residual: a, out }, ..linear.clone() }))
        }
        (&Op::Binary { operator: Operator::Add, a, b, out: sum }, &Op::RmsNorm { x, norm, out })
            if x == sum && same_shape(a, b) =>
        {
            Some(Op::AddRmsNorm { a, b, norm, sum, out })
        }
        // With more tokens, one token's attention would have to wait for another's append.
        (&Op::RopeAppend { q, incoming, cache, out, .. }, &Op::Attention { attention, incoming: None })
            if class == RowClass::One
                && (attention.q, attention.cache) == (out, cache)
                && private(out)
                && !no_fuse.contains(FusedOp::RopeAppend) =>
        {
            Some(Op::Attention { attention: Attention { q, ..attention }, incoming: Some(incoming) })
        }
        _ => None,
    }
}
