//! A run of small ops that treat each row alone, as one kernel.

use crate::{BasicOp, Convolution, DType, Op, Value};

/// Basic ops in turn, of whose results only some are stored. The vectors that they read are not made in the same step. A
/// convolution treats a row alone only where that is the step's one token.
#[derive(Clone, Debug, PartialEq)]
pub struct Rowwise {
    /// [`Self::takes`] holds for each, and their results have the same rows.
    pub ops: Vec<BasicOp>,
    /// The results that other ops read.
    pub outputs: Vec<Value>,
}

impl Rowwise {
    /// The result of `op`, if it may be one of a run.
    pub fn takes(op: &BasicOp) -> Option<Value> {
        if let BasicOp::PlainConvolution(convolution) = op {
            return Some(convolution.out);
        }
        let is_rowwise = matches!(
            op,
            BasicOp::Slice { .. }
                | BasicOp::Join { .. }
                | BasicOp::Binary { .. }
                | BasicOp::Activate { .. }
                | BasicOp::InverseRoot { .. }
                | BasicOp::RowMean { .. }
                | BasicOp::Softmax { .. }
                | BasicOp::RmsNorm { .. }
                | BasicOp::WeightedSum { .. }
        );
        let operands = is_rowwise.then(|| Op::Basic(*op).operands())?;
        operands.reads.iter().all(|value| value.dtype == DType::F32).then(|| operands.writes[0])
    }

    /// Those among its ops.
    pub fn convolutions(&self) -> impl Iterator<Item = Convolution> {
        self.ops.iter().filter_map(|op| if let BasicOp::PlainConvolution(it) = *op { Some(it) } else { None })
    }

    /// Its outputs, and then the state of each convolution.
    pub fn writes(&self) -> Vec<Value> {
        self.outputs.iter().copied().chain(self.convolutions().map(|it| it.state.store)).collect()
    }

    /// What its ops read and none of them makes, each once.
    pub fn inputs(&self) -> Vec<Value> {
        let mut known = Vec::from_iter(self.ops.iter().filter_map(Self::takes));
        let made = known.len();
        for value in self.ops.iter().flat_map(|&op| Op::Basic(op).operands().reads) {
            known.extend((!known.contains(&value)).then_some(value));
        }
        known.split_off(made)
    }
}
