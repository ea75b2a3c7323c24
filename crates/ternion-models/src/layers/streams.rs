//! Hyper-connections: several residual streams, side by side in each row, in place of one.

use ternion_plan::{Activation, LinearLayer, Norm, Value};

use super::{Net, Recorded};

#[derive(Clone, Copy, Debug)]
pub struct Streams {
    pub count: usize,
    /// The width of each.
    pub width: usize,
    /// The inner width of the gate that mixes them.
    pub rank: usize,
    /// That of their norms.
    pub eps: f32,
}

/// The weights with which one block reads the streams.
#[derive(Clone, Copy)]
pub struct StreamReader {
    count: usize,
    bare_norm: Norm,
    gains: Value,
    down: LinearLayer,
    up: LinearLayer,
    /// Set if the block also writes to them.
    injection: Option<LinearLayer>,
}

/// What a block needs to add its result to the streams that it has read.
#[derive(Clone, Copy)]
pub struct Reading {
    streams: Value,
    injection_logits: Option<Value>,
}

impl Streams {
    /// The weights of `module`, for a block that may be one which `writes`.
    pub fn reader(&self, net: &mut Net<'_>, module: &str, writes: bool) -> Recorded<StreamReader> {
        let Self { count, width, rank, eps } = *self;
        let (all, share) = (count * width, (count as f32).recip());
        let down = net.projection(&format!("{module}.input_mix_weight_down"), [all, rank], false)?;
        let injection =
            writes.then(|| net.router(&format!("{module}.block_inject_weight"), [all, count])).transpose()?;
        Ok(StreamReader {
            count,
            bare_norm: net.bare_norm(width, eps),
            gains: net.vector(&format!("{module}.hc_norm.weight"), all)?,
            down: net.plan.layer(down, share),
            up: net.layer(&format!("{module}.input_mix_weight_up"), [rank, all], false)?,
            injection: injection.map(|projection| net.plan.layer(projection, share)),
        })
    }

    /// The `streams`, plus what `block` makes of their mix under the weights of `module`.
    pub fn through(
        &self,
        net: &mut Net<'_>,
        module: &str,
        streams: Value,
        block: impl FnOnce(&mut Net<'_>, Value) -> Recorded,
    ) -> Recorded {
        let (reading, x) = self.reader(net, module, true)?.read(net, streams);
        let result = block(net, x)?;
        Ok(reading.add(net, result))
    }
}

impl StreamReader {
    /// The mean of the normalized `streams`, each under a gate for every column.
    pub fn read(self, net: &mut Net<'_>, streams: Value) -> (Reading, Value) {
        let normed = net.plan.rms_norm(streams, self.bare_norm);
        let normed = net.plan.multiply(normed, self.gains);
        let injection_logits = self.injection.map(|layer| net.plan.project(normed, [layer])[0]);
        let [low] = net.plan.project(normed, [self.down]);
        let low = net.plan.activate(Activation::Silu, low);
        let [gates] = net.plan.project(low, [self.up]);
        let gates = net.plan.activate(Activation::Sigmoid, gates);
        let gated = net.plan.multiply(normed, gates);
        let mix = net.plan.sum_parts(gated, self.count, (self.count as f32).recip());
        (Reading { streams, injection_logits }, mix)
    }
}

impl Reading {
    /// Each stream, plus `result` times twice the sigmoid of its logit.
    pub fn add(self, net: &mut Net<'_>, result: Value) -> Value {
        let shares = net.plan.activate(Activation::Sigmoid, self.injection_logits.expect("its block writes"));
        let shares = net.plan.scale(shares, 2.0);
        let terms = net.plan.weighted_sum(result, shares, 1);
        net.plan.add(self.streams, terms)
    }
}
