//! The scalar reference: what each op means, accumulated in f64. It shares no code with the fallbacks.

mod attention;
mod experts;
mod mask;
mod norms;
mod penalties;
mod recurrent;
mod reshaping;
mod sampling;
mod scoring;
mod weights;

use std::collections::HashMap;
use std::f64::consts::{FRAC_2_PI, SQRT_2};
use std::iter::repeat_n;
use std::thread;

use self::sampling::{add_gumbel, argmax, filter};
pub use self::weights::unpack;
use crate::{
    Activation, Adapter, BasicOp, Epilogue, Extras, FROM_SAMPLED, FusedOp, InputPrecision, Linear, Matrix, Norm, Op,
    Operator, Result, Value, Weight,
};

/// Values by id, and the matrices, as numbers.
pub struct Reference {
    values: HashMap<usize, Vec<f64>>,
    matrices: Vec<Vec<f64>>,
}

impl Reference {
    /// Unpacks `matrices`.
    pub fn new(matrices: &[Matrix]) -> Result<Self> {
        Ok(Self { values: HashMap::new(), matrices: matrices.iter().map(unpack).collect::<Result<_>>()? })
    }

    /// Sets an input.
    pub fn set(&mut self, value: Value, numbers: Vec<f64>) {
        self.values.insert(value.id, numbers);
    }

    /// An input, or what an op wrote.
    pub fn get(&self, value: Value) -> &[f64] {
        &self.values[&value.id]
    }

    /// Runs `op` on as many rows as its inputs have.
    pub fn run(&mut self, op: &Op) {
        match op {
            Op::Basic(op) => self.run_basic(op),
            Op::Fused(op) => self.run_fused(op),
        }
    }

    fn run_basic(&mut self, op: &BasicOp) {
        match *op {
            BasicOp::Embed { table, tokens, sampled, out } => self.set(out, self.embed(table, tokens, sampled)),
            BasicOp::Gather { x, indices, out } => {
                self.set(out, self.per_row(indices, |_, index| self.row(x, index[0] as usize).to_vec()));
            }
            BasicOp::Slice { x, heads, start, out } => self.set(out, self.slice(x, heads, start, out.width / heads)),
            BasicOp::Join { a, b, heads, out } => self.set(out, self.join(a, b, heads)),
            BasicOp::Iota { like, out } => {
                self.set(out, self.per_row(like, |_, _| (0..out.width).map(|column| column as f64).collect()));
            }
            BasicOp::ChangeBasis { x, change, out } => {
                self.set(out, self.per_row(x, |_, row| self.in_basis(row, change)))
            }
            BasicOp::Replace { x, flags, replacements, out } => self.set(out, self.replace(x, flags, replacements)),
            BasicOp::Pool { pooling, x, spans, skipped, out } => self.set(out, self.pool(pooling, x, spans, skipped)),
            BasicOp::Binary { operator, a, b, out } => self.set(out, self.binary(operator, a, b)),
            BasicOp::Activate { activation, x, out } => {
                self.set(out, self.get(x).iter().map(|&x| activate(activation, x)).collect());
            }
            BasicOp::Cast { x, out } => self.set(out, self.get(x).to_vec()),
            BasicOp::InverseRoot { x, eps, out } => {
                self.set(out, self.get(x).iter().map(|x| 1.0 / (x + f64::from(eps)).sqrt()).collect());
            }
            BasicOp::RowMean { x, out } => {
                self.set(out, self.get(x).chunks(x.width / out.width).map(norms::mean).collect());
            }
            BasicOp::Softmax { x, heads, out } => {
                let softmax = |head: &[f64]| Vec::from_iter(head.iter().map(|x| (x - log_sum_exp(head)).exp()));
                self.set(out, self.get(x).chunks(x.width / heads).flat_map(softmax).collect());
            }
            BasicOp::ColumnSum { x, out } => self.set(out, norms::column_sums(self.get(x), x.width)),
            BasicOp::RmsNorm { x, norm, out } => self.set(out, self.normed(x, Some(norm))),
            BasicOp::Quantize { x, codes, steps } => {
                self.set(codes, self.per_row(x, |_, row| quantize(row).0));
                self.set(steps, self.per_row(x, |_, row| vec![quantize(row).1]));
            }
            BasicOp::MatMul { x, weight, out } => self.set(out, self.per_row(x, |_, row| self.product(row, weight, 0))),
            BasicOp::IndexedMatMul { x, weight, chosen, out } => {
                self.set(out, self.indexed_products(x, weight, chosen))
            }
            BasicOp::AddExpertBias { x, biases, chosen, out } => self.set(out, self.with_biases(x, biases, chosen)),
            BasicOp::KeepGroups { x, groups, out } => {
                self.set(out, self.per_row(x, |_, row| experts::keep_groups(row, groups)));
            }
            BasicOp::Route(routing) => self.route(routing),
            BasicOp::WeightedSum { x, shares, parts, out } => self.set(out, self.weighted_sums(x, shares, parts)),
            BasicOp::PlainConvolution(it) => self.convolve(&it, |x| x),
            BasicOp::PlainScan(scan) => self.scan(&scan),
            BasicOp::PositionScales { positions, growth, period, is_smooth, out } => {
                let periods = |position: f64| match is_smooth {
                    true => ((position + 1.0) / period as f64).max(1.0),
                    false => (position / period as f64).floor() + 1.0,
                };
                let scale = |&position: &f64| 1.0 + f64::from(growth) * periods(position).ln();
                self.set(out, self.get(positions).iter().map(scale).collect());
            }
            BasicOp::Rotations { positions, frequencies, magnitude, out } => {
                self.set(out, self.rotations(positions, frequencies, magnitude));
            }
            BasicOp::Rope { x, rotations, head_dim, out } => {
                self.set(out, self.rope(x, self.get(x).to_vec(), rotations, head_dim));
            }
            BasicOp::Append { x, store, batch } => self.append(self.get(x).to_vec(), store, batch),
            BasicOp::Select(it) => self.set(it.selection.groups, self.select(it)),
            BasicOp::PlainAttention(attention) => {
                self.set(attention.out, self.attend(self.get(attention.q), &attention));
            }
            BasicOp::Penalize(it) => self.set(it.logits, self.penalized(it)),
            BasicOp::Mask(it) => self.set(it.logits, self.masked(it)),
            BasicOp::ArgMax { x, out } => self.set(out, self.per_row(x, |_, row| vec![argmax(row).into()])),
            BasicOp::Filter { logits, settings, out } => {
                self.set(out, self.per_row(logits, |r, row| filter(row, self.fields(settings, r))));
            }
            BasicOp::AddGumbel { x, settings, out } => {
                self.set(out, self.per_row(x, |r, row| add_gumbel(row, self.fields(settings, r))));
            }
            BasicOp::LogProb(it) => self.log_prob(it),
        }
    }

