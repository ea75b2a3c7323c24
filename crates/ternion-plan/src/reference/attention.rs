//! The reference for RoPE, the cache and attention.

use half::f16;

use super::{Reference, dot, log_sum_exp};
use crate::{Attention, BLOCK_TOKENS, Batch, Cache, Incoming, Value};

impl Reference {
    pub(super) fn rotations(&self, positions: Value, frequencies: Value, magnitude: f32) -> Vec<f64> {
        self.per_row(positions, |_, position| {
            let angles = self.get(frequencies).iter().map(|&f| f64::from(position[0] as f32 * f as f32));
            angles.clone().map(f64::cos).chain(angles.map(f64::sin)).map(|x| x * f64::from(magnitude)).collect()
        })
    }

    pub(super) fn rope(&self, x: Value, mut heads: Vec<f64>, rotations: Value, head_dim: usize) -> Vec<f64> {
        let half = rotations.width / 2;
        for (index, head) in heads.chunks_mut(head_dim).enumerate() {
            let (cos, sin) = self.row(rotations, index * head_dim / x.width).split_at(half);
            for i in 0..half {
                let (a, b) = (head[i], head[i + half]);
                (head[i], head[i + half]) = (a * cos[i] - b * sin[i], b * cos[i] + a * sin[i]);
            }
        }
        heads
    }

    /// The index in `store` of head 0 of `position`, in the sequence that `token` belongs to.
    fn slot(&self, store: Value, head_dim: usize, batch: Batch, token: usize, position: usize) -> usize {
        let block = self.index(batch.tables, self.index(batch.table_starts, token) + position / BLOCK_TOKENS);
        block * store.width + position % BLOCK_TOKENS * head_dim
    }

    pub(super) fn append(&mut self, x: Vec<f64>, store: Value, head_dim: usize, batch: Batch) {
        let mut contents = self.get(store).to_vec();
        for (token, row) in x.chunks(store.width / BLOCK_TOKENS).enumerate() {
            let slot = self.slot(store, head_dim, batch, token, self.index(batch.positions, token));
            for (at, x) in row.iter().enumerate() {
                let stored = f16::from_f64(x.clamp(f16::MIN.into(), f16::MAX.into()));
                contents[slot + at / head_dim * BLOCK_TOKENS * head_dim + at % head_dim] = stored.into();
            }
        }
        self.set(store, contents);
    }

    /// Appends the keys and values, and gives the queries as attention takes them.
    pub(super) fn receive(&mut self, q: Value, incoming: Incoming, cache: Cache, batch: Batch) -> Vec<f64> {
        let [q, k] = [(q, 0), (incoming.k, 1)].map(|(x, which)| {
            let heads = self.normed(x, incoming.norms.map(|norms| norms[which]));
            match incoming.rotations {
                Some(rotations) => self.rope(x, heads, rotations, cache.head_dim),
                None => heads,
            }
        });
        self.append(k, cache.keys, cache.head_dim, batch);
        self.append(self.get(incoming.v).to_vec(), cache.values, cache.head_dim, batch);
        q
    }

    pub(super) fn attend(&self, q: &[f64], attention: &Attention) -> Vec<f64> {
        let (Cache { keys, values, heads, head_dim }, batch) = (attention.cache, attention.batch);
        let (all_keys, all_values) = (self.get(keys), self.get(values));
        let mut out = vec![0.0; q.len()];
        for (index, (q, out)) in q.chunks(head_dim).zip(out.chunks_mut(head_dim)).enumerate() {
            let (token, head) = (index / attention.heads(), index % attention.heads());
            let head_start = head / (attention.heads() / heads) * BLOCK_TOKENS * head_dim;
            let length = self.index(batch.positions, token) + 1;
            let positions = length.saturating_sub(attention.window.unwrap_or(length))..length;
            let slots: Vec<_> = positions.map(|p| self.slot(keys, head_dim, batch, token, p) + head_start).collect();
            let scores: Vec<_> = slots.iter().map(|&at| dot(q, &all_keys[at..]) * f64::from(attention.scale)).collect();
            let total = log_sum_exp(&scores);
            for (&at, score) in slots.iter().zip(scores) {
                let share = (score - total).exp();
                out.iter_mut().zip(&all_values[at..]).for_each(|(out, value)| *out += share * value);
            }
        }
        out
    }
}
