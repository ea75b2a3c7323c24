//! Writes a run of small ops as the statements of `rowwise.cu`.

use std::collections::HashMap;

use ternion_plan::{BasicOp, Op, Operator, RowClass, Rows, Rowwise, Sizes, Value};

use super::{Selector, WARP, activation_name};
use crate::launch::{Arg, GRID_AXIS_LIMIT, Launch, args, fields_of};
use crate::source::{Source, kernel_file};

/// As in `Values`.
const MOST_INPUTS: usize = 24;
const MOST_OUTPUTS: usize = 8;
/// The numbers of a row in shared memory, and the most of them that one value takes.
const MOST_HELD: usize = 4096;
const WIDEST_HELD: usize = 256;
/// The loads for one element. Values are worked out anew for each reader, so this bounds the code.
const MOST_ELEMENT_LOADS: usize = 24;
/// The loads in one pass over a row. One block would take longer over more than a kernel of its own takes to start.
const MOST_PASS_LOADS: usize = 96 << 10;

impl Selector {
    /// `None` for a run that is better off in parts.
    pub(super) fn rowwise(&self, run: &Rowwise) -> Option<Launch> {
        let inputs = run.inputs();
        if inputs.len() > MOST_INPUTS || run.outputs.len() > MOST_OUTPUTS {
            return None;
        }
        let (mut writer, mut prefetches) = (Writer::default(), String::new());
        for (index, &input) in inputs.iter().enumerate() {
            writer.define(input, 1, &format!("values.inputs[{index}][row * {} + col]", input.row_stride()))?;
            if input.rows == Rows::One {
                prefetches += &format!("prefetch_vector(values.inputs[{index}], {}); ", input.width);
            }
        }
        for op in &run.ops {
            let out = writer.write(op)?;
            let serves_many = |reader: &BasicOp| {
                let operands = Op::Basic(*reader).operands();
                operands.reads.contains(&out) && operands.writes[0].width > out.width
            };
            if out.width <= WIDEST_HELD && writer.loads(out) > 0 && run.ops.iter().any(serves_many) {
                let held = writer.held(out.width);
                writer.statements += &format!("hold({held}, {}); ", writer.name(out));
                writer.define(out, 0, &format!("{held}[col]"))?;
            }
        }
        for (index, &out) in run.outputs.iter().enumerate() {
            writer.pass(out)?;
            let (width, name) = (out.width, writer.name(out));
            writer.statements += &format!("store<{width}>(values.outputs[{index}] + row * {width}, {name}); ");
        }
        let threads = (writer.widest / 4).next_power_of_two().clamp(2 * WARP, 512);
        let source = Source::new(&[kernel_file!("rowwise.cu")]).define("THREADS", threads);
        let source = source.define("PREFETCHES", prefetches).define("STATEMENTS", &writer.statements);

        let first = run.outputs[0];
        let inputs = (0..MOST_INPUTS).flat_map(|index| args![inputs: inputs.get(index).copied()]);
        let outputs = (0..MOST_OUTPUTS).flat_map(|index| args![outputs: run.outputs.get(index).copied()]);
        let args = [fields_of("values", inputs.chain(outputs).collect()), args![rows: Arg::RowsOf(first)]].concat();
        let widest_output = run.outputs.iter().map(|out| out.width).max()?;
        let splits = if self.class == RowClass::Many { 1 } else { widest_output.div_ceil(3 * threads).min(8) };
        let grid = move |sizes: &Sizes| [sizes.rows(first).min(GRID_AXIS_LIMIT), splits];
        (writer.held <= MOST_HELD).then(|| Launch::new(source, "rowwise", threads, args, grid))
    }
}

/// Names are numbered in the order that they are made, so that the runs of a model's layers share one source.
#[derive(Default)]
struct Writer {
    statements: String,
    names: usize,
    /// By a value's id: the number of its function, and the loads that an element takes.
    functions: HashMap<usize, (usize, usize)>,
    /// The numbers in shared memory.
    held: usize,
    /// Of the values that a block goes through.
    widest: usize,
}

impl Writer {
    fn name(&self, value: Value) -> String {
        format!("v{}", self.functions[&value.id].0)
    }

    fn loads(&self, value: Value) -> usize {
        self.functions[&value.id].1
    }

    /// `element` is an expression in `col`.
    fn define(&mut self, value: Value, loads: usize, element: &str) -> Option<()> {
        self.names += 1;
        self.functions.insert(value.id, (self.names, loads));
        self.statements += &format!("auto v{} = [&](u32 col) {{ return {element}; }}; ", self.names);
        (loads <= MOST_ELEMENT_LOADS).then_some(())
    }

