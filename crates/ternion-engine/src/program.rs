//! A stage of a plan, lowered for one class of rows, in segments that each run on one device.

use std::collections::HashSet;
use std::ops::Range;

use ternion_plan::{
    Backend, BasicOp, Fusion, Graph, LentCache, Lowered, NoFuse, Op, Operands, Piece, Placement, RowClass, Shortcut,
    Sizes, Stage, Value, lower, place,
};

use crate::{Model, Result, Streaming};

/// A run of a program's steps on one device.
#[derive(Clone, Debug)]
pub struct Segment {
    /// Its place in the list of devices.
    pub device: usize,
    /// Among the program's.
    pub steps: Range<usize>,
    pub(crate) receives: Vec<Value>,
    pub(crate) sends: Vec<Value>,
    pub(crate) lent_caches: Vec<LentCache>,
    /// The lent layer that it is the first to need.
    pub(crate) brings: Option<usize>,
}

/// One stage of the plan, lowered for one class of rows.
pub struct LoweredStage {
    /// Whose plan it is.
    pub model: Model,
    /// The stage.
    pub stage: Stage,
    /// The class.
    pub class: RowClass,
    /// Its ops and their kernels.
    pub steps: Vec<Lowered>,
    /// They cover the steps in order. On one device there is one.
    pub segments: Vec<Segment>,
    /// Set for a second program of the body, in which a GPU multiplies by the CPU's weights. It comes after the first.
    pub streaming: Option<Streaming>,
    /// Set for [`Stage::Shortcut`]. Its first op is an index into `steps`.
    pub(crate) shortcut: Option<Shortcut>,
}

impl LoweredStage {
    /// Lowers the pieces of each of `stages` for each class of rows that steps within `largest` can give them.
    pub(crate) fn all(
        model: Model,
        graph: &mut Graph,
        stages: &[Vec<Piece>],
        largest: Sizes,
        backends: &[&dyn Backend],
        no_fuse: NoFuse,
    ) -> Result<Vec<Self>> {
        let mut all = Vec::new();
        for (stage, pieces) in Stage::ALL.into_iter().zip(stages).filter(|(_, pieces)| !pieces.is_empty()) {
            let last = &pieces[pieces.len() - 1];
            let shortcut = backends[last.device].shortcut(&last.ops).filter(|_| !no_fuse.contains(Fusion::Head));
            let is_used = |class: RowClass| match stage {
                Stage::Body | Stage::Head | Stage::Penalize | Stage::Sample | Stage::Follow => true,
                Stage::Mask | Stage::Score => model == Model::Main,
                Stage::Shortcut => shortcut.as_ref().is_some_and(|it| class.least() <= it.most_rows),
            };
            for class in RowClass::ALL.into_iter().filter(|&class| is_used(class) && can_meet(stage, class, largest)) {
                let mut program = Self::empty(model, stage, class);
                for (piece, count) in pieces.iter().zip(1..) {
                    let shortcut = shortcut.clone().filter(|_| count == pieces.len());
                    program.push(graph, piece, shortcut, backends[piece.device], no_fuse)?;
                }
                all.push(program);
            }
        }
        Ok(all)
    }

    /// Lowers the pieces that `streaming` was made for.
    pub(crate) fn streamed(
        graph: &mut Graph,
        pieces: &[Piece],
        streaming: Streaming,
        backends: &[&dyn Backend],
        no_fuse: NoFuse,
    ) -> Result<Self> {
        let mut program = Self::empty(Model::Main, Stage::Body, RowClass::Many);
        let mut brought = None;
        for (index, piece) in pieces.iter().enumerate() {
            program.push(graph, piece, None, backends[piece.device], no_fuse)?;
            let needed = piece.ops.iter().flat_map(|op| op.operands().weights).find_map(|it| streaming.layer_of(it));
            if piece.device == streaming.borrower && needed.is_some() && needed != brought {
                (program.segments[index].brings, brought) = (needed, needed);
            }
        }
        Ok(Self { streaming: Some(streaming), ..program })
    }

    fn empty(model: Model, stage: Stage, class: RowClass) -> Self {
        Self { model, stage, class, steps: Vec::new(), segments: Vec::new(), streaming: None, shortcut: None }
    }

