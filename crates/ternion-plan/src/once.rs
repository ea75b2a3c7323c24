//! Runs a single op outside any model.

use crate::{Address, Backend, Graph, NoFuse, Op, Program, Result, RowClass, Sizes, Value, lower};

/// Runs `op`, or its fallback, on `rows` tokens and returns the bytes of each value that it writes. The back end is
/// left empty.
pub fn run_once(
    backend: &mut dyn Backend,
    mut graph: Graph,
    op: &Op,
    no_fuse: NoFuse,
    rows: usize,
    inputs: &[(Value, &[u8])],
) -> Result<Vec<Vec<u8>>> {
    let class = RowClass::of(rows);
    let sizes = Sizes { tokens: rows, ..Sizes::default() };
    if matches!(op, Op::Fused(fused) if !no_fuse.contains(fused.fusion())) {
        // If no kernel for it compiles, it is declined in time to be lowered to its fallback.
        backend.anticipate(&[(op, class)])?;
    }
    let lowered = lower(&mut graph, std::slice::from_ref(op), class, backend, no_fuse)?;
    let ops: Vec<Op> = lowered.into_iter().map(|step| step.op).collect();
    let mut run = || {
        backend.load(graph.matrices())?;
        let allocate =
            |&(value, _): &(Value, _)| Ok(Some(Address { buffer: backend.allocate(sizes.bytes(value))?, offset: 0 }));
        let addresses = graph.values().iter().map(allocate).collect::<Result<Vec<_>>>()?;
        let program = Program { ops: &ops, class, capacity: sizes, addresses: &addresses, workspace: None };
        inputs.iter().try_for_each(|&(value, bytes)| backend.write(program.address(value), bytes))?;
        let handle = backend.compile(&program)?;
        backend.run(handle, sizes)?;
        let read = |output: Value| {
            let mut bytes = vec![0; sizes.bytes(output) as usize];
            backend.read(program.address(output), &mut bytes).map(|()| bytes)
        };
        op.operands().writes.into_iter().map(read).collect()
    };
    let result: Result<_> = run();
    let cleared = backend.clear();
    result.and_then(|outputs| cleared.map(|()| outputs))
}
