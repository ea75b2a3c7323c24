//! Runs a whole model on the scalar reference, so that its equations and weights are checked apart from any kernel.

use ternion_models::ModelConfig;
use ternion_plan::reference::Reference;
use ternion_plan::{BLOCK_TOKENS, NO_SLOT, Plan, Role, Rows, Stage, WeightSource};

/// The plan, and every value in it once it has scored `tokens` in one step.
pub fn interpret(config: &ModelConfig, weights: &dyn WeightSource, tokens: &[u32]) -> (Plan, Reference) {
    let plan = ternion_models::record(config, weights).unwrap();
    let mut values = Reference::new(plan.graph.matrices()).unwrap();
    let (inputs, blocks) = (tokens.len() - 1, tokens.len().div_ceil(BLOCK_TOKENS));
    for (value, role) in plan.graph.values() {
        match role {
            Role::Constant(numbers) => values.set(*value, numbers.iter().map(|&number| number.into()).collect()),
            Role::Kept if matches!(value.rows, Rows::Blocks | Rows::Slots) => {
                values.set(*value, vec![f64::NAN; blocks * value.width]);
            }
            Role::Kept | Role::Scratch => {}
        }
    }
    let (ports, counting) = (plan.ports, |count: usize| (0..count as u32).collect());
    for (port, words) in [
        (ports.tokens, tokens[..inputs].to_vec()),
        (ports.queries, tokens[1..].iter().flat_map(|&target| [target, 0]).collect()),
        (ports.output_rows, counting(inputs)),
        (ports.slots, vec![NO_SLOT, 0]),
        (ports.batch.positions, counting(inputs)),
        (ports.batch.spans, vec![0, inputs as u32]),
        (ports.batch.table_starts, vec![0; inputs]),
        (ports.batch.tables, counting(blocks)),
    ] {
        values.set(port, words.into_iter().map(f64::from).collect());
    }
    for stage in [Stage::Body, Stage::Head, Stage::Score] {
        plan.stages[stage as usize].iter().for_each(|op| values.run(op));
    }
    (plan, values)
}

/// The log-probability of each target, from [`interpret`].
pub fn logprobs(plan: &Plan, values: &Reference) -> Vec<f64> {
    values.get(plan.ports.logprobs).iter().step_by(plan.ports.logprobs.width).copied().collect()
}
