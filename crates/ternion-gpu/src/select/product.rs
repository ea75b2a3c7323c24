//! Which kernels run a product, and what all of them are told about it.

use std::fmt;

use ternion_gpu_common::packing::{COLUMN_MULTIPLE, padded, row_bytes};
use ternion_plan::{
    ALIGNMENT, DType, Epilogue, InputPrecision, Layout, Linear, Routing, RowClass, Segment, Sizes, Value,
};

use super::experts::{Addends, Grouping, Routes};
use super::{Selector, WARP, affine_gemv, chain, float_gemm, link, with_activation, with_weights};
use crate::launch::{Arg, Argument, GRID_AXIS_LIMIT, Launch, args, fields_of};
use crate::source::{File, Source, kernel_file};
use crate::target::MatrixUnits;

/// Up to here a block of `ternary_gemv` can hold a token in registers while it quantizes it.
const WIDEST_SELF_QUANTIZED: usize = 12_288;
/// `Prepared` in `columns.cuh`.
const PREPARED_BYTES: u64 = 8;

/// The type that `prepare_input` gives a product's input.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Narrow {
    Of(DType),
    E4m3,
    /// Two f16, whose sum is the number to 22 bits.
    Halves,
}

impl Narrow {
    pub fn size(self) -> usize {
        match self {
            Self::Of(dtype) => dtype.size(),
            Self::E4m3 => 1,
            Self::Halves => 4,
        }
    }

    /// What the instructions take.
    pub fn multiplied(self) -> Self {
        if self == Self::Halves { Self::Of(DType::F16) } else { self }
    }
}

impl fmt::Display for Narrow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Of(dtype) => dtype.fmt(f),
            Self::E4m3 => f.write_str("e4m3"),
            Self::Halves => f.write_str("halves"),
        }
    }
}

/// `Routing` in `product.cuh`, with its operands.
#[derive(Clone, Copy)]
pub enum Route {
    Unrouted,
    Indexed { chosen: Value },
    Choosing(Routing),
    Grouped(Grouping),
    Mixed(Routing, Addends),
}

/// A product, perhaps with experts. Its input and output may then have a part for each chosen one.
#[derive(Clone, Copy)]
pub struct Product<'a> {
    pub linear: &'a Linear,
    pub route: Route,
}

impl Selector {
    pub(super) fn linear(&self, linear: &Linear) -> Option<Vec<Launch>> {
        let product = Product { linear, route: Route::Unrouted };
        // Each has the tokens of a tile, and the most of a step that takes it.
        let tiles = match self.class {
            // A ternary product of one token is over before the ring has paid for its start.
            RowClass::One if linear.precision == InputPrecision::Int8 => vec![],
            RowClass::One => vec![(1, 1)],
            RowClass::Few => [2, 4, link::MOST_TOKENS].map(|tokens| (tokens, tokens)).to_vec(),
            RowClass::Many => Vec::from_iter(self.most_thin_tokens(product).map(|most| (2, most))),
        };
        let (mut launches, mut least) = (Vec::new(), 0);
        for (tokens, most) in tiles {
            let Some(launch) = self.on_ring(&[product], tokens) else { break };
            launches.push(launch.only_for(linear.x, least..=most));
            least = most + 1;
        }
        if launches.is_empty() {
            return self.product(product);
        }
        if least <= self.class.most() {
            launches.extend(self.product(product)?.into_iter().map(|it| it.only_for(linear.x, least..=usize::MAX)));
        }
        Some(launches)
    }

    /// A router's few long rows would leave most of the device idle in a GEMM. So blocks of the ring take its tokens in pairs,
    /// while that is at most two pairs for each.
    fn most_thin_tokens(&self, product: Product<'_>) -> Option<usize> {
        let is_router =
            matches!(&product.linear.epilogue, Epilogue::Store(outs) if outs.len() == 1) && product.cols() >= 1024;
        let pairs = self.target.multiprocessors / product.row_tiles(link::SLOTS).max(1);
        (is_router && pairs > RowClass::FEW).then_some(4 * pairs)
    }

