//! Launches for routing, and for mixtures of experts.

use ternion_plan::{
    ALIGNMENT, ExpertGroups, Layout, Linear, Moe, Routing, RowClass, ScoreFunction, SharedExpert, Sizes, Value, Weight,
};

use super::product::{Product, Route};
use super::{Selector, WARP, affine_gemv, float_gemm, gemv, link, tiling};
use crate::launch::{Arg, Argument, GRID_AXIS_LIMIT, Launch, args, fields_of};
use crate::source::{Source, kernel_file};

/// Grouped experts take the ring while each expects no more tokens than this, so that few of them need a second tile.
const RING_TOKENS_EACH: usize = 5;

/// Of `experts.cu`.
const THREADS: usize = 256;
/// `ExpertTile` in `routing.cuh`.
const TILE_BYTES: usize = 16;

/// A step's choices sorted by expert and cut into tiles, at the start of the workspace.
#[derive(Clone, Copy)]
pub struct Grouping {
    pub chosen: Value,
    experts: usize,
    /// The most choices in a tile.
    pub tile: usize,
    /// Of the order, and of the places, which follow it. Then come the tiles.
    order_bytes: u64,
    pub bytes: u64,
}

impl Grouping {
    fn new(chosen: Value, experts: usize, tile: usize, capacity: Sizes) -> Self {
        let order_bytes = capacity.bytes(chosen).next_multiple_of(ALIGNMENT);
        let grouping = Self { chosen, experts, tile, order_bytes, bytes: 0 };
        let tiles = (grouping.most_tiles(&capacity) * TILE_BYTES) as u64;
        Self { bytes: 2 * order_bytes + tiles.next_multiple_of(ALIGNMENT), ..grouping }
    }

    /// `Routes::places` in `routing.cuh`.
    pub fn places(self) -> Arg {
        Arg::Workspace(self.order_bytes)
    }

    /// As `most_tiles` in `routing.cuh` counts them.
    pub fn most_tiles(self, sizes: &Sizes) -> usize {
        let choices = sizes.rows(self.chosen) * self.chosen.width;
        choices / self.tile + choices.min(self.experts)
    }

    fn launch(self) -> Launch {
        let Self { chosen, experts, tile, .. } = self;
        let args = [Routes::from(self).args(), args![tokens: Arg::RowsOf(chosen), tile]].concat();
        let mut launch = Launch::new(source(experts, chosen.width), "group_by_expert", THREADS, args, move |sizes| {
            [if sizes.rows(chosen) > 0 { experts } else { 0 }, 1]
        });
        launch.workspace_bytes = self.bytes;
        launch
    }
}

/// `Routes` in `routing.cuh`.
#[derive(Default)]
pub struct Routes {
    pub chosen: Option<Value>,
    pub routing: Option<Routing>,
    pub grouping: Option<Grouping>,
}

impl Routes {
    pub fn args(self) -> Vec<Argument> {
        let (logits, shares) = self.routing.map(|routing| (routing.logits, routing.shares)).unzip();
        let [order, places, tiles] =
            [0, 1, 2].map(|part| self.grouping.map_or(Arg::NULL, |it| Arg::Workspace(part * it.order_bytes)));
        let ranking = self.routing.and_then(|routing| routing.ranking).or(logits);
        let renormalize = self.routing.is_some_and(|routing| routing.renormalize);
        let is_sigmoid = self.routing.is_some_and(|routing| match routing.score {
            ScoreFunction::Softmax => false,
            ScoreFunction::Sigmoid => true,
        });
        let bias = self.routing.and_then(|routing| routing.bias);
        let factors = self.routing.and_then(|routing| routing.factors);
        fields_of(
            "routes",
            args![logits, ranking, bias, factors, chosen: self.chosen, shares, order, places, tiles, renormalize, is_sigmoid],
        )
    }
}

impl From<Routing> for Routes {
    fn from(routing: Routing) -> Self {
        Self { chosen: Some(routing.chosen), routing: Some(routing), grouping: None }
    }
}

impl From<Grouping> for Routes {
    fn from(grouping: Grouping) -> Self {
        Self { chosen: Some(grouping.chosen), routing: None, grouping: Some(grouping) }
    }
}

/// `Addends` in `routing.cuh`.
#[derive(Clone, Copy, Default)]
pub struct Addends {
    pub residual: Option<Value>,
    pub shared: Option<SharedExpert>,
}

impl Addends {
    pub fn args(self) -> Vec<Argument> {
        let shared = self.shared.map(|it| it.product);
        fields_of("addends", args![residual: self.residual, shared, shared_gate: self.shared.and_then(|it| it.gate)])
    }
}

impl Selector {
    pub(super) fn indexed_matmul(&self, x: Value, weight: Weight, chosen: Value, out: Value) -> Option<Vec<Launch>> {
        let linear = &Linear::bare(x, weight, out);
        match self.class {
            // Few tokens seldom share an expert.
            RowClass::One | RowClass::Few => self.product(Product { linear, route: Route::Indexed { chosen } }),
            RowClass::Many => self.grouped(&[linear], chosen),
        }
    }

