//! Launches bound to memory, once, and recorded for each step.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use ternion_plan::{ALIGNMENT, Error, Program, Result, RowClass, Rows, Sizes, Value};
use wgpu::{BindGroup, Buffer, BufferBinding, BufferUsages, ComputePass, ComputePassDescriptor, QuerySet};

use crate::device::Gpu;
use crate::launch::{Arg, Binding, Launch, RowSlice};
use crate::pipelines::{Pipeline, Pipelines};
use crate::queue::Queue;
use crate::watchdog::{GRID_WIDTH, Part, Speed};
use crate::weights::Weights;

/// The most that prefill puts in one submission, which is about a layer. The GPU starts on it while the next is
/// recorded.
const PREFILL_DISPATCHES: usize = 12;

/// How one op's rows are cut, so that each binding fits, and where its rooms lie.
pub struct Slicing {
    slices: Vec<Range<usize>>,
    /// Each is as large as any launch needs it.
    rooms: BTreeMap<&'static str, Range<u64>>,
}

impl Slicing {
    pub fn new(launches: &[Launch], class: RowClass, capacity: Sizes, binding_bytes: u64) -> Result<Self, String> {
        let bindings = || launches.iter().flat_map(|launch| &launch.bindings);
        let rows = launches.first().map_or(0, |launch| count(launch.rows, capacity)).min(class.most());
        // The most rows that fit, and the fewest after which every value's next row is aligned.
        let mut most = usize::MAX;
        let mut granule = 1;
        for &binding in bindings() {
            let (fixed, row_bytes) = match binding {
                Binding::Rows(value) => (0, value.row_bytes() as u64),
                Binding::Whole(value) => (capacity.bytes(value), 0),
                Binding::Room(room) => (room.bytes as u64, room.row_bytes as u64),
                Binding::Weights(_) | Binding::Points(_) => continue,
            };
            let left = binding_bytes.checked_sub(fixed).ok_or_else(|| format!("a value of {fixed} bytes"))?;
            most = most.min(left.checked_div(row_bytes).map_or(usize::MAX, |rows| rows as usize));
            if let Binding::Rows(_) = binding {
                granule = granule.max(ALIGNMENT as usize >> row_bytes.trailing_zeros().min(ALIGNMENT.ilog2()));
            }
        }
        let length = if rows <= most { rows.max(1) } else { most - most % granule };
        if length == 0 || length < rows && launches.iter().any(|launch| !launch.sliceable) {
            return Err(format!("values of {rows} rows"));
        }
        let (mut rooms, mut end) = (BTreeMap::<_, Range<u64>>::new(), 0);
        for &binding in bindings() {
            if let Binding::Room(room) = binding {
                let place = rooms.entry(room.name).or_default();
                place.end = place.end.max((room.bytes + length * room.row_bytes).max(1) as u64);
            }
        }
        for place in rooms.values_mut() {
            *place = end..end + place.end.next_multiple_of(ALIGNMENT);
            end = place.end;
        }
        let slices = (0..rows.max(1)).step_by(length).map(|first| first..rows.min(first + length));
        Ok(Self { slices: slices.collect(), rooms })
    }

    #[cfg(test)]
    pub fn slices(&self) -> usize {
        self.slices.len()
    }

    pub fn workspace_bytes(&self) -> u64 {
        self.rooms.values().last().map_or(0, |place| place.end)
    }
}

fn count(rows: Rows, sizes: Sizes) -> usize {
    sizes.rows(Value { id: 0, rows, width: 1, dtype: ternion_plan::DType::F32 })
}

/// What launches are bound to.
pub struct Memory<'a> {
    pub program: &'a Program<'a>,
    pub buffers: &'a [Buffer],
    pub weights: &'a Weights,
    pub workspace: &'a Buffer,
}

impl Memory<'_> {
    fn binding(&self, binding: Binding, slicing: &Slicing, slice: &Range<usize>) -> BufferBinding<'_> {
        let (value, rows) = match binding {
            Binding::Weights(piece) => return self.weights.binding(piece),
            Binding::Points(lattice) => return self.weights.points(lattice),
            Binding::Room(room) => {
                let Range { start, end } = slicing.rooms[room.name];
                return BufferBinding { buffer: self.workspace, offset: start, size: (end - start).try_into().ok() };
            }
            Binding::Rows(value) => (value, slice.clone()),
            Binding::Whole(value) => (value, 0..self.program.capacity.rows(value)),
        };
        let address = self.program.address(value);
        let row_bytes = value.row_bytes() as u64;
        // Buffers have padding at their end for this.
        let size = (rows.len() as u64 * row_bytes).max(1).next_multiple_of(16).try_into().ok();
        BufferBinding {
            buffer: &self.buffers[address.buffer],
            offset: address.offset + rows.start as u64 * row_bytes,
            size,
        }
    }
}

struct Dispatch {
    launch: Launch,
    pipeline: Pipeline,
    group: BindGroup,
    slice: Range<usize>,
}

impl Dispatch {
    fn step(&self, sizes: Sizes) -> RowSlice {
        let rows = count(self.launch.rows, sizes).min(self.slice.end).saturating_sub(self.slice.start);
        RowSlice { sizes, rows, is_first: self.slice.start == 0 }
    }

