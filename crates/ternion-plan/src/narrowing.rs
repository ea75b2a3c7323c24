//! Has an op write its result in the type that the product after it wants, which saves that a pass over its input.

use crate::fusion::readers;
use crate::{Attention, Backend, DType, Epilogue, FusedOp, Graph, Linear, Lowered, Op, Role, RowClass, Value};

/// Narrows each value that only one product reads, where the back end asks for that and has both kernels.
pub fn narrow(graph: &mut Graph, steps: &mut [Lowered], class: RowClass, backend: &dyn Backend) {
    let readers = readers(steps.iter().map(|step| &step.op));
    for index in 1..steps.len() {
        let Op::Fused(FusedOp::Linear(reader)) = &steps[index].op else { continue };
        let (wide, is_private) = (reader.x, graph.is_scratch(reader.x) && readers[&reader.x.id] == 1);
        let Some(dtype) = backend.narrow_input(reader, class).filter(|_| is_private) else { continue };
        let before = &steps[index - 1].op;
        if writing(before, wide, wide).is_none() {
            continue;
        }
        let x = graph.value(Role::Scratch, wide.rows, wide.width, dtype);
        let pair = [writing(before, wide, x), Some(FusedOp::Linear(Linear { x, ..reader.clone() }))].map(|op| {
            let op = Op::Fused(op?);
            Some(Lowered { kernel: backend.kernel(&op, class)?, op, fallback_of: None })
        });
        if let [Some(writer), Some(reader)] = pair {
            (steps[index - 1], steps[index]) = (writer, reader);
        }
    }
}

/// `op` with `out` in the place of `result`, if that is its one result and it may be of any float type.
pub fn writing(op: &Op, result: Value, out: Value) -> Option<FusedOp> {
    match op {
        Op::Fused(FusedOp::Linear(linear)) if linear.outputs() == [result] => {
            let epilogue = match linear.epilogue {
                Epilogue::Gate { activation, .. } => Epilogue::Gate { activation, out },
                Epilogue::Activate { activation, .. } => Epilogue::Activate { activation, out },
                Epilogue::Store(_) | Epilogue::Residual { .. } => return None,
            };
            Some(FusedOp::Linear(Linear { epilogue, ..linear.clone() }))
        }
        &Op::Fused(FusedOp::Attention { attention, incoming }) if attention.out == result => {
            Some(FusedOp::Attention { attention: Attention { out, ..attention }, incoming })
        }
        Op::Fused(_) | Op::Basic(_) => None,
    }
}

impl Op {
    /// Its result, if that has been narrowed.
    pub(crate) fn narrowed_result(&self) -> Option<Value> {
        let mut narrow = self.operands().writes.into_iter().filter(|value| value.dtype != DType::F32);
        narrow.find(|&value| writing(self, value, value).is_some())
    }
}
