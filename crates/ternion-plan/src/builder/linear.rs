//! Recording matmuls with weights.

use super::Builder;
use crate::{Epilogue, FusedOp, InputPrecision, Linear, Matrix, Norm, Projection, Segment, Value, Weight};

/// A projection whose weights belong to the plan, so that it can be applied any number of times.
#[derive(Clone, Copy)]
pub struct LinearLayer {
    segment: Segment,
    precision: InputPrecision,
    norm: Option<Norm>,
}

impl LinearLayer {
    /// The output head that shares an embedding table.
    pub fn tied(table: Weight) -> Self {
        Self { segment: Segment { weight: table, bias: None }, precision: InputPrecision::Float, norm: None }
    }

    fn shares_kernel_with(&self, other: &Self) -> bool {
        self.segment.weight.layout.is_like(other.segment.weight.layout)
            && (self.precision, self.norm) == (other.precision, other.norm)
    }
}

impl Builder {
    /// Adds a projection to the plan, with its result multiplied by `factor`.
    pub fn layer(&mut self, projection: Projection, factor: f32) -> LinearLayer {
        LinearLayer {
            segment: self.segment(projection.matrix, projection.bias, factor),
            precision: projection.precision,
            norm: projection.norm.map(|norm| self.norm(norm.weight, norm.eps)),
        }
    }

    pub(super) fn segment(&mut self, matrix: Matrix, bias: Option<Vec<f32>>, factor: f32) -> Segment {
        let bias = bias.map(|bias| self.vector(bias.iter().map(|element| element * factor).collect()));
        Segment { weight: self.graph.weight(matrix).scaled(factor), bias }
    }

    /// Applies each of `layers` to `x`.
    pub fn project<const N: usize>(&mut self, x: Value, layers: [LinearLayer; N]) -> [Value; N] {
        assert!(layers.iter().all(|layer| layer.segment.weight.cols == x.width));
        let outs = layers.map(|layer| self.graph.scratch(x, layer.segment.weight.rows));
        let mut unclaimed = outs.into_iter();
        for group in
            layers.chunk_by(LinearLayer::shares_kernel_with).flat_map(|alike| alike.chunks(Linear::MAX_SEGMENTS))
        {
            let x = group[0].norm.map_or(x, |norm| self.rms_norm(x, norm));
            let segments = group.iter().map(|layer| layer.segment).collect();
            let epilogue = Epilogue::Store(unclaimed.by_ref().take(group.len()).collect());
            self.ops.push(
                FusedOp::Linear(Linear { x, norm: None, precision: group[0].precision, segments, epilogue }).into(),
            );
        }
        outs
    }
}
