//! The norms and their gradients, in `F32` basic ops.

use super::Writer;
use crate::Operator::{Add, Mul, Sub};
use crate::{BasicOp, DType, NormInput, NormKind, NormVjp, Operator, Value};

impl Writer<'_> {
    pub(super) fn normalize(&mut self, input: NormInput, bias: Option<Value>, out: Value) {
        let (normalized, _) = self.normalized(input);
        let weighted = self.apply_vector(Mul, normalized, input.weight);
        let x = self.apply_vector(Add, weighted, bias);
        self.ops.push(BasicOp::Cast { x, out });
    }

    /// Only the last op writes `dx`, so `grad` may be the same value.
    pub(super) fn norm_vjp(&mut self, NormVjp { input, grad, dx, dweight, dbias }: NormVjp) {
        let ((normalized, inverse_root), grad) = (self.normalized(input), self.widened(grad));
        self.ops.extend(dbias.map(|out| BasicOp::ColumnSum { x: grad, out }));
        if let Some(out) = dweight {
            let x = self.binary(Mul, grad, normalized);
            self.ops.push(BasicOp::ColumnSum { x, out });
        }
        // A normalized row cannot grow, nor can a centred one shift, so those parts of its gradient are taken off.
        let weighted = self.apply_vector(Mul, grad, input.weight);
        let aligned = self.binary(Mul, weighted, normalized);
        let growth = self.row_mean(aligned);
        let along = self.binary(Mul, normalized, growth);
        let level = self.centred(input.kind, weighted);
        let across = self.binary(Sub, level, along);
        let x = self.binary(Mul, across, inverse_root);
        self.ops.push(BasicOp::Cast { x, out: dx });
    }

    /// The normalized rows, and what each was multiplied by.
    fn normalized(&mut self, NormInput { kind, x, eps, .. }: NormInput) -> (Value, Value) {
        let x = self.widened(x);
        let centred = self.centred(kind, x);
        let squares = self.binary(Mul, centred, centred);
        let variance = self.row_mean(squares);
        let inverse_root = self.record(variance, 1, |out| BasicOp::InverseRoot { x: variance, eps, out });
        (self.binary(Mul, centred, inverse_root), inverse_root)
    }

    fn centred(&mut self, kind: NormKind, x: Value) -> Value {
        match kind {
            NormKind::Layer => {
                let mean = self.row_mean(x);
                self.binary(Sub, x, mean)
            }
            NormKind::Rms => x,
        }
    }

    fn apply_vector(&mut self, operator: Operator, x: Value, vector: Option<Value>) -> Value {
        let Some(vector) = vector else { return x };
        let vector = self.widened(vector);
        self.binary(operator, x, vector)
    }

    fn widened(&mut self, x: Value) -> Value {
        if x.dtype == DType::F32 { x } else { self.record(x, x.width, |out| BasicOp::Cast { x, out }) }
    }

    fn row_mean(&mut self, x: Value) -> Value {
        self.record(x, 1, |out| BasicOp::RowMean { x, out })
    }
}
