//! Gathers the small ops that no other rule has merged into runs.

use crate::{BasicOp, FusedOp, Graph, Op, Operator, RowClass, Rows, Rowwise, Value};

use super::readers;

/// Replaces each longest run of two or more of `ops` that `accepts` agrees to.
pub fn gather(graph: &Graph, ops: &[Op], class: RowClass, accepts: impl Fn(&FusedOp) -> bool) -> Vec<Op> {
    let all_readers = readers(ops.iter());
    let merged = |run: &[Op]| {
        let inner_readers = readers(run.iter());
        let escapes = |value: &Value| {
            !graph.is_scratch(*value)
                || all_readers.get(&value.id).is_none_or(|all| Some(all) != inner_readers.get(&value.id))
        };
        let ops = Vec::from_iter(run.iter().flat_map(|op| basic_ops(graph, op, class)));
        let mut outputs = Vec::from_iter(ops.iter().filter_map(Rowwise::takes));
        let rows = outputs[0].rows;
        let has_same_rows = outputs.iter().all(|value| value.rows == rows);
        outputs.retain(escapes);
        Some(FusedOp::Rowwise(Rowwise { ops, outputs })).filter(|op| has_same_rows && accepts(op))
    };
    let (mut gathered, mut rest) = (Vec::new(), ops);
    while let [first, ..] = rest {
        let most = rest.iter().take(MOST_OPS).take_while(|op| !basic_ops(graph, op, class).is_empty()).count();
        let longest = (2..=most).rev().find_map(|count| Some((count, merged(&rest[..count])?.into())));
        let (count, op) = longest.unwrap_or_else(|| (1, first.clone()));
        gathered.push(op);
        rest = &rest[count..];
    }
    gathered
}

/// It bounds the search for a run.
const MOST_OPS: usize = 48;

/// What `op` is in a run: nothing, if it cannot be in one.
fn basic_ops(graph: &Graph, op: &Op, class: RowClass) -> Vec<BasicOp> {
    match *op {
        _ if op.operands().reads.iter().any(|&value| value.rows == Rows::One && graph.is_scratch(value)) => Vec::new(),
        Op::Basic(BasicOp::PlainConvolution(_)) => Vec::new(),
        Op::Fused(FusedOp::Convolution { convolution, has_silu: false }) if class == RowClass::One => {
            vec![BasicOp::PlainConvolution(convolution)]
        }
        Op::Basic(op) => Vec::from_iter(Rowwise::takes(&op).and(Some(op))),
        Op::Fused(FusedOp::AddRmsNorm { a, b, norm, sum, out }) => {
            vec![BasicOp::Binary { operator: Operator::Add, a, b, out: sum }, BasicOp::RmsNorm { x: sum, norm, out }]
        }
        Op::Fused(_) => Vec::new(),
    }
}
