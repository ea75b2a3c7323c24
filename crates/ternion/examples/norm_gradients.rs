//! Fits a layer norm's weight and bias by gradient descent: `cargo run --release --example norm_gradients -- cpu`

use ternion::DeviceChoice;
use ternion::ops::{Ops, Tensor};

const ROWS: usize = 64;
const WIDTH: usize = 4;
const EPS: f32 = 1e-5;

fn main() -> Result<(), ternion::Error> {
    let device: DeviceChoice = std::env::args().nth(1).as_deref().unwrap_or("auto").parse()?;
    let mut ops = Ops::new(device)?;
    let vector = |numbers: &[f32]| Tensor::new(numbers, &[WIDTH]);
    let x = Tensor::new(&(0..ROWS * WIDTH).map(|at| (at as f32).sin()).collect::<Vec<_>>(), &[ROWS, WIDTH])?;
    let wanted =
        ops.layer_norm(&x, Some(&vector(&[0.5, 1.0, 1.5, 2.0])?), Some(&vector(&[1.0, 0.0, -1.0, 3.0])?), EPS)?;

    let (mut weight, mut bias) = (vector(&[1.0; WIDTH])?, vector(&[0.0; WIDTH])?);
    for _ in 0..40 {
        // Half the squared error has the error as its gradient.
        let error = minus(&ops.layer_norm(&x, Some(&weight), Some(&bias), EPS)?, &wanted, 1.0)?;
        let gradients = ops.layer_norm_vjp(&x, Some(&weight), Some(&bias), EPS, &error)?;
        let rate = 0.5 / ROWS as f32;
        weight = minus(&weight, &gradients.weight.expect("there is a weight"), rate)?;
        bias = minus(&bias, &gradients.bias.expect("there is a bias"), rate)?;
    }
    println!("on {}: weight {:.3?}, bias {:.3?}", ops.device(), weight.to_vec(), bias.to_vec());
    Ok(())
}

/// `a - factor * b`.
fn minus(a: &Tensor, b: &Tensor, factor: f32) -> Result<Tensor, ternion::Error> {
    let numbers: Vec<f32> = a.to_vec().iter().zip(b.to_vec()).map(|(a, b)| a - factor * b).collect();
    Tensor::new(&numbers, a.shape())
}
