//! Recording the layers that carry a state from token to token.

use super::Builder;
use crate::{Convolution, DType, FusedOp, Role, Rows, Rule, Scan, ScanShape, State, Value};

impl Builder {
    /// A causal convolution of each channel, with a state of its own. `weights` is `[channel][tap]`.
    pub fn convolve(&mut self, x: Value, weights: &[f32], bias: Option<Vec<f32>>, has_silu: bool) -> Value {
        let taps = weights.len() / x.width;
        assert!(taps >= 2 && weights.len() == taps * x.width);
        let by_tap = (0..taps).flat_map(|tap| weights.iter().skip(tap).step_by(taps).copied());
        let weights = self.vector(by_tap.collect());
        let bias = bias.map(|bias| self.vector(bias));
        let state = self.state((taps - 1) * x.width);
        self.record(x, x.width, |out| FusedOp::Convolution {
            convolution: Convolution { x, weights, bias, state, out },
            has_silu,
        })
    }

    /// A [`Scan`] with a state of its own. `step_bias` and `rates` come from [`Self::vector`].
    pub fn scan(&mut self, shape: ScanShape, rule: Rule, [x, steps, step_bias, rates]: [Value; 4]) -> Value {
        let ScanShape { heads, key_heads, key_dim, value_dim, .. } = shape;
        assert!(x.width == shape.input_width() && heads.is_multiple_of(key_heads) && key_dim <= ScanShape::MAX_KEY_DIM);
        assert!([steps, step_bias, rates].iter().all(|value| value.width == heads));
        let state = self.state(heads * value_dim * key_dim);
        self.record(x, heads * value_dim, |out| {
            FusedOp::Scan(Scan { shape, rule, x, steps, step_bias, rates, state, out })
        })
    }

    fn state(&mut self, width: usize) -> State {
        let store = self.graph.value(Role::Kept, Rows::Slots, width, DType::F32);
        State { store, spans: self.ports.batch.spans, slots: self.ports.slots }
    }
}
