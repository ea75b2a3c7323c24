//! Launches for products on matrix instructions. Each reads what `prepare_input` wrote.

use std::sync::Arc;

use ternion_gpu_common::packing::{self, padded};
use ternion_plan::{Layout, Linear, Sizes};

use super::product::{Narrow, Product, Route};
use super::schedule::Schedule;
use super::tiling::{self, Span, Tiling};
use super::{Selector, WARP};
use crate::driver::Boxes;
use crate::launch::{Arg, Argument, Base, Launch, args, fields_of};
use crate::source::kernel_file;
use crate::target::MatrixUnits;

/// The tokens that go over the weights together. Their inputs stay in L2 meanwhile.
const BAND_TOKENS: usize = 2048;

impl Selector {
    /// One of these runs in each step. `prepare_input` has taken `prepared_bytes` of the workspace.
    pub(super) fn gemm(
        &self,
        product: Product<'_>,
        units: MatrixUnits,
        narrow: Narrow,
        prepared_bytes: u64,
    ) -> Vec<Launch> {
        let tiles = if let Route::Grouped(grouping) = product.route {
            &[grouping.tile]
        } else {
            tiling::tiles(units, self.class)
        };
        let warpgroups = match units {
            MatrixUnits::MatrixCores => return vec![self.gemm_on_matrix_cores(product, tiles[0])],
            MatrixUnits::TensorCores => false,
            MatrixUnits::Warpgroups => true,
        };
        let span = Span::new(product.linear.layout(), narrow);
        let tilings = tiles.iter().map(|&tile| Tiling::new(self, product, span, warpgroups, tile));
        let tilings = Vec::from_iter(tilings.filter(|tiling| tiling.stages(span, self.target.shared_bytes) >= 2));
        let schedules =
            Arc::<[_]>::from_iter(tilings.iter().map(|&tiling| self.schedule(product, span, tiling, warpgroups)));
        let launch = |(index, &tiling): (usize, &Tiling)| {
            let schedules = schedules.clone();
            self.on_tensor_cores(product, narrow, warpgroups, tiling, prepared_bytes).only_if(move |sizes| {
                let cycles = schedules.iter().map(|(schedule, tiles)| schedule.cycles(tiles(sizes)));
                cycles.enumerate().min_by_key(|&(_, cycles)| cycles).is_some_and(|(quickest, _)| quickest == index)
            })
        };
        tilings.iter().enumerate().map(launch).collect()
    }

    /// With it, the tiles that its workers have in a step.
    fn schedule(
        &self,
        product: Product<'_>,
        span: Span,
        tiling: Tiling,
        warpgroups: bool,
    ) -> (Schedule, impl Fn(&Sizes) -> usize + Copy + Send + Sync + use<>) {
        let is_grouped = matches!(product.route, Route::Grouped(_));
        let steps = if is_grouped { 1 } else { tiling.steps(span, product.linear.segments[0].weight) };
        let down = product.row_tiles(tiling.slots() / product.matrices()).div_ceil(tiling.cluster);
        let across = product.token_tiles(tiling.tokens);
        (Schedule::new(tiling, span, steps, self.target.multiprocessors, warpgroups), move |sizes: &Sizes| {
            down * across(sizes)
        })
    }

