//! The order in which a product with few tokens reads its weights.
//!
//! Each node's threads take the part of every matrix that [lies there](Placement). A *group* is one panel from each of `P` equal pieces
//! of such a part, so that a thread's successive groups are `P` unbroken streams and no prefetch is wasted.

use std::ops::Range;

use ternion_plan::{Epilogue, FusedOp, Op, RowClass};

use super::affine::symmetric::is_decoded_in_blocks;
use super::output::{Output, Outputs};
use crate::lead::Lead;
use crate::placement::Placement;
use crate::pool::{Leads, Pool};
use crate::weights::{Encoding, PANEL_GROUP, Packed, Weights};

/// The least that a task reads, so that claiming it costs little.
const TASK_LINES: usize = 256;
/// The most that a thread claims at once. Memory idles meanwhile, and one core cannot make up for that afterwards.
const BATCH_LINES: usize = 16_384;
/// With fewer groups than this for each thread, one group more or less leaves a large part of the threads idle.
const FEWEST_GROUPS: usize = 2;

/// How many groups of `panels` panels to put in one task.
pub fn groups_per_task(panel_lines: usize, panels: usize) -> usize {
    TASK_LINES.div_ceil((panels * panel_lines).max(1))
}

/// Successive groups of one matrix.
#[derive(Clone, Debug, PartialEq)]
pub struct Groups<const P: usize> {
    /// The first panel of each.
    firsts: Range<usize>,
    /// From one of a group's panels to the next.
    stride: usize,
}

impl<const P: usize> Groups<P> {
    /// Those at `indices` among the streams that make up the groups of a `part`.
    pub fn streams(part: Range<usize>, indices: Range<usize>) -> Self {
        Self { firsts: part.start * P + indices.start..part.start * P + indices.end, stride: part.len() }
    }

    /// One group of neighbouring panels.
    pub fn adjacent(index: usize) -> Self {
        Self { firsts: index * P..index * P + 1, stride: 1 }
    }

    #[inline(always)]
    pub fn panels(self) -> impl Iterator<Item = [usize; P]> {
        self.firsts.map(move |first| std::array::from_fn(|piece| first + piece * self.stride))
    }
}

/// One of a product's matrices.
#[derive(Clone, Copy)]
pub struct Extent {
    pub panels: usize,
    /// Its place in a stack, and the size of that.
    pub expert: Option<[usize; 2]>,
}

impl Extent {
    /// Those that lie on `node`.
    fn groups<const P: usize>(self, placement: &Placement, node: usize) -> Range<usize> {
        match self.expert {
            None => placement.part(node, self.panels / P),
            Some([expert, experts]) if placement.part(node, experts).contains(&expert) => 0..self.panels / P,
            Some(_) => 0..0,
        }
    }
}

/// The groups that lie on one node, matrix after matrix.
struct Tour<'a, I, const P: usize> {
    extents: I,
    placement: &'a Placement,
    node: usize,
}

impl<I: Iterator<Item = Extent> + Clone, const P: usize> Tour<'_, I, P> {
    fn groups(&self) -> usize {
        self.extents.clone().map(|extent| extent.groups::<P>(self.placement, self.node).len()).sum()
    }

    /// The `wanted` groups, after the index of each matrix that has any.
    fn visit(self, wanted: Range<usize>) -> impl Iterator<Item = (usize, Groups<P>)> {
        let mut passed = 0;
        self.extents.enumerate().filter_map(move |(matrix, extent)| {
            let part = extent.groups::<P>(self.placement, self.node);
            let [start, end] = [wanted.start, wanted.end].map(|group| group.saturating_sub(passed).min(part.len()));
            passed += part.len();
            (start < end).then(|| (matrix, Groups::streams(part, start..end)))
        })
    }
}

/// How many panels a product takes at once, when each of its matrices has a single token.
#[derive(Clone, Copy, PartialEq)]
pub enum Breadth {
    /// One, since it is so small that some threads would otherwise have nothing. A core reads only so fast.
    Narrow,
    /// Two from each matrix of a gate. Were the matrices read in turn, each stream would keep stopping, and its prefetcher with it.
    Paired,
    /// A whole group, as always with several tokens.
    Whole,
}

impl Breadth {
    pub fn of(placement: &Placement, outputs: &Outputs<'_>) -> Self {
        if outputs.has_single_tokens() {
            Self::for_one(placement, outputs.extents(), outputs.is_gated())
        } else {
            Self::Whole
        }
    }

    fn for_one(placement: &Placement, extents: impl Iterator<Item = Extent>, is_gated: bool) -> Self {
        let panels = if is_gated { PANEL_GROUP / 2 } else { PANEL_GROUP };
        match extents.map(|extent| extent.panels / panels).sum::<usize>() < FEWEST_GROUPS * placement.threads() {
            true => Self::Narrow,
            false if is_gated => Self::Paired,
            false => Self::Whole,
        }
    }
}