    /// Each of `products` in turn, for tiles of so many `tokens`, if `ring_gemv.cu` takes them all. They have the same routes.
    pub(super) fn on_ring(&self, products: &[Product<'_>], tokens: usize) -> Option<Launch> {
        let links = products.iter().enumerate().map(|(index, &product)| self.link(product, tokens, index > 0));
        chain::in_turn(self.target, links.collect::<Option<_>>()?)
    }

    pub(super) fn product(&self, product: Product<'_>) -> Option<Vec<Launch>> {
        // Only the ring takes those.
        if !product.linear.extras.is_empty() {
            return None;
        }
        let takes_tiles = matches!(product.route, Route::Unrouted | Route::Grouped(_));
        if let Some((units, narrow)) = self.matrix_arithmetic(product.linear).filter(|_| takes_tiles) {
            if self.reads_input_in_place(product) {
                return Some(self.gemm(product, units, narrow, 0));
            }
            let prepare = self.prepare_input(product, narrow, units != MatrixUnits::MatrixCores);
            let products = self.gemm(product, units, narrow, prepare.workspace_bytes);
            return Some([prepare].into_iter().chain(products).collect());
        }
        Some(match (product.linear.layout(), product.linear.precision) {
            (Layout::Ternary(_), InputPrecision::Int8) => {
                if self.class == RowClass::One && product.cols() <= WIDEST_SELF_QUANTIZED {
                    vec![self.ternary_gemv(product, false)]
                } else {
                    vec![self.prepare_input(product, Narrow::Of(DType::I8), false), self.ternary_gemv(product, true)]
                }
            }
            (Layout::Dense(_) | Layout::Affine(_) | Layout::Fp8(_), InputPrecision::Int8) => return None,
            (_, InputPrecision::Float) if self.takes_float_tiles(product.linear) && takes_tiles => {
                vec![float_gemm::launch(product)]
            }
            (Layout::Affine(affine), InputPrecision::Float) => {
                self.in_tiles(product, |tokens| affine_gemv::launch(self, product, affine, tokens))
            }
            (Layout::Fp8(_), InputPrecision::Float) => self
                .in_tiles(product, |tokens| self.fp8_gemv(product).unwrap_or_else(|| self.float_gemv(product, tokens))),
            (Layout::Dense(_) | Layout::Ternary(_), InputPrecision::Float) => {
                self.in_tiles(product, |tokens| self.float_gemv(product, tokens))
            }
        })
    }

    /// The matrix instructions that run `linear`, if any do, and the type that they take its input in.
    pub(super) fn matrix_arithmetic(&self, linear: &Linear) -> Option<(MatrixUnits, Narrow)> {
        let narrow = match (linear.layout(), linear.precision) {
            (Layout::Ternary(_), InputPrecision::Int8) => Narrow::Of(DType::I8),
            (Layout::Dense(dtype @ (DType::F16 | DType::BF16)), InputPrecision::Float) => Narrow::Of(dtype),
            (Layout::Dense(DType::F32), InputPrecision::Float)
                if self.has_tensor_cores() && self.class == RowClass::Many =>
            {
                Narrow::Halves
            }
            (Layout::Fp8(fp8), InputPrecision::Float) if fp8.rounds_input && self.target.has_fp8() => Narrow::E4m3,
            (Layout::Affine(_) | Layout::Fp8(_), InputPrecision::Float) => Narrow::Of(DType::F16),
            (Layout::Dense(_) | Layout::Ternary(_) | Layout::Affine(_) | Layout::Fp8(_), _) => return None,
        };
        let pays = |units: &MatrixUnits| match (self.class, units) {
            (RowClass::Many, _) | (RowClass::Few, MatrixUnits::TensorCores | MatrixUnits::Warpgroups) => true,
            (RowClass::Few, MatrixUnits::MatrixCores) | (RowClass::One, _) => false,
        };
        self.matrix_units.filter(pays).map(|units| (units, narrow))
    }

    /// See [`ternion_plan::Backend::narrow_input`]. An f16 would not hold every result.
    pub fn narrow_input(&self, linear: &Linear) -> Option<DType> {
        let (units, narrow) = self.matrix_arithmetic(linear)?;
        let pays = units != MatrixUnits::MatrixCores && matches!(narrow, Narrow::Of(DType::BF16) | Narrow::E4m3);
        (pays && linear.norm.is_none() && linear.extras.is_empty() && linear.x.dtype == DType::F32)
            .then_some(DType::BF16)
    }

    /// Whether its input is already as `prepare_input` would leave it.
    pub(super) fn reads_input_in_place(&self, product: Product<'_>) -> bool {
        let Product { linear, route } = product;
        matches!(
            (route, linear.x.dtype, linear.layout(), linear.norm),
            (Route::Unrouted, DType::BF16, Layout::Dense(DType::BF16), None)
        ) && self.has_tensor_cores()
            && product.cols().is_multiple_of(COLUMN_MULTIPLE)
    }

    /// Whether `linear` is for `float_gemm` if no matrix instructions run it. Affine weights have byte products instead.
    pub(super) fn takes_float_tiles(&self, linear: &Linear) -> bool {
        self.class == RowClass::Many
            && linear.precision == InputPrecision::Float
            && !matches!(linear.layout(), Layout::Affine(_))
    }

    /// Whether each choice of an expert gets a copy of its input, so that a tile's inputs lie together.
    pub(super) fn sorts_inputs(&self, product: Product<'_>) -> bool {
        matches!((product.route, self.matrix_units), (Route::Grouped(_), Some(MatrixUnits::Warpgroups)))
    }

    /// The most rows that `prepare_input` writes.
    pub(super) fn prepared_rows(&self, product: Product<'_>) -> usize {
        self.capacity.rows(product.linear.x)
            * if self.sorts_inputs(product) { product.chosen() } else { product.inputs() }
    }

    /// Where the narrowed rows start in the workspace, and their `Prepared` records. Any grouping comes before both.
    pub(super) fn prepared_offsets(&self, product: Product<'_>) -> [u64; 2] {
        let records = if let Route::Grouped(grouping) = product.route { grouping.bytes } else { 0 };
        [records + (self.prepared_rows(product) as u64 * PREPARED_BYTES).next_multiple_of(ALIGNMENT), records]
    }

    fn prepare_input(&self, product: Product<'_>, narrow: Narrow, reordered: bool) -> Launch {
        let order = match product.linear.layout() {
            Layout::Affine(_) if reordered => "QuarteredAndSwapped",
            Layout::Ternary(_) | Layout::Fp8(_) if reordered && narrow != Narrow::E4m3 => "Quartered",
            Layout::Dense(_) if narrow == Narrow::Halves => "Quartered",
            Layout::Dense(_) | Layout::Ternary(_) | Layout::Affine(_) | Layout::Fp8(_) => "Natural",
        };
        // A thread holds up to two shares of 16 columns, and is quickest with one.
        let shares = padded(product.cols()) / 16;
        let threads = shares.div_ceil(shares.div_ceil(512)).next_multiple_of(WARP);
        let (places, copies) = match product.route {
            Route::Grouped(grouping) if self.sorts_inputs(product) => {
                (grouping.places(), product.chosen() / product.inputs())
            }
            Route::Unrouted | Route::Indexed { .. } | Route::Choosing(_) | Route::Grouped(_) | Route::Mixed(..) => {
                (Arg::NULL, 0)
            }
        };
        let (x, inputs, [rows, records]) = (product.linear.x, product.inputs(), self.prepared_offsets(product));
        let source = of_width(product.cols(), &[kernel_file!("input_row.cuh"), kernel_file!("prepare_input.cu")])
            .define("NORM", product.linear.norm.is_some())
            .define("INPUT", x.dtype)
            .define("NARROW", narrow)
            .define("INPUTS", inputs)
            .define("ORDER", order)
            .define("COPIES", copies)
            .define("THREADS", threads);
        let [norm, eps] = product.norm();
        let [into, prepared] = [rows, records].map(Arg::Workspace);
        let args = args![x, norm, places, narrow: into, prepared, tokens: Arg::RowsOf(x), eps];
        let mut launch = Launch::new(source, "prepare_input", threads, args, move |sizes| {
            [(sizes.rows(x) * inputs).min(GRID_AXIS_LIMIT), 1]
        });
        launch.workspace_bytes = rows
            + ((self.prepared_rows(product) * padded(product.cols()) * narrow.size()) as u64)
                .next_multiple_of(ALIGNMENT);
        launch
    }
}

impl Product<'_> {
    pub fn cols(self) -> usize {
        self.linear.segments[0].weight.cols
    }

