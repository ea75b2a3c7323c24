//! Matrices made of the rows of others. Nothing is read until the result is.

use std::ops::Range;
use std::sync::Arc;

use ternion_plan::{ByteSource, Layout, LowRank, Matrix, Projection};

use crate::lazy;

/// The projection that gives these ranges of the outputs of `whole`, in this order.
pub fn select_rows(whole: &Projection, ranges: &[Range<usize>]) -> Projection {
    let bias = whole.bias.as_ref().map(|bias| ranges.iter().cloned().flatten().map(|row| bias[row]).collect());
    let low_rank = whole.low_rank.as_ref().map(|it| LowRank { up: select(&it.up, ranges), ..it.clone() });
    Projection { matrix: select(&whole.matrix, ranges), bias, low_rank, ..whole.clone() }
}

/// The rows of one part of a fused projection, whose outputs are `runs` runs of parts of these widths.
pub fn of_part(runs: usize, widths: &[usize], part: usize) -> Vec<Range<usize>> {
    let run_width: usize = widths.iter().sum();
    let offset: usize = widths[..part].iter().sum();
    (0..runs).map(|run| run * run_width + offset).map(|start| start..start + widths[part]).collect()
}

/// The rows of a projection to heads of this width, in which the first `turned` of each are in pairs of neighbours. In
/// this order, each pair has one in the first half of those and one in the second.
pub fn with_pairs_apart(whole: &Projection, head_dim: usize, turned: usize) -> Projection {
    let half = turned / 2;
    let stored = |at: usize| if at < turned { at % half * 2 + at / half } else { at };
    let rows = (0..whole.matrix.rows).map(|row| row - row % head_dim + stored(row % head_dim));
    select_rows(whole, &Vec::from_iter(rows.map(|row| row..row + 1)))
}

/// These ranges of the rows of each expert.
pub fn select(whole: &Matrix, ranges: &[Range<usize>]) -> Matrix {
    let count = ranges.iter().map(Range::len).sum();
    let data = match whole.layout {
        Layout::Dense(_) | Layout::Affine(_) | Layout::Fp8(_) => {
            let offset = |expert: usize, row: usize| whole.layout.bytes(expert * whole.rows + row, whole.cols);
            let part = |expert, rows: &Range<usize>| {
                (whole.data.clone(), offset(expert, rows.start)..offset(expert, rows.end))
            };
            lazy::joined((0..whole.experts).flat_map(|expert| ranges.iter().map(move |rows| part(expert, rows))))
        }
        Layout::Ternary(_) => select_ternary(whole.clone(), ranges.to_vec(), count),
    };
    Matrix { rows: count, data, ..*whole }
}

/// A projection to heads of `head_dim`, each of which gets zeros after it until it is `padded` wide. It must not be ternary.
pub fn with_heads_padded(whole: &Projection, head_dim: usize, padded: usize) -> Projection {
    let Matrix { rows, cols, layout, ref data, .. } = whole.matrix;
    let [head_bytes, zero_bytes] = [head_dim, padded - head_dim].map(|rows| layout.bytes(rows, cols));
    // Codes whose scales are zero are zeros too.
    let zeros: Arc<dyn ByteSource> = Arc::new(vec![0; zero_bytes as usize]);
    let starts = (0..(rows / head_dim) as u64).map(|head| head * head_bytes);
    let parts = starts.flat_map(|start| [(data.clone(), start..start + head_bytes), (zeros.clone(), 0..zero_bytes)]);
    let pad = |head: &[f32]| [head, &vec![0.0; padded - head_dim]].concat();
    let bias = whole.bias.as_ref().map(|bias| bias.chunks(head_dim).flat_map(pad).collect());
    Projection {
        matrix: Matrix::new(rows / head_dim * padded, cols, layout, lazy::joined(parts)),
        bias,
        ..whole.clone()
    }
}

/// The even (0) or the odd (1) rows of a matrix that is not ternary.
pub(crate) fn alternate(whole: Matrix, parity: usize) -> Matrix {
    let row_bytes = whole.layout.bytes(1, whole.cols) as usize;
    let source = whole.data.clone();
    let data = lazy::by_rows(row_bytes, move |first, out| {
        let mut pairs = vec![0; 2 * out.len()];
        source.read_at(2 * first * row_bytes as u64, &mut pairs)?;
        let kept = pairs.chunks(row_bytes).skip(parity).step_by(2);
        out.chunks_mut(row_bytes).zip(kept).for_each(|(out, row)| out.copy_from_slice(row));
        Ok(())
    });
    Matrix { rows: whole.rows / 2, data, ..whole }
}

/// One matrix of a stack.
pub(crate) fn expert(stack: &Matrix, index: usize) -> Matrix {
    let bytes = stack.layout.bytes(stack.rows, stack.cols);
    let start = index as u64 * bytes;
    Matrix { experts: 1, data: lazy::joined([(stack.data.clone(), start..start + bytes)]), ..*stack }
}

/// One stack of `experts`, which are alike in shape and layout. There is at least one.
pub(crate) fn stack(experts: &[Matrix]) -> Matrix {
    let bytes = experts[0].layout.bytes(experts[0].rows, experts[0].cols);
    let data = lazy::joined(experts.iter().map(|expert| (expert.data.clone(), 0..bytes)));
    Matrix { experts: experts.len(), data, ..experts[0] }
}

/// A byte holds a row from each quarter of its matrix, so other rows come to share one.
fn select_ternary(whole: Matrix, ranges: Vec<Range<usize>>, count: usize) -> Arc<dyn ByteSource> {
    let cols = whole.cols;
    let old_quarter = whole.rows.div_ceil(4);
    let new_quarter = count.div_ceil(4);
    lazy::by_rows(cols, move |first, out| {
        let mut old = vec![0; cols];
        out.fill(0);
        for (index, new) in (first as usize..).zip(out.chunks_mut(cols)) {
            for (quarter, row) in ranges.iter().cloned().flatten().skip(index).step_by(new_quarter).enumerate() {
                whole.data.read_at((row % old_quarter * cols) as u64, &mut old)?;
                let shift = 2 * (row / old_quarter);
                new.iter_mut().zip(&old).for_each(|(new, old)| *new |= (old >> shift & 3) << (2 * quarter));
            }
        }
        Ok(())
    })
}
