//! One launch, described with no device at hand: its shader, what it binds, its arguments and its size.

use std::sync::Arc;

use ternion_plan::{DType, Lattice, Rows, Sizes, Value};

use crate::Api;
use crate::features::{Features, THREADS};
use crate::shader::{Field, Shader, View};
use crate::watchdog::{self, Part, Speed, Work};
use crate::weights::Piece;

/// What a dispatch runs on. An op whose values exceed a binding runs on one slice of their rows after another.
#[derive(Clone, Copy)]
pub struct RowSlice {
    pub sizes: Sizes,
    /// In the slice.
    pub rows: usize,
    pub is_first: bool,
}

type PerStep = Arc<dyn Fn(RowSlice) -> usize + Send + Sync>;

/// A field of the shader's `args`.
#[derive(Clone)]
pub enum Arg {
    Bits(u32),
    PerStep(PerStep),
}

/// Memory through which the launches of one op hand results on. It is known by its name.
#[derive(Clone, Copy, PartialEq)]
pub struct Room {
    pub name: &'static str,
    pub bytes: usize,
    /// More bytes, for each row of the slice.
    pub row_bytes: usize,
}

#[derive(Clone, Copy)]
pub enum Binding {
    /// The slice's rows of a value.
    Rows(Value),
    Whole(Value),
    Weights(Piece),
    Points(Lattice),
    Room(Room),
}

#[derive(Clone)]
pub struct Launch {
    /// What `plan` calls it.
    pub name: &'static str,
    pub shader: Shader,
    pub bindings: Vec<Binding>,
    pub args: Vec<Arg>,
    /// What [`RowSlice::rows`] counts.
    pub rows: Rows,
    /// Whether its rows are independent of one another, and so can be sliced.
    pub sliceable: bool,
    pub groups: PerStep,
    /// Beyond one pass over the rows that it binds. It is given the number of workgroups.
    work: Arc<dyn Fn(RowSlice, usize) -> Work + Send + Sync>,
    uses_matrices: bool,
    fixes_words: bool,
}

impl Launch {
    /// A launch of `file` over the rows of `over`, with a workgroup for each until it is told otherwise.
    pub fn new(file: &'static str, features: Features, over: Value) -> Self {
        let shader = Shader { file, settings: Default::default(), buffers: Vec::new(), args: Vec::new() };
        let bindings = Vec::new();
        let args = Vec::new();
        let groups = Arc::new(|step: RowSlice| step.rows);
        let [least, most] = features.subgroups.unwrap_or([1, 1]);
        let work = Arc::new(|_, _| Work::default());
        Self {
            name: file,
            shader,
            bindings,
            args,
            rows: over.rows,
            sliceable: true,
            groups,
            work,
            uses_matrices: false,
            fixes_words: false,
        }
        .set("is_metal", features.api == Api::Metal)
        .set("THREADS", THREADS)
        .set("LEAST_SUBGROUP", least)
        .set("MOST_SUBGROUP", most)
        .set("half", features.half)
        .set("short", features.short)
        .set("pins_loads", false)
        .per_step("rows", |step| step.rows)
    }

    pub fn named(self, name: &'static str) -> Self {
        Self { name, ..self }
    }

    /// Chooses a variant of the shader.
    pub fn set(mut self, name: &'static str, value: impl Into<minijinja::Value>) -> Self {
        self.shader.settings.insert(name, value.into());
        self
    }

    /// For `stage.wgsl`: cooperative matrices of a `side`, in so many subgroups.
    pub fn on_matrices(self, features: Features, side: usize, teams: usize) -> Self {
        Self { uses_matrices: true, ..self }.set("THREADS", features.threads_for_subgroups(teams)).set("SIDE", side)
    }

    /// Compiles the [words](Self::word) that follow into the shader.
    pub fn fixing_words(self) -> Self {
        Self { fixes_words: true, ..self }
    }

    /// Says that rows are found through the step's sequences, so that all must be bound at once.
    pub fn unsliced(self) -> Self {
        Self { sliceable: false, ..self }
    }

