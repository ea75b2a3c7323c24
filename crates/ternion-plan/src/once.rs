//! Runs a single op outside any model.

use crate::{Address, Backend, Graph, NoFuse, Op, Program, Result, RowClass, Sizes, Value, lower};

/// Runs `op`, or its fallback, on `rows` tokens and returns the bytes of `output`. The back end is left empty.
pub fn run_once(
    backend: &mut dyn Backend,
    mut graph: Graph,
    op: Op,
    rows: usize,
    inputs: &[(Value, &[u8])],
    output: Value,
) -> Result<Vec<u8>> {
    let (class, sizes) = (RowClass::of(rows), Sizes { tokens: rows, ..Sizes::default() });
    let ops: Vec<Op> = lower(&mut graph, &[op], class, backend, NoFuse::default())?.into_iter().map(|s| s.op).collect();
    let mut run = || {
        backend.load(graph.matrices())?;
        let allocate =
            |&(value, _): &(Value, _)| Ok(Some(Address { buffer: backend.allocate(sizes.bytes(value))?, offset: 0 }));
        let addresses = graph.values().iter().map(allocate).collect::<Result<Vec<_>>>()?;
        let program = Program { ops: &ops, class, capacity: sizes, addresses: &addresses };
        inputs.iter().try_for_each(|&(value, bytes)| backend.write(program.address(value), bytes))?;
        let handle = backend.compile(&program)?;
        backend.run(handle, sizes)?;
        let mut bytes = vec![0; sizes.bytes(output) as usize];
        backend.read(program.address(output), &mut bytes)?;
        Ok(bytes)
    };
    let result = run();
    backend.clear().and(result)
}