    fn run_fused(&mut self, op: &FusedOp) {
        match *op {
            FusedOp::Rowwise(ref run) => run.ops.iter().for_each(|op| self.run_basic(op)),
            FusedOp::Moe(moe) => self.set(moe.out, self.mixture(&moe)),
            FusedOp::Convolution { convolution, has_silu } => {
                self.convolve(&convolution, |x| if has_silu { activate(Activation::Silu, x) } else { x })
            }
            FusedOp::NormAdd { x, norm, residual, scale, out } => {
                let scale = scale.map_or(1.0, |scale| self.get(scale)[0]);
                self.set(
                    out,
                    added(self.get(residual), &self.normed(x, Some(norm))).iter().map(|sum| sum * scale).collect(),
                );
            }
            FusedOp::Scan(scan) => self.scan(&scan),
            FusedOp::Normalize { input, bias, out } => self.set(out, self.normalize(input, bias)),
            FusedOp::NormVjp(vjp) => self.norm_vjp(vjp),
            FusedOp::Linear(ref linear) => self.linear(linear),
            FusedOp::Gate { activation, gate, up, out } => {
                self.set(out, gated(activation, self.get(gate), self.get(up)))
            }
            FusedOp::AddRmsNorm { a, b, norm, sum, out } => {
                self.set(sum, added(self.get(a), self.get(b)));
                self.set(out, self.normed(sum, Some(norm)));
            }
            FusedOp::RopeAppend { q, incoming, cache, batch, out } => {
                let q = self.receive(q, incoming, cache, batch);
                self.set(out, q);
            }
            FusedOp::Attention { attention, incoming } => {
                let q = match incoming {
                    Some(incoming) => self.receive(attention.q, incoming, attention.cache, attention.batch),
                    None => self.get(attention.q).to_vec(),
                };
                self.set(attention.out, self.attend(&q, &attention));
            }
            FusedOp::LatentAppend(append) => self.append_latent(append),
            FusedOp::LatentAttention(attention) => self.set(attention.out, self.attend_to_latents(attention)),
            FusedOp::Sample { logits, settings, out } => {
                let sample = |row: &[f64], settings| argmax(&add_gumbel(&filter(row, settings), settings));
                self.set(out, self.per_row(logits, |r, row| vec![sample(row, self.fields(settings, r)).into()]));
            }
        }
    }

