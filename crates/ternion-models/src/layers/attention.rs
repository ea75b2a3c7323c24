//! Self-attention with grouped keys and values.

use ternion_plan::{AttentionSpec, Projection, Value};

use super::{Net, Recorded, Rope};

/// A family whose layers differ in their heads or their RoPE has one of these for each kind.
#[derive(Clone, Debug)]
pub struct Attention {
    /// The width of the residual stream.
    pub hidden_size: usize,
    /// Query heads: a multiple of `kv_heads`.
    pub heads: usize,
    pub kv_heads: usize,
    /// The width of one head, which is even. `heads * head_dim` need not be the hidden size.
    pub head_dim: usize,
    /// Multiplies the scores.
    pub scale: f32,
    /// Bounds them.
    pub soft_cap: Option<f32>,
    pub rope: Option<Rope>,
    /// The epsilon of an RMSNorm on each head of the queries and the keys, if they have one before RoPE.
    pub head_norm_eps: Option<f32>,
    pub qkv_bias: bool,
    pub output_bias: bool,
    /// Multiplies the result.
    pub output_scale: f32,
}

impl Attention {
    /// The same, with biases on all four projections or on none.
    pub fn with_bias(self, bias: bool) -> Self {
        Self { qkv_bias: bias, output_bias: bias, ..self }
    }

    /// The same, with an RMSNorm on each head of the queries and the keys.
    pub fn with_head_norms(self, eps: f32) -> Self {
        Self { head_norm_eps: Some(eps), ..self }
    }

    /// The cosines and sines of the step's positions, which all layers with this RoPE share.
    pub fn rotations(&self, net: &mut Net<'_>) -> Option<Value> {
        self.rope.as_ref().map(|rope| rope.rotations(net))
    }

    /// The whole block. With a `window`, a token sees only that many of the latest positions, its own included.
    /// If it looks both ways, it sees as many of the next.
    pub fn forward(
        &self,
        net: &mut Net<'_>,
        block: &str,
        x: Value,
        rotations: Option<Value>,
        window: Option<usize>,
    ) -> Recorded {
        let qkv = self.query_key_value(net, block, x)?;
        let h = self.attend(net, block, qkv, rotations, window)?;
        self.output(net, block, h)
    }

    pub fn query_key_value(&self, net: &mut Net<'_>, block: &str, x: Value) -> Recorded<[Value; 3]> {
        let q = self.load_query(net, block, x)?;
        let [k, v] = self.load_key_value(net, block, x)?;
        Ok(net.project(x, [q, k, v]))
    }

    pub fn load_query(&self, net: &Net<'_>, block: &str, x: Value) -> Recorded<Projection> {
        net.load(&format!("{block}.q_proj"), x, self.heads * self.head_dim, self.qkv_bias)
    }

    pub fn load_key_value(&self, net: &Net<'_>, block: &str, x: Value) -> Recorded<[Projection; 2]> {
        let load = |module| net.load(&format!("{block}.{module}"), x, self.kv_heads * self.head_dim, self.qkv_bias);
        Ok([load("k_proj")?, load("v_proj")?])
    }

    /// From the projected queries, keys and values to the heads' results, side by side.
    pub fn attend(
        &self,
        net: &mut Net<'_>,
        block: &str,
        qkv: [Value; 3],
        rotations: Option<Value>,
        window: Option<usize>,
    ) -> Recorded {
        let spec = self.spec(net, block, rotations, window)?;
        Ok(net.plan.attention(qkv, spec).0)
    }

    /// How [`Self::attend`] attends, for a family that adds to that.
    pub fn spec(
        &self,
        net: &mut Net<'_>,
        block: &str,
        rotations: Option<Value>,
        window: Option<usize>,
    ) -> Recorded<AttentionSpec> {
        let Self { head_dim, scale, soft_cap, .. } = *self;
        let mut norm = |module, eps| net.norm(&format!("{block}.{module}"), head_dim, eps);
        let norms = match self.head_norm_eps {
            Some(eps) => Some([norm("q_norm", eps)?, norm("k_norm", eps)?]),
            None => None,
        };
        Ok(AttentionSpec {
            window,
            norms,
            rotations,
            horizons: net.horizons_in(window),
            soft_cap,
            ..AttentionSpec::new(head_dim, scale)
        })
    }

    pub fn output(&self, net: &mut Net<'_>, block: &str, h: Value) -> Recorded {
        let projection = net.load(&format!("{block}.o_proj"), h, self.hidden_size, self.output_bias)?;
        Ok(net.project_scaled(h, projection, self.output_scale))
    }
}
