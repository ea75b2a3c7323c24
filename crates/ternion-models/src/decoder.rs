//! What decoder-only transformers share: the embedding, the head, and the parts that their layers are made of.

use ternion_checkpoint::ModelConfig;
use ternion_plan::{Attending, Builder, Layer, Plan, Result, Value, WeightSource};

use crate::rope;

/// A model while it is being recorded. Module names are relative to the current layer.
pub struct Decoder<'a> {
    config: &'a ModelConfig,
    weights: &'a dyn WeightSource,
    plan: Builder,
    rotations: Value,
    prefix: String,
}

impl<'a> Decoder<'a> {
    pub fn record(
        config: &'a ModelConfig,
        weights: &'a dyn WeightSource,
        layer: fn(&mut Decoder<'_>, Value) -> Result<Value>,
    ) -> Result<Plan> {
        let mut plan = Builder::default();
        let table = plan.matrix(weights.embedding("model.embed_tokens", config.vocab_size, config.hidden_size)?);
        let mut x = plan.embed(table);
        let rotations = plan.rotations(rope::frequencies(&config.rope, config.head_dim), 1.0);

        let mut net = Self { config, weights, plan, rotations, prefix: String::new() };
        for index in 0..config.layers {
            net.prefix = format!("model.layers.{index}.");
            x = layer(&mut net, x)?;
        }

        net.prefix.clear();
        let x = net.plan.outputs(x);
        let x = net.rms_norm("model.norm", x)?;
        let head =
            if config.tied_head { Layer::tied(table) } else { net.load("lm_head", x, config.vocab_size, false)? };
        let [logits] = net.plan.project(x, [head]);
        Ok(net.plan.finish(logits))
    }

    pub fn add(&mut self, a: Value, b: Value) -> Value {
        self.plan.add(a, b)
    }

    pub fn rms_norm(&mut self, module: &str, x: Value) -> Result<Value> {
        let weight = self.weights.vector(&format!("{}{module}.weight", self.prefix), x.width)?;
        let norm = self.plan.norm(weight, self.config.rms_norm_eps);
        Ok(self.plan.rms_norm(x, norm))
    }

    /// Self-attention, up to its output projection.
    pub fn attend(&mut self, x: Value) -> Result<Value> {
        let ModelConfig { heads, kv_heads, head_dim, attention_bias, .. } = *self.config;
        let q = self.load("self_attn.q_proj", x, heads * head_dim, attention_bias)?;
        let k = self.load("self_attn.k_proj", x, kv_heads * head_dim, attention_bias)?;
        let v = self.load("self_attn.v_proj", x, kv_heads * head_dim, attention_bias)?;
        let qkv = self.plan.project(x, [q, k, v]);
        let (scale, rotations) = ((head_dim as f32).sqrt().recip(), Some(self.rotations));
        Ok(self.plan.attention(qkv, Attending { head_dim, scale, window: None, norms: None, rotations }))
    }

    pub fn attention_output(&mut self, x: Value) -> Result<Value> {
        self.project_to_stream("self_attn.o_proj", x, self.config.attention_bias)
    }

    /// The feed-forward block, up to its output projection.
    pub fn gate_and_up(&mut self, x: Value) -> Result<Value> {
        let ModelConfig { intermediate_size, mlp_bias, activation, .. } = *self.config;
        let gate = self.load("mlp.gate_proj", x, intermediate_size, mlp_bias)?;
        let up = self.load("mlp.up_proj", x, intermediate_size, mlp_bias)?;
        let [gate, up] = self.plan.project(x, [gate, up]);
        Ok(self.plan.gate(activation, gate, up))
    }

    pub fn down(&mut self, x: Value) -> Result<Value> {
        self.project_to_stream("mlp.down_proj", x, self.config.mlp_bias)
    }

    fn project_to_stream(&mut self, module: &str, x: Value, biased: bool) -> Result<Value> {
        let layer = self.load(module, x, self.config.hidden_size, biased)?;
        let [out] = self.plan.project(x, [layer]);
        Ok(out)
    }

    fn load(&mut self, module: &str, input: Value, outputs: usize, biased: bool) -> Result<Layer> {
        let projection = self.weights.projection(&format!("{}{module}", self.prefix), outputs, input.width, biased)?;
        Ok(self.plan.layer(projection, 1.0))
    }
}
