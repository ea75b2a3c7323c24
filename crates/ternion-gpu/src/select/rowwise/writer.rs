//! Writes a run of small ops as the statements of `rowwise.cu`.
//!
//! It starts from the elements that a thread stores, and works back to the loads that they need. Each element becomes one variable.

use std::collections::HashMap;

use ternion_plan::{BasicOp, Convolution, Op, Operator, Rows, Rowwise, Value};

use super::column::Column;
use crate::select::{WARP, activation_name};

/// Those of a thread. Each statement runs only once for a row, so with more the kernel would wait for its instructions.
const MOST_VARIABLES: usize = 900;
/// The numbers of a row in shared memory.
const MOST_HELD: usize = 4096;

/// Where a statement goes.
#[derive(Clone, Copy)]
enum Section {
    /// Before the wait for earlier kernels.
    Early,
    /// Right after it, so that all of these are on their way at once.
    Loads,
    Body,
}

pub struct Writer<'a> {
    run: &'a Rowwise,
    inputs: Vec<Value>,
    threads: usize,
    /// The threads of all of a row's blocks.
    lanes: usize,
    /// The loads that may still go before the body.
    hoisted: usize,
    sections: [String; 3],
    /// By their expressions. They are numbered as they are made, so that the runs of a model's layers share one source.
    variables: HashMap<String, String>,
    /// By a value's id and a column.
    elements: HashMap<(usize, Column), String>,
    /// The numbers in shared memory.
    held: usize,
}

/// The means of the `heads` of `x`, or the gains that normalize them.
#[derive(Clone, Copy)]
pub struct Means {
    x: Value,
    heads: usize,
    /// That of a norm.
    eps: Option<f32>,
}

impl Means {
    pub fn of(op: &BasicOp) -> Option<Self> {
        if let BasicOp::RowMean { x, out } = *op {
            return Some(Self { x, heads: out.width, eps: None });
        }
        let BasicOp::RmsNorm { x, norm, .. } = *op else { return None };
        Some(Self { x, heads: x.width / norm.weight.width, eps: Some(norm.eps) })
    }
}

impl<'a> Writer<'a> {
    pub fn new(run: &'a Rowwise, threads: usize, blocks: usize, hoisted: usize) -> Self {
        let (inputs, lanes, sections) = (super::numbers(run), threads * blocks, Default::default());
        Self {
            run,
            inputs,
            threads,
            lanes,
            hoisted,
            sections,
            variables: HashMap::new(),
            elements: HashMap::new(),
            held: 0,
        }
    }

    /// `None` past a limit.
    pub fn write(mut self) -> Option<String> {
        let run = self.run;
        for round in rounds(run) {
            self.hold_means(&round)?;
        }
        for (index, &out) in run.outputs.iter().enumerate() {
            for tile in Column::tiles(out.width, self.lanes) {
                let element = self.element(out, &tile)?;
                self.store(&format!("values.outputs[{index}] + row * {}", out.width), &tile, &element);
            }
        }
        for (index, convolution) in run.convolutions().enumerate() {
            self.shift_state(convolution, run.outputs.len() + index)?;
        }
        let [early, loads, body] = self.sections;
        (self.held <= MOST_HELD).then(|| format!("{early}wait_for_inputs(); {loads}{body}"))
    }

    fn state(&mut self, statement: &str) {
        self.sections[Section::Body as usize].extend([statement, "; "]);
    }

    fn variable_in(&mut self, section: Section, expression: String) -> Option<String> {
        let count = self.variables.len();
        let name = self.variables.entry(expression).or_insert_with_key(|expression| {
            self.sections[section as usize] += &format!("float v{count} = {expression}; ");
            format!("v{count}")
        });
        (count < MOST_VARIABLES).then(|| name.clone())
    }

    fn variable(&mut self, expression: String) -> Option<String> {
        self.variable_in(Section::Body, expression)
    }

    fn load(&mut self, earliest: Section, expression: String) -> Option<String> {
        let section = if self.hoisted > 0 { earliest } else { Section::Body };
        self.hoisted = self.hoisted.saturating_sub(usize::from(!self.variables.contains_key(&expression)));
        self.variable_in(section, expression)
    }

    fn store(&mut self, row: &str, tile: &Column, element: &str) {
        self.state(&format!("store<{}>({row} + {}, lane, {element})", tile.most() - tile.least() + 1, tile.least()));
    }

    fn input(&self, value: Value) -> Option<String> {
        Some(format!("values.inputs[{}]", self.inputs.iter().position(|&input| input == value)?))
    }

