//! Where a step's tokens lie in the paged cache.

use ternion_plan::{BLOCK_TOKENS, Batch, Error, Result, Store, Value};

use super::lookup::check_indices;
use crate::frame::Frame;

/// A [`Batch`] whose every index has been checked.
#[derive(Clone, Copy)]
pub struct Paging<'a> {
    positions: &'a [u32],
    /// The positions themselves, unless tokens see later ones.
    horizons: &'a [u32],
    table_starts: &'a [u32],
    spans: &'a [[u32; 2]],
    tables: &'a [u32],
}

impl<'a> Paging<'a> {
    /// `store` is either half of the cache.
    pub fn read(frame: &Frame<'a>, batch: Batch, store: Store) -> Result<Self> {
        let positions = frame.read::<u32>(batch.positions)?;
        let table_starts = frame.read(batch.table_starts)?;
        let paging = Self {
            positions,
            horizons: positions,
            table_starts,
            spans: frame.read(batch.spans)?,
            tables: frame.read(batch.tables)?,
        };
        check_spans(paging.spans, positions.len())?;
        for (first, count) in paging.spans() {
            let end = first + count;
            let follows = |token| paging.position(token) == paging.position(token - 1) + 1;
            if !(first + 1..end).all(|token| follows(token) && table_starts[token] == table_starts[first]) {
                return Err(Error::Invalid(format!("the span at token {first} is not one run of one sequence")));
            }
            let last = paging.position(end - 1);
            let table = paging.tables.get(table_starts[first] as usize..).and_then(|it| it.get(..=last / BLOCK_TOKENS));
            let table = table.ok_or_else(|| Error::Invalid(format!("position {last} lies past the block tables")))?;
            check_indices("cache block", table.iter().copied(), frame.rows(store.elements))?;
        }
        Ok(paging)
    }

    /// The same for attention that may look both ways.
    pub fn with_horizons(self, frame: &Frame<'a>, horizons: Option<Value>) -> Result<Self> {
        let Some(horizons) = horizons else { return Ok(self) };
        let horizons = frame.read::<u32>(horizons)?;
        for (first, count) in self.spans() {
            let [positions, horizons] = [self.positions, horizons].map(|all| &all[first..first + count]);
            let is_within = |(position, horizon)| (position..=&positions[count - 1]).contains(&horizon);
            if !horizons.is_sorted() || !positions.iter().zip(horizons).all(is_within) {
                return Err(Error::Invalid(format!("the horizons of the span at token {first} leave it, or fall")));
            }
        }
        Ok(Self { horizons, ..self })
    }

    pub fn tokens(&self) -> usize {
        self.positions.len()
    }

    /// The first token and the token count of each sequence that has any.
    pub fn spans(&self) -> impl Iterator<Item = (usize, usize)> + use<'a> {
        self.spans.iter().map(|&[first, count]| (first as usize, count as usize)).filter(|&(_, count)| count > 0)
    }

    pub fn position(&self, token: usize) -> usize {
        self.positions[token] as usize
    }

    pub fn horizon(&self, token: usize) -> usize {
        self.horizons[token] as usize
    }

    pub fn share_blocks(&self, token: usize, other: usize) -> bool {
        self.table_starts[token] == self.table_starts[other]
    }

    /// The blocks of the token's sequence, up to the one that holds its horizon.
    pub fn table(&self, token: usize) -> &'a [u32] {
        &self.tables[self.table_starts[token] as usize..][..=self.horizon(token) / BLOCK_TOKENS]
    }
}

/// Refuses spans that, apart from the empty ones, do not lie end to end over exactly `tokens` tokens.
pub fn check_spans(spans: &[[u32; 2]], tokens: usize) -> Result<()> {
    let mut filled = spans.iter().map(|span| span.map(u64::from)).filter(|&[_, count]| count > 0);
    if filled.try_fold(0, |covered, [first, count]| (first == covered).then_some(first + count)) == Some(tokens as u64)
    {
        Ok(())
    } else {
        Err(Error::Invalid(format!("the spans do not cover the step's {tokens} tokens in order")))
    }
}
