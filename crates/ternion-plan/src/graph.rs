//! The values and matrices that a plan's ops refer to.

use std::sync::Arc;

use crate::{ByteSource, DType, Matrix, Rows, Value, Weight};

/// How long a value's contents matter.
#[derive(Clone, Debug, PartialEq)]
pub enum Role {
    /// From the op that writes it to its last reader in the same program.
    Scratch,
    /// Likewise, but its readers are in later segments of the stage, perhaps on other devices.
    Crossing,
    /// Beyond a program: the host or another program touches it.
    Kept,
    /// For good: these numbers are written at load.
    Constant(Vec<f32>),
}

/// Declares values and matrices, and hands out their ids.
#[derive(Clone, Default)]
pub struct Graph {
    values: Vec<(Value, Role)>,
    matrices: Vec<Matrix>,
    /// The layer that is being recorded, if any.
    pub(crate) layer: Option<usize>,
    /// What that was when each value was declared, and each matrix.
    value_layers: Vec<Option<usize>>,
    matrix_layers: Vec<Option<usize>>,
    /// The ids of the stacks that have a matrix for each head, all of which every token takes.
    pub(crate) of_heads: Vec<usize>,
}

impl Graph {
    /// Declares a value.
    pub fn value(&mut self, role: Role, rows: Rows, width: usize, dtype: DType) -> Value {
        let value = Value { id: self.values.len(), rows, width, dtype };
        self.values.push((value, role));
        self.value_layers.push(self.layer);
        value
    }

    /// Declares an `F32` scratch value with the rows of `like`.
    pub(crate) fn scratch(&mut self, like: Value, width: usize) -> Value {
        self.value(Role::Scratch, like.rows, width, DType::F32)
    }

    /// Declares a constant vector.
    pub(crate) fn constant(&mut self, numbers: Vec<f32>) -> Value {
        let width = numbers.len();
        self.value(Role::Constant(numbers), Rows::One, width, DType::F32)
    }

    /// Declares a matrix.
    pub fn weight(&mut self, matrix: Matrix) -> Weight {
        let weight = handle(self.matrices.len(), &matrix);
        self.matrices.push(matrix);
        self.matrix_layers.push(self.layer);
        weight
    }

    /// Makes `value` outlive the program that writes it.
    pub(crate) fn keep(&mut self, value: Value) {
        self.values[value.id].1 = Role::Kept;
    }

    /// Makes a scratch value outlive the segment that writes it.
    pub(crate) fn let_cross(&mut self, value: Value) {
        if self.is_scratch(value) {
            self.values[value.id].1 = Role::Crossing;
        }
    }

    /// Makes every value that crosses a scratch value again, before the plan is cut in another way.
    pub(crate) fn forget_crossings(&mut self) {
        let crossing = self.values.iter_mut().filter(|(_, role)| *role == Role::Crossing);
        crossing.for_each(|(_, role)| *role = Role::Scratch);
    }

    /// Whether `value` keeps its place from load to unload.
    pub fn is_lasting(&self, value: Value) -> bool {
        matches!(self.values[value.id].1, Role::Kept | Role::Constant(_))
    }

    /// The layer that declared `value`.
    pub fn layer_of(&self, value: Value) -> Option<usize> {
        self.value_layers[value.id]
    }

    /// The layer that declared `weight`.
    pub fn layer_of_weight(&self, weight: Weight) -> Option<usize> {
        self.matrix_layers[weight.id]
    }

    /// Whether `weight` is a stack of experts, among which tokens choose.
    pub fn is_routed(&self, weight: Weight) -> bool {
        weight.experts > 1 && !self.of_heads.contains(&weight.id)
    }

    /// Whether only the ops of one program see `value`.
    pub(crate) fn is_scratch(&self, value: Value) -> bool {
        self.values[value.id].1 == Role::Scratch
    }

    /// Every value, by id.
    pub fn values(&self) -> &[(Value, Role)] {
        &self.values
    }

    /// Every matrix, by id.
    pub fn matrices(&self) -> &[Matrix] {
        &self.matrices
    }

    /// Has every matrix read through what `wrap` makes of its source.
    pub fn wrap_sources(&mut self, wrap: impl Fn(Arc<dyn ByteSource>) -> Arc<dyn ByteSource>) {
        self.matrices.iter_mut().for_each(|matrix| matrix.data = wrap(matrix.data.clone()));
    }

    /// The handle of every matrix.
    pub fn weights(&self) -> impl Iterator<Item = Weight> {
        self.matrices.iter().enumerate().map(|(id, matrix)| handle(id, matrix))
    }
}

fn handle(id: usize, &Matrix { experts, rows, cols, layout, .. }: &Matrix) -> Weight {
    Weight { id, experts, rows, cols, layout, scale: 1.0 }
}
