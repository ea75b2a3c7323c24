//! The CPU's weights on the GPU, a layer at a time.
//!
//! The copy engine fetches a layer's panels straight from the CPU's memory, and a kernel repacks them into the one place
//! that every borrowed layer has. So the next layer is on its way while this one is multiplied by.

use std::ops::Range;
use std::sync::Arc;

use ternion_gpu_common::packing;
use ternion_gpu_common::repacking::{self, PANEL_ROWS, Repacking};
use ternion_plan::{ALIGNMENT, Error, Loan, LoanTerms, Result, Sizes, Weight};

use crate::driver::{Context, DeviceMemory, Fetcher};
use crate::launch::{Arg, Launch, args};
use crate::program::{Bound, Compiled};
use crate::source::{Source, kernel_file};
use crate::transfer::Transfers;

/// Eight cores multiply by some 1,000 billion weights a second, and PCIe 4 carries 25 GB. Larger hosts have more of both.
const PRODUCTS_PER_BYTE: f64 = 40.0;
/// Enough blocks to fill any GPU. Each then reads its part of the table once for many panels.
const PANELS_AT_ONCE: usize = 1024;

pub fn source() -> Source {
    Source::new(&[kernel_file!("repack.cu")])
}

/// Where some layers lie on the device. Each has the start of the landing, and of the slot, to itself in its turn.
#[derive(Default)]
struct Arrangement {
    /// The distinct tables, which lie before the rows in the slot.
    tables: Vec<(Repacking, u64)>,
    /// For each matrix of each layer: its table's index, its panels' offset, and that of its rows from the tables' end.
    places: Vec<Vec<(usize, u64, u64)>>,
    table_bytes: u64,
    landing_bytes: u64,
    row_bytes: u64,
}

impl Arrangement {
    fn of(layers: &[Vec<Weight>]) -> Self {
        let mut all = Self::default();
        let mut samples = Vec::<Weight>::new();
        let advance = |end: &mut u64, bytes: u64| std::mem::replace(end, *end + bytes.next_multiple_of(ALIGNMENT));
        for layer in layers {
            let (mut panels_end, mut rows_end, mut places) = (0, 0, Vec::new());
            for &weight in layer {
                let known = samples.iter().position(|it| it.cols == weight.cols && it.layout.is_like(weight.layout));
                let table = known.unwrap_or_else(|| {
                    let repacking = Repacking::of(weight);
                    let offset = advance(&mut all.table_bytes, size_of_val(&repacking.places[..]) as u64);
                    all.tables.push((repacking, offset));
                    samples.push(weight);
                    samples.len() - 1
                });
                let panels = advance(&mut panels_end, all.tables[table].0.lent_bytes(weight) as u64);
                places.push((table, panels, advance(&mut rows_end, packing::bytes(weight))));
            }
            all.places.push(places);
            all.landing_bytes = all.landing_bytes.max(panels_end);
            all.row_bytes = all.row_bytes.max(rows_end);
        }
        all
    }
}

pub fn terms(layers: &[Vec<Weight>]) -> LoanTerms {
    let Arrangement { table_bytes, landing_bytes, row_bytes, .. } = Arrangement::of(layers);
    LoanTerms { bytes: table_bytes + landing_bytes + row_bytes, products_per_byte: PRODUCTS_PER_BYTE }
}

struct Layer {
    /// Its ranges of the CPU's memory, and where each lands.
    parts: Vec<(Range<usize>, u64)>,
    /// The offset in the slot of each matrix's rows.
    rows: Vec<u64>,
    repack: Compiled,
}

pub struct Borrower {
    context: Arc<Context>,
    fetcher: Fetcher,
    slot: DeviceMemory,
    layers: Vec<Layer>,
    /// The layer that the landing has, or will have.
    fetched: Option<usize>,
    loan: Loan,
}