    /// The rows of input that a token has.
    pub fn inputs(self) -> usize {
        self.linear.x.width / self.cols()
    }

    /// How many matrices each output draws on.
    pub fn matrices(self) -> usize {
        self.linear.segments.len() / self.linear.outputs().len()
    }

    /// As `locate` in `product.cuh` counts them.
    pub fn row_tiles(self, tile_rows: usize) -> usize {
        let segments = self.linear.segments.iter().step_by(self.matrices());
        segments.map(|segment| segment.weight.rows.div_ceil(tile_rows)).sum()
    }

    /// The tokens in a tile, for a kernel that would take `wanted` if the choice were its own.
    pub fn tile_tokens(self, wanted: usize) -> usize {
        match self.route {
            Route::Unrouted => wanted,
            Route::Indexed { .. } | Route::Choosing(_) | Route::Mixed(..) => 1,
            Route::Grouped(grouping) => grouping.tile,
        }
    }

    /// As `token_tiles` in `product.cuh` counts them.
    pub fn token_tiles(self, tile: usize) -> impl Fn(&Sizes) -> usize + Copy + Send + Sync + use<> {
        let x = self.linear.x;
        let route = self.route;
        let chosen = self.chosen();
        move |sizes| match route {
            Route::Unrouted | Route::Mixed(..) => sizes.rows(x).div_ceil(tile),
            Route::Indexed { .. } | Route::Choosing(_) => sizes.rows(x) * chosen,
            Route::Grouped(grouping) => grouping.most_tiles(sizes),
        }
    }

