//! A model's weights, with what some adapters add to its projections.

use ternion_plan::{
    Basis, DType, ExpertShape, ExpertStacks, LatentShape, Layout, LowRank, Matrix, Projection, Result, Term,
    WeightSource,
};

use super::{Adapter, Pair};
use crate::transpose::transpose;
use crate::{lazy, numbers};

/// Another source, whose projections have adapters.
pub struct Adapted<'a> {
    source: &'a dyn WeightSource,
    /// Each with its [`Term::number`].
    adapters: Vec<(Adapter<'a>, Option<usize>)>,
}

impl<'a> Adapted<'a> {
    /// Each adapter comes with the number that a token chooses it by, unless every token gets it.
    pub fn new(source: &'a dyn WeightSource, adapters: Vec<(Adapter<'a>, Option<usize>)>) -> Self {
        Self { source, adapters }
    }

    /// Once a model has been recorded: refuses an adapter that has more than the model asked for.
    pub fn check_unused(&self) -> crate::Result<()> {
        self.adapters.iter().try_for_each(|(adapter, _)| adapter.pairs.check_unused())
    }

    /// `pairs` has what each adapter adds.
    fn adapt(&self, projection: Projection, pairs: Vec<Option<Pair>>) -> Projection {
        let numbers = self.adapters.iter().map(|&(_, number)| number);
        let pairs = Vec::from_iter(pairs.into_iter().zip(numbers).filter_map(|(pair, number)| Some((pair?, number))));
        let term = |(pair, number): &(Pair, _)| Term { rank: pair.down.rows, scale: pair.scale, number: *number };
        let terms = pairs.iter().map(term).collect();
        let low_rank = match &pairs[..] {
            [] => None,
            [(only, _)] => Some(LowRank { down: only.down.clone(), up: only.up.clone(), terms }),
            several => Some(LowRank {
                down: join(several.iter().map(|(pair, _)| pair.down.clone()).collect()),
                up: transpose(join(several.iter().map(|(pair, _)| transpose(pair.up.clone())).collect())),
                terms,
            }),
        };
        Projection { low_rank, ..projection }
    }
}

/// The rows of each of some matrices of floats in turn. They become `F32` unless they all have one type.
fn join(mut matrices: Vec<Matrix>) -> Matrix {
    if matrices.iter().any(|matrix| matrix.layout != matrices[0].layout) {
        matrices = matrices.into_iter().map(widen).collect();
    }
    let data = lazy::joined(matrices.iter().map(|it| (it.data.clone(), 0..it.layout.bytes(it.rows, it.cols))));
    Matrix { rows: matrices.iter().map(|matrix| matrix.rows).sum(), data, ..matrices[0] }
}

fn widen(matrix: Matrix) -> Matrix {
    let Layout::Dense(dtype) = matrix.layout else { return matrix };
    let source = matrix.data.clone();
    let data = lazy::by_rows(size_of::<f32>(), move |first, out| {
        let floats = numbers::read(dtype, first, out.len() / 4, |offset, bytes| source.read_at(offset, bytes))?;
        out.copy_from_slice(bytemuck::cast_slice(&floats));
        Ok(())
    });
    Matrix { layout: Layout::Dense(DType::F32), data, ..matrix }
}

impl WeightSource for Adapted<'_> {
    fn projection(&self, module: &str, rows: usize, cols: usize, biased: bool) -> Result<Projection> {
        let projection = self.source.projection(module, rows, cols, biased)?;
        let pairs = self.adapters.iter().map(|(adapter, _)| adapter.pairs.projection(module, rows, cols));
        Ok(self.adapt(projection, pairs.collect::<crate::Result<_>>()?))
    }

    fn feed_forward(&self, block: &str, hidden: usize, inner: usize, biased: bool) -> Result<[Projection; 3]> {
        let projections = self.source.feed_forward(block, hidden, inner, biased)?;
        let pairs = self.adapters.iter().map(|(adapter, _)| adapter.pairs.feed_forward(block, hidden, inner));
        let mut of_adapters = Vec::from_iter(pairs.collect::<crate::Result<Vec<_>>>()?.into_iter().map(<_>::into_iter));
        Ok(projections.map(|it| self.adapt(it, of_adapters.iter_mut().map(|pairs| pairs.next().flatten()).collect())))
    }

    fn embedding(&self, module: &str, rows: usize, cols: usize) -> Result<Matrix> {
        self.source.embedding(module, rows, cols)
    }

    fn shards(&self, module: &str, rows: usize, cols: usize) -> Result<Vec<Matrix>> {
        self.source.shards(module, rows, cols)
    }

    fn table_basis(&self, module: &str, cols: usize) -> Result<Option<Basis>> {
        self.source.table_basis(module, cols)
    }

    fn router(&self, module: &str, rows: usize, cols: usize) -> Result<Matrix> {
        self.source.router(module, rows, cols)
    }

    fn float_router(&self, module: &str, rows: usize, cols: usize) -> Result<Matrix> {
        self.source.float_router(module, rows, cols)
    }

    fn experts(&self, block: &str, shape: ExpertShape) -> Result<ExpertStacks> {
        self.source.experts(block, shape)
    }

    fn latent_maps(&self, block: &str, shape: LatentShape) -> Result<[Matrix; 2]> {
        self.source.latent_maps(block, shape)
    }

    fn convolution(&self, module: &str, channels: usize, taps: usize) -> Result<Vec<f32>> {
        self.source.convolution(module, channels, taps)
    }

    fn vector(&self, name: &str, len: usize) -> Result<Vec<f32>> {
        self.source.vector(name, len)
    }

    fn grid(&self, name: &str, rows: usize, cols: usize) -> Result<Vec<f32>> {
        self.source.grid(name, rows, cols)
    }

    fn longs(&self, name: &str) -> Result<Option<Vec<i64>>> {
        self.source.longs(name)
    }
}
