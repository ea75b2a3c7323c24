//! Merges adapters into the products that they add to.

use std::collections::HashMap;

use super::readers;
use crate::{Adapter, BasicOp, Epilogue, FusedOp, Graph, InputPrecision, Linear, Op, Operator, Value};

/// Replaces each run of ops that `Builder::project` recorded for projections with adapters, where all of its products are accepted.
pub fn attach(graph: &Graph, ops: &mut Vec<Op>, accepts: impl Fn(&FusedOp) -> bool) {
    let readers = readers(ops.iter());
    let mut index = 0;
    while index < ops.len() {
        let Some(run) = Run::at(graph, &readers, ops, index).filter(|run| run.products.iter().all(&accepts)) else {
            index += 1;
            continue;
        };
        index = run.start + run.look_ups.len() + run.products.len();
        ops.splice(run.start..run.end, run.products.into_iter().map(Op::Fused));
        ops.splice(0..0, run.look_ups);
    }
}

/// What becomes of the ops from `start` to `end`.
struct Run {
    start: usize,
    end: usize,
    /// Of scales. They need only the step's inputs, so they go to its start, where they part no ops that could merge.
    look_ups: Vec<Op>,
    products: Vec<FusedOp>,
}

impl Run {
    /// If the op at `index` has the down projections of adapters. The products come before it, and after it for each adapter any
    /// scaling, its up projection, and the sum.
    fn at(graph: &Graph, readers: &HashMap<usize, usize>, ops: &[Op], index: usize) -> Option<Self> {
        let private = |value: Value| graph.is_scratch(value) && readers.get(&value.id) == Some(&1);
        let downs = bare(&ops[index]).filter(|it| it.segments.iter().all(|segment| segment.bias.is_none()))?;
        let siblings = ops[..index].iter().rev().map_while(bare).take_while(|it| it.x == downs.x);
        let mut products = Vec::from_iter(siblings.cloned());
        products.reverse();

        let (mut rest, mut look_ups) = (ops[index + 1..].iter().peekable(), Vec::new());
        for (down, &inner) in downs.segments.iter().zip(downs.outputs()) {
            look_ups.extend(
                rest.next_if(|op| matches!(op, Op::Basic(BasicOp::Embed { tokens, .. }) if graph.is_lasting(*tokens)))
                    .cloned(),
            );
            let scaling = rest
                .peek()
                .and_then(|op| binary(op, Operator::Mul))
                .filter(|&[a, b, _]| (a, b.width) == (inner, a.width));
            let scaled = scaling.inspect(|_| _ = rest.next()).map_or(inner, |[.., out]| out);
            let up = bare(rest.next()?).filter(|it| it.x == scaled)?;
            let [product, term, sum] = binary(rest.next()?, Operator::Add)?;
            let is_made_here = |value| products.iter().chain([downs]).any(|it| it.outputs().contains(&value));
            let scales = scaling.map(|[_, scales, _]| scales);
            if scales.is_some_and(is_made_here)
                || up.outputs() != [term]
                || up.segments[0].bias.is_some()
                || product.width != term.width
            {
                return None;
            }
            [inner, scaled, product, term].into_iter().all(private).then_some(())?;
            let Linear { epilogue: Epilogue::Store(outs), extras, .. } =
                products.iter_mut().find(|it| it.outputs().contains(&product))?
            else {
                return None;
            };
            let segment = outs
                .iter()
                .position(|&out| out == product)
                .filter(|&at| extras.adapters.iter().all(|it| it.segment != at))?;
            outs[segment] = sum;
            extras.adapters.push(Adapter { segment, down: down.weight, scales, up: up.segments[0].weight });
        }
        let (start, end) = (index - products.len(), ops.len() - rest.len());
        Some(Self { start, end, look_ups, products: products.into_iter().map(FusedOp::Linear).collect() })
    }
}

/// A product of floats with nothing merged around it.
fn bare(op: &Op) -> Option<&Linear> {
    let Op::Fused(FusedOp::Linear(it)) = op else { return None };
    let is_bare = matches!(it.epilogue, Epilogue::Store(_)) && it.norm.is_none() && it.extras.is_empty();
    (is_bare && it.precision == InputPrecision::Float).then_some(it)
}

/// Its operands and its result, if it has this operator.
fn binary(op: &Op, wanted: Operator) -> Option<[Value; 3]> {
    let &Op::Basic(BasicOp::Binary { operator, a, b, out }) = op else { return None };
    (operator == wanted).then_some([a, b, out])
}