    fn row(&self, value: Value, row: usize) -> &[f64] {
        &self.get(value)[row * value.width..][..value.width]
    }

    fn index(&self, value: Value, at: usize) -> usize {
        self.get(value)[at] as usize
    }

    fn per_row(&self, value: Value, each: impl Fn(usize, &[f64]) -> Vec<f64>) -> Vec<f64> {
        self.get(value).chunks(value.width).enumerate().flat_map(|(index, row)| each(index, row)).collect()
    }

    /// The struct that a row of words holds.
    fn fields<T: bytemuck::Pod>(&self, words: Value, row: usize) -> T {
        bytemuck::pod_read_unaligned(&words.dtype.encode(self.row(words, row)))
    }

    fn embed(&self, table: Weight, tokens: Value, sampled: Value) -> Vec<f64> {
        self.per_row(tokens, |_, token| {
            let token = token[0] as usize;
            let token = token.checked_sub(FROM_SAMPLED as usize).map_or(token, |row| self.index(sampled, row));
            let row = self.matrices[table.id].chunks(table.cols).nth(token);
            row.map_or(vec![0.0; table.cols], |row| row.iter().map(|x| x * f64::from(table.scale)).collect())
        })
    }

    fn binary(&self, operator: Operator, a: Value, b: Value) -> Vec<f64> {
        self.per_row(a, |r, row| {
            let b = self.row(b, if b.rows == a.rows { r } else { 0 });
            let apply = |(a, b): (&f64, &f64)| match operator {
                Operator::Add => a + b,
                Operator::Sub => a - b,
                Operator::Mul => a * b,
                Operator::Min => *(if b < a { b } else { a }),
                Operator::Max => *(if b > a { b } else { a }),
            };
            row.iter().zip(b.iter().flat_map(|element| repeat_n(element, a.width / b.len()))).map(apply).collect()
        })
    }

    fn normed(&self, x: Value, norm: Option<Norm>) -> Vec<f64> {
        self.normalized(self.get(x), norm)
    }

    fn normalized(&self, x: &[f64], norm: Option<Norm>) -> Vec<f64> {
        let Some(norm) = norm else { return x.to_vec() };
        let normed = |head: &[f64]| -> Vec<f64> {
            let root = (dot(head, head) / head.len() as f64 + f64::from(norm.eps)).sqrt();
            head.iter().zip(self.get(norm.weight)).map(|(x, weight)| x / root * weight).collect()
        };
        x.chunks(norm.weight.width).flat_map(normed).collect()
    }

    fn product(&self, x: &[f64], weight: Weight, expert: usize) -> Vec<f64> {
        let size = weight.rows * weight.cols;
        let matrix = &self.matrices[weight.id][expert * size..][..size];
        map_rows(matrix, weight.cols, |row| [dot(x, row) * f64::from(weight.scale)])
    }

    fn adapter(&self, input: &[f64], Adapter { down, scales, up, .. }: Adapter) -> Vec<f64> {
        let inner = input.chunks(down.cols).flat_map(|row| self.product(row, down, 0));
        let scales = scales.map_or(&[1.0][..], |scales| self.get(scales));
        let scaled = Vec::from_iter(inner.zip(scales.iter().cycle()).map(|(inner, scale)| inner * scale));
        scaled.chunks(up.cols).flat_map(|row| self.product(row, up, 0)).collect()
    }

