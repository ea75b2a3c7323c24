//! How a product is shared among launches, when its matrices lie in pieces.

use ternion_gpu_common::packing;
use ternion_plan::{Epilogue, Linear, Segment, Weight};

use super::Selector;
use super::layout::chunks;
use super::product::Route;
use crate::launch::{Binding, Launch};
use crate::shader::View;
use crate::watchdog::Work;
use crate::weights::{Piece, pieces};

/// For each segment: its weights, bias, output, rows in the piece, rows in all, and multiplier.
const SEGMENT_NAMES: [[&str; 6]; Linear::MAX_SEGMENTS] = [
    ["weights_0", "bias_0", "out_0", "count_0", "width_0", "multiplier_0"],
    ["weights_1", "bias_1", "out_1", "count_1", "width_1", "multiplier_1"],
    ["weights_2", "bias_2", "out_2", "count_2", "width_2", "multiplier_2"],
    ["weights_3", "bias_3", "out_3", "count_3", "width_3", "multiplier_3"],
];

/// What one launch multiplies: some segments, each with one piece of its matrix.
pub struct Share {
    parts: Vec<(Segment, Piece)>,
    epilogue: Epilogue,
}

impl Share {
    /// The columns of the output that each part gives.
    fn count(piece: Piece) -> usize {
        if piece.weight.experts > 1 { piece.weight.rows } else { piece.count }
    }

    /// That of its first part. The others are laid out alike.
    pub fn weight(&self) -> Weight {
        self.parts[0].1.weight
    }

    pub fn blocks(&self, block_slots: usize) -> usize {
        let counts = self.parts.iter().map(|&(_, piece)| Self::count(piece));
        match self.epilogue {
            Epilogue::Gate { .. } => counts.sum::<usize>().div_ceil(block_slots),
            Epilogue::Store(_) | Epilogue::Activate { .. } | Epilogue::Residual { .. } => {
                counts.map(|count| count.div_ceil(block_slots)).sum()
            }
        }
    }

    /// What it does in so many tiles of `tokens` rows. Tiles that take the same expert read it from memory once.
    pub fn work(&self, tokens: usize) -> impl Fn(usize) -> Work + Send + Sync + use<> {
        let Weight { experts, cols, layout, .. } = self.weight();
        let rows = self.parts.iter().map(|&(_, piece)| Self::count(piece)).sum::<usize>() as f64;
        let bytes = rows * packing::row_bytes(layout, cols) as f64;
        move |tiles| Work {
            multiply_adds: (tiles * tokens) as f64 * rows * cols as f64,
            bytes: tiles.min(experts) as f64 * bytes,
        }
    }

    /// Tells `product.wgsl` of it.
    pub fn bind(&self, launch: Launch, route: Route) -> Launch {
        let Piece { weight, first, count, .. } = self.parts[0].1;
        let (mut launch, outs) = match self.epilogue {
            Epilogue::Store(ref outs) => (launch.set("finish", "store"), outs.clone()),
            Epilogue::Gate { activation, out } => (launch.set("finish", "gate").activating(activation), vec![out]),
            Epilogue::Activate { activation, out } => {
                (launch.set("finish", "activate").activating(activation), vec![out])
            }
            Epilogue::Residual { residual, out } => {
                (launch.set("finish", "residual").value("residual", residual), vec![out])
            }
        };
        for (index, (&(segment, piece), names)) in self.parts.iter().zip(SEGMENT_NAMES).enumerate() {
            let [weights, bias, out, count, width, multiplier] = names;
            launch = launch
                .bind(weights, View::Weights, Binding::Weights(piece))
                .value(bias, segment.bias)
                .value(out, outs.get(index).copied())
                .word(count, Self::count(piece))
                .word(width, piece.weight.rows)
                .float(multiplier, piece.weight.multiplier());
        }
        let biased = minijinja::Value::from_iter(self.parts.iter().map(|(segment, _)| segment.bias.is_some()));
        let (first_column, first_expert, experts) = if weight.experts > 1 { (0, first, count) } else { (first, 0, 1) };
        let launch = launch
            .reading(weight)
            .set("SEGMENTS", self.parts.len())
            .set("biased", biased)
            .word("first_column", first_column)
            .word("first_expert", first_expert)
            .word("experts", experts);
        match route {
            Route::None => launch.set("route", "none"),
            Route::Indexed(chosen) => launch.set("route", "indexed").value("chosen", chosen),
            Route::Summed(chosen) => launch
                .set("route", "summed")
                .value("chosen", chosen)
                .word("choices", chosen.width)
                .word("expert_chunks", chunks(weight)),
            Route::Grouped(grouping) => launch.set("route", "grouped").room(grouping.room(), "u32"),
        }
    }
}

impl Selector {
    /// One launch does it all, unless a matrix lies in pieces.
    pub(super) fn shares(self, linear: &Linear) -> Option<Vec<Share>> {
        let with_pieces = |&segment: &Segment| {
            let pieces = pieces(segment.weight, self.features.binding_bytes)?;
            Some(Vec::from_iter(pieces.into_iter().map(|piece| (segment, piece))))
        };
        let segments = linear.segments.iter().map(with_pieces).collect::<Option<Vec<_>>>()?;
        Some(match &linear.epilogue {
            Epilogue::Store(outs) if segments.iter().any(|parts| parts.len() > 1) => {
                let alone = |part, out| Share { parts: vec![part], epilogue: Epilogue::Store(vec![out]) };
                segments
                    .iter()
                    .zip(outs)
                    .flat_map(|(parts, &out)| parts.iter().map(move |&it| alone(it, out)))
                    .collect()
            }
            epilogue @ (Epilogue::Store(_)
            | Epilogue::Gate { .. }
            | Epilogue::Activate { .. }
            | Epilogue::Residual { .. }) => {
                let parts = |index: usize| segments.iter().map(|parts| parts[index]).collect();
                (0..segments[0].len()).map(|index| Share { parts: parts(index), epilogue: epilogue.clone() }).collect()
            }
        })
    }
}
