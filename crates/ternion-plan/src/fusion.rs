//! The fusion pass: it proposes merges of neighbouring ops, and the back end accepts or declines each.

use std::collections::HashMap;

use crate::{
    Attention, BasicOp, Epilogue, FusedOp, Fusion, Graph, Linear, Moe, NoFuse, Norm, Op, Operator, RowClass, Value,
};

/// Merges each op into the one before it wherever a rule applies and `accepts` agrees.
pub fn fuse(graph: &Graph, ops: &[Op], class: RowClass, no_fuse: NoFuse, accepts: impl Fn(&Op) -> bool) -> Vec<Op> {
    let mut ops = ops.to_vec();
    if !no_fuse.contains(Fusion::RmsNorm) {
        spread_norms(graph, &mut ops, &accepts);
    }
    let readers = readers(ops.iter());
    // A merge does away with the value between two ops, so nothing else may need it.
    let private = |value: Value| graph.is_scratch(value) && readers.get(&value.id) == Some(&1);
    let mut fused: Vec<Op> = Vec::new();
    for op in ops {
        if let Some(last) = fused.last_mut()
            && let Some(merged) = merge(last, &op, class, no_fuse, private).map(Op::Fused)
            && accepts(&merged)
        {
            *last = merged;
        } else {
            fused.push(op);
        }
    }
    fused
}

/// How often each value is read, by its id.
pub fn readers<'a>(ops: impl Iterator<Item = &'a Op>) -> HashMap<usize, usize> {
    let mut readers = HashMap::new();
    for value in ops.flat_map(|op| op.operands().reads) {
        *readers.entry(value.id).or_insert(0) += 1;
    }
    readers
}

/// Moves a norm that several ops read into each of them. Each passes over its input anyway, so that costs less than a
/// stage of its own.
fn spread_norms(graph: &Graph, ops: &mut Vec<Op>, accepts: impl Fn(&Op) -> bool) {
    let mut readers: HashMap<usize, Vec<usize>> = HashMap::new();
    for (index, op) in ops.iter().enumerate() {
        op.operands().reads.iter().for_each(|value| readers.entry(value.id).or_default().push(index));
    }
    let mut kept = vec![true; ops.len()];
    for index in 0..ops.len() {
        let Op::Basic(BasicOp::RmsNorm { x, norm, out }) = ops[index] else { continue };
        let Some(readers) = readers.get(&out.id).filter(|them| them.len() > 1 && graph.is_scratch(out)) else {
            continue;
        };
        let merged =
            readers.iter().map(|&reader| with_norm(&ops[reader], x, norm, out).map(Op::Fused).filter(&accepts));
        if let Some(merged) = merged.collect::<Option<Vec<Op>>>() {
            readers.iter().zip(merged).for_each(|(&reader, op)| ops[reader] = op);
            kept[index] = false;
        }
    }
    let mut kept = kept.into_iter();
    ops.retain(|_| kept.next() == Some(true));
}

/// `op` as it would be if it made `normed`, its input, from `x` itself.
fn with_norm(op: &Op, x: Value, norm: Norm, normed: Value) -> Option<FusedOp> {
    let is_read_once = op.operands().reads.iter().filter(|&&value| value == normed).count() == 1;
    let merged = match (op, Some(norm).filter(|norm| norm.weight.width == x.width)) {
        (Op::Fused(FusedOp::Linear(it)), norm @ Some(_)) if (it.x, it.norm) == (normed, None) => {
            FusedOp::Linear(Linear { x, norm, ..it.clone() })
        }
        (&Op::Fused(FusedOp::Moe(it)), norm @ Some(_)) if (it.x, it.norm) == (normed, None) => {
            FusedOp::Moe(Moe { x, norm, ..it })
        }
        _ => return None,
    };
    is_read_once.then_some(merged)
}

fn merge(
    first: &Op,
    second: &Op,
    class: RowClass,
    no_fuse: NoFuse,
    private: impl Fn(Value) -> bool,
) -> Option<FusedOp> {
    use Op::{Basic, Fused};
    let stores = |linear: &Linear, values: &[Value]| {
        matches!(&linear.epilogue, Epilogue::Store(outs) if outs == values)
            && values.iter().all(|&value| private(value))
    };
    let same_shape = |a: Value, b: Value| (a.rows, a.width) == (b.rows, b.width);
    match (first, second) {
        (&Basic(BasicOp::RmsNorm { x, norm, out }), _) if private(out) && !no_fuse.contains(Fusion::RmsNorm) => {
            with_norm(second, x, norm, out)
        }
        (Fused(FusedOp::Linear(linear)), &Fused(FusedOp::Gate { activation, gate, up, out }))
            if stores(linear, &[gate, up]) && !no_fuse.contains(Fusion::Gate) =>
        {
            Some(FusedOp::Linear(Linear { epilogue: Epilogue::Gate { activation, out }, ..linear.clone() }))
        }
        (Fused(FusedOp::Linear(linear)), &Basic(BasicOp::Activate { activation, x, out }))
            if stores(linear, &[x]) && !no_fuse.contains(Fusion::Gate) =>
        {
            Some(FusedOp::Linear(Linear { epilogue: Epilogue::Activate { activation, out }, ..linear.clone() }))
        }
        (Fused(FusedOp::Linear(linear)), &Basic(BasicOp::Binary { operator: Operator::Add, a, b, out }))
            if stores(linear, &[b]) && same_shape(a, b) =>
        {
            Some(FusedOp::Linear(Linear { epilogue: Epilogue::Residual { residual: a, out }, ..linear.clone() }))
        }
        (&Fused(FusedOp::Moe(moe)), &Basic(BasicOp::Binary { operator: Operator::Add, a, b, out }))
            if (moe.out, moe.residual) == (b, None) && private(b) && same_shape(a, b) =>
        {
            Some(FusedOp::Moe(Moe { residual: Some(a), out, ..moe }))
        }
        (
            &Basic(BasicOp::Binary { operator: Operator::Add, a, b, out: sum }),
            &Basic(BasicOp::RmsNorm { x, norm, out }),
        ) if x == sum && same_shape(a, b) && norm.weight.width == x.width => {
            Some(FusedOp::AddRmsNorm { a, b, norm, sum, out })
        }
        (
            &Fused(FusedOp::RopeAppend { q, incoming, cache, out, .. }),
            &Fused(FusedOp::Attention { attention, incoming: None }),
        ) if (class == RowClass::One || attention.horizons.is_none())
            && (attention.q, attention.cache) == (out, cache)
            && attention.relative_bias.is_none()
            && private(out)
            && !no_fuse.contains(Fusion::RopeAppend) =>
        {
            // A token that is alone in its step has no later one to see.
            Some(FusedOp::Attention {
                attention: Attention { q, horizons: None, ..attention },
                incoming: Some(incoming),
            })
        }
        _ => None,
    }
}