    /// The variable that has this column of `value`.
    fn element(&mut self, value: Value, col: &Column) -> Option<String> {
        let key = (value.id, col.clone());
        if let Some(known) = self.elements.get(&key) {
            return Some(known.clone());
        }
        let name = match self.input(value) {
            Some(input) if value.rows == Rows::One => self.load(Section::Early, format!("{input}[{col}]")),
            Some(input) => self.load(Section::Loads, format!("{input}[row * {} + {col}]", value.width)),
            None => self.result(self.run.ops.iter().position(|op| Rowwise::takes(op) == Some(value))?, col),
        }?;
        self.elements.insert(key, name.clone());
        Some(name)
    }

    /// That column of the result of the op at `index`.
    fn result(&mut self, index: usize, col: &Column) -> Option<String> {
        let op = self.run.ops[index];
        if let BasicOp::Slice { x, heads, start, out } = op {
            let (kept, dim) = (out.width / heads, x.width / heads);
            return self.element(x, &col.quotient(kept).times(dim).plus(&col.remainder(kept)).after(start));
        }
        if let BasicOp::Join { a, b, heads, .. } = op {
            return self.joined([a, b], heads, col);
        }
        let expression = if let BasicOp::Activate { activation, x, .. } = op {
            let name = activation.constants().is_none().then(|| activation_name(activation))?;
            format!("activate<{name}>({})", self.element(x, col)?)
        } else if let BasicOp::InverseRoot { x, eps, .. } = op {
            format!("rsqrtf({} + {eps:e}f)", self.element(x, col)?)
        } else if let BasicOp::Binary { operator, a, b, .. } = op {
            binary(operator, &self.element(a, col)?, &self.element(b, &col.quotient(a.width / b.width))?)
        } else if let BasicOp::RowMean { .. } = op {
            format!("means{index}[{col}]")
        } else if let BasicOp::RmsNorm { x, norm, .. } = op {
            let dim = norm.weight.width;
            let [x, weight] = [self.element(x, col)?, self.element(norm.weight, &col.remainder(dim))?];
            format!("{x} * means{index}[{}] * {weight}", col.quotient(dim))
        } else if let BasicOp::Softmax { x, heads, .. } = op {
            self.softmax(x, x.width / heads, col)?
        } else if let BasicOp::WeightedSum { x, shares, parts, .. } = op {
            let cols = x.width / parts;
            let (within, set) = (col.remainder(cols), col.quotient(cols).times(parts));
            self.sum(parts, |it, part| {
                Some([it.element(x, &within.after(part * cols))?, it.element(shares, &set.after(part))?])
            })?
        } else if let BasicOp::PlainConvolution(convolution) = op {
            self.convolved(convolution, col)?
        } else {
            return None;
        };
        self.variable(expression)
    }

    /// Of so many products.
    fn sum(&mut self, count: usize, factors: impl Fn(&mut Self, usize) -> Option<[String; 2]>) -> Option<String> {
        let terms = (0..count).map(|term| Some(factors(self, term)?.join(" * "))).collect::<Option<Vec<_>>>()?;
        Some(terms.join(" + "))
    }

    fn joined(&mut self, [a, b]: [Value; 2], heads: usize, col: &Column) -> Option<String> {
        let [a_dim, b_dim] = [a, b].map(|value| value.width / heads);
        let (head, within) = (col.quotient(a_dim + b_dim), col.remainder(a_dim + b_dim));
        let of_a = |it: &mut Self| it.element(a, &head.times(a_dim).plus(&within.at_most(a_dim - 1)));
        let of_b = |it: &mut Self| it.element(b, &head.times(b_dim).plus(&within.less(a_dim)));
        if within.most() < a_dim {
            of_a(self)
        } else if within.least() >= a_dim {
            of_b(self)
        } else {
            let either = format!("{within} < {a_dim} ? {} : {}", of_a(self)?, of_b(self)?);
            self.variable(either)
        }
    }

    fn softmax(&mut self, x: Value, dim: usize, col: &Column) -> Option<String> {
        let first = col.quotient(dim).times(dim);
        let scores = (0..dim).map(|at| self.element(x, &first.after(at))).collect::<Option<Vec<_>>>()?;
        let top = self.variable(scores.iter().cloned().reduce(|top, score| format!("fmaxf({top}, {score})"))?)?;
        let own = self.element(x, col)?;
        let mut weight = |score: &String| self.variable(format!("expf({score} - {top})"));
        let (own, all) = (weight(&own)?, scores.iter().map(weight).collect::<Option<Vec<_>>>()?);
        Some(format!("{own} * {}", self.variable(format!("1.0f / ({})", all.join(" + ")))?))
    }

