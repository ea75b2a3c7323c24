//! Ending a plan: in logits, in hidden states, or in a vector for each sequence.

use std::mem::take;

use super::Builder;
use crate::{
    BasicOp, DType, Ending, FusedOp, LogProb, Mask, Op, Penalize, Plan, Pooling, Ports, Role, Rows, Stage, Value,
};

impl Builder {
    /// Gives the rows of `x` whose logits are wanted. The first call ends the body.
    pub fn outputs(&mut self, x: Value) -> Value {
        if x.rows == Rows::Outputs {
            return x;
        }
        let indices = self.end_body(x);
        self.record(indices, x.width, |out| BasicOp::Gather { x, indices, out })
    }

    /// Gives a row for each sequence of `x`. The first call ends the body, and any other pools the same `x`.
    pub fn pool(&mut self, pooling: Pooling, x: Value) -> Value {
        let skipped = self.inputs.unpooled.unwrap_or_else(|| {
            self.end_body(x);
            self.graph.value(Role::Kept, Rows::Sequences, 1, DType::U32)
        });
        self.inputs.unpooled = Some(skipped);
        let spans = self.ports.batch.spans;
        self.record(self.ports.output_rows, x.width, |out| BasicOp::Pool { pooling, x, spans, skipped, out })
    }

    /// Gives a row for every so many `tokens` of `x`, with theirs side by side. They lie so already, so this records no op. The first
    /// call ends the body.
    pub fn cells(&mut self, x: Value, tokens: usize) -> Value {
        assert_eq!(*self.cell_tokens.get_or_insert(tokens), tokens);
        self.end_body(x);
        Value { rows: Rows::Outputs, width: tokens * x.width, ..x }
    }

    /// Ends the plan in `logits`, which come from [`Self::outputs`].
    pub fn finish(mut self, logits: Value) -> Plan {
        assert_eq!(logits.rows, Rows::Outputs);
        self.graph.keep(logits);
        let Ports { settings, penalties, records, queries, sampled, logprobs, top_tokens, .. } = self.ports;
        let [choices, masks] =
            [1, Mask::words(logits.width)].map(|width| self.graph.value(Role::Kept, Rows::Outputs, width, DType::U32));
        let mask = Mask { logits, choices, masks };
        let choosing: [Op; 3] = [
            BasicOp::Penalize(Penalize { logits, penalties, records, sampled }).into(),
            BasicOp::Mask(mask).into(),
            FusedOp::Sample { logits, settings, out: sampled }.into(),
        ];
        let mut plan = self.into_plan(Ending::Logits(mask));
        plan.stages[Stage::Shortcut as usize] = [&plan.stages[Stage::Head as usize][..], &choosing].concat();
        for (stage, op) in [Stage::Penalize, Stage::Mask, Stage::Sample].into_iter().zip(choosing) {
            plan.stages[stage as usize].push(op);
        }
        let score = BasicOp::LogProb(LogProb { logits, queries, sampled, top_tokens, out: logprobs });
        plan.stages[Stage::Score as usize].push(score.into());
        plan
    }

    /// Ends the plan in `x`, which has a row for each token.
    pub fn finish_with_hidden_states(mut self, x: Value) -> Plan {
        self.end_body(x);
        self.into_plan(Ending::HiddenStates(x))
    }

    /// Ends the plan in `x`, which comes from [`Self::pool`] or [`Self::cells`].
    pub fn finish_pooled(mut self, x: Value) -> Plan {
        assert_eq!(x.rows, Rows::Outputs);
        self.graph.keep(x);
        self.into_plan(Ending::Pooled(x))
    }

    /// Ends the body if it has not ended, and keeps `x` from it. Returns the port that has a row for each output.
    pub(super) fn end_body(&mut self, x: Value) -> Value {
        assert_eq!(x.rows, Rows::Tokens);
        self.graph.keep(x);
        if self.body.is_empty() {
            self.body = take(&mut self.ops);
        }
        self.ports.output_rows
    }

    fn into_plan(self, ending: Ending) -> Plan {
        let mut stages: [Vec<Op>; Stage::ALL.len()] = Default::default();
        stages[Stage::Body as usize] = self.body;
        stages[Stage::Head as usize] = self.ops;
        stages[Stage::Follow as usize] = self.follow;
        Plan {
            graph: self.graph,
            ports: self.ports,
            inputs: self.inputs,
            ngrams: self.ngrams,
            ending,
            window: self.window,
            long_from: self.long_from,
            adapters: self.adapters,
            cell_tokens: self.cell_tokens,
            stages,
        }
    }
}
