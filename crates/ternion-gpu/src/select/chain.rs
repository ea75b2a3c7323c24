//! Launches of `ring_gemv.cu`: for the products of one op, and for those of neighbouring ops together.

use std::ops::Range;

use ternion_plan::{Program, RowClass, Sizes, Value};

use super::WARP;
use super::link::{Link, Room};
use crate::launch::{Arg, Launch, args};
use crate::source::{Source, kernel_file};
use crate::target::Target;

/// Those that multiply.
pub const WARPS: usize = 16;
const FINISHERS: usize = 3;
/// As in `ring_chain.cuh`.
const MOST_LINKS: usize = 8;
const MOST_STAGES: usize = 12;
/// Of shared memory, so that the next kernel may start beside this one.
pub const LEFT_BYTES: usize = 28 << 10;
/// The definitions of a link that `prelude.cuh` takes, which is not in its namespace.
const ACTIVATION_CONSTANTS: [&str; 3] = ["LIMIT", "SLOPE", "OF_UP"];

impl Room {
    fn of(links: &[Link]) -> Self {
        let most = |part: fn(&Self) -> usize| links.iter().map(|link| part(&link.room)).max().unwrap_or(0);
        Self {
            stage: most(|it| it.stage),
            sums: most(|it| it.sums),
            inputs: most(|it| it.inputs),
            panel_sums: most(|it| it.panel_sums),
        }
    }

    /// As `ring_chain.cuh` lays it out.
    fn bytes(self, stages: usize) -> usize {
        stages * (self.stage + 16) + 2 * (self.sums + 16) + 8 * MOST_LINKS + self.inputs + self.panel_sums
    }
}

/// Those that the ring has, or `None` if they would be too few.
pub fn stages(target: Target, room: Room) -> Option<usize> {
    let left = if target.has_dependent_launch() { LEFT_BYTES } else { 0 };
    let stages = (target.shared_bytes - left).checked_sub(room.bytes(0))? / (room.stage + 16);
    (stages >= 2).then_some(stages.min(MOST_STAGES))
}

/// Each of `links` needs the one before it.
pub fn in_turn(target: Target, links: Vec<Link>) -> Option<Launch> {
    let afters = Vec::from_iter(0..links.len());
    launch(target, links, &afters)
}

/// `afters` has how many links each must wait for. `None` if they do not fit together.
fn launch(target: Target, links: Vec<Link>, afters: &[usize]) -> Option<Launch> {
    let room = Room::of(&links);
    let stages = stages(target, room).filter(|_| links.len() <= MOST_LINKS)?;
    // With no more than it can use, it may start beside a kernel that has much shared memory.
    let stages =
        links.iter().map(|link| link.stages).sum::<Option<usize>>().map_or(stages, |used| used.clamp(2, stages));
    let files = [
        kernel_file!("tensor_core.cuh"),
        kernel_file!("ring.cuh"),
        kernel_file!("bulk_copy.cuh"),
        kernel_file!("ring_chain.cuh"),
        kernel_file!("ring_gemv.cu"),
    ];
    let (blocks, x) = (target.multiprocessors, links[0].x);
    let mut source = Source::new(&files)
        .with_parts(links.iter().map(|link| link.source.clone()).collect())
        .define("LINKS", links.len())
        .define("FOR_EACH_LINK(X)", Vec::from_iter((0..links.len()).map(|index| format!("X({index})"))).join(" "))
        .define("GRID_BLOCKS", blocks)
        .define("WARPS", WARPS)
        .define("FINISHERS", FINISHERS)
        .define("STAGES", stages)
        .define("STAGE_BYTES", room.stage)
        .define("SUMS_BYTES", room.sums)
        .define("INPUT_BYTES", room.inputs)
        .define("SHARED_BYTES", room.bytes(stages));
    for name in ACTIVATION_CONSTANTS {
        let mut given = links.iter().filter_map(|link| link.source.definition(name));
        let Some(first) = given.next() else { continue };
        source = given.all(|other| other == first).then(|| source.define(name, first))?;
    }
    let packed = afters.iter().rev().fold(0, |packed, &after| packed << 8 | after as u64);
    let of_links = links.iter().flat_map(|link| link.args.iter().copied());
    let args = of_links.chain(args![counters: Arg::Counters, afters: Arg::Wide(packed)]).collect();
    let threads = (WARPS + FINISHERS + 1) * WARP;
    let mut launch = Launch::new(source, "ring_gemv", threads, args, move |sizes| [blocks * sizes.rows(x).min(1), 1]);
    launch.shared_bytes = room.bytes(stages);
    launch.is_cooperative = packed > 0 || links.iter().any(|link| link.is_cooperative);
    launch.links = links;
    Some(launch)
}

