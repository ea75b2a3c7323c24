//! The parts of self-attention.

use ternion_checkpoint::{AttentionConfig, Mixer};
use ternion_plan::{Attending, Norm, Projection, Result, Value};

use super::Decoder;

impl Decoder<'_> {
    pub fn query_key_value(&mut self, x: Value, biased: bool) -> Result<[Value; 3]> {
        let AttentionConfig { heads, head_dim, .. } = self.config.attention;
        let q = self.load("self_attn.q_proj", x, heads * head_dim, biased)?;
        let [k, v] = self.load_key_value(x, biased)?;
        Ok(self.project(x, [q, k, v]))
    }

    pub fn load_key_value(&self, x: Value, biased: bool) -> Result<[Projection; 2]> {
        let AttentionConfig { kv_heads, head_dim, .. } = self.config.attention;
        let load = |module| self.load(module, x, kv_heads * head_dim, biased);
        Ok([load("self_attn.k_proj")?, load("self_attn.v_proj")?])
    }

    /// The norms of each head of the queries, and of the keys.
    pub fn head_norms(&mut self) -> Result<[Norm; 2]> {
        let head_dim = self.config.attention.head_dim;
        Ok([self.norm("self_attn.q_norm", head_dim)?, self.norm("self_attn.k_norm", head_dim)?])
    }

    /// Attention with the model's position encoding and the layer's window, up to its output projection.
    pub fn attend(&mut self, qkv: [Value; 3], norms: Option<[Norm; 2]>) -> Value {
        let AttentionConfig { head_dim, scale, .. } = self.config.attention;
        let window = match self.layer.mixer {
            Mixer::Window(tokens) => Some(tokens),
            Mixer::Attention | Mixer::Recurrence => None,
        };
        self.plan.attention(qkv, Attending { head_dim, scale, window, norms, rotations: self.rotations })
    }
}
