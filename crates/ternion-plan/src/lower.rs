//! Lowering: from the ops that a model recorded to the kernels that one back end will run.

use crate::fallback::{fallback, parts};
use crate::fusion::fuse;
use crate::narrowing::narrow;
use crate::{Backend, BackendKind, Error, Graph, NoFuse, Op, Result, RowClass};

/// An op and the kernel chosen for it.
#[derive(Clone, Debug)]
pub struct Lowered {
    /// The op.
    pub op: Op,
    /// The back end's name for its kernel.
    pub kernel: String,
    /// The name of the fused op whose fallback this is part of.
    pub fallback_of: Option<&'static str>,
}

/// Fuses `ops`, and replaces each fused op that is switched off or declined with its parts or its fallback.
pub fn lower(
    graph: &mut Graph,
    ops: &[Op],
    class: RowClass,
    backend: &dyn Backend,
    no_fuse: NoFuse,
) -> Result<Vec<Lowered>> {
    let mut steps = lower_for(graph, ops, class, backend.info().kind, |op| backend.kernel(op, class), no_fuse)?;
    narrow(graph, &mut steps, class, backend);
    Ok(steps)
}

/// Like [`lower`], with no device at hand and no value narrowed: `offered` stands for [`Backend::kernel`].
pub fn lower_for(
    graph: &mut Graph,
    ops: &[Op],
    class: RowClass,
    backend: BackendKind,
    offered: impl Fn(&Op) -> Option<String>,
    no_fuse: NoFuse,
) -> Result<Vec<Lowered>> {
    let kernel = |op: &Op| match op {
        Op::Fused(fused) if no_fuse.contains(fused.fusion()) => None,
        Op::Fused(_) | Op::Basic(_) => offered(op),
    };
    let unsupported = |op: &Op| Error::Unsupported { op: op.to_string(), backend };
    let mut lowered = Vec::new();
    let mut whole_or_parts = Vec::new();
    for op in fuse(graph, ops, class, no_fuse, |op| kernel(op).is_some()) {
        let in_parts = match &op {
            Op::Fused(fused) if op.has_parts() && kernel(&op).is_none() => parts(graph, fused),
            Op::Fused(_) | Op::Basic(_) => None,
        };
        whole_or_parts.extend(in_parts.unwrap_or_else(|| vec![op]));
    }
    for op in whole_or_parts {
        match (kernel(&op), &op) {
            (Some(kernel), _) => lowered.push(Lowered { op, kernel, fallback_of: None }),
            (None, Op::Basic(_)) => return Err(unsupported(&op)),
            (None, Op::Fused(fused)) => {
                for op in fallback(graph, fused).into_iter().map(Op::Basic) {
                    let kernel = kernel(&op).ok_or_else(|| unsupported(&op))?;
                    lowered.push(Lowered { op, kernel, fallback_of: Some(fused.name()) });
                }
            }
        }
    }
    Ok(lowered)
}