/// Has `work` do each group of each of `outputs`, which are narrowed to their experts.
pub fn for_groups<const P: usize>(
    pool: &mut Pool,
    outputs: &Outputs<'_>,
    work: impl Fn(&Output<'_>, Groups<P>) + Sync,
) {
    let (placement, panel_lines) = (&*pool.placement(), outputs.shape().panel_lines());
    let each = groups_per_task(panel_lines, P);
    let tour = |node| Tour::<_, P> { extents: outputs.extents(), placement, node };
    let tasks = |node| tour(node).groups().div_ceil(each);
    pool.run_on_nodes(tasks, BATCH_LINES.div_ceil(each * P * panel_lines.max(1)), |node, tasks| {
        for (matrix, groups) in tour(node).visit(tasks.start * each..tasks.end * each) {
            work(&outputs.nth(matrix), groups);
        }
    });
}

/// Those of the product that writes `outputs`.
pub fn leads_of_outputs(placement: &Placement, outputs: &Outputs<'_>) -> Option<Leads> {
    leads(placement, outputs.extents(), Breadth::of(placement, outputs), |matrix| {
        let output = outputs.nth(matrix);
        [0, 1].map(|index| output.factors().get(index).map(|factor| factor.matrix))
    })
}

/// Those of `op`, if it is a product whose weights are known before the step.
pub fn leads_of_op(placement: &Placement, weights: &Weights, op: &Op, class: RowClass) -> Option<Leads> {
    let Op::Fused(FusedOp::Linear(linear)) = op else { return None };
    let matrices =
        linear.segments.iter().map(|segment| weights.get(segment.weight).ok()).collect::<Option<Vec<_>>>()?;
    let factors = if matches!(linear.epilogue, Epilogue::Gate { .. }) { 2 } else { 1 };
    let outputs = Vec::from_iter(matrices.chunks(factors));
    let extents = outputs.iter().map(|factors| Extent { panels: factors[0].shape.panels(), expert: None });
    let breadth =
        if class == RowClass::One { Breadth::for_one(placement, extents.clone(), factors > 1) } else { Breadth::Whole };
    leads(placement, extents, breadth, |matrix| [0, 1].map(|index| outputs[matrix].get(index).copied()))
}

fn leads<'a>(
    placement: &Placement,
    extents: impl Iterator<Item = Extent> + Clone,
    breadth: Breadth,
    factors_of: impl Fn(usize) -> [Option<Packed<'a>>; 2],
) -> Option<Leads> {
    match breadth {
        Breadth::Narrow => leads_in_groups_of::<1>(placement, extents, factors_of),
        Breadth::Paired => leads_in_groups_of::<2>(placement, extents, factors_of),
        Breadth::Whole => leads_in_groups_of::<PANEL_GROUP>(placement, extents, factors_of),
    }
}

fn leads_in_groups_of<'a, const P: usize>(
    placement: &Placement,
    extents: impl Iterator<Item = Extent> + Clone,
    factors_of: impl Fn(usize) -> [Option<Packed<'a>>; 2],
) -> Option<Leads> {
    extents.clone().next()?;
    let shape = factors_of(0)[0]?.shape;
    if matches!(shape.encoding, Encoding::Affine(format) if is_decoded_in_blocks(format)) {
        return None;
    }
    let (panel_lines, batch) = (shape.panel_lines(), groups_per_task(shape.panel_lines(), P));
    let lead = |thread: usize| {
        let tour = Tour::<_, P> { extents: extents.clone(), placement, node: placement.node_of(thread) };
        let tasks = placement.share(thread, 0..tour.groups().div_ceil(batch));
        let (matrix, groups) = tour.visit(tasks.start * batch..tasks.end * batch).next()?;
        let (lines, panels) = (groups.firsts.len() * panel_lines, groups.panels().next()?);
        let starts =
            factors_of(matrix).into_iter().flatten().flat_map(|it| panels.map(|panel| it.panel(panel).as_ptr()));
        Some(Lead::new(starts, lines))
    };
    Some((0..placement.threads()).map(|thread| lead(thread).unwrap_or_default()).collect())
}

#[test]
fn each_panel_is_in_one_group_on_the_node_whose_memory_holds_it() {
    let placement = &Placement::new(&crate::placement::pretend_nodes(&[4, 2, 2]), 8);
    let dense = [160, 32, 64].map(|panels| Extent { panels, expert: None });
    let experts = [3, 7, 8, 15].map(|expert| Extent { panels: 12, expert: Some([expert, 16]) });
    for extents in [&dense[..], &experts] {
        let mut seen = std::collections::HashSet::new();
        for node in 0..placement.nodes() {
            let tour = || Tour::<_, 4> { extents: extents.iter().copied(), placement, node };
            let visits = (0..tour().groups()).step_by(7).flat_map(|first| tour().visit(first..first + 7));
            for (matrix, panels) in visits.flat_map(|(matrix, groups)| groups.panels().map(move |it| (matrix, it))) {
                let Extent { panels: each, expert } = extents[matrix];
                let [expert, experts] = expert.unwrap_or([0, 1]);
                let held = placement.part(node, experts * each);
                assert!(
                    panels.iter().all(|panel| held.contains(&(expert * each + panel)) && seen.insert((matrix, *panel)))
                );
            }
        }
        assert_eq!(seen.len(), extents.iter().map(|extent| extent.panels).sum::<usize>());
    }
}
