//! Recording matmuls with weights.

use super::Builder;
use super::adapters::Adaptation;
use crate::{
    BasicOp, Basis, BasisChange, Epilogue, FusedOp, InputPrecision, Linear, Matrix, Norm, Projection, Segment, Value,
    Weight,
};

/// A projection whose weights belong to the plan, so that it can be applied any number of times.
#[derive(Clone, Copy)]
pub struct LinearLayer {
    segment: Segment,
    precision: InputPrecision,
    norm: Option<Norm>,
    change: Option<BasisChange>,
    adaptation: Option<Adaptation>,
}

impl LinearLayer {
    /// The output head that shares an embedding table.
    pub fn tied(table: Weight) -> Self {
        let segment = Segment { weight: table, bias: None };
        Self { segment, precision: InputPrecision::Float, norm: None, change: None, adaptation: None }
    }

    /// The same projection, as it is with no adapter.
    #[must_use]
    pub fn unadapted(self) -> Self {
        Self { adaptation: None, ..self }
    }

    fn shares_kernel_with(&self, other: &Self) -> bool {
        self.segment.weight.layout.is_like(other.segment.weight.layout)
            && (self.precision, self.norm, self.change) == (other.precision, other.norm, other.change)
    }
}

impl Builder {
    /// Adds a projection to the plan, with its result multiplied by `factor`.
    pub fn layer(&mut self, projection: Projection, factor: f32) -> LinearLayer {
        LinearLayer {
            segment: self.segment(projection.matrix, projection.bias, factor),
            precision: projection.precision,
            norm: projection.norm.map(|norm| self.norm(norm.weight, norm.eps)),
            change: projection.basis.map(|basis| self.basis_change(basis)),
            adaptation: projection.low_rank.map(|low_rank| self.adaptation(low_rank, factor)),
        }
    }

    /// Equal bases share their vectors, so that projections of one input can share its change too.
    fn basis_change(&mut self, basis: Basis) -> BasisChange {
        if let Some(&(_, change)) = self.bases.iter().find(|(known, _)| *known == basis) {
            return change;
        }
        let order = basis.order.as_ref().map(|order| self.vector(order.iter().map(|&col| col as f32).collect()));
        let change = BasisChange { order, signs: basis.signs.clone().map(|it| self.vector(it)), block: basis.block };
        self.bases.push((basis, change));
        change
    }

    /// `x`, in `basis`.
    pub fn change_basis(&mut self, x: Value, basis: Basis) -> Value {
        let change = self.basis_change(basis);
        self.record(x, x.width, |out| BasicOp::ChangeBasis { x, change, out })
    }

    /// `x`, which is in a `basis` that keeps the order of columns, back in the usual one.
    pub fn restore_basis(&mut self, x: Value, Basis { order, signs, block }: Basis) -> Value {
        assert!(order.is_none());
        // The transform is its own inverse.
        let x = self.change_basis(x, Basis { order, signs: None, block });
        let Some(signs) = signs.map(|signs| self.vector(signs)) else { return x };
        self.multiply(x, signs)
    }

    pub(super) fn segment(&mut self, matrix: Matrix, bias: Option<Vec<f32>>, factor: f32) -> Segment {
        let bias = bias.map(|bias| self.vector(bias.iter().map(|element| element * factor).collect()));
        Segment { weight: self.graph.weight(matrix).scaled(factor), bias }
    }

    /// Applies each of `layers` to `x`.
    pub fn project<const N: usize>(&mut self, x: Value, layers: [LinearLayer; N]) -> [Value; N] {
        let mut outs = self.project_all(x, &layers);
        self.adapt(x, &layers.map(|layer| layer.adaptation), &mut outs);
        std::array::from_fn(|index| outs[index])
    }

    /// Likewise, without their adapters.
    pub(super) fn project_all(&mut self, x: Value, layers: &[LinearLayer]) -> Vec<Value> {
        assert!(layers.iter().all(|layer| layer.segment.weight.cols == x.width));
        let outs = Vec::from_iter(layers.iter().map(|layer| self.graph.scratch(x, layer.segment.weight.rows)));
        let mut unclaimed = outs.iter().copied();
        let mut changed = None;
        for group in
            layers.chunk_by(LinearLayer::shares_kernel_with).flat_map(|alike| alike.chunks(Linear::MAX_SEGMENTS))
        {
            let mut x = group[0].norm.map_or(x, |norm| self.rms_norm(x, norm));
            if let Some(change) = group[0].change {
                let known = changed.filter(|&(from, by, _)| (from, by) == (x, change)).map(|(.., out)| out);
                let out =
                    known.unwrap_or_else(|| self.record(x, x.width, |out| BasicOp::ChangeBasis { x, change, out }));
                (changed, x) = (Some((x, change, out)), out);
            }
            let segments = group.iter().map(|layer| layer.segment).collect();
            let epilogue = Epilogue::Store(unclaimed.by_ref().take(group.len()).collect());
            self.ops.push(FusedOp::Linear(Linear::new(x, group[0].precision, segments, epilogue)).into());
        }
        outs
    }
}