    fn push(
        &mut self,
        graph: &mut Graph,
        piece: &Piece,
        shortcut: Option<Shortcut>,
        backend: &dyn Backend,
        no_fuse: NoFuse,
    ) -> Result<()> {
        let (start, class) = (self.steps.len(), self.class);
        let (ordinary, taken) = piece.ops.split_at(shortcut.as_ref().map_or(piece.ops.len(), |it| it.first_op));
        self.steps.extend(lower(graph, ordinary, class, backend, no_fuse)?);
        let mut own_kernel = shortcut.as_ref().map(|it| it.kernel.clone());
        self.shortcut = shortcut.map(|it| Shortcut { first_op: self.steps.len(), ..it });
        self.steps.extend(taken.iter().map(|op| {
            let kernel = own_kernel.take().or_else(|| backend.kernel(op, class)).unwrap_or_default();
            Lowered { op: op.clone(), kernel, fallback_of: None }
        }));
        let (receives, sends) = (piece.receives.clone(), piece.sends.clone());
        self.segments.push(Segment {
            device: piece.device,
            steps: start..self.steps.len(),
            receives,
            sends,
            lent_caches: piece.lent_caches.clone(),
            brings: None,
        });
        Ok(())
    }

    /// Each step with its device.
    pub fn placed_steps(&self) -> impl Iterator<Item = (usize, &Lowered)> + Clone {
        self.segments.iter().flat_map(|it| self.steps[it.steps.clone()].iter().map(move |step| (it.device, step)))
    }

    pub(crate) fn ops_on(&self, device: usize) -> impl Iterator<Item = &Op> {
        self.placed_steps().filter(move |&(own, _)| own == device).map(|(_, step)| &step.op)
    }

    pub(crate) fn uses(&self, device: usize) -> bool {
        self.ops_on(device).next().is_some()
    }

    /// What is touched on `device`, in order. A value that it receives counts as written, and one that it sends as read.
    pub(crate) fn operands_on(&self, device: usize) -> Vec<Operands> {
        let mut all = Vec::new();
        for segment in self.segments.iter().filter(|segment| segment.device == device) {
            all.push(Operands { writes: segment.receives.clone(), ..Operands::default() });
            all.extend(self.steps[segment.steps.clone()].iter().map(|step| step.op.operands()));
            all.push(Operands { reads: segment.sends.clone(), ..Operands::default() });
        }
        all
    }

    pub(crate) fn scratch(&self, graph: &Graph, device: usize, capacity: Sizes) -> Placement {
        place(graph, &self.operands_on(device), capacity)
    }

    /// Whether its segments can work on different tokens at once. They cannot if a device holds a value for a later one.
    pub(crate) fn can_overlap(&self, graph: &Graph) -> bool {
        let stands_alone = |segment: &Segment| {
            let mut at_hand = segment.receives.clone();
            self.steps[segment.steps.clone()].iter().map(|step| step.op.operands()).all(|operands| {
                let is_served = operands.reads.iter().all(|&it| graph.is_lasting(it) || at_hand.contains(&it));
                at_hand.extend(operands.writes);
                is_served
            })
        };
        // Looking up embeddings is too little work to be worth smaller chunks on another device.
        let multiplies = |op: &Op| !matches!(op, Op::Basic(BasicOp::Embed { .. })) && !op.operands().weights.is_empty();
        let busy =
            HashSet::<usize>::from_iter(self.placed_steps().filter(|(_, it)| multiplies(&it.op)).map(|(own, _)| own));
        busy.len() > 1 && self.segments.iter().all(stands_alone)
    }
}

/// Whether steps within `capacity` can give `stage` this class of rows.
pub fn can_meet(stage: Stage, class: RowClass, capacity: Sizes) -> bool {
    class.least() <= stage.rows(capacity)
}

/// The matrices and the lasting values of one device.
pub struct Holdings {
    /// Whether it has each matrix, by its id.
    pub matrices: Vec<bool>,
    pub values: Vec<Value>,
}

impl Holdings {
    /// It has what its ops touch. The first device also has what only the host does.
    pub fn of(graph: &Graph, programs: &[LoweredStage], device: usize) -> Self {
        // For each value and each matrix: whether this device touches it, and whether any does.
        let mut values = vec![[false; 2]; graph.values().len()];
        let mut matrices = vec![[false; 2]; graph.matrices().len()];
        for (program, (own, step)) in programs.iter().flat_map(|it| it.placed_steps().map(move |step| (it, step))) {
            let operands = step.op.operands();
            let mark = |marks: &mut [bool; 2]| *marks = [marks[0] || own == device, true];
            operands.reads.iter().chain(&operands.writes).for_each(|value| mark(&mut values[value.id]));
            // What a streamed program multiplies by stays with the device that has it in the usual one.
            let held = operands.weights.iter().filter(|_| program.streaming.is_none());
            held.for_each(|weight| mark(&mut matrices[weight.id]));
        }
        let is_held = |[is_touched_here, is_touched]: [bool; 2]| is_touched_here || device == 0 && !is_touched;
        let all = graph.values().iter().map(|&(value, _)| value);
        Self {
            matrices: matrices.into_iter().map(is_held).collect(),
            values: all.filter(|&value| graph.is_lasting(value) && is_held(values[value.id])).collect(),
        }
    }
}