    pub fn bind(mut self, name: &'static str, view: View, binding: Binding) -> Self {
        self.shader.buffers.push((name, view));
        self.bindings.push(binding);
        self.set(name, true)
    }

    /// Binds `value` as an array of `view`: the slice's rows, if they are what the launch counts.
    pub fn viewed(self, name: &'static str, view: View, value: Value) -> Self {
        let binding = if value.rows == self.rows { Binding::Rows(value) } else { Binding::Whole(value) };
        self.bind(name, view, binding)
    }

    /// Binds a value, if there is one. The shader can test its name to learn which.
    pub fn value(self, name: &'static str, value: impl Into<Option<Value>>) -> Self {
        match value.into() {
            Some(value) => self.viewed(name, View::Numbers(value.dtype), value),
            None => self.set(name, false),
        }
    }

    /// Binds a value that is read only through `NAME_quad`, which is one load if it can be.
    pub fn quads(self, name: &'static str, value: impl Into<Option<Value>>, run: usize) -> Self {
        match value.into() {
            Some(value) if value.dtype == DType::F32 && run.is_multiple_of(4) => self.viewed(name, View::Quads, value),
            value => self.value(name, value),
        }
    }

    /// Binds a value whose rows are found by index.
    pub fn whole(self, name: &'static str, value: Value) -> Self {
        self.bind(name, View::Numbers(value.dtype), Binding::Whole(value))
    }

    pub fn room(self, room: Room, element: &'static str) -> Self {
        self.bind(room.name, View::Array(element), Binding::Room(room))
    }

    /// Puts `room` in place of the value that was bound as `name`.
    pub fn redirected(mut self, name: &str, room: Room) -> Self {
        for (binding, _) in self.bindings.iter_mut().zip(&self.shader.buffers).filter(|(_, (bound, _))| *bound == name)
        {
            *binding = Binding::Room(room);
        }
        self
    }

    fn arg(mut self, field: Field, arg: Arg) -> Self {
        self.shader.args.push(field);
        self.args.push(arg);
        self
    }

    pub fn word(self, name: &'static str, word: usize) -> Self {
        let word = word.try_into().unwrap_or(u32::MAX);
        let fixed = self.fixes_words.then_some(word);
        self.arg(Field { name, kind: "u32", fixed }, Arg::Bits(word))
    }

    pub fn float(self, name: &'static str, float: f32) -> Self {
        self.arg(Field { name, kind: "f32", fixed: None }, Arg::Bits(float.to_bits()))
    }

    pub fn per_step(self, name: &'static str, word: impl Fn(RowSlice) -> usize + Send + Sync + 'static) -> Self {
        self.arg(Field { name, kind: "u32", fixed: None }, Arg::PerStep(Arc::new(word)))
    }

    pub fn groups(self, groups: impl Fn(RowSlice) -> usize + Send + Sync + 'static) -> Self {
        Self { groups: Arc::new(groups), ..self }
    }

    /// For a shader that does more than pass once over its rows: the most that so many workgroups do in a step.
    pub fn work(self, work: impl Fn(RowSlice, usize) -> Work + Send + Sync + 'static) -> Self {
        Self { work: Arc::new(work), ..self }
    }

    /// Its dispatches in `step`: none if there is nothing to do, and several if one would take too long.
    pub fn parts(&self, step: RowSlice, speed: Speed) -> impl Iterator<Item = Part> + use<> {
        let groups = if step.rows > 0 || step.is_first { (self.groups)(step) } else { 0 };
        let row_bytes = |binding: &Binding| if let Binding::Rows(value) = binding { value.row_bytes() } else { 0 };
        let mut work = (self.work)(step, groups);
        work.bytes += step.rows as f64 * self.bindings.iter().map(row_bytes).sum::<usize>() as f64;
        watchdog::parts(groups, speed.seconds(work, self.uses_matrices))
    }

    /// A thread for each of `width` elements in every row.
    pub fn per_element(self, width: usize) -> Self {
        self.word("width", width).groups(move |step| (step.rows * width).div_ceil(THREADS))
    }
}