    /// The input of a convolution that its `tap` weighs.
    fn history(&mut self, it: Convolution, tap: usize, col: &Column) -> Option<String> {
        if tap == it.taps() - 1 {
            return self.element(it.x, col);
        }
        let (store, at) = (it.state.store, col.after(tap * it.x.width));
        self.load(Section::Early, format!("kept<{}>({}, slot, {at})", store.width, self.input(store)?))
    }

    fn convolved(&mut self, it: Convolution, col: &Column) -> Option<String> {
        // The state changes in place, so only the thread that writes an element may read it.
        Column::tiles(it.x.width, self.lanes).find(|tile| tile == col)?;
        let bias = it.bias.map_or(Some("0.0f".to_owned()), |bias| self.element(bias, col))?;
        let factors = |writer: &mut Self, tap: usize| {
            Some([writer.element(it.weights, &col.after(tap * it.x.width))?, writer.history(it, tap, col)?])
        };
        Some(format!("{bias} + {}", self.sum(it.taps(), factors)?))
    }

    /// `output` is the index of its store.
    fn shift_state(&mut self, it: Convolution, output: usize) -> Option<()> {
        let row = format!("values.outputs[{output}] + (u64)slot.y * {}", it.state.store.width);
        for tile in Column::tiles(it.x.width, self.lanes) {
            let newer = (1..it.taps()).map(|tap| self.history(it, tap, &tile)).collect::<Option<Vec<_>>>()?;
            for (tap, element) in newer.iter().enumerate() {
                self.store(&row, &tile.after(tap * it.x.width), element);
            }
        }
        Some(())
    }

    /// The ops of a `round`, by their indices, share their barriers.
    fn hold_means(&mut self, round: &[(usize, Means)]) -> Option<()> {
        let (mut finishes, mut earlier_heads) = (Vec::new(), 0);
        for &(index, Means { x, heads, eps }) in round {
            let dim = x.width / heads;
            // A thread first adds up its own elements of a head, where heads are whole tiles.
            let own = if dim.is_multiple_of(self.lanes) { dim / self.lanes } else { 1 };
            let unit = 1 << (dim | WARP).trailing_zeros();
            let tiles = Vec::from_iter(Column::tiles(x.width, self.lanes));
            let units = tiles.len() / own * self.threads / unit;
            self.held += units + heads;
            self.state(&format!("__shared__ float units{index}[{units}], means{index}[{heads}]"));
            for (tile, cols) in tiles.chunks(own).enumerate() {
                let term = self.sum(own, |it, at| {
                    let element = it.element(x, &cols[at])?;
                    Some([element.clone(), if eps.is_some() { element } else { "1.0f".to_owned() }])
                })?;
                self.state(&format!("add_up<{unit}>(units{index}, {tile}, {term})"));
            }
            let finish = eps.map_or(format!("sum / {dim}"), |eps| format!("1.0f / sqrtf(sum / {dim} + {eps:e}f)"));
            let shape = format!("{unit}, {}, {earlier_heads}", dim / own / unit);
            finishes.push(format!("hold<{shape}>(means{index}, units{index}, [](float sum) {{ return {finish}; }})"));
            earlier_heads += heads.next_multiple_of(4);
        }
        self.state(&format!("sync_row(); {}; __syncthreads()", finishes.join("; ")));
        Some(())
    }
}

fn binary(operator: Operator, a: &str, b: &str) -> String {
    match operator {
        Operator::Add => format!("{a} + {b}"),
        Operator::Sub => format!("{a} - {b}"),
        Operator::Mul => format!("{a} * {b}"),
        Operator::Min => format!("lesser({a}, {b})"),
        Operator::Max => format!("greater({a}, {b})"),
    }
}

/// The ops that take means, with their indices. Each is in the first round that is after all those whose means it needs.
fn rounds(run: &Rowwise) -> Vec<Vec<(usize, Means)>> {
    let (mut rounds, mut needed) = (Vec::<Vec<_>>::new(), HashMap::new());
    for (index, op) in run.ops.iter().enumerate() {
        let operands = Op::Basic(*op).operands();
        let round = operands.reads.iter().filter_map(|value| needed.get(&value.id).copied()).max().unwrap_or(0);
        let means = Means::of(op);
        needed.insert(operands.writes[0].id, round + usize::from(means.is_some()));
        if let Some(means) = means {
            rounds.resize_with(rounds.len().max(round + 1), Vec::new);
            rounds[round].push((index, means));
        }
    }
    rounds
}
