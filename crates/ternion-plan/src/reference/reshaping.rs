//! The reference for the ops that cut, join, replace and pool rows.

use super::Reference;
use super::norms::column_sums;
use crate::{Pooling, Value};

impl Reference {
    pub(super) fn slice(&self, x: Value, heads: usize, start: usize, len: usize) -> Vec<f64> {
        self.get(x).chunks(x.width / heads).flat_map(|head| &head[start..start + len]).copied().collect()
    }

    pub(super) fn join(&self, a: Value, b: Value, heads: usize) -> Vec<f64> {
        let [a, b] = [a, b].map(|value| self.get(value).chunks(value.width / heads));
        a.zip(b).flat_map(|(a, b)| [a, b].concat()).collect()
    }

    pub(super) fn replace(&self, x: Value, flags: Value, replacements: Value) -> Vec<f64> {
        self.per_row(flags, |row, flag| self.row(if flag[0] == 0.0 { x } else { replacements }, row).to_vec())
    }

    pub(super) fn pool(&self, pooling: Pooling, x: Value, spans: Value) -> Vec<f64> {
        self.per_row(spans, |_, span| {
            let rows = &self.get(x)[span[0] as usize * x.width..][..span[1] as usize * x.width];
            match pooling {
                Pooling::Mean => column_sums(rows, x.width).iter().map(|sum| sum / span[1]).collect(),
                Pooling::First => rows[..x.width].to_vec(),
                Pooling::Last => rows[rows.len() - x.width..].to_vec(),
            }
        })
    }
}