    /// Declares so many numbers in shared memory.
    fn held(&mut self, count: usize) -> String {
        (self.names, self.held) = (self.names + 1, self.held + count);
        self.statements += &format!("__shared__ float h{}[{count}]; ", self.names);
        format!("h{}", self.names)
    }

    /// Allows a pass over all of `value`, if that is quick.
    fn pass(&mut self, value: Value) -> Option<()> {
        self.widest = self.widest.max(value.width);
        (value.width * self.loads(value).max(1) <= MOST_PASS_LOADS).then_some(())
    }

    /// Holds `finish`, an expression in `mean`, for each of the `heads` of `x`. `term` is one in its `element`.
    fn means(&mut self, x: Value, heads: usize, term: &str, finish: &str) -> Option<String> {
        self.pass(x)?;
        let (held, dim, name) = (self.held(heads), x.width / heads, self.name(x));
        let terms = format!("[&](u32 col) {{ float element = {name}(col); return {term}; }}");
        self.statements += &format!("hold_means<{dim}>({held}, {terms}, [](float mean) {{ return {finish}; }}); ");
        Some(held)
    }

    /// Defines the result of `op`, and returns it.
    fn write(&mut self, op: &BasicOp) -> Option<Value> {
        let out = Rowwise::takes(op)?;
        let (loads, element) =
            self.reshaped(op, out).or_else(|| self.mapped(op, out)).or_else(|| self.reduced(op, out))?;
        self.define(out, loads, &element).map(|()| out)
    }

    fn reshaped(&self, op: &BasicOp, out: Value) -> Option<(usize, String)> {
        if let BasicOp::Slice { x, heads, start, .. } = *op {
            let (kept, dim) = (out.width / heads, x.width / heads);
            return Some((self.loads(x), format!("{}(col / {kept} * {dim} + {start} + col % {kept})", self.name(x))));
        }
        let BasicOp::Join { a, b, heads, .. } = *op else { return None };
        let [a_dim, b_dim, dim] = [a, b, out].map(|value| value.width / heads);
        let first = format!("{}(col / {dim} * {a_dim} + col % {dim})", self.name(a));
        let second = format!("{}(col / {dim} * {b_dim} + col % {dim} - {a_dim})", self.name(b));
        Some((self.loads(a).max(self.loads(b)), format!("col % {dim} < {a_dim} ? {first} : {second}")))
    }

    fn mapped(&self, op: &BasicOp, out: Value) -> Option<(usize, String)> {
        if let BasicOp::Activate { activation, x, .. } = *op {
            let element = format!("activate<{}>({}(col))", activation_name(activation), self.name(x));
            return activation.constants().is_none().then(|| (self.loads(x), element));
        }
        if let BasicOp::InverseRoot { x, eps, .. } = *op {
            return Some((self.loads(x), format!("rsqrtf({}(col) + {eps:e}f)", self.name(x))));
        }
        let BasicOp::Binary { operator, a, b, .. } = *op else { return None };
        let [first, second] = [a, b].map(|value| format!("{}(col / {})", self.name(value), out.width / value.width));
        let element = match operator {
            Operator::Add => format!("{first} + {second}"),
            Operator::Sub => format!("{first} - {second}"),
            Operator::Mul => format!("{first} * {second}"),
            Operator::Min => format!("lesser({first}, {second})"),
            Operator::Max => format!("greater({first}, {second})"),
        };
        Some((self.loads(a) + if a == b || b.width < a.width { 0 } else { self.loads(b) }, element))
    }

    fn reduced(&mut self, op: &BasicOp, out: Value) -> Option<(usize, String)> {
        if let BasicOp::RowMean { x, .. } = *op {
            return Some((0, format!("{}[col]", self.means(x, out.width, "element", "mean")?)));
        }
        if let BasicOp::RmsNorm { x, norm, .. } = *op {
            let (dim, finish) = (norm.weight.width, format!("1.0f / sqrtf(mean + {:e}f)", norm.eps));
            let gains = self.means(x, x.width / dim, "element * element", &finish)?;
            let element =
                format!("{}(col) * {gains}[col / {dim}] * {}(col % {dim})", self.name(x), self.name(norm.weight));
            return Some((self.loads(x) + 1, element));
        }
        if let BasicOp::Softmax { x, heads, .. } = *op {
            let dim = x.width / heads;
            return Some((1 + 2 * dim * self.loads(x), format!("softmax_at<{dim}>({}, col)", self.name(x))));
        }
        let BasicOp::WeightedSum { x, shares, parts, .. } = *op else { return None };
        let element =
            format!("weighted_sum_at<{parts}, {}>({}, {}, col)", x.width / parts, self.name(x), self.name(shares));
        Some((parts * self.loads(x).max(1), element))
    }
}
