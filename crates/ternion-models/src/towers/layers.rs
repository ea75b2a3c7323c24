//! The parts that towers share.

use std::sync::Arc;

use ternion_formats::rows::select_rows;
use ternion_plan::{DType, Error, Layout, Matrix, Projection};

use super::prelude::*;

/// The side of an image, in pixels.
pub type Side = Size<{ 1 << 14 }>;
/// That of a patch.
pub type Patch = Size<128>;
/// That of a cell, in patches.
pub type Merge = Size<16>;

/// The width of each of the `heads` that `json` counts under `key`, which must be a multiple of `multiple`.
pub fn head_dim(json: &Object, key: &str, [width, heads]: [usize; 2], multiple: usize) -> Result<usize> {
    if !width.is_multiple_of(heads * multiple) || width / heads > HeadDim::MAX {
        return Err(json.error(key, format_args!("is {heads}, which does not suit a width of {width}")));
    }
    Ok(width / heads)
}

/// The base of a RoPE on two axes, under its present key or its older one.
pub fn theta(json: &Object, default: f64) -> Result<f64> {
    let nested = json.object("rope_parameters")?.map(|it| it.field::<Theta>("rope_theta")).transpose()?.flatten();
    Ok(nested.or(json.field("rope_theta")?).map_or(default, |it| it.0))
}

/// Every patch sees all of its view.
pub fn two_way(net: &mut Net<'_>, head_dim: usize, rotations: Option<Value>) -> AttentionSpec {
    AttentionSpec {
        horizons: Some(net.plan.horizons()),
        rotations,
        ..AttentionSpec::new(head_dim, (head_dim as f32).powf(-0.5))
    }
}

/// The first half of a head's pairs turn with one of `axes`, and the second with the other. Frequencies fall in equal
/// steps from one to `1 / theta`, and each half starts so many `offsets` of a step in.
pub fn rotations(net: &mut Net<'_>, head_dim: usize, theta: f64, axes: [usize; 2], offsets: [f64; 2]) -> Value {
    let each = head_dim / 4;
    let pair = |index: usize| {
        (axes[index / each], theta.powf(-((index % each) as f64 + offsets[index / each]) / each as f64) as f32)
    };
    net.plan.rotations_on_axes(2, &Vec::from_iter((0..2 * each).map(pair)), 1.0)
}

/// For a tower with rotations. `token` is the patch's row in any table of positions.
pub fn add_place(input: &mut TowerInput, token: usize, place: [usize; 2]) {
    input.tokens.push(token as u32);
    input.coordinates.extend(place.map(|it| it as u32));
}

/// The numbers of a tensor that has one of these `shapes`, and which of them.
pub fn numbers(weights: &Folder, name: &str, shapes: &[&[usize]]) -> Recorded<(Vec<f64>, usize)> {
    let (matrix, shape) = weights.tensor(name, shapes)?;
    let Layout::Dense(dtype) = matrix.layout else { return Err(Error::Weights(format!("`{name}` must be floats"))) };
    Ok((dtype.decode(&matrix.read()?), shape))
}

/// A convolution whose stride is its kernel's side, as a projection of patches.
pub struct PatchKernel<'a> {
    pub module: &'a str,
    pub outputs: usize,
    pub side: usize,
    /// Set if it spans the frames of a video, which an image repeats.
    pub frames: Option<usize>,
    pub biased: bool,
}

impl PatchKernel<'_> {
    pub fn apply(&self, net: &mut Net<'_>, weights: &Folder, patches: Value) -> Recorded {
        let Self { module, outputs, side, frames, biased } = *self;
        // PyTorch has the colours before the other axes, and MLX after them.
        let others = Vec::from_iter(frames.into_iter().chain([side, side]));
        let shapes = [[&[outputs, 3], &others[..]].concat(), [&[outputs], &others[..], &[3]].concat()];
        let (stored, shape) = numbers(weights, &format!("{module}.weight"), &[&shapes[0], &shapes[1]])?;
        let (pixels, frames) = (side * side, frames.unwrap_or(1));
        let weight = |index: usize| {
            let (row, pixel, colour) = (index / (3 * pixels), index / 3 % pixels, index % 3);
            let at = |frame: usize| match shape {
                0 => ((row * 3 + colour) * frames + frame) * pixels + pixel,
                _ => ((row * frames + frame) * pixels + pixel) * 3 + colour,
            };
            (0..frames).map(|frame| stored[at(frame)]).sum()
        };
        let bytes = DType::F32.encode(&Vec::from_iter((0..outputs * 3 * pixels).map(weight)));
        let matrix = Matrix::new(outputs, 3 * pixels, Layout::Dense(DType::F32), Arc::new(bytes));
        let bias = biased.then(|| net.numbers(&format!("{module}.bias"), outputs)).transpose()?;
        let [x] = net.project(patches, [Projection::new(matrix, bias)]);
        Ok(x)
    }
}

/// The attention of `block`, whose last projection is named `output`. All four are as wide as `x`.
pub fn attention(
    net: &mut Net<'_>,
    [block, output]: [&str; 2],
    x: Value,
    spec: AttentionSpec,
    biased: bool,
) -> Recorded {
    let load = |module| net.load(&format!("{block}.{module}"), x, x.width, biased);
    let qkv = net.project(x, [load("q_proj")?, load("k_proj")?, load("v_proj")?]);
    let (h, _) = net.plan.attention(qkv, spec);
    net.linear(&format!("{block}.{output}"), h, x.width, biased)
}

/// Two projections, each with its name and its outputs, and an activation between them.
pub fn perceptron(
    net: &mut Net<'_>,
    [up, down]: [(&str, usize); 2],
    x: Value,
    activation: Activation,
    biased: bool,
) -> Recorded {
    let h = net.linear(up.0, x, up.1, biased)?;
    let h = net.plan.activate(activation, h);
    net.linear(down.0, h, down.1, biased)
}

/// The mean of each cell's `patches` rows of `x`, times `factor`.
pub fn pooled(net: &mut Net<'_>, x: Value, patches: usize, factor: f32) -> Value {
    let cells = net.plan.cells(x, patches);
    let mut sum = net.plan.slice(cells, 1, 0..x.width);
    for patch in 1..patches {
        let part = net.plan.slice(cells, 1, patch * x.width..(patch + 1) * x.width);
        sum = net.plan.add(sum, part);
    }
    net.plan.scale(sum, factor / patches as f32)
}

/// A projection to heads of this width, with the second and the third quarter of each changing places.
pub fn with_quarters_swapped(whole: &Projection, head_dim: usize) -> Projection {
    let quarter = head_dim / 4;
    let of_head =
        |head: usize| [0, 2, 1, 3].map(|it| head * head_dim + it * quarter).map(|start| start..start + quarter);
    select_rows(whole, &Vec::from_iter((0..whole.matrix.rows / head_dim).flat_map(of_head)))
}
