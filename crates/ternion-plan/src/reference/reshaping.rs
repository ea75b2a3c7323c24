//! The reference for the ops that cut, join, rotate, replace and pool rows.

use super::Reference;
use crate::{BasisChange, Pooling, Value};

impl Reference {
    pub(super) fn slice(&self, x: Value, heads: usize, start: usize, len: usize) -> Vec<f64> {
        self.get(x).chunks(x.width / heads).flat_map(|head| &head[start..start + len]).copied().collect()
    }

    pub(super) fn join(&self, a: Value, b: Value, heads: usize) -> Vec<f64> {
        let [a, b] = [a, b].map(|value| self.get(value).chunks(value.width / heads));
        a.zip(b).flat_map(|(a, b)| [a, b].concat()).collect()
    }

    pub(super) fn in_basis(&self, row: &[f64], BasisChange { order, signs, block }: BasisChange) -> Vec<f64> {
        let source = |col: usize| order.map_or(col, |order| self.get(order)[col] as usize);
        let signed = |col: usize| row[source(col)] * signs.map_or(1.0, |signs| self.get(signs)[col]);
        let of_block = |terms: &[f64]| {
            let entry = |a: usize, b: usize| if (a & b).count_ones().is_multiple_of(2) { 1.0 } else { -1.0 };
            let sum = |a| terms.iter().enumerate().map(|(b, term)| entry(a, b) * term).sum::<f64>();
            Vec::from_iter((0..block).map(|a| sum(a) / (block as f64).sqrt()))
        };
        Vec::from_iter((0..order.map_or(row.len(), |it| it.width)).map(signed))
            .chunks(block)
            .flat_map(of_block)
            .collect()
    }

    pub(super) fn replace(&self, x: Value, flags: Value, replacements: Value) -> Vec<f64> {
        self.per_row(flags, |row, flag| self.row(if flag[0] == 0.0 { x } else { replacements }, row).to_vec())
    }

    pub(super) fn pool(&self, pooling: Pooling, x: Value, spans: Value, skipped: Value) -> Vec<f64> {
        self.per_row(spans, |sequence, span| {
            let indices = self.index(skipped, sequence)..span[1] as usize;
            let numbers = || indices.clone().map(|index| index as f64 + 1.0);
            let count = indices.len() as f64;
            let of_column = |column: usize| {
                let terms = Vec::from_iter(indices.clone().map(|index| self.row(x, span[0] as usize + index)[column]));
                match pooling {
                    Pooling::Mean => terms.iter().sum::<f64>() / count,
                    Pooling::First => terms[0],
                    Pooling::Last => terms[terms.len() - 1],
                    Pooling::Max if terms.iter().any(|term| term.is_nan()) => f64::NAN,
                    Pooling::Max => terms.into_iter().fold(f64::NEG_INFINITY, f64::max),
                    Pooling::RootMean => terms.iter().sum::<f64>() / count.sqrt(),
                    Pooling::WeightedMean => {
                        numbers().zip(terms).map(|(number, term)| number * term).sum::<f64>() / numbers().sum::<f64>()
                    }
                }
            };
            (0..x.width).map(of_column).collect()
        })
    }
}
