//! Matrices of every layout, for checking that a GPU repacks what the CPU lends it.

use std::sync::Arc;

use super::random::Random;
use crate::{Affine, DType, Fp8, Graph, Layout, Matrix, TernaryScale};

/// Their bytes are random, and their sizes leave rows, columns and panels to be padded.
pub fn lendable_matrices() -> Graph {
    let plain = |bits| Affine::GROUPS.into_iter().zip(DType::FLOATS).map(move |(it, of)| Affine::plain(bits, it, of));
    let affine = Affine::BITS.into_iter().flat_map(plain).chain(Affine::SPECIAL);
    let affine = affine.chain([Affine::with_zero_points(4, 32, DType::F16), Affine::trits(128)]);
    // The last ends within a record.
    let affine = affine.map(|it| (it, 5 * it.span())).chain([(Affine::MXFP4, 160), (Affine::centred(4), 160)]);
    let others = DType::FLOATS.map(Layout::Dense).into_iter();
    let others = others.chain([false, true].map(|blocked| Layout::Fp8(Fp8 { blocked, rounds_input: false })));
    let others = others.chain([Layout::Ternary(TernaryScale { value: 1.0, inverted: false })]);

    let mut random = Random::seeded_by("lendable");
    let mut graph = Graph::default();
    for (layout, cols) in affine.map(|(it, cols)| (Layout::Affine(it), cols)).chain(others.map(|it| (it, 299))) {
        let experts = if matches!(layout, Layout::Ternary(_)) { 1 } else { 3 };
        let rows = 71;
        let mut bytes = Vec::from_iter((0..experts as u64 * layout.bytes(rows, cols)).map(|_| random.bits() as u8));
        if let Layout::Fp8(fp8) = layout {
            for (codes, scales) in bytes.chunks_mut(fp8.row_bytes(cols)).map(|row| row.split_at_mut(cols)) {
                codes.iter_mut().filter(|code| Fp8::decode(**code).is_nan()).for_each(|code| *code = 0);
                scales.as_chunks_mut().0.fill_with(|| (random.between(0.001, 2.0) as f32).to_le_bytes());
            }
        }
        graph.weight(Matrix { experts, rows, cols, layout, data: Arc::new(bytes) });
    }
    graph
}
