//! Runs a whole model on the scalar reference, so that its equations and weights are checked apart from any kernel.

use ternion_models::ModelConfig;
use ternion_plan::reference::Reference;
use ternion_plan::{BLOCK_TOKENS, Builder, NO_SLOT, NO_TOKEN, Plan, Role, Rows, Stage, WeightSource};

/// The plan, and every value in it once it has scored `tokens` in one step.
pub fn interpret(config: &ModelConfig, weights: &dyn WeightSource, tokens: &[u32]) -> (Plan, Reference) {
    interpret_on(Builder::default(), config, weights, tokens)
}

pub fn interpret_on(
    builder: Builder,
    config: &ModelConfig,
    weights: &dyn WeightSource,
    tokens: &[u32],
) -> (Plan, Reference) {
    let plan = ternion_models::record_on(builder, config, weights).unwrap();
    let targets = &tokens[1..];
    let inputs = &tokens[..tokens.len() - 1];
    let mut values = with_inputs(&plan, inputs);
    values.set(plan.ports.queries, targets.iter().flat_map(|&target| [target.into(), 0.0]).collect());
    for stage in [Stage::Body, Stage::Head, Stage::Score] {
        plan.stages[stage as usize].iter().for_each(|op| values.run(op));
    }
    (plan, values)
}

/// The constants of `plan`, and the inputs of a step that has `tokens` as its one sequence.
pub fn with_inputs(plan: &Plan, tokens: &[u32]) -> Reference {
    let mut values = with_room_for(plan, tokens.len());
    feed(&mut values, plan, tokens, 0);
    values
}

/// The constants of `plan`, and empty caches for one sequence of so many `tokens`.
pub fn with_room_for(plan: &Plan, tokens: usize) -> Reference {
    let mut values = Reference::new(plan.graph.matrices()).unwrap();
    let blocks = tokens.div_ceil(BLOCK_TOKENS);
    for (value, role) in plan.graph.values() {
        match role {
            Role::Constant(numbers) => values.set(*value, numbers.iter().map(|&number| number.into()).collect()),
            Role::Kept | Role::Scratch if matches!(value.rows, Rows::Blocks(_) | Rows::Slots) => {
                values.set(*value, vec![f64::NAN; blocks * value.width]);
            }
            Role::Kept | Role::Scratch | Role::Crossing => {}
        }
    }
    values.set(plan.ports.batch.tables, (0..blocks as u32).map(f64::from).collect());
    values
}

/// Sets the inputs of a step that has `tokens` from the position `start` on.
pub fn feed(values: &mut Reference, plan: &Plan, tokens: &[u32], start: u32) {
    let (ports, inputs) = (plan.ports, tokens.len());
    let positions = start..start + inputs as u32;
    let counting = |count: usize| (0..count as u32).collect();
    let is_long = plan.long_from.is_some_and(|least| inputs + 1 >= least);
    for (port, words) in [
        (ports.positions_by_length, positions.clone().flat_map(|at| if is_long { [0, at] } else { [at, 0] }).collect()),
        (ports.tokens, tokens.to_vec()),
        (ports.output_rows, counting(inputs)),
        (ports.slots, vec![NO_SLOT, 0]),
        (ports.batch.positions, positions.clone().collect()),
        (ports.next_positions, positions.map(|at| at + 1).collect()),
        (ports.batch.spans, vec![0, inputs as u32]),
        (ports.batch.table_starts, vec![0; inputs]),
        (ports.window_table_starts, vec![0; inputs]),
    ] {
        values.set(port, words.into_iter().map(f64::from).collect());
    }
    for table in &plan.ngrams {
        assert_eq!(start, 0, "the tokens before are not known");
        let size = table.hash.size();
        let window = |at: usize| (0..size).map(move |back| at.checked_sub(back).map_or(NO_TOKEN, |at| tokens[at]));
        let mut rows = Vec::new();
        table.look_up(&Vec::from_iter((0..inputs).flat_map(window)), size, &mut rows).unwrap();
        values.set(table.port, rows.into_iter().map(f64::from).collect());
    }
}

/// The log-probability of each target, from [`interpret`].
pub fn logprobs(plan: &Plan, values: &Reference) -> Vec<f64> {
    values.get(plan.ports.logprobs).iter().step_by(plan.ports.logprobs.width).copied().collect()
}
