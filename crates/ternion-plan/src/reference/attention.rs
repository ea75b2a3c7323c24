//! The reference for RoPE, the cache and attention.

use half::f16;

use super::experts::best_first;
use super::{Reference, dot, log_sum_exp};
use crate::{Attention, BLOCK_TOKENS, Batch, Cache, LatentAppend, LatentAttention, NewKv, Select, Store, Value};

impl Reference {
    pub(super) fn rotations(&self, positions: Value, frequencies: Value, magnitude: f32) -> Vec<f64> {
        self.per_row(positions, |_, position| {
            let pairs = frequencies.width / positions.width;
            let angle = |pair: usize| -> f64 {
                let on_axes = self.get(frequencies).iter().skip(pair).step_by(pairs).zip(position);
                on_axes.map(|(&frequency, &position)| f64::from(position as f32 * frequency as f32)).sum()
            };
            let angles = (0..pairs).map(angle);
            angles.clone().map(f64::cos).chain(angles.map(f64::sin)).map(|x| x * f64::from(magnitude)).collect()
        })
    }

    pub(super) fn rope(&self, x: Value, mut heads: Vec<f64>, rotations: Value, head_dim: usize) -> Vec<f64> {
        let half = rotations.width / 2;
        for (index, head) in heads.chunks_mut(head_dim).enumerate() {
            let (cos, sin) = self.row(rotations, index * head_dim / x.width).split_at(half);
            for i in 0..half {
                let a = head[i];
                let b = head[i + half];
                (head[i], head[i + half]) = (a * cos[i] - b * sin[i], b * cos[i] + a * sin[i]);
            }
        }
        heads
    }

    /// Which of a store's heads holds `position` of the sequence that `token` belongs to.
    fn slot(&self, batch: Batch, token: usize, position: usize, [head, heads]: [usize; 2]) -> usize {
        let block = self.index(batch.tables, self.index(batch.table_starts, token) + position / BLOCK_TOKENS);
        (block * heads + head) * BLOCK_TOKENS + position % BLOCK_TOKENS
    }

    pub(super) fn append(&mut self, x: Vec<f64>, store: Store, batch: Batch) {
        let heads = store.elements.width / BLOCK_TOKENS / store.head_dim;
        let mut elements = self.get(store.elements).to_vec();
        let mut scales = store.scales.map(|scales| self.get(scales).to_vec());
        for (index, head) in x.chunks(store.head_dim).enumerate() {
            let token = index / heads;
            let slot = self.slot(batch, token, self.index(batch.positions, token), [index % heads, heads]);
            let stored = &mut elements[slot * store.head_dim..][..store.head_dim];
            match &mut scales {
                None => stored.iter_mut().zip(head).for_each(|(stored, &x)| *stored = saturated(x)),
                Some(scales) => {
                    let groups = head.chunks(Store::GROUP).zip(stored.chunks_mut(Store::GROUP));
                    for ((group, codes), scale) in groups.zip(&mut scales[slot * store.groups()..]) {
                        *scale = quantize_group(group, codes);
                    }
                }
            }
        }
        self.set(store.elements, elements);
        store.scales.zip(scales).into_iter().for_each(|(value, scales)| self.set(value, scales));
    }

    /// The numbers of one head.
    fn stored(&self, store: Store, slot: usize) -> impl Iterator<Item = f64> {
        let scales = store.scales.map(|scales| &self.get(scales)[slot * store.groups()..]);
        let elements = self.get(store.elements)[slot * store.head_dim..][..store.head_dim].iter().enumerate();
        elements.map(move |(at, &x)| scales.map_or(x, |scales| x / 128.0 * scales[at / Store::GROUP]))
    }

    /// Appends the keys and values, and gives the queries as attention takes them.
    pub(super) fn receive(&mut self, q: Value, incoming: NewKv, cache: Cache, batch: Batch) -> Vec<f64> {
        let [q, k] = [(q, 0), (incoming.k, 1)].map(|(x, which)| {
            let heads = self.normed(x, incoming.norms.map(|norms| norms[which]));
            match incoming.rotations {
                Some(rotations) => self.rope(x, heads, rotations, cache.keys.head_dim),
                None => heads,
            }
        });
        self.append(k, cache.keys, batch);
        self.append(self.normed(incoming.v, incoming.value_norm), cache.values, batch);
        q
    }

    pub(super) fn append_latent(
        &mut self,
        LatentAppend { latent, norm, rotary, rotations, store, batch }: LatentAppend,
    ) {
        let keys = self.rope(rotary, self.get(rotary).to_vec(), rotations, rotary.width);
        let latents = self.normed(latent, Some(norm));
        let both = keys.chunks(rotary.width).zip(latents.chunks(latent.width)).flat_map(|(key, it)| [key, it].concat());
        self.append(both.collect(), store, batch);
    }