    fn on_tensor_cores(
        &self,
        product: Product<'_>,
        narrow: Narrow,
        warpgroups: bool,
        tiling: Tiling,
        prepared_bytes: u64,
    ) -> Launch {
        let span = Span::new(product.linear.layout(), narrow);
        let Tiling { tokens: tile, row_fragments, row_warps, token_warps, depth, cluster, resident, .. } = tiling;
        let in_place = self.reads_input_in_place(product);
        let stages = tiling.stages(span, self.target.shared_bytes);

        let common = [
            kernel_file!("tensor_core.cuh"),
            kernel_file!("gemm_stage.cuh"),
            kernel_file!("quarter.cuh"),
            kernel_file!("gemm_weights.cuh"),
            kernel_file!("gemm_schedule.cuh"),
            kernel_file!("gemm_results.cuh"),
        ];
        let own: &[_] = match warpgroups {
            true => &[
                kernel_file!("warpgroup.cuh"),
                kernel_file!("ring.cuh"),
                kernel_file!("bulk_copy.cuh"),
                kernel_file!("gemm_warpgroup.cu"),
            ],
            false => &[kernel_file!("gemm_fetch.cuh"), kernel_file!("gemm.cu")],
        };
        let source = product
            .source(&[&common, own].concat())
            .define("NARROW", narrow.multiplied())
            .define("WARPGROUPS", warpgroups)
            .define("PREPARED", !in_place)
            .define("SORTED", self.sorts_inputs(product))
            .define("RAGGED", product.linear.segments.iter().any(|it| it.weight.rows % (16 * row_fragments) != 0))
            .define("ROW_FRAGMENTS", row_fragments)
            .define("TOKEN_FRAGMENTS", tile / (8 * token_warps))
            .define("ROW_WARPS", row_warps)
            .define("TOKEN_WARPS", token_warps)
            .define("DEPTH", depth)
            .define("STAGES", stages)
            .define("CLUSTER", cluster)
            .define("RESIDENT", resident)
            .define("BAND", BAND_TOKENS / tile);

        let row_tiles = product.row_tiles(tiling.slots() / product.matrices());
        let is_grouped = matches!(product.route, Route::Grouped(_));
        let (schedule, tiles) = self.schedule(product, span, tiling, warpgroups);
        let grid = move |sizes: &Sizes| [schedule.workers(tiles(sizes)) * cluster, 1];
        let [inputs, records] = self.prepared_offsets(product);
        let rest = [
            args![prepared: if in_place { Arg::NULL } else { Arg::Workspace(records) }],
            fields_of("sharing", args![partials: Arg::Workspace(prepared_bytes), arrivals: Arg::Counters]),
            args![tokens: Arg::RowsOf(product.linear.x), row_tiles, sharers: Arg::Counted],
        ];
        let launch = if warpgroups {
            let warps = tiling.warps();
            // Every fourth warp shares 512 registers in whole eights, of which a copying warp keeps 40.
            let pool = 512 / (warps / 4 + 1) / 8 * 8 * (warps / 4 + 1);
            let registers =
                if row_fragments * tile >= 128 && resident == 1 { (pool - 40) / (warps / 4) / 8 * 8 } else { 0 };
            let source = source
                .define("REGISTERS", registers)
                .define("NARROWEST", if is_grouped { (tile / 32).max(2) } else { tile / 8 })
                .define("GROUP_PARTS", if row_fragments * tile > 128 { 1 } else { 2 });
            let threads = (warps + if registers > 0 { 4 } else { 1 }) * WARP;
            let maps = self.maps(product, narrow, span, tiling);
            Launch::new(source, "gemm_warpgroup", threads, [maps, product.args(rest.concat())].concat(), grid)
        } else {
            let args = product.args(
                [args![x: if in_place { product.linear.x.into() } else { Arg::Workspace(inputs) }], rest.concat()]
                    .concat(),
            );
            Launch::new(source, "gemm", tiling.warps() * WARP, args, grid)
        };
        let mut launch = launch.counting(move |sizes| schedule.sharers(tiles(sizes)));
        // `AlignedShared` needs 1,024 bytes, and the barriers follow the stages.
        launch.shared_bytes = stages * tiling.stage_bytes(span) + 1024 + if warpgroups { 512 } else { 0 };
        // There are fewer pieces of shared tiles than twice the workers.
        let pieces = if is_grouped { 0 } else { 2 * schedule.most_workers * cluster };
        launch.workspace_bytes = prepared_bytes + (pieces * tile * tiling.slots() * size_of::<f32>()) as u64;
        launch
    }

    /// `Maps` in `gemm_warpgroup.cu`.
    fn maps(&self, product: Product<'_>, narrow: Narrow, span: Span, tiling: Tiling) -> Vec<Argument> {
        let pitch = padded(product.cols()) * narrow.size();
        let (base, offset) = match self.reads_input_in_place(product) {
            true => (Base::Value(product.linear.x), 0),
            false => (Base::Workspace, self.prepared_offsets(product)[0]),
        };
        let inputs = Boxes {
            offset,
            pitch,
            row_bytes: pitch,
            rows: self.prepared_rows(product),
            box_bytes: 128,
            box_rows: tiling.tokens / tiling.cluster,
        };
        let layout = product.linear.layout();
        let is_direct = matches!((layout, narrow), (Layout::Dense(_), Narrow::Of(_)) | (_, Narrow::E4m3));
        let is_interleaved = is_direct && tiling.row_fragments < product.matrices();
        let code_bytes = padded(product.cols()) / span.cols * span.code_bytes;
        let pitch = packing::row_bytes(layout, product.cols());
        // Every map must be valid, so those that are not needed repeat another.
        let map = |segment: usize, of_scalings: bool| {
            let weight = product.linear.segments.get(segment).unwrap_or(&product.linear.segments[0]).weight;
            let codes = Boxes {
                offset: 0,
                pitch,
                row_bytes: code_bytes,
                rows: weight.experts * weight.rows,
                box_bytes: tiling.depth * span.code_bytes,
                box_rows: if is_interleaved { 8 } else { tiling.slots() / product.matrices() },
            };
            let box_bytes = tiling.slot_scaling_bytes(span);
            let scalings = Boxes { offset: code_bytes as u64, row_bytes: pitch - code_bytes, box_bytes, ..codes };
            Arg::Map(Base::Weight(weight), if of_scalings && box_bytes > 0 { scalings } else { codes })
        };
        let codes = (0..Linear::MAX_SEGMENTS).flat_map(|segment| args![codes: map(segment, false)]);
        let scalings = (0..Linear::MAX_SEGMENTS).flat_map(|segment| args![scalings: map(segment, true)]);
        fields_of("maps", args![tokens: Arg::Map(base, inputs)].into_iter().chain(codes).chain(scalings).collect())
    }
}
