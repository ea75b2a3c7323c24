//! The reference for the norms and their gradients.

use super::{Reference, dot};
use crate::{NormInput, NormKind, NormVjp, Value};

impl Reference {
    pub(super) fn normalize(&self, input: NormInput, bias: Option<Value>) -> Vec<f64> {
        let weight = self.vector(input.weight, input.x, 1.0);
        let bias = self.vector(bias, input.x, 0.0);
        self.per_row(input.x, |_, row| {
            let (normalized, _) = normalized(input, row);
            (0..row.len()).map(|at| normalized[at] * weight[at] + bias[at]).collect()
        })
    }

    pub(super) fn norm_vjp(&mut self, NormVjp { input, grad, dx, dweight, dbias }: NormVjp) {
        let width = input.x.width;
        let weight = self.vector(input.weight, input.x, 1.0);
        let (mut of_x, mut of_weight) = (Vec::new(), vec![0.0; width]);
        for (x, grad) in self.get(input.x).chunks(width).zip(self.get(grad).chunks(width)) {
            let (normalized, root) = normalized(input, x);
            let weighted: Vec<f64> = grad.iter().zip(&weight).map(|(grad, weight)| grad * weight).collect();
            let shift = centre(input.kind, &weighted);
            let growth = dot(&weighted, &normalized) / width as f64;
            of_x.extend((0..width).map(|at| (weighted[at] - shift - normalized[at] * growth) / root));
            (0..width).for_each(|at| of_weight[at] += grad[at] * normalized[at]);
        }
        let of_bias = column_sums(self.get(grad), width);
        for (value, numbers) in [(Some(dx), of_x), (dweight, of_weight), (dbias, of_bias)] {
            if let Some(value) = value {
                self.set(value, numbers);
            }
        }
    }

    fn vector(&self, vector: Option<Value>, as_wide_as: Value, otherwise: f64) -> Vec<f64> {
        vector.map_or(vec![otherwise; as_wide_as.width], |vector| self.get(vector).to_vec())
    }
}

pub fn mean(x: &[f64]) -> f64 {
    x.iter().sum::<f64>() / x.len() as f64
}

pub fn column_sums(x: &[f64], width: usize) -> Vec<f64> {
    (0..width).map(|column| x.iter().skip(column).step_by(width).sum()).collect()
}

fn centre(kind: NormKind, x: &[f64]) -> f64 {
    match kind {
        NormKind::Layer => mean(x),
        NormKind::Rms => 0.0,
    }
}

/// The normalized row, and what it was divided by.
fn normalized(input: NormInput, x: &[f64]) -> (Vec<f64>, f64) {
    let centre = centre(input.kind, x);
    let root = (x.iter().map(|x| (x - centre).powi(2)).sum::<f64>() / x.len() as f64 + f64::from(input.eps)).sqrt();
    (x.iter().map(|x| (x - centre) / root).collect(), root)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{DType, FusedOp, Graph, Role, Rows};

    const ROWS: usize = 3;
    const WIDTH: usize = 7;

    fn numbers(count: usize, seed: f64) -> Vec<f64> {
        (0..count).map(|at| 0.3 + 2.0 * (seed * (at + 1) as f64).sin()).collect()
    }

    #[test]
    fn the_norms_give_known_values() {
        let mut graph = Graph::default();
        let [x, out] = [(); 2].map(|()| graph.value(Role::Kept, Rows::Tokens, 2, DType::F32));
        let [weight, bias] = [(); 2].map(|()| graph.value(Role::Kept, Rows::One, 2, DType::F32));
        // The variance is 9 and the mean square 25, so that these make the roots 4 and 8.
        for (kind, eps, expected) in [(NormKind::Layer, 7.0, [8.5, 17.0]), (NormKind::Rms, 39.0, [10.25, 16.5])] {
            let mut reference = Reference::new(&[]).unwrap();
            for (value, numbers) in [(x, [1.0, 7.0]), (weight, [2.0, -4.0]), (bias, [10.0, 20.0])] {
                reference.set(value, numbers.to_vec());
            }
            let input = NormInput { kind, x, weight: Some(weight), eps };
            reference.run(&FusedOp::Normalize { input, bias: Some(bias), out }.into());
            assert_eq!(reference.get(out), expected);
        }
    }

    #[test]
    fn every_gradient_agrees_with_finite_differences() {
        let mut graph = Graph::default();
        let [x, grad, out, dx] = [(); 4].map(|()| graph.value(Role::Kept, Rows::Tokens, WIDTH, DType::F32));
        let [weight, bias, dweight, dbias] = [(); 4].map(|()| graph.value(Role::Kept, Rows::One, WIDTH, DType::F32));
        for (kind, weighted) in [NormKind::Layer, NormKind::Rms].into_iter().flat_map(|k| [(k, true), (k, false)]) {
            let mut reference = Reference::new(&[]).unwrap();
            for (value, rows, seed) in [(x, ROWS, 1.1), (grad, ROWS, 2.3), (weight, 1, 3.7), (bias, 1, 0.9)] {
                reference.set(value, numbers(rows * WIDTH, seed));
            }
            let input = NormInput { kind, x, weight: weighted.then_some(weight), eps: 0.05 };
            let dweight = weighted.then_some(dweight);
            reference.run(&FusedOp::NormVjp(NormVjp { input, grad, dx, dweight, dbias: Some(dbias) }).into());

            for (parameter, gradient) in [(x, dx), (bias, dbias)].into_iter().chain(input.weight.zip(dweight)) {
                let original = reference.get(parameter).to_vec();
                let gradient = reference.get(gradient).to_vec();
                assert_eq!(original.len(), gradient.len());
                for (at, expected) in gradient.into_iter().enumerate() {
                    let mut loss = |nudge: f64| {
                        let mut nudged = original.clone();
                        nudged[at] += nudge;
                        reference.set(parameter, nudged);
                        reference.run(&FusedOp::Normalize { input, bias: Some(bias), out }.into());
                        dot(reference.get(out), reference.get(grad))
                    };
                    let slope = (loss(1e-5) - loss(-1e-5)) / 2e-5;
                    assert!(
                        (slope - expected).abs() < 1e-8,
                        "{kind:?}, value {}, {at}: {slope} {expected}",
                        parameter.id
                    );
                }
                reference.set(parameter, original);
            }
        }
    }
}