    fn linear(&mut self, linear: &Linear) {
        let Extras { gating, change, adapters } = &linear.extras;
        let mut input = self.normed(linear.x, gating.and_then(|it| it.norm));
        if let Some(gating) = gating {
            input = gated(gating.activation, self.get(gating.gate), &input);
        }
        input = self.normalized(&input, linear.norm);
        let terms = Vec::from_iter(adapters.iter().map(|&it| (it.segment, self.adapter(&input, it))));
        if let Some(change) = *change {
            input = input.chunks(linear.x.width).flat_map(|row| self.in_basis(row, change)).collect();
        }
        match linear.precision {
            InputPrecision::Float => {}
            InputPrecision::Int8 => input.chunks_mut(linear.x.width).for_each(|row| {
                let (codes, step) = quantize(row);
                row.iter_mut().zip(codes).for_each(|(x, code)| *x = code * step);
            }),
        }
        let mut products: Vec<Vec<f64>> = Vec::new();
        for segment in &linear.segments {
            let bias = segment.bias.map_or(vec![0.0; segment.weight.rows], |bias| self.get(bias).to_vec());
            let rows = input.chunks(linear.x.width);
            products.push(rows.flat_map(|row| added(&self.product(row, segment.weight, 0), &bias)).collect());
        }
        terms.into_iter().for_each(|(segment, term)| products[segment] = added(&products[segment], &term));
        match linear.epilogue {
            Epilogue::Store(ref outs) => outs.iter().zip(products).for_each(|(&out, product)| self.set(out, product)),
            Epilogue::Gate { activation, out } => self.set(out, gated(activation, &products[0], &products[1])),
            Epilogue::Activate { activation, out } => self.set(out, activated(activation, &products[0])),
            Epilogue::Residual { residual, out } => self.set(out, added(self.get(residual), &products[0])),
        }
    }
}

/// What `each` gives for every row in turn. A matrix of a real model's size is shared among the cores.
fn map_rows<T: Sync, R: IntoIterator<Item = f64>>(
    matrix: &[T],
    width: usize,
    each: impl Fn(&[T]) -> R + Sync,
) -> Vec<f64> {
    const LEAST_SHARE: usize = 1 << 18;
    let of_share = |share: &[T]| share.chunks(width).flat_map(&each).collect::<Vec<_>>();
    if matrix.len() < 4 * LEAST_SHARE {
        return of_share(matrix);
    }
    let share = (matrix.len() / thread::available_parallelism().map_or(1, usize::from)).max(LEAST_SHARE);
    thread::scope(|scope| {
        let shares = matrix.chunks(share.next_multiple_of(width));
        let workers: Vec<_> = shares.map(|share| scope.spawn(move || of_share(share))).collect();
        workers.into_iter().flat_map(|worker| worker.join().expect("the reference does not panic")).collect()
    })
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn added(a: &[f64], b: &[f64]) -> Vec<f64> {
    a.iter().zip(b).map(|(a, b)| a + b).collect()
}

fn largest(x: &[f64]) -> f64 {
    x.iter().copied().fold(f64::NEG_INFINITY, f64::max)
}

fn log_sum_exp(x: &[f64]) -> f64 {
    let top = largest(x);
    top + x.iter().map(|x| (x - top).exp()).sum::<f64>().ln()
}

fn activate(activation: Activation, x: f64) -> f64 {
    match activation {
        Activation::Silu => x / (1.0 + (-x).exp()),
        Activation::Relu2 => x.clamp(0.0, f64::INFINITY).powi(2),
        Activation::Sigmoid => 1.0 / (1.0 + (-x).exp()),
        Activation::Gelu => x * libm::erfc(-x / SQRT_2) / 2.0,
        Activation::GeluTanh => x * (1.0 + (FRAC_2_PI.sqrt() * (x + 0.044_715 * x.powi(3))).tanh()) / 2.0,
        Activation::Tanh => x.tanh(),
        Activation::ClampedSwish { limit, slope, .. } => {
            let x = x.clamp(f64::NEG_INFINITY, limit.into());
            x * activate(Activation::Sigmoid, f64::from(slope) * x)
        }
        Activation::Clamped { limit, offset } => x.clamp((-limit).into(), limit.into()) + f64::from(offset),
        Activation::CappedSwish { limit, .. } => {
            activate(Activation::Capped { limit }, x) * activate(Activation::Sigmoid, x)
        }
        Activation::Capped { limit } => f64::from(limit) * (x / f64::from(limit)).tanh(),
    }
}

fn activated(activation: Activation, x: &[f64]) -> Vec<f64> {
    x.iter().map(|&x| activate(activation, x)).collect()
}

fn gated(activation: Activation, gate: &[f64], up: &[f64]) -> Vec<f64> {
    let up = activation.of_up().map_or(up.to_vec(), |of_up| activated(of_up, up));
    gate.iter().zip(up).map(|(&gate, up)| activate(activation, gate) * up).collect()
}

fn quantize(x: &[f64]) -> (Vec<f64>, f64) {
    let scale = 127.0 / x.iter().fold(1e-5f32, |top, &x| top.max(x.abs() as f32));
    let step = if x.iter().any(|x| x.is_nan()) { f64::NAN } else { 1.0 / f64::from(scale) };
    (x.iter().map(|&x| (x as f32 * scale).round_ties_even().into()).collect(), step)
}
