//! The screened head, this back end's [`Shortcut`]. `screen.cu` says how it works.

use ternion_gpu_common::packing::{self, COLUMN_MULTIPLE};
use ternion_plan::{
    ALIGNMENT, Affine, DType, FusedOp, Layout, Linear, Mask, Op, Penalize, RowClass, SampledHead, SamplingRow, Segment,
    Shortcut, Weight,
};

use super::sampling::{self, THREADS};
use super::{Selector, WARP, with_weights};
use crate::launch::{Arg, Launch, args};
use crate::source::{Source, kernel_file};
use crate::target::{MatrixUnits, Target};

/// The most tokens that a block of `screened_logits` takes.
const BLOCK_TOKENS: usize = 8192;
/// For each multiprocessor. Half of a smaller head is read sooner than the screen's other launches are over.
const LEAST_HEAD_BYTES: u64 = 1 << 20;
/// The bar comes from a thread's worth of cells, which few of so many best tokens share.
const MOST_KEPT: usize = THREADS / 4;
/// How far below the best logit min-p may keep others. Beyond that, it may keep thousands.
const WIDEST_MARGIN: f32 = 5.0;

/// The last ops of a program, and the copy of their head.
#[derive(Clone, Copy)]
pub struct Screen {
    pub head: SampledHead,
    /// Its id is the head's until the back end has made it.
    pub copy: Weight,
}

impl Screen {
    pub const KERNEL: &str = "screened_head";

    /// Finds one at the end of `ops`.
    pub fn find(ops: &[Op]) -> Option<Self> {
        let head = SampledHead::find(ops)?;
        let weight = head.segment.weight;
        let is_dense = matches!(weight.layout, Layout::Dense(_)) && weight.experts == 1 && head.x.dtype == DType::F32;
        let mut formats = Affine::GROUPS.into_iter().rev().map(|group| Affine::plain(8, group, DType::F16));
        let format = formats.find(|format| is_dense && weight.cols > 0 && format.fits(weight.cols))?;
        Some(Self { head, copy: Weight { layout: Layout::Affine(format), ..weight } })
    }

    /// Of the copy, and of its doubts.
    pub fn bytes(self) -> u64 {
        packing::bytes(self.copy) + (self.copy.rows * size_of::<f32>()) as u64
    }

    pub fn shortcut(self, target: Target) -> Shortcut {
        let is_large = packing::bytes(self.head.segment.weight) >= LEAST_HEAD_BYTES * target.multiprocessors as u64;
        let most_rows = if is_large { most_rows(target) } else { 0 };
        Shortcut { first_op: self.head.first_op, kernel: Self::KERNEL.into(), bytes: self.bytes(), most_rows, suits }
    }

    /// Fills the copy from the head, which lie at these addresses.
    pub fn making(self, [head, screen]: [u64; 2]) -> Launch {
        let args = args![head: Arg::Pointer(head), screen: Arg::Pointer(screen)];
        Launch::new(self.source(), "make_screen", THREADS, args, move |_| [self.copy.rows.div_ceil(THREADS / WARP), 1])
    }

    /// The product that gives the estimates.
    pub fn estimating(self) -> Op {
        let SampledHead { segment, x, penalize, .. } = self.head;
        let segments = vec![Segment { weight: self.copy, ..segment }];
        FusedOp::Linear(Linear { segments, ..Linear::bare(x, self.copy, penalize.logits) }).into()
    }

    /// Those of that product, and then what leaves masked logits that have yet to be penalized.
    pub fn launches(self, selector: Selector, estimates: Vec<Launch>) -> Vec<Launch> {
        let SampledHead { segment: Segment { weight, bias }, x, penalize, mask, settings, .. } = self.head;
        let (Penalize { logits, penalties, records, sampled }, Mask { choices, masks, .. }) = (penalize, mask);
        let rows = selector.capacity.rows(logits).min(most_rows(selector.target));
        let part = |width: usize| ((rows * width * size_of::<f32>()) as u64).next_multiple_of(ALIGNMENT);
        let [bars, all_cells, all_lowers] = [0, part(1), part(1) + part(THREADS)].map(Arg::Workspace);
        let multiplier = weight.multiplier();

        let steering = args![penalties, records, sampled, choices, masks, all_settings: settings];
        let rest = args![all_lowers, all_cells, bars, arrivals: Arg::Counters, multiplier];
        let args = [args![all_logits: logits, screen: Arg::Weight(self.copy), x], steering, rest].concat();
        let mut bounds = Launch::new(self.source(), "bound_logits", THREADS, args, move |sizes| [WARP, sizes.rows(x)]);
        bounds.workspace_bytes = part(1) + part(THREADS) + part(logits.width);

        let args =
            args![all_logits: logits, head: Arg::Weight(weight), bias, x, all_settings: settings, bars, multiplier];
        let multiprocessors = selector.target.multiprocessors;
        let exact = Launch::new(self.source(), "screened_logits", THREADS, args, move |sizes| {
            let [least, most] = [BLOCK_TOKENS, THREADS].map(|tokens| logits.width.div_ceil(tokens));
            [(multiprocessors / sizes.rows(x).max(1)).clamp(least, most), sizes.rows(x)]
        });
        estimates.into_iter().chain([bounds, exact]).collect()
    }

    /// Gives its `launches` the steps that are small enough. `ops` has the usual ones for each op of its program.
    pub fn replace(self, target: Target, launches: Vec<Launch>, ops: &mut [Vec<Launch>]) {
        let (x, most) = (self.head.x, most_rows(target));
        let [head, _, mask, _] = &mut ops[self.head.first_op..] else { unreachable!("they end the program") };
        for usual in [&mut *head, mask] {
            *usual = usual.drain(..).map(|it| it.only_for(x, most + 1..=usize::MAX)).collect();
        }
        head.extend(launches.into_iter().map(|it| it.only_for(x, 0..=most)));
    }

    /// That of its own kernels.
    pub fn source(self) -> Source {
        let Weight { rows, cols, layout, .. } = self.copy;
        let Layout::Affine(Affine { group, .. }) = layout else { unreachable!("a screen is affine") };
        let files = [
            kernel_file!("columns.cuh"),
            kernel_file!("octet.cuh"),
            kernel_file!("arrival.cuh"),
            kernel_file!("sampling.cuh"),
            kernel_file!("screen.cu"),
        ];
        with_weights(self.head.segment.weight, sampling::with_penalties(sampling::source(&files)))
            .define("COLS", cols)
            .define("COLUMN_MULTIPLE", COLUMN_MULTIPLE)
            .define("VOCABULARY", rows)
            .define("GROUP", group)
            .define("SCREEN_ROW_BYTES", format!("{}ull", packing::row_bytes(layout, cols)))
            .define("NO_MASK", format!("{}u", Mask::NONE))
            .define("BLOCK_TOKENS", BLOCK_TOKENS)
    }
}

/// Each row has bounds and logits of its own to work out, so with more there is little left to gain.
fn most_rows(target: Target) -> usize {
    if target.matrix_units() == Some(MatrixUnits::Warpgroups) { 32 } else { RowClass::FEW }
}

/// Whether few logits decide the token. Top-p needs the mass of all that top-k keeps.
fn suits(&SamplingRow { temperature, top_k, top_p, min_p, .. }: &SamplingRow, _vocabulary: usize) -> bool {
    match top_k as usize {
        _ if temperature == 0.0 => true,
        0 => top_p >= 1.0 && (min_p == 0.0 || -min_p.ln() * temperature <= WIDEST_MARGIN),
        kept => kept <= MOST_KEPT,
    }
}
