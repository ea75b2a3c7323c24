//! The ops that carry a state from token to token.

use ternion_plan::{Convolution, NO_SLOT, Rule, Scan, ScanShape, Value};

use super::Selector;
use crate::features::THREADS;
use crate::launch::{Launch, RowSlice};
use crate::watchdog::Work;

/// The tokens that a thread convolves, unless there are more taps.
const CONVOLUTION_TILE: usize = 8;
const SCAN_THREADS: usize = 128;
/// For each element of a state and each token: to decay it, recall from it, update it and read it.
const SCAN_MULTIPLY_ADDS: usize = 4;

impl Launch {
    /// For `spans.wgsl`: `groups` workgroups for each tile of `size` tokens, in the steps that need them.
    pub(super) fn per_tile(self, spans: Value, size: usize, groups: usize, is_needed: fn(RowSlice) -> bool) -> Self {
        let tiles = move |step: RowSlice| if is_needed(step) { step.rows / size + step.sizes.sequences } else { 0 };
        let launch = self.unsliced().whole("spans", spans).per_step("sequences", |step| step.sizes.sequences);
        launch.groups(move |step| tiles(step) * groups)
    }
}

impl Selector {
    pub(super) fn convolution(self, it: &Convolution, activated: bool) -> Launch {
        let tile = CONVOLUTION_TILE.max(it.taps() - 1);
        self.launch("convolution", it.x)
            .set("NO_SLOT", NO_SLOT)
            .set("activated", activated)
            .value("x", it.x)
            .value("weights", it.weights)
            .value("bias", it.bias)
            .value("out", it.out)
            .whole("store", it.state.store)
            .whole("slots", it.state.slots)
            .word("width", it.x.width)
            .word("taps", it.taps())
            .word("tile", tile)
            .per_tile(it.state.spans, tile, it.x.width.div_ceil(THREADS), |step| step.rows > 0)
    }

    pub(super) fn scan(self, scan: &Scan) -> Launch {
        let ScanShape { heads, key_heads, key_dim, value_dim, alternating } = scan.shape;
        let (lanes, [queries, keys, values]) = (key_dim.div_ceil(8).next_power_of_two().max(4), scan.starts());
        let launch = self.launch("scan", scan.x);
        let launch = match scan.rule {
            Rule::Selective { skip, step_limits: [least, most] } => {
                launch.value("skip", skip).value("beta", None).float("least_step", least).float("most_step", most)
            }
            Rule::GatedDelta { beta } => launch.value("skip", None).value("beta", beta).float("key_eps", Scan::KEY_EPS),
        };
        let state = scan.state.store;
        let blocks = heads * value_dim.div_ceil(2 * SCAN_THREADS / lanes);
        launch
            .unsliced()
            .set("THREADS", SCAN_THREADS)
            .set("LANES", lanes)
            .set("TOKENS", (256 / lanes).min(16))
            .set("NO_SLOT", NO_SLOT)
            .set("state_in_quads", key_dim.is_multiple_of(4))
            .value("x", scan.x)
            .value("steps", scan.steps)
            .value("step_bias", scan.step_bias)
            .value("rates", scan.rates)
            .value("out", scan.out)
            .quads("store", scan.state.store, key_dim)
            .whole("spans", scan.state.spans)
            .whole("slots", scan.state.slots)
            .per_step("sequences", |step| step.sizes.sequences)
            .word("heads", heads)
            .word("key_heads", key_heads)
            .word("key_dim", key_dim)
            .word("value_dim", value_dim)
            .word("alternating", alternating.into())
            .word("input_width", scan.x.width)
            .word("queries_start", queries)
            .word("keys_start", keys)
            .word("values_start", values)
            .groups(move |step| step.sizes.sequences * blocks)
            .work(move |step, _| Work {
                multiply_adds: step.rows as f64 * (SCAN_MULTIPLY_ADDS * state.width) as f64,
                bytes: step.sizes.sequences as f64 * (2 * state.row_bytes()) as f64,
            })
    }
}
