//! What stands in for a residual stream: mixes of the stages' sums, and the gates that bring in an earlier pass.

use ternion_plan::{Activation, LinearLayer, Norm, Value};

use crate::layers::{Net, Recorded};

/// That of the sources' norm, whatever the model's is.
const EPS: f32 = 1e-6;

/// Normalized rows of one width, side by side, for queries to mix.
#[derive(Clone, Copy)]
pub struct Sources {
    all: Value,
    count: usize,
}

impl Sources {
    /// The `stages`, which are normalized already, and then `sum`. Also returns that as it is among them.
    pub fn new(net: &mut Net<'_>, stages: &[Value], sum: Value) -> (Self, Value) {
        let norm = net.bare_norm(sum.width, EPS);
        let normed = net.plan.rms_norm(sum, norm);
        (Self { all: net.plan.join_all(&[stages, &[normed]].concat()), count: stages.len() + 1 }, normed)
    }

    /// For each of the `queries`, the sources under the softmax of their products with it.
    pub fn mix(self, net: &mut Net<'_>, queries: &[f32]) -> Vec<Value> {
        let Self { all, count } = self;
        let width = all.width / count;
        let sets = queries.len() / width;
        // A mean has been divided by the width, and a score is only by its root.
        let scaled =
            |query: &[f32]| Vec::from_iter(query.iter().map(|number| number * (width as f32).sqrt())).repeat(count);
        let queries = net.plan.vector(queries.chunks(width).flat_map(scaled).collect());
        let copies = if sets == 1 { all } else { net.plan.repeat(all, sets) };
        let scores = net.plan.mean_products(copies, queries, sets * count);
        let shares = net.plan.softmax(scores, sets);
        let of_set = |set: usize| {
            let shares = if sets == 1 { shares } else { net.plan.slice(shares, 1, set * count..(set + 1) * count) };
            net.plan.weighted_sum(all, shares, count)
        };
        (0..sets).map(of_set).collect()
    }
}

/// `(1 - tanh(forget)) * x + tanh(gain) * message`, where both come from the normalized pair through a few columns.
pub struct MessageGate {
    norm: Norm,
    down: LinearLayer,
    forget_and_gain: [LinearLayer; 2],
}

impl MessageGate {
    pub fn load(net: &mut Net<'_>, module: &str, [width, rank]: [usize; 2], eps: f32) -> Recorded<Self> {
        let mut layer = |part, widths| net.layer(&format!("{module}.{part}"), widths, false);
        let down = layer("down", [2 * width, rank])?;
        let forget_and_gain = [layer("forget", [rank, width])?, layer("gain", [rank, width])?];
        Ok(Self { norm: net.bare_norm(width, eps), down, forget_and_gain })
    }

    /// Each of `gates` takes one of the `pairs` of an input and its message. They go in step, so that ops of a kind are neighbours.
    pub fn apply_all(net: &mut Net<'_>, gates: &[Self], pairs: &[(Value, Value)]) -> Vec<Value> {
        let plan = &mut net.plan;
        let joined = Vec::from_iter(gates.iter().zip(pairs).map(|(gate, &(x, message))| {
            let both = plan.join(x, message, 1);
            plan.rms_norm(both, gate.norm)
        }));
        let low = Vec::from_iter(gates.iter().zip(joined).map(|(gate, x)| plan.project(x, [gate.down])[0]));
        let logits = Vec::from_iter(gates.iter().zip(low).map(|(gate, x)| plan.project(x, gate.forget_and_gain)));
        let combine = |(&(x, message), logits): (&(Value, Value), [Value; 2])| {
            let [forget, gain] = logits.map(|logits| plan.activate(Activation::Tanh, logits));
            let [lost, gained] = [plan.multiply(x, forget), plan.multiply(message, gain)];
            let kept = plan.subtract(x, lost);
            plan.add(kept, gained)
        };
        pairs.iter().zip(logits).map(combine).collect()
    }
}