impl Borrower {
    /// `bind` gives a launch of [`source`] its kernel.
    pub fn new(
        context: &Arc<Context>,
        transfers: &mut Transfers,
        loan: Loan,
        bind: impl Fn(Launch) -> Result<Bound>,
    ) -> Result<Self> {
        let Arrangement { tables, places, table_bytes, landing_bytes, row_bytes } = Arrangement::of(&loan.weights());
        let fetcher = Fetcher::new(context, loan.memory.clone(), landing_bytes)?;
        let slot = DeviceMemory::new(context, table_bytes + row_bytes)?;
        for (repacking, offset) in &tables {
            transfers.write(&slot, *offset, bytemuck::cast_slice(&repacking.places))?;
        }
        let mut layers = Vec::new();
        for (matrices, places) in loan.layers.iter().zip(places) {
            let mut layer = Layer { parts: Vec::new(), rows: Vec::new(), repack: Compiled::default() };
            for (lent, (table, panels, rows)) in matrices.iter().zip(places) {
                let to = slot.pointer(table_bytes + rows, packing::bytes(lent.weight))?;
                let from = fetcher.landing.pointer(panels, lent.bytes.len() as u64)?;
                let pointers = [to, from, slot.pointer(tables[table].1, 0)?];
                layer.repack.ops.push(vec![bind(launch(lent.weight, &Repacking::of_lent(lent)?, pointers))?]);
                layer.parts.push((lent.bytes.clone(), panels));
                layer.rows.push(table_bytes + rows);
            }
            layers.push(layer);
        }
        Ok(Self { context: context.clone(), fetcher, slot, layers, fetched: None, loan })
    }

    pub fn bytes(&self) -> u64 {
        self.slot.bytes + self.fetcher.landing.bytes
    }

    /// The id of each matrix, and its device pointer while its layer is in the slot.
    pub fn pointers(&self) -> Result<Vec<(usize, u64)>> {
        let all = self.loan.layers.iter().flatten().zip(self.layers.iter().flat_map(|layer| &layer.rows));
        all.map(|(lent, &offset)| Ok((lent.weight.id, self.slot.pointer(offset, 0)?))).collect()
    }

    /// After the last layer it fetches the first, for the next step.
    pub fn bring(&mut self, layer: usize) -> Result<()> {
        if self.fetched.take() != Some(layer) {
            self.fetcher.fetch(&self.layers[layer].parts)?;
        }
        self.fetcher.join()?;
        self.layers[layer].repack.launch(&self.context, Sizes::default())?;
        let next = (layer + 1) % self.layers.len();
        self.fetcher.fetch(&self.layers[next].parts)?;
        self.fetched = Some(next);
        Ok(())
    }

    /// Brings a layer, and holds the last panel of each of its matrices to what the host makes of it. No case of the
    /// self-check has this kernel.
    pub fn check(&mut self, layer: usize, transfers: &mut Transfers) -> Result<()> {
        self.bring(layer)?;
        for (lent, &offset) in self.loan.layers[layer].iter().zip(&self.layers[layer].rows) {
            let (weight, repacking) = (lent.weight, Repacking::of(lent.weight));
            let last = (weight.rows - 1) / PANEL_ROWS;
            let start = ((weight.experts - 1) * repacking::panels(weight) + last) * repacking.panel_bytes;
            let panel = &self.loan.panels(lent)[start..][..repacking.panel_bytes];
            let expected = repacking.rows(panel, weight.rows - last * PANEL_ROWS);
            let mut found = vec![0; expected.len()];
            let start = offset + packing::bytes(weight) - found.len() as u64;
            let ticket = transfers.start_read(&self.slot, start, found.len())?;
            transfers.finish_read(ticket, &mut found)?;
            // A NaN among FP8's scales may come out with other bits.
            let is_nan = |word: &[u8; 4]| repacking.fp8_words > 0 && f32::from_le_bytes(*word).is_nan();
            let agree = |(a, b)| a == b || is_nan(a) && is_nan(b);
            if !found.as_chunks().0.iter().zip(expected.as_chunks().0).all(agree) {
                return Err(Error::Device(format!(
                    "{}: the CPU's {} weights reach it wrongly; `--stream-weights never` leaves them on the CPU",
                    self.context.info, weight.layout
                )));
            }
        }
        Ok(())
    }
}

fn launch(weight: Weight, repacking: &Repacking, pointers: [u64; 3]) -> Launch {
    let [to, from, places] = pointers.map(Arg::Pointer);
    let panels = repacking::panels(weight);
    let all_panels = weight.experts * panels;
    let chunks = repacking.places.len() / 8;
    let Repacking { panel_bytes, fp8_words, .. } = *repacking;
    let args = args![to, from, places, all_panels, panels, rows: weight.rows, chunks, panel_halves: panel_bytes / 2, fp8_words];
    Launch::new(source(), "repack", 256, args, move |_| [chunks.div_ceil(16), all_panels.min(PANELS_AT_ONCE)])
}