/// Launches that each stand for a run of a program's ops, whose own are `ops`, in steps of one number of rows. They are in the
/// order of their first ops.
pub fn chains(target: Target, program: &Program<'_>, ops: &[Vec<Launch>]) -> Vec<(Range<usize>, Launch)> {
    let mut chains = Vec::new();
    for rows in program.class.least()..=program.class.most().min(RowClass::FEW).min(program.capacity.tokens) {
        let sizes = Sizes { tokens: rows, sequences: rows, outputs: rows, ..program.capacity };
        let links = Vec::from_iter(ops.iter().map(|launches| links_in(launches, &sizes)));
        let mut start = 0;
        for run in links.chunk_by(|a, b| a.first().zip(b.first()).is_some_and(|(a, b)| a.x.rows == b.x.rows)) {
            let mut rest = run;
            while !rest.is_empty() {
                let chained = |count: usize| {
                    let links = rest[..count].concat();
                    let afters = afters(program, &links);
                    Some((count, launch(target, links, &afters)?.only_for(rest[0][0].x, rows..=rows)))
                };
                let longest = (2..=rest.len().min(MOST_LINKS)).rev().find_map(chained);
                let count = longest.as_ref().map_or(1, |&(count, _)| count);
                chains.extend(longest.map(|(_, launch)| (start..start + count, launch)));
                (start, rest) = (start + count, &rest[count..]);
            }
        }
    }
    chains.sort_by_key(|(ops, _)| ops.start);
    chains
}

/// An op's links, if they are all that it launches in a step.
fn links_in<'a>(launches: &'a [Launch], sizes: &Sizes) -> &'a [Link] {
    match Vec::from_iter(launches.iter().filter(|launch| launch.runs_in(sizes)))[..] {
        [only] => &only.links,
        _ => &[],
    }
}

/// How many links each must wait for: up to the last that writes what it touches, or touches what it writes. Values share
/// their room, so this goes by their addresses.
fn afters(program: &Program<'_>, links: &[Link]) -> Vec<usize> {
    let overlap = |a: Value, b: Value| {
        let [at, other] = [a, b].map(|value| program.address(value));
        let [end, other_end] = [at.offset + program.capacity.bytes(a), other.offset + program.capacity.bytes(b)];
        at.buffer == other.buffer && at.offset < other_end && other.offset < end
    };
    let touched = |link: &Link| {
        let values = link
            .args
            .iter()
            .filter_map(|it| if let Arg::Value(value) = it.arg { Some((it.name, value)) } else { None });
        Vec::from_iter(values.map(|(name, value)| (value, ["out", "chosen", "shares"].contains(&name))))
    };
    let touched = Vec::from_iter(links.iter().map(touched));
    let mut after = 0;
    let of_link = |(index, own): (usize, &Vec<(Value, bool)>)| {
        let clashes = |earlier: &Vec<(Value, bool)>| {
            own.iter().any(|&(a, writes)| earlier.iter().any(|&(b, wrote)| (writes || wrote) && overlap(a, b)))
        };
        after = touched[..index].iter().rposition(clashes).map_or(0, |last| last + 1).max(after);
        after
    };
    touched.iter().enumerate().map(of_link).collect()
}
