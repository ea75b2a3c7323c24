//! Mixtures of experts.

use ternion_plan::{Linear, Moe, Routing, RowClass, ScoreFunction, SharedExpert, Value};

use super::Selector;
use super::product::Route;
use crate::features::THREADS;
use crate::launch::{Launch, Room};

/// The pairs in a tile on cooperative matrices. An expert seldom has many more.
const MATRIX_TILE: usize = 32;

/// The pairs of a token and a choice, sorted into tiles of one expert: see `group_pairs.wgsl`.
#[derive(Clone, Copy)]
pub struct Grouping {
    pub chosen: Value,
    experts: usize,
    /// In a tile.
    pub tokens: usize,
    /// That of the cooperative matrices that the tiles are for.
    pub side: Option<usize>,
}

impl Grouping {
    /// The most that there can be: every expert's last may be nearly empty.
    pub fn tiles(self, rows: usize) -> usize {
        let pairs = rows * self.chosen.width;
        pairs.min(pairs / self.tokens + self.experts)
    }

    pub fn room(self) -> Room {
        let tile_bytes = 4 * (self.tokens + 1);
        let row_bytes = (self.chosen.width * tile_bytes).div_ceil(self.tokens);
        Room { name: "tiles", bytes: self.experts * tile_bytes, row_bytes }
    }
}

impl Launch {
    /// For `routing.wgsl`. `chosen` is bound already.
    fn routing(self, routing: Routing) -> Self {
        let Routing { logits, ranking, bias, score, renormalize, factors, chosen, shares } = routing;
        let score = match score {
            ScoreFunction::Softmax => "softmax",
            ScoreFunction::Sigmoid => "sigmoid",
        };
        self.set("MOST_EXPERTS", logits.width.next_multiple_of(THREADS))
            .set("MAX_CHOSEN", Routing::MAX_CHOSEN)
            .set("renormalize", renormalize)
            .set("score", score)
            .float("least_total", Routing::LEAST_TOTAL)
            .value("logits", logits)
            .value("ranking", ranking)
            .value("ranking_bias", bias)
            .value("share_factors", factors)
            .value("shares", shares)
            .word("all_experts", logits.width)
            .word("choices", chosen.width)
    }

    /// Binds the `shares` of a sum, and what is added to it.
    pub(super) fn summing(self, shares: Value, shared: Option<SharedExpert>, residual: Option<Value>) -> Self {
        self.value("shares", shares)
            .value("shared_product", shared.map(|it| it.product))
            .value("shared_gate", shared.and_then(|it| it.gate))
            .value("residual", residual)
    }
}

impl Selector {
    pub(super) fn route(self, routing: Routing) -> Launch {
        self.launch("route", routing.logits).set("THREADS", 128).value("chosen", routing.chosen).routing(routing)
    }

    pub(super) fn moe(self, moe: &Moe) -> Option<Vec<Launch>> {
        let Moe { routing, gate, up, shared, residual, products, out, .. } = *moe;
        if gate.is_some_and(|gate| !gate.weight.layout.is_like(up.weight.layout)) {
            return None;
        }
        let (route, first, second) = (self.route(routing), moe.first_product(), moe.second_product(products));
        let sum = self.weighted_sum(products, routing.shares, routing.shares.width, out);
        let sum = sum.summing(routing.shares, shared, residual);
        if self.class == RowClass::Many {
            return Some([vec![route], self.routed(&[&first, &second], routing.chosen)?, vec![sum]].concat());
        }
        // With few tokens, a dispatch costs more than its work. So a product that is one launch takes over its neighbour's.
        let alone = |launches: Option<Vec<Launch>>| <[Launch; 1]>::try_from(launches?).ok();
        let first = self.product(&first, Route::Indexed(routing.chosen))?;
        let mut launches = match alone(Some(first.clone())) {
            Some([product]) => vec![product.set("route", "routing").routing(routing)],
            None => [vec![route], first].concat(),
        };
        match alone(self.product(&moe.second_product(out), Route::Summed(routing.chosen))) {
            Some([product]) => launches.push(product.summing(routing.shares, shared, residual)),
            None => launches.extend(self.product(&second, Route::Indexed(routing.chosen))?.into_iter().chain([sum])),
        }
        Some(launches)
    }

    /// Each of `products` in turn, with the experts that are `chosen`.
    pub(super) fn routed(self, products: &[&Linear], chosen: Value) -> Option<Vec<Launch>> {
        let mut launches = Vec::new();
        let route = if self.class == RowClass::Many {
            let side = products.iter().map(|linear| self.matrix_side(linear)).reduce(Option::and)?;
            let tokens = side.map_or(self.gemv_tokens(), |_| MATRIX_TILE);
            let grouping = Grouping { chosen, experts: products[0].segments[0].weight.experts, tokens, side };
            launches.push(self.group_pairs(grouping));
            Route::Grouped(grouping)
        } else {
            Route::Indexed(chosen)
        };
        for linear in products {
            launches.extend(self.product(linear, route)?);
        }
        Some(launches)
    }

    fn group_pairs(self, grouping: Grouping) -> Launch {
        self.launch("group_pairs", grouping.chosen)
            .set("MAX_EXPERTS", Routing::MAX_EXPERTS)
            .set("TOKENS", grouping.tokens)
            .value("chosen", grouping.chosen)
            .room(grouping.room(), "u32")
            .word("experts", grouping.experts)
            .word("choices", grouping.chosen.width)
            .per_step("tiles", move |step| grouping.tiles(step.rows))
            .groups(|step| step.rows.min(1))
    }
}
