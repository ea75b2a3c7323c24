//! Layer and RMS normalization, and their vector-Jacobian products.

use ternion_plan::{FusedOp, NormInput, NormKind, NormVjp, Rows, Value};

use super::{Call, Ops, Tensor};
use crate::{Error, Result};

/// The gradients of a norm's inputs. Each has the shape and the type of the input that it belongs to.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct NormGradients {
    /// That of `x`.
    pub x: Tensor,
    /// That of the weight, if there was one.
    pub weight: Option<Tensor>,
    /// That of the bias, if there was one: the incoming gradient, summed over all axes but the last.
    pub bias: Option<Tensor>,
}

/// The arguments of a norm.
#[derive(Clone, Copy)]
struct Norm<'a> {
    kind: NormKind,
    x: &'a Tensor,
    weight: Option<&'a Tensor>,
    bias: Option<&'a Tensor>,
    eps: f32,
}

impl<'a> Norm<'a> {
    fn declare(self, call: &mut Call<'a>) -> Result<NormInput> {
        let Self { kind, x, weight, bias, eps } = self;
        if x.width() == 0 {
            return Err(Error::invalid(format!("x has shape {:?}, so its rows have nothing to normalize", x.shape)));
        }
        if x.width() > Value::MAX_WIDTH {
            return Err(Error::invalid(format!("x has shape {:?}, and a row may have up to 2^30 elements", x.shape)));
        }
        if !(eps >= 0.0 && eps.is_finite()) {
            return Err(Error::invalid(format!("eps is {eps}, and must be finite and not negative")));
        }
        for (name, parameter) in [("weight", weight), ("bias", bias)] {
            if let Some(Tensor { shape, .. }) = parameter.filter(|parameter| parameter.shape != [x.width()]) {
                let width = x.width();
                return Err(Error::invalid(format!("the {name} has shape {shape:?}, and x needs [{width}]")));
            }
        }
        let x = call.input(Rows::Tokens, x);
        let weight = weight.map(|weight| call.input(Rows::One, weight));
        Ok(NormInput { kind, x, weight, eps })
    }
}

impl Ops {
    /// `(x - mean(x)) / sqrt(variance(x) + eps) * weight + bias` along the last axis, in the type of `x`. The weight
    /// and the bias are vectors of any type. The arithmetic is done in `F32`.
    pub fn layer_norm(
        &mut self,
        x: &Tensor,
        weight: Option<&Tensor>,
        bias: Option<&Tensor>,
        eps: f32,
    ) -> Result<Tensor> {
        self.normalize(Norm { kind: NormKind::Layer, x, weight, bias, eps })
    }

    /// `x / sqrt(mean(x²) + eps) * weight` along the last axis, in the type of `x`.
    pub fn rms_norm(&mut self, x: &Tensor, weight: Option<&Tensor>, eps: f32) -> Result<Tensor> {
        self.normalize(Norm { kind: NormKind::Rms, x, weight, bias: None, eps })
    }

    /// The gradients of the inputs of [`Self::layer_norm`], given `grad`, that of its output, in any type.
    ///
    /// ```
    /// # use ternion::ops::{Ops, Tensor};
    /// let mut ops = Ops::new(ternion::BackendKind::Cpu)?;
    /// let x = Tensor::new(&[1.0, 3.0, 0.0, 8.0], &[2, 2])?;
    /// let bias = Tensor::new(&[0.5, 0.5], &[2])?;
    /// let grad = Tensor::new(&[1.0, 2.0, 10.0, 20.0], &[2, 2])?;
    /// let gradients = ops.layer_norm_vjp(&x, None, Some(&bias), 1e-5, &grad)?;
    /// assert_eq!(gradients.bias.unwrap().to_vec(), [11.0, 22.0]);
    /// # Ok::<(), ternion::Error>(())
    /// ```
    pub fn layer_norm_vjp(
        &mut self,
        x: &Tensor,
        weight: Option<&Tensor>,
        bias: Option<&Tensor>,
        eps: f32,
        grad: &Tensor,
    ) -> Result<NormGradients> {
        self.norm_vjp(Norm { kind: NormKind::Layer, x, weight, bias, eps }, grad)
    }

    /// The gradients of the inputs of [`Self::rms_norm`], given `grad`, that of its output, in any type.
    pub fn rms_norm_vjp(
        &mut self,
        x: &Tensor,
        weight: Option<&Tensor>,
        eps: f32,
        grad: &Tensor,
    ) -> Result<NormGradients> {
        self.norm_vjp(Norm { kind: NormKind::Rms, x, weight, bias: None, eps }, grad)
    }

    fn normalize(&mut self, norm: Norm<'_>) -> Result<Tensor> {
        let mut call = Call::default();
        let input = norm.declare(&mut call)?;
        let bias = norm.bias.map(|bias| call.input(Rows::One, bias));
        let out = call.like(Rows::Tokens, norm.x);
        Ok(norm.x.with_bytes(self.run(call, &FusedOp::Normalize { input, bias, out }.into(), norm.x)?.remove(0)))
    }

    fn norm_vjp(&mut self, norm: Norm<'_>, grad: &Tensor) -> Result<NormGradients> {
        let Norm { x, weight, bias, .. } = norm;
        if grad.shape != x.shape {
            return Err(Error::invalid(format!("grad has shape {:?}, and x has {:?}", grad.shape, x.shape)));
        }
        let mut call = Call::default();
        let input = norm.declare(&mut call)?;
        let incoming = call.input(Rows::Tokens, grad);
        // The device's copy of `grad` is not needed afterwards, so the gradient of `x` takes its place if it can.
        let dx = if grad.dtype == x.dtype { incoming } else { call.like(Rows::Tokens, x) };
        let [dweight, dbias] = [weight, bias].map(|parameter| Some(call.like(Rows::One, parameter?)));
        let mut outputs =
            self.run(call, &FusedOp::NormVjp(NormVjp { input, grad: incoming, dx, dweight, dbias }).into(), x)?;
        let mut next = |input: &Tensor| input.with_bytes(outputs.remove(0));
        Ok(NormGradients { x: next(x), weight: weight.map(&mut next), bias: bias.map(&mut next) })
    }
}
