//! The fusion pass: it proposes merges of neighbouring ops, and the back end accepts or declines each.

mod adapters;
mod rowwise;
#[cfg(test)]
mod tests;

use std::collections::HashMap;

use crate::{
    Attention, BasicOp, BasisChange, Epilogue, Extras, FusedOp, Fusion, Gating, Graph, Linear, Moe, NoFuse, Norm, Op,
    Operator, Role, RowClass, Value,
};

/// Moves some ops into those that read their results, and then merges each with the one before it, wherever a rule applies and
/// `accepts` agrees. What is left of the small ones is gathered into runs.
pub fn fuse(graph: &Graph, ops: &[Op], class: RowClass, no_fuse: NoFuse, accepts: impl Fn(&Op) -> bool) -> Vec<Op> {
    let mut ops = ops.to_vec();
    let accepts = |op: &FusedOp| accepts(&op.clone().into());
    if !no_fuse.contains(Fusion::Linear) {
        adapters::attach(graph, &mut ops, accepts);
    }
    spread(graph, &mut ops, accepts, |op, reader, _| match *op {
        Op::Basic(BasicOp::ChangeBasis { x, change, out }) if keeps_runs(graph, x, change) => {
            with_change(reader, x, change, out)
        }
        Op::Basic(_) | Op::Fused(_) => None,
    });
    // A norm with one reader may have a better merge with the op before it.
    spread(graph, &mut ops, accepts, |op, reader, readers| match *op {
        Op::Basic(BasicOp::RmsNorm { x, norm, out }) if readers > 1 && !no_fuse.contains(Fusion::RmsNorm) => {
            with_norm(reader, x, norm, out)
        }
        Op::Basic(_) | Op::Fused(_) => None,
    });
    let readers = readers(ops.iter());
    // A merge does away with the value between two ops, so nothing else may need it.
    let private = |value: Value| graph.is_scratch(value) && readers.get(&value.id) == Some(&1);
    let mut fused: Vec<Op> = Vec::new();
    for mut op in ops {
        while let Some(merged) = fused.last().and_then(|last| merge(last, &op, class, no_fuse, private)).filter(accepts)
        {
            fused.pop();
            op = merged.into();
        }
        fused.push(op);
    }
    rowwise::gather(graph, &fused, class, accepts)
}

/// How often each value is read, by its id.
pub fn readers<'a>(ops: impl Iterator<Item = &'a Op>) -> HashMap<usize, usize> {
    let mut readers = HashMap::new();
    for value in ops.flat_map(|op| op.operands().reads) {
        *readers.entry(value.id).or_insert(0) += 1;
    }
    readers
}

/// Moves an op into each of those that read its result, if `merged(op, reader, readers)` allows that for all of them. Each passes
/// over its input anyway, so that costs less than a stage of its own.
fn spread(
    graph: &Graph,
    ops: &mut Vec<Op>,
    accepts: impl Fn(&FusedOp) -> bool,
    merged: impl Fn(&Op, &Op, usize) -> Option<FusedOp>,
) {
    let mut readers: HashMap<usize, Vec<usize>> = HashMap::new();
    for (index, op) in ops.iter().enumerate() {
        op.operands().reads.iter().for_each(|value| readers.entry(value.id).or_default().push(index));
    }
    let mut kept = vec![true; ops.len()];
    for index in 0..ops.len() {
        let [out] = ops[index].operands().writes[..] else { continue };
        let Some(readers) = readers.get(&out.id).filter(|_| graph.is_scratch(out)) else { continue };
        let all = readers.iter().map(|&reader| merged(&ops[index], &ops[reader], readers.len()).filter(&accepts));
        if let Some(all) = all.collect::<Option<Vec<_>>>() {
            readers.iter().zip(all).for_each(|(&reader, op)| ops[reader] = op.into());
            kept[index] = false;
        }
    }
    let mut kept = kept.into_iter();
    ops.retain(|_| kept.next() == Some(true));
}

fn is_read_once(op: &Op, value: Value) -> bool {
    op.operands().reads.iter().filter(|&&read| read == value).count() == 1
}

/// Whether a change of the basis of `x` is one that [`Extras`] may have.
fn keeps_runs(graph: &Graph, x: Value, BasisChange { order, signs, .. }: BasisChange) -> bool {
    let holds = |vector: Option<Value>, test: &dyn Fn(&[f32]) -> bool| {
        vector.is_none_or(|it| matches!(&graph.values()[it.id].1, Role::Constant(numbers) if test(numbers)))
    };
    let moves_runs = |order: &[f32]| {
        let mut runs = Vec::from_iter(order.chunks(Extras::RUN));
        runs.sort_by(|a, b| a[0].total_cmp(&b[0]));
        x.width.is_multiple_of(Extras::RUN) && runs.concat().into_iter().eq((0..x.width).map(|col| col as f32))
    };
    holds(order, &moves_runs) && holds(signs, &|signs| signs.iter().all(|sign| sign.abs() == 1.0))
}

/// `op` as it would be if it made `changed`, its input, from `x` itself.
fn with_change(op: &Op, x: Value, change: BasisChange, changed: Value) -> Option<FusedOp> {
    let Op::Fused(FusedOp::Linear(it)) = op else { return None };
    let extras = Extras { change: Some(change), ..Extras::default() };
    ((it.x, it.norm) == (changed, None) && it.extras.is_empty() && is_read_once(op, changed))
        .then(|| FusedOp::Linear(Linear { x, extras, ..it.clone() }))
}

/// `op` as it would be if it made `normed`, its input, from `x` itself.
fn with_norm(op: &Op, x: Value, norm: Norm, normed: Value) -> Option<FusedOp> {
    let merged = match (op, Some(norm).filter(|norm| norm.weight.width == x.width)) {
        (Op::Fused(FusedOp::Linear(it @ Linear { extras: Extras { gating: Some(gating), .. }, .. })), _) => {
            let extras = Extras { gating: Some(Gating { norm: Some(norm), ..*gating }), ..it.extras.clone() };
            ((it.x, gating.norm) == (normed, None)).then(|| FusedOp::Linear(Linear { x, extras, ..it.clone() }))?
        }
        (Op::Fused(FusedOp::Linear(it)), norm @ Some(_)) if (it.x, it.norm) == (normed, None) => {
            FusedOp::Linear(Linear { x, norm, ..it.clone() })
        }
        (&Op::Fused(FusedOp::Moe(it)), norm @ Some(_)) if (it.x, it.norm) == (normed, None) => {
            FusedOp::Moe(Moe { x, norm, ..it })
        }
        _ => return None,
    };
    is_read_once(op, normed).then_some(merged)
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
        (&Fused(FusedOp::Gate { activation, gate, up, out }), Fused(FusedOp::Linear(linear)))
            if (linear.x, linear.extras.gating) == (out, None) && private(out) && !no_fuse.contains(Fusion::Gate) =>
        {
            let extras = Extras { gating: Some(Gating { activation, gate, norm: None }), ..linear.extras.clone() };
            Some(FusedOp::Linear(Linear { x: up, extras, ..linear.clone() }))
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
            && attention.selection.is_none()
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
