//! The ops that reduce rows or columns.

use ternion_plan::{Norm, NormInput, NormKind, NormVjp, Value};

use super::Selector;
use crate::features::THREADS;
use crate::launch::{Launch, Room};

/// For each row, what its gradient needs: see `norm.wgsl`.
const MOMENTS: Room = Room { name: "moments", bytes: 0, row_bytes: 16 };
/// About how many threads share a sum down the columns.
const COLUMN_THREADS: usize = 1 << 17;
const MOST_BANDS: usize = 1024;
/// In the team that adds up a column's bands.
const TOTAL_LANES: usize = 8;

impl Launch {
    /// A team for each of a row's `parts`, which are `width` wide.
    pub(super) fn per_part(self, parts: usize, width: usize) -> Self {
        let lanes = width.div_ceil(4).next_power_of_two().min(THREADS);
        self.word("parts", parts).word("lanes", lanes).groups(move |step| (step.rows * parts).div_ceil(THREADS / lanes))
    }
}

impl Selector {
    fn rowwise(self, op: &'static str, input: NormInput, added: Option<Value>) -> Launch {
        self.in_parts(op, input, added, input.weight.unwrap_or(input.x).width)
    }

    fn in_parts(self, op: &'static str, input: NormInput, added: Option<Value>, width: usize) -> Launch {
        let NormInput { kind, x, weight, eps } = input;
        self.launch("norm", x)
            .named(op)
            .set("op", op)
            .set("centred", kind == NormKind::Layer)
            .value("x", x)
            .value("added", added)
            .value("weight", weight)
            .float("eps", eps)
            .word("width", width)
            .per_part(x.width / width, width)
    }

    pub(super) fn row_mean(self, x: Value, out: Value) -> Launch {
        let input = NormInput { kind: NormKind::Layer, x, weight: None, eps: 0.0 };
        self.in_parts("mean", input, None, x.width / out.width).value("out", out)
    }

    pub(super) fn norm_add(self, x: Value, norm: Norm, residual: Value, scale: Option<Value>, out: Value) -> Launch {
        let input = NormInput { kind: NormKind::Rms, x, weight: Some(norm.weight), eps: norm.eps };
        self.rowwise("rms_norm_add", input, None).value("residual", residual).value("scale", scale).value("out", out)
    }

    /// `added` is the other term, and where the sum goes.
    pub(super) fn rms_norm(self, x: Value, added: Option<(Value, Value)>, norm: Norm, out: Value) -> Launch {
        let (input, (added, sum)) =
            (NormInput { kind: NormKind::Rms, x, weight: Some(norm.weight), eps: norm.eps }, added.unzip());
        self.rowwise("norm", input, added).value("bias", None).value("sum", sum).value("out", out)
    }

    pub(super) fn normalize(self, input: NormInput, bias: Option<Value>, out: Value) -> Launch {
        self.rowwise("norm", input, None).value("bias", bias).value("sum", None).value("out", out)
    }

    pub(super) fn quantize(self, x: Value, codes: Value, steps: Value) -> Launch {
        self.launch("quantize", x).value("x", x).value("codes", codes).value("steps", steps).word("width", x.width)
    }

    pub(super) fn column_sum(self, x: Value, out: Value) -> Vec<Launch> {
        let [parts, totals] = self.down_columns(x, [Some(out), None]);
        vec![parts.value("x", None), totals]
    }

    pub(super) fn norm_vjp(self, NormVjp { input, grad, dx, dweight, dbias }: NormVjp) -> Vec<Launch> {
        let moments = self.rowwise("moments", input, None).value("grad", grad).room(MOMENTS, "vec4f");
        let [parts, totals] = self.down_columns(grad, [dbias, dweight]);
        let parts = parts.value("x", input.x).value("weight", input.weight).value("dx", dx).room(MOMENTS, "vec4f");
        [moments, parts].into_iter().chain(dweight.or(dbias).map(|_| totals)).collect()
    }

    /// Both launches run even with no rows, since the sums are then zero.
    fn down_columns(self, grad: Value, sums: [Option<Value>; 2]) -> [Launch; 2] {
        let (width, part_bytes) = (grad.width, size_of::<[f32; 2]>());
        let bands =
            (COLUMN_THREADS.min(self.features.binding_bytes as usize / part_bytes) / width).clamp(1, MOST_BANDS);
        let room = Room { name: "parts", bytes: bands * width * part_bytes, row_bytes: 0 };
        let launch = |file| self.launch(file, grad).room(room, "vec2f").word("width", width).word("bands", bands);
        [
            launch("column_parts")
                .value("grad", grad)
                .per_step("is_first", |step| step.is_first.into())
                .groups(move |_| (bands * width).div_ceil(THREADS)),
            launch("column_totals")
                .set("LANES", TOTAL_LANES)
                .value("first_sum", sums[0])
                .value("second_sum", sums[1])
                .groups(move |_| width.div_ceil(THREADS / TOTAL_LANES)),
        ]
    }
}
