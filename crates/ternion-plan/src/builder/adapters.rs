//! Recording what adapters add to projections.
//!
//! All adapters of a projection are one pair of products, whose inner columns each token multiplies by a row of scales.
//! Those of the adapters that it has not chosen are zero. So a batch may mix them, and takes the usual kernels.

use std::iter::repeat_n;
use std::sync::Arc;

use super::{Builder, LinearLayer};
use crate::{DType, Layout, LowRank, Matrix, Rows, Term, Value, Weight};

/// A [`LowRank`] whose weights belong to the plan.
#[derive(Clone, Copy)]
pub struct Adaptation {
    down: Weight,
    up: Weight,
    /// The index of its [`Mix`], unless it has one term that every token gets.
    mix: Option<usize>,
}

/// The terms that some projections have alike.
pub struct Mix {
    terms: Vec<Term>,
    /// The scales of the inner columns, for each kind of rows that has needed them.
    scales: Vec<(Rows, Value)>,
}

impl Builder {
    /// Its result is multiplied by `factor`.
    pub(super) fn adaptation(&mut self, LowRank { down, up, terms }: LowRank, factor: f32) -> Adaptation {
        let [down, up] = [down, up].map(|matrix| self.graph.weight(matrix));
        if let [Term { scale, number: None, .. }] = terms[..] {
            return Adaptation { down, up: up.scaled(factor * scale), mix: None };
        }
        let mix = self.mixes.iter().position(|mix| mix.terms == terms).unwrap_or_else(|| {
            self.mixes.push(Mix { terms, scales: Vec::new() });
            self.mixes.len() - 1
        });
        Adaptation { down, up: up.scaled(factor), mix: Some(mix) }
    }

    /// Adds to each of `outs`, which projections have made of `x`, what its adapters do.
    pub(super) fn adapt(&mut self, x: Value, adaptations: &[Option<Adaptation>], outs: &mut [Value]) {
        let downs = Vec::from_iter(adaptations.iter().flatten().map(|it| LinearLayer::tied(it.down)));
        let inner = self.project_all(x, &downs);
        let adapted = adaptations.iter().zip(outs).filter_map(|(it, out)| Some(((*it)?, out)));
        for ((Adaptation { up, mix, .. }, out), mut inner) in adapted.zip(inner) {
            if let Some(mix) = mix {
                let scales = self.scales_of(mix, x.rows);
                inner = self.multiply(inner, scales);
            }
            let [term] = self.project(inner, [LinearLayer::tied(up)]);
            *out = self.add(*out, term);
        }
    }

    fn scales_of(&mut self, mix: usize, rows: Rows) -> Value {
        let Mix { terms, scales } = &self.mixes[mix];
        if let Some(&(_, known)) = scales.iter().find(|&&(own, _)| own == rows) {
            return known;
        }
        let row = |chosen: usize| {
            let scale = move |it: &Term| if it.number.is_none_or(|own| own == chosen) { it.scale } else { 0.0 };
            terms.iter().flat_map(move |term| repeat_n(scale(term), term.rank))
        };
        let numbers = Vec::from_iter((0..=self.adapters).flat_map(row));
        let scales = if self.adapters == 0 {
            self.vector(numbers)
        } else {
            let bytes = Arc::new(bytemuck::cast_slice(&numbers).to_vec());
            let choices = 1 + self.adapters;
            let table = self.matrix(Matrix::new(choices, numbers.len() / choices, Layout::Dense(DType::F32), bytes));
            self.look_up(table, if rows == Rows::Outputs { self.ports.output_adapters } else { self.ports.adapters })
        };
        self.mixes[mix].scales.push((rows, scales));
        scales
    }
}
