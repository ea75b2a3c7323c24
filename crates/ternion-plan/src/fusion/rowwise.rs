//! Gathers the small ops that no other rule has merged into runs.

use crate::{BasicOp, FusedOp, Graph, Op, Operator, Rowwise, Value};

use super::readers;

/// Replaces each longest run of two or more of `ops` that `accepts` agrees to.
pub fn gather(graph: &Graph, ops: &[Op], accepts: impl Fn(&FusedOp) -> bool) -> Vec<Op> {
    let all_readers = readers(ops.iter());
    let merged = |run: &[Op]| {
        let inner_readers = readers(run.iter());
        let escapes = |value: &Value| {
            !graph.is_scratch(*value)
                || all_readers.get(&value.id).is_none_or(|all| Some(all) != inner_readers.get(&value.id))
        };
        let mut outputs = Vec::from_iter(run.iter().flat_map(|op| op.operands().writes));
        let rows = outputs[0].rows;
        let has_same_rows = outputs.iter().all(|value| value.rows == rows);
        outputs.retain(escapes);
        let ops = run.iter().flat_map(basic_ops).collect();
        Some(FusedOp::Rowwise(Rowwise { ops, outputs })).filter(|op| has_same_rows && accepts(op))
    };
    let (mut gathered, mut rest) = (Vec::new(), ops);
    while let [first, ..] = rest {
        let most = rest.iter().take(MOST_OPS).take_while(|op| !basic_ops(op).is_empty()).count();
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
fn basic_ops(op: &Op) -> Vec<BasicOp> {
    match *op {
        Op::Basic(op) => Vec::from_iter(Rowwise::takes(&op).and(Some(op))),
        Op::Fused(FusedOp::AddRmsNorm { a, b, norm, sum, out }) => {
            vec![BasicOp::Binary { operator: Operator::Add, a, b, out: sum }, BasicOp::RmsNorm { x: sum, norm, out }]
        }
        Op::Fused(_) => Vec::new(),
    }
}
