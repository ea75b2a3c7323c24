//! Recording a draft head, [beside](Builder::beside) the model whose hidden states it reads.
//!
//! It has two parts. The first [follows](crate::Stage::Follow) each of the model's steps. The second is a plan like any other,
//! in whose steps each token is an output, and goes with a *state*: the model's at first, and then the head's own.

use std::mem::take;

use super::Builder;
use crate::{BasicOp, BasisChange, DType, Role, Rows, Value, Weight};

impl Builder {
    /// Makes `x`, a value of the model's body, last until the head follows. An op that has only `x` to read runs where that is.
    pub fn tap(&mut self, x: Value) -> Value {
        assert_eq!(x.rows, Rows::Tokens);
        self.graph.keep(x);
        x
    }

    /// A copy of a tapped value, which any op may read.
    pub fn copy(&mut self, x: Value) -> Value {
        self.record(x, x.width, |out| BasicOp::Cast { x, out })
    }

    /// The embeddings of the tokens after the step's.
    pub fn embed_next(&mut self, table: Weight) -> Value {
        self.look_up(table, self.ports.next_tokens)
    }

    /// Ends the first part, which leaves the outputs' rows of `x` as the states. Returns those, and each token's own in the
    /// second part.
    pub fn end_following(&mut self, x: Value) -> [Value; 2] {
        let states = self.graph.value(Role::Kept, Rows::Outputs, x.width, DType::F32);
        self.ops.push(BasicOp::Gather { x, indices: self.ports.output_rows, out: states }.into());
        self.follow = take(&mut self.ops);
        let indices = self.ports.state_rows;
        [states, self.record(indices, x.width, |out| BasicOp::Gather { x: states, indices, out })]
    }

    /// Ends the body, and makes the rows of `x` the next step's `states`.
    pub fn pass_on(&mut self, x: Value, states: Value) {
        let indices = self.end_body(x);
        self.ops.push(BasicOp::Gather { x, indices, out: states }.into());
    }

    /// From here on, RoPE turns each token as if it came one position later.
    pub fn rotate_ahead(&mut self) {
        self.rope_positions = self.ports.next_positions;
    }

    /// `width` logits, of which column `i` of `logits` is that of `tokens[i]`. The other tokens are ruled out.
    pub fn widen_logits(&mut self, logits: Value, tokens: &[u32], width: usize) -> Value {
        let (mut order, mut floors) = (vec![0.0; width], vec![f32::NEG_INFINITY; width]);
        for (column, &token) in tokens.iter().enumerate() {
            (order[token as usize], floors[token as usize]) = (column as f32, 0.0);
        }
        let change = BasisChange { order: Some(self.vector(order)), signs: None, block: 1 };
        let wide = self.record(logits, width, |out| BasicOp::ChangeBasis { x: logits, change, out });
        let floors = self.vector(floors);
        self.add(wide, floors)
    }
}