    /// For few tokens with affine experts this is two launches: one chooses and gates, and one projects and sums.
    pub(super) fn moe(&self, moe: &Moe) -> Option<Vec<Launch>> {
        let Moe { routing: routing @ Routing { chosen, shares, .. }, products, out, .. } = *moe;
        if moe.gate.is_some_and(|gate| gate.weight.layout != moe.up.weight.layout) {
            return None;
        }
        let up = &moe.first_product();
        let down = &moe.second_product(products);
        let addends = Addends { residual: moe.residual, shared: moe.shared };
        let sum = weighted_sum(products, shares, addends, out);
        if self.class == RowClass::Many {
            return Some([route(routing)].into_iter().chain(self.grouped(&[up, down], chosen)?).chain([sum]).collect());
        }

        let choosing = Product { linear: up, route: Route::Choosing(routing) };
        let mixed = Product { linear: &moe.second_product(out), route: Route::Mixed(routing, addends) };
        if let Some(launch) = self.on_ring(&[choosing, mixed], 1) {
            return Some(vec![launch]);
        }
        let mut launches = self.product(choosing)?;
        if let Layout::Affine(affine) = down.layout() {
            launches.push(affine_gemv::launch(self, mixed, affine, 1));
        } else {
            launches.extend(self.product(Product { linear: down, route: Route::Indexed { chosen } })?);
            launches.push(sum);
        }
        Some(launches)
    }

    /// Each of `products` in turn, over tiles of the tokens that share an expert. Those with like tiles share them.
    fn grouped(&self, products: &[&Linear], chosen: Value) -> Option<Vec<Launch>> {
        let units = |linear: &Linear| self.matrix_arithmetic(linear).map(|(units, _)| units);
        let plain_tile =
            |linear: &Linear| if self.takes_float_tiles(linear) { float_gemm::TILE_TOKENS } else { gemv::TILE_TOKENS };
        let experts = products[0].segments[0].weight.experts;
        let (mut launches, mut least) = (Vec::new(), 0);
        let grouping = Grouping::new(chosen, experts, link::MOST_TOKENS, self.capacity);
        let grouped = Vec::from_iter(products.iter().map(|linear| Product { linear, route: Route::Grouped(grouping) }));
        if let Some(launch) = self.on_ring(&grouped, grouping.tile) {
            least = RING_TOKENS_EACH * experts / chosen.width + 1;
            launches.extend([grouping.launch(), launch].map(|it| it.only_for(chosen, 0..=least - 1)));
        }
        for alike in
            products.chunk_by(|a, b| units(a) == units(b) && (units(a).is_some() || plain_tile(a) == plain_tile(b)))
        {
            let plain = || vec![tiling::Band { tile: plain_tile(alike[0]), tokens: 0..=usize::MAX }];
            for band in units(alike[0]).map_or_else(plain, |units| tiling::bands(units, [chosen.width, experts])) {
                let grouping = Grouping::new(chosen, experts, band.tile, self.capacity);
                let mut of_band = vec![grouping.launch()];
                for linear in alike {
                    of_band.extend(self.product(Product { linear, route: Route::Grouped(grouping) })?);
                }
                let tokens = least.max(*band.tokens.start())..=*band.tokens.end();
                if !tokens.is_empty() {
                    launches.extend(of_band.into_iter().map(|launch| launch.only_for(chosen, tokens.clone())));
                }
            }
        }
        Some(launches)
    }
}

pub fn route(routing: Routing) -> Launch {
    let Routing { logits, chosen, .. } = routing;
    let args = [Routes::from(routing).args(), args![tokens: Arg::RowsOf(logits)]].concat();
    Launch::new(source(logits.width, chosen.width), "route", THREADS, args, move |sizes| {
        [sizes.rows(logits).div_ceil(THREADS / WARP).min(GRID_AXIS_LIMIT), 1]
    })
}

pub fn weighted_sum(x: Value, shares: Value, addends: Addends, out: Value) -> Launch {
    let args = [addends.args(), args![x, shares, out, tokens: Arg::RowsOf(out), width: out.width]].concat();
    // It does not look at the experts, so any count will do.
    Launch::per_element(source(shares.width, shares.width), "weighted_sum", out, args)
}

pub fn add_bias(x: Value, biases: Value, chosen: Value, out: Value) -> Launch {
    let args = args![x, biases, chosen, out, tokens: Arg::RowsOf(out), width: out.width / chosen.width];
    Launch::per_element(source(chosen.width, chosen.width), "add_expert_bias", out, args)
}

pub fn keep_groups(x: Value, ExpertGroups { count, kept, sums_best_two }: ExpertGroups, out: Value) -> Launch {
    let args = args![x, out, tokens: Arg::RowsOf(out), groups: count, kept, sums_best_two];
    Launch::per_element(source(x.width, 1), "keep_groups", out, args)
}

fn source(experts: usize, chosen: usize) -> Source {
    let source = Source::new(&[kernel_file!("routing.cuh"), kernel_file!("experts.cu")]);
    source.define("EXPERTS", experts).define("CHOSEN", chosen)
}