    /// The experts that a token takes.
    pub fn chosen(self) -> usize {
        match self.route {
            Route::Unrouted => 1,
            Route::Indexed { chosen } | Route::Grouped(Grouping { chosen, .. }) => chosen.width,
            Route::Choosing(routing) | Route::Mixed(routing, _) => routing.chosen.width,
        }
    }

    /// The norm's weight and its eps.
    pub fn norm(self) -> [Arg; 2] {
        [self.linear.norm.map(|norm| norm.weight).into(), self.linear.norm.map_or(0.0, |norm| norm.eps).into()]
    }

    pub fn source(self, files: &[File]) -> Source {
        let (epilogue, activation) = match self.linear.epilogue {
            Epilogue::Store(_) => ("Store", None),
            Epilogue::Gate { activation, .. } => ("Gate", Some(activation)),
            Epilogue::Activate { activation, .. } => ("Activate", Some(activation)),
            Epilogue::Residual { .. } => ("Residual", None),
        };
        let routing = match self.route {
            Route::Unrouted => "Unrouted",
            Route::Indexed { .. } => "Indexed",
            Route::Choosing(_) => "Choosing",
            Route::Grouped(_) => "Grouped",
            Route::Mixed(..) => "Mixed",
        };
        let weight = self.linear.segments[0].weight;
        let headers = [kernel_file!("routing.cuh"), kernel_file!("product.cuh")];
        let has_expert_biases = weight.experts > 1 && self.linear.segments.iter().any(|it| it.bias.is_some());
        with_activation(with_weights(weight, of_width(weight.cols, &[&headers, files].concat())), activation)
            .define("ROW_BYTES", format!("{}ull", row_bytes(weight.layout, weight.cols)))
            .define("OUTPUT", self.linear.outputs()[0].dtype)
            .define("FINISH", epilogue)
            .define("EXPERT_BIASES", has_expert_biases)
            .define("ROUTING", routing)
            .define("EXPERTS", weight.experts)
            .define("CHOSEN", self.chosen())
            .define("SHARING", self.chosen() / self.inputs())
    }

    /// The fields of `Product` in `product.cuh`, and then `rest`.
    pub fn args(self, rest: Vec<Argument>) -> Vec<Argument> {
        let linear = self.linear;
        let segment = |index: usize| match linear.segments.get(index) {
            Some(&Segment { weight, bias }) => {
                let out = linear.outputs().get(index).copied();
                args![weights: Arg::Weight(weight), bias, out, scale: weight.multiplier(), rows: weight.rows]
            }
            None => args![weights: Arg::NULL, bias: Arg::NULL, out: Arg::NULL, scale: 0.0, rows: 0],
        };
        let residual = match linear.epilogue {
            Epilogue::Residual { residual, .. } => Some(residual),
            Epilogue::Store(_) | Epilogue::Gate { .. } | Epilogue::Activate { .. } => None,
        };
        let own = Addends { residual, shared: None };
        let (addends, routes) = match self.route {
            Route::Unrouted => (own, Routes::default()),
            Route::Indexed { chosen } => (own, Routes { chosen: Some(chosen), ..Routes::default() }),
            Route::Choosing(routing) => (own, routing.into()),
            Route::Grouped(grouping) => (own, grouping.into()),
            Route::Mixed(routing, addends) => (addends, routing.into()),
        };
        let fields = (0..Linear::MAX_SEGMENTS).flat_map(segment).chain(addends.args()).chain(routes.args());
        [fields_of("product", fields.collect()), rest].concat()
    }
}

fn of_width(cols: usize, files: &[File]) -> Source {
    let source = Source::new(&[&[kernel_file!("columns.cuh")], files].concat());
    source.define("COLS", cols).define("COLUMN_MULTIPLE", COLUMN_MULTIPLE)
}
