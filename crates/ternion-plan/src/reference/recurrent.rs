//! The reference for the convolution and the scans.

use super::{Reference, activate, dot};
use crate::{Activation, Convolution, NO_SLOT, Rule, Scan, ScanShape, State, Value};

impl Reference {
    pub(super) fn convolve(&mut self, it: &Convolution, finish: impl Fn(f64) -> f64) {
        let channels = it.x.width;
        self.recur(it.state, it.out, |values, token, state| {
            let window = [state, values.row(it.x, token)].concat();
            state.copy_from_slice(&window[channels..]);
            let term = |at: usize| values.get(it.weights)[at] * window[at];
            let sum = |channel: usize| (channel..window.len()).step_by(channels).map(term).sum::<f64>();
            let bias = |channel: usize| it.bias.map_or(0.0, |bias| values.get(bias)[channel]);
            (0..channels).map(|channel| finish(sum(channel) + bias(channel))).collect()
        });
    }

    pub(super) fn scan(&mut self, scan: &Scan) {
        let ScanShape { key_dim, value_dim, .. } = scan.shape;
        self.recur(scan.state, scan.out, |values, token, state| {
            let heads = state.chunks_mut(value_dim * key_dim).enumerate();
            heads.flat_map(|(head, state)| values.scan_head(scan, token, head, state)).collect()
        });
    }

    fn scan_head(&self, scan: &Scan, token: usize, head: usize, state: &mut [f64]) -> Vec<f64> {
        let ScanShape { key_dim, value_dim, .. } = scan.shape;
        let ([queries, keys, values], x) = (scan.starts(), self.row(scan.x, token));
        let [mut q, mut k] =
            [queries, keys].map(|start| x[start + scan.shape.key_head(head) * key_dim..][..key_dim].to_vec());
        let mut step = (self.row(scan.steps, token)[head] + self.get(scan.step_bias)[head]).exp().ln_1p();
        match scan.rule {
            Rule::Selective { step_limits: [least, most], .. } => step = step.clamp(least.into(), most.into()),
            Rule::GatedDelta { .. } => {
                for (x, length) in [(&mut q, (key_dim as f64).sqrt().recip()), (&mut k, 1.0)] {
                    let root = (dot(x, x) + f64::from(Scan::KEY_EPS)).sqrt();
                    x.iter_mut().for_each(|x| *x *= length / root);
                }
            }
        }
        let decay = (step * self.get(scan.rates)[head]).exp();
        let advance = |(row, &v): (&mut [f64], &f64)| {
            row.iter_mut().for_each(|element| *element *= decay);
            let (update, skipped) = match scan.rule {
                Rule::Selective { skip, .. } => (step * v, self.get(skip)[head] * v),
                Rule::GatedDelta { beta } => {
                    (activate(Activation::Sigmoid, self.row(beta, token)[head]) * (v - dot(row, &k)), 0.0)
                }
            };
            row.iter_mut().zip(&k).for_each(|(element, k)| *element += update * k);
            dot(row, &q) + skipped
        };
        state.chunks_mut(key_dim).zip(&x[values + head * value_dim..]).map(advance).collect()
    }

    /// Gives each token in turn to `advance`, which updates its sequence's state and returns its row of `out`.
    fn recur(&mut self, state: State, out: Value, advance: impl Fn(&Self, usize, &mut [f64]) -> Vec<f64>) {
        let width = state.store.width;
        let mut store = self.get(state.store).to_vec();
        let mut rows = Vec::new();
        for (span, slots) in self.get(state.spans).chunks(2).zip(self.get(state.slots).chunks(2)) {
            let mut current = match slots[0] as u32 {
                NO_SLOT => vec![0.0; width],
                source => store[source as usize * width..][..width].to_vec(),
            };
            let tokens = (span[0] as usize..).take(span[1] as usize);
            rows.extend(tokens.flat_map(|token| advance(self, token, &mut current)));
            store[slots[1] as usize * width..][..width].copy_from_slice(&current);
        }
        self.set(state.store, store);
        self.set(out, rows);
    }
}