    pub(super) fn attend_to_latents(&self, it: LatentAttention) -> Vec<f64> {
        let LatentAttention { absorbed, rotary, rotations, store, batch, scale, .. } = it;
        let turned = self.rope(rotary, self.get(rotary).to_vec(), rotations, rotations.width);
        let queries = turned.chunks(rotations.width).zip(self.get(absorbed).chunks(absorbed.width / it.heads()));
        let mut results = Vec::new();
        for (index, (turned, absorbed)) in queries.enumerate() {
            let (token, q) = (index / it.heads(), [turned, absorbed].concat());
            let seen = 0..=self.index(batch.positions, token);
            let slots = Vec::from_iter(seen.map(|position| self.slot(batch, token, position, [0, 1])));
            let product = |slot| self.stored(store, slot).zip(&q).map(|(k, q)| k * q).sum::<f64>();
            let scores = Vec::from_iter(slots.iter().map(|&slot| product(slot) * f64::from(scale)));
            let total = log_sum_exp(&scores);
            let mut sums = vec![0.0; absorbed.len()];
            for (&slot, score) in slots.iter().zip(scores) {
                let latent = self.stored(store, slot).skip(turned.len());
                let share = (score - total).exp();
                sums.iter_mut().zip(latent).for_each(|(sum, value)| *sum += share * value);
            }
            results.extend(sums);
        }
        results
    }

    /// What an indexer makes of each group of positions that is complete at `token`.
    pub fn group_scores(&self, Select { q, keys, batch, selection }: Select, token: usize) -> Vec<f64> {
        let score = |group: usize| {
            let slot = self.slot(batch, token, (group + 1) * selection.size - 1, [0, 1]);
            let key = Vec::from_iter(self.stored(keys, slot));
            self.row(q, token).chunks(keys.head_dim).map(|q| dot(q, &key).clamp(0.0, f64::INFINITY)).sum::<f64>()
        };
        (0..(self.index(batch.positions, token) + 1) / selection.size).map(score).collect()
    }

    pub(super) fn select(&self, select @ Select { q, selection, .. }: Select) -> Vec<f64> {
        self.per_row(q, |token, _| {
            let scores = self.group_scores(select, token);
            let (complete, mut groups) = (scores.len(), best_first(&scores));
            groups.truncate(selection.kept());
            groups.sort();
            groups.into_iter().chain(complete..).take(selection.groups.width).map(|group| group as f64).collect()
        })
    }

    pub(super) fn attend(&self, q: &[f64], attention: &Attention) -> Vec<f64> {
        let Attention { cache, batch, scale, window, horizons, soft_cap, sinks, .. } = *attention;
        let heads = attention.heads();
        let capped = |score: f64| soft_cap.map_or(score, |cap| f64::from(cap) * (score / f64::from(cap)).tanh());
        let mut results = Vec::new();
        for (index, q) in q.chunks(cache.keys.head_dim).enumerate() {
            let token = index / heads;
            let kv_head = [index % heads / (heads / cache.heads), cache.heads];
            let horizon = self.index(horizons.unwrap_or(batch.positions), token);
            let own = self.index(batch.positions, token);
            let seen = (0..=horizon).filter(|position| window.is_none_or(|window| position.abs_diff(own) < window));
            let seen = seen.filter(|position| {
                attention.selection.is_none_or(|it| self.row(it.groups, token).contains(&((position / it.size) as f64)))
            });
            let slots = Vec::from_iter(seen.clone().map(|position| self.slot(batch, token, position, kv_head)));
            let product = |slot| self.stored(cache.keys, slot).zip(q).map(|(k, q)| k * q).sum::<f64>();
            let mut scores = Vec::from_iter(slots.iter().map(|&slot| capped(product(slot) * f64::from(scale))));
            if let Some((bias, layout)) = attention.relative_bias.zip(attention.bias_layout()) {
                let of_head = &self.get(bias)[token * layout.token_stride + index % heads * layout.entries..];
                for (score, position) in scores.iter_mut().zip(seen) {
                    *score += of_head[(position + layout.own).saturating_sub(own).min(layout.entries - 1)];
                }
            }
            scores.extend(sinks.map(|sinks| self.get(sinks)[index % heads]));
            let total = log_sum_exp(&scores);
            let mut sums = vec![0.0; cache.values.head_dim];
            for (&slot, score) in slots.iter().zip(scores) {
                let share = (score - total).exp();
                sums.iter_mut().zip(self.stored(cache.values, slot)).for_each(|(sum, value)| *sum += share * value);
            }
            results.extend(sums);
        }
        results
    }
}

fn saturated(x: f64) -> f64 {
    f16::from_f64(x.clamp(f16::MIN.into(), f16::MAX.into())).into()
}

/// Fills in the codes of one group, and returns its scale.
fn quantize_group(group: &[f64], codes: &mut [f64]) -> f64 {
    let largest = group.iter().map(|x| x.abs()).max_by(f64::total_cmp).unwrap_or(0.0);
    let scale = saturated((largest * 128.0 / 127.0).clamp(Store::LEAST_SCALE.into(), f64::INFINITY));
    for (code, x) in codes.iter_mut().zip(group) {
        *code = (x * 128.0 / scale).round_ties_even().clamp(-127.0, 127.0);
    }
    scale
}