    fn record(&self, pass: &mut ComputePass<'_>, sizes: Sizes, part: &Part) {
        let step = self.step(sizes);
        let groups = part.groups.len();
        let mut words = [0; 32];
        words[..2].copy_from_slice(&[part.all_groups as u32, part.groups.start as u32]);
        for (word, arg) in words[2..].iter_mut().zip(&self.launch.args) {
            *word = match arg {
                Arg::Bits(bits) => *bits,
                Arg::PerStep(word) => word(step) as u32,
            };
        }
        pass.set_pipeline(&self.pipeline.raw);
        pass.set_bind_group(0, &self.group, &[]);
        pass.set_immediates(0, bytemuck::cast_slice(&words[..2 + self.launch.args.len()]));
        pass.dispatch_workgroups(groups.min(GRID_WIDTH) as u32, groups.div_ceil(GRID_WIDTH) as u32, 1);
    }
}

/// A program's dispatches, op by op.
pub struct Compiled {
    ops: Vec<Vec<Dispatch>>,
    speed: Speed,
}

impl Compiled {
    pub fn new(
        device: &Gpu,
        pipelines: &Pipelines,
        memory: &Memory<'_>,
        ops: &[(Vec<Launch>, Slicing)],
    ) -> Result<Self> {
        let dispatch = |launch: &Launch, slicing: &Slicing, slice: &Range<usize>| {
            let pipeline = pipelines.get(&launch.shader).clone();
            let entry = |(binding, &it)| wgpu::BindGroupEntry {
                binding,
                resource: wgpu::BindingResource::Buffer(memory.binding(it, slicing, slice)),
            };
            let entries: Vec<_> = (0..).zip(&launch.bindings).map(entry).collect();
            let descriptor =
                wgpu::BindGroupDescriptor { label: Some(launch.name), layout: &pipeline.layout, entries: &entries };
            let group = device.raw.create_bind_group(&descriptor);
            Dispatch { launch: launch.clone(), pipeline, group, slice: slice.clone() }
        };
        let of_op = |(launches, slicing): &(Vec<Launch>, Slicing)| {
            let pairs = slicing.slices.iter().flat_map(|slice| launches.iter().map(move |launch| (launch, slice)));
            pairs.map(|(launch, slice)| dispatch(launch, slicing, slice)).collect()
        };
        let ops = ops.iter().map(of_op).collect();
        device.check()?;
        Ok(Self { ops, speed: device.features.speed })
    }

    pub fn run(&self, queue: &mut Queue, sizes: Sizes) -> Result<()> {
        let is_decode = sizes.tokens == sizes.sequences;
        let at_once = if is_decode { usize::MAX } else { PREFILL_DISPATCHES };
        self.record(queue, &self.ops, sizes, at_once, None)
    }

    /// Submits as it goes, whenever a submission is full or has `at_once` dispatches. `timestamps` are a set, and the
    /// first of two places in it for the start and the end of it all.
    fn record(
        &self,
        queue: &mut Queue,
        ops: &[Vec<Dispatch>],
        sizes: Sizes,
        at_once: usize,
        timestamps: Option<(&QuerySet, u32)>,
    ) -> Result<()> {
        let parts = ops.iter().flatten().flat_map(|dispatch| {
            dispatch.launch.parts(dispatch.step(sizes), self.speed).map(move |part| (dispatch, part))
        });
        let mut parts = parts.peekable();
        let mut is_first = true;
        loop {
            let admitted = std::iter::from_fn(|| parts.next_if(|(_, part)| queue.load.admit(part)));
            let admitted = Vec::from_iter(admitted.take(at_once));
            let is_last = parts.peek().is_none();
            let timestamp_writes =
                timestamps.filter(|_| is_first || is_last).map(|(query_set, index)| wgpu::ComputePassTimestampWrites {
                    query_set,
                    beginning_of_pass_write_index: is_first.then_some(index),
                    end_of_pass_write_index: is_last.then_some(index + 1),
                });
            let mut pass = queue.encoder().begin_compute_pass(&ComputePassDescriptor { label: None, timestamp_writes });
            admitted.iter().for_each(|(dispatch, part)| dispatch.record(&mut pass, sizes, part));
            drop(pass);
            if is_last {
                return Ok(());
            }
            queue.flush()?;
            is_first = false;
        }
    }

    pub fn run_timed(&self, device: &Gpu, queue: &mut Queue, sizes: Sizes) -> Result<Vec<Duration>> {
        if !device.raw.features().contains(wgpu::Features::TIMESTAMP_QUERY) {
            return Err(Error::Device(format!("{}: {} cannot time its work", device.info.kind, device.info.name)));
        }
        let mut ticks = vec![[0u64; 2]; self.ops.len()];
        let at_once = wgpu::QUERY_SET_MAX_QUERIES as usize / 2;
        for (ops, ticks) in self.ops.chunks(at_once).zip(ticks.chunks_mut(at_once)) {
            let count = 2 * ops.len() as u32;
            let ty = wgpu::QueryType::Timestamp;
            let bytes = size_of_val(ticks);
            let query_set = &device.raw.create_query_set(&wgpu::QuerySetDescriptor { label: None, ty, count });
            let results = device.buffer(bytes as u64, BufferUsages::QUERY_RESOLVE | BufferUsages::COPY_SRC)?;
            for (op, index) in ops.chunks(1).zip((0..).step_by(2)) {
                self.record(queue, op, sizes, usize::MAX, Some((query_set, index)))?;
            }
            queue.encoder().resolve_query_set(query_set, 0..count, &results, 0);
            let ticket = queue.start_read(&results, 0, bytes)?;
            queue.finish_read(ticket, bytemuck::cast_slice_mut(ticks))?;
        }
        let seconds = f64::from(device.queue.get_timestamp_period()) * 1e-9;
        Ok(ticks
            .iter()
            .map(|[start, end]| Duration::from_secs_f64(end.saturating_sub(*start) as f64 * seconds))
            .collect())
    }
}
