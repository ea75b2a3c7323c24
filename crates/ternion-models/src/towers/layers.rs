//! The parts that towers share.

use ternion_formats::lazy;
use ternion_formats::rows::{select_rows, with_heads_padded};
use ternion_plan::{DType, Error, Layout, Matrix, Norm, Projection};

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

/// Matrix instructions take heads whose widths are multiples of this. Others, such as SigLIP's 72, get zeros after them.
const HEAD_MULTIPLE: usize = 16;

/// Attention in which every patch sees all of its view.
#[derive(Clone, Copy)]
pub struct Attention {
    head_dim: usize,
    /// For the padded heads.
    pub spec: AttentionSpec,
}

impl Attention {
    pub fn new(net: &mut Net<'_>, head_dim: usize, rotations: Option<Value>) -> Self {
        let spec = AttentionSpec::new(head_dim.next_multiple_of(HEAD_MULTIPLE), (head_dim as f32).powf(-0.5));
        Self { head_dim, spec: AttentionSpec { horizons: Some(net.plan.horizons()), rotations, ..spec } }
    }

    /// A projection to queries, keys or values, as [`Self::attend`] wants it.
    pub fn padded(&self, projection: Projection) -> Projection {
        match self.spec.head_dim {
            padded if padded == self.head_dim => projection,
            padded => with_heads_padded(&projection, self.head_dim, padded),
        }
    }

    /// The RMS norm of a head with these `factors`. The zeros must not count towards its mean, and must stay zeros.
    pub fn norm(&self, net: &mut Net<'_>, mut factors: Vec<f32>, eps: f32) -> Norm {
        let share = self.head_dim as f32 / self.spec.head_dim as f32;
        factors.iter_mut().for_each(|factor| *factor *= share.sqrt());
        factors.resize(self.spec.head_dim, 0.0);
        net.plan.norm(factors, eps * share)
    }

    /// Its result has no padding.
    pub fn attend(&self, net: &mut Net<'_>, qkv: [Value; 3]) -> Value {
        let (h, _) = net.plan.attention(qkv, self.spec);
        match self.spec.head_dim {
            padded if padded == self.head_dim => h,
            padded => net.plan.slice(h, h.width / padded, 0..self.head_dim),
        }
    }

    /// That of `block`, whose last projection is named `output`. All four are as wide as `x`.
    pub fn forward(&self, net: &mut Net<'_>, [block, output]: [&str; 2], x: Value, biased: bool) -> Recorded {
        let load = |module| net.load(&format!("{block}.{module}"), x, x.width, biased).map(|it| self.padded(it));
        let qkv = net.project(x, [load("q_proj")?, load("k_proj")?, load("v_proj")?]);
        let h = self.attend(net, qkv);
        net.linear(&format!("{block}.{output}"), h, x.width, biased)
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

/// The numbers of the tensor `name`.
pub fn floats(matrix: &Matrix, name: &str) -> Recorded<Vec<f64>> {
    let Layout::Dense(dtype) = matrix.layout else { return Err(Error::Weights(format!("`{name}` must be floats"))) };
    Ok(dtype.decode(&matrix.read()?))
}

/// A convolution whose stride is its kernel's side, as a projection of patches.
pub struct PatchKernel<'a> {
    pub module: &'a str,
    pub outputs: usize,
    pub side: usize,
    /// It may span several frames of a video, which an image repeats.
    pub frames: usize,
    pub biased: bool,
}

impl PatchKernel<'_> {
    /// Its matrix is made only as it is read, since most runs never see an image.
    pub fn apply(&self, net: &mut Net<'_>, weights: &dyn Weights, patches: Value) -> Recorded {
        let Self { module, outputs, side, frames, biased } = *self;
        let name = format!("{module}.weight");
        // The first two have the colours before the pixels, and the others after them.
        let shapes: [&[usize]; 5] = [
            &[outputs, 3, side, side],
            &[outputs, 3, frames, side, side],
            &[outputs, side, side, 3],
            &[outputs, frames, side, side, 3],
            &[outputs, 3 * side * side],
        ];
        let (first, shape) = weights.tensor(&name, &shapes)?;
        let within = if matches!(shape, 1 | 3) { frames } else { 1 };
        // GGUF has a tensor for each frame.
        let later =
            (1..frames / within).map(|frame| Ok(weights.tensor(&format!("{name}.{frame}"), &[shapes[shape]])?.0));
        let parts: Vec<Matrix> = [Ok(first)].into_iter().chain(later).collect::<Recorded<_>>()?;

        let pixels = side * side;
        let place = move |row: usize, column: usize, frame: usize| match shape {
            0 | 1 => ((row * 3 + column % 3) * within + frame) * pixels + column / 3,
            _ => (row * within + frame) * 3 * pixels + column,
        };
        let read = move || parts.iter().map(|part| floats(part, &name)).collect::<Recorded<Vec<_>>>();
        let make = move |parts: &Vec<Vec<f64>>, first_row: usize, out: &mut [u8]| {
            for (index, bytes) in out.as_chunks_mut().0.iter_mut().enumerate() {
                let at = |frame| place(first_row + index / (3 * pixels), index % (3 * pixels), frame);
                let sum: f64 = parts.iter().flat_map(|part| (0..within).map(|frame| part[at(frame)])).sum();
                *bytes = (sum as f32).to_le_bytes();
            }
        };
        let data = lazy::by_scattered_rows([outputs, 3 * pixels * size_of::<f32>()], read, make);
        let bias = biased.then(|| net.numbers(&format!("{module}.bias"), outputs)).transpose()?;
        let [x] = net.project(
            patches,
            [Projection::new(Matrix::new(outputs, 3 * pixels, Layout::Dense(DType::F32), data), bias)],
        );
        Ok(x)
    }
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
