//! What all families share: the embedding at one end of the residual stream, and the head at the other.

use std::slice;

use ternion_formats::rows::{select, select_rows};
use ternion_plan::{LinearLayer, Value, Weight};

use super::{Embedding, Net, Recorded, Unembedding};

const TABLE: &str = "model.embed_tokens";

#[derive(Clone, Copy, Debug)]
pub struct Decoder {
    pub vocab_size: usize,
    /// The rows that the embedding and the head have beyond that, and that no token uses.
    pub padding_rows: usize,
    /// The width of the residual stream.
    pub hidden_size: usize,
    pub layers: usize,
    /// The longest sequence, in tokens.
    pub context: usize,
    /// Added to the mean square in the norms of the residual stream.
    pub eps: f32,
    /// Multiplies the embeddings.
    pub embedding_scale: f32,
    /// Multiplies the logits.
    pub logit_scale: f32,
    /// If set, each logit `x` then becomes `cap * tanh(x / cap)`.
    pub logit_cap: Option<f32>,
}

impl Decoder {
    /// The embedding table, and the embeddings of the step's tokens.
    pub fn embed(&self, net: &mut Net<'_>) -> Recorded<(Weight, Value)> {
        let mut table = net.load_table(TABLE, self.stored_rows(), self.hidden_size)?;
        if self.padding_rows > 0 {
            table = select(&table, slice::from_ref(&(0..self.vocab_size)));
        }
        let table = net.plan.matrix(table);
        let basis = net.weights.table_basis(TABLE, self.hidden_size)?;
        let embedding = Embedding { table: table.scaled(self.embedding_scale), basis };
        let x = embedding.of_tokens(net);
        net.trace.embedding = Some(embedding);
        Ok((table, net.with_images(x)))
    }

    /// The rows of `x` that the dense block which ends `layer` must take. No other token reads the result of the last
    /// layer's, so that one takes only the tokens whose logits are wanted.
    pub fn needed_rows(&self, net: &mut Net<'_>, layer: usize, x: Value) -> Value {
        if layer + 1 == self.layers && !net.trace.keeps_all_rows { net.outputs(x) } else { x }
    }

    /// The last norm, and the projection to logits. `table` is from [`Self::embed`].
    pub fn head(&self, net: &mut Net<'_>, table: Weight, x: Value) -> Recorded {
        net.leave_layers();
        let norm = net.norm("model.norm", x.width, self.eps)?;
        net.trace.last = Some((x, norm));
        let x = net.outputs(x);
        let x = net.plan.rms_norm(x, norm);
        self.logits(net, table, x)
    }

    /// The projection to logits alone, of the output rows `x`.
    pub fn logits(&self, net: &mut Net<'_>, table: Weight, x: Value) -> Recorded {
        let head = match net.tied_head {
            _ if net.gives_states => return Ok(x),
            true => LinearLayer::tied(table.scaled(self.head_scale())),
            false => {
                let mut head = net.load("lm_head", x, self.stored_rows(), false)?;
                if self.padding_rows > 0 {
                    head = select_rows(&head, slice::from_ref(&(0..self.vocab_size)));
                }
                net.plan.layer(head, self.head_scale())
            }
        };
        self.apply_head(net, head, x)
    }

    /// Likewise, for only these `tokens`, each of which is in the vocabulary.
    pub fn logits_of(&self, net: &mut Net<'_>, tokens: &[u32], x: Value) -> Recorded {
        let rows = Vec::from_iter(tokens.iter().map(|&token| token as usize..token as usize + 1));
        let head = if net.tied_head {
            let table = net.load_table(TABLE, self.stored_rows(), self.hidden_size)?;
            LinearLayer::tied(net.plan.matrix(select(&table, &rows)).scaled(self.head_scale()))
        } else {
            net.plan.layer(select_rows(&net.load("lm_head", x, self.stored_rows(), false)?, &rows), self.head_scale())
        };
        self.apply_head(net, head, x)
    }

    fn stored_rows(&self) -> usize {
        self.vocab_size + self.padding_rows
    }

    fn head_scale(&self) -> f32 {
        self.logit_scale / self.logit_cap.unwrap_or(1.0)
    }

    fn apply_head(&self, net: &mut Net<'_>, layer: LinearLayer, x: Value) -> Recorded {
        let basis = if net.tied_head { net.weights.table_basis(TABLE, self.hidden_size)? } else { None };
        let unembedding = Unembedding { layer, basis, cap: self.logit_cap };
        let logits = unembedding.apply(net, x);
        net.trace.unembedding = Some(Unembedding { layer: layer.unadapted(), ..unembedding });
        Ok(logits)
    }
}
