//! Embeddings of hashed n-grams. Their tables are far larger than a step's need of them, so they stay in their files, and the
//! host reads each step's rows.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use crate::reference::unpack;
use crate::{Error, Matrix, NO_TOKEN, Result, Value};

/// A read that takes longer than this went to the disk, which serves many at once as quickly as one.
const CACHED_READ: Duration = Duration::from_micros(60);
/// The most rows that one thread reads alone, however quick they are, and the most threads that share more.
const ROWS_ALONE: usize = 256;
const MOST_READERS: usize = 32;

/// Which rows of a table a token takes, given the tokens before it.
#[derive(Clone, Debug, PartialEq)]
pub struct NgramHash {
    /// A factor for the token, and for each one before it. The hash of an n-gram is the XOR of the first n products.
    pub multipliers: Vec<u64>,
    /// Each head's first row, and how many it has. Every n from two on has as many heads.
    pub heads: Vec<[u64; 2]>,
    /// It ends a text. It stands in for every earlier token, as it does for those before the start.
    pub boundary: u32,
}

impl NgramHash {
    /// The tokens of the longest n-gram.
    pub fn size(&self) -> usize {
        self.multipliers.len()
    }

    /// `window` has a token and then those before it, or [`NO_TOKEN`] where there are none.
    fn rows(&self, window: &[u32]) -> impl Iterator<Item = u64> {
        let ends = |token: &u32| [self.boundary, NO_TOKEN].contains(token);
        let within_text = 1 + window[1..].iter().take_while(|token| !ends(token)).count();
        let token = move |back: usize| if back < within_text { window[back] } else { self.boundary };
        let hash =
            move |n: usize| (0..n).fold(0, |hash, back| hash ^ self.multipliers[back].wrapping_mul(token(back).into()));
        let of_each_size = self.heads.chunks(self.heads.len() / (self.size() - 1)).zip(2..);
        of_each_size.flat_map(move |(heads, n)| heads.iter().map(move |[first, count]| first + hash(n) % count))
    }
}

/// A table, and the port that takes its rows.
#[derive(Clone)]
pub struct NgramTable {
    /// Its heads lie within the table.
    pub hash: NgramHash,
    /// Runs of its rows, in order. None is ternary.
    pub shards: Vec<Matrix>,
    /// In: for each token, the rows of its heads side by side.
    pub port: Value,
}

impl NgramTable {
    /// The contents of its port, for the tokens whose windows lie end to end in `windows`, each `stride` long.
    pub fn look_up(&self, windows: &[u32], stride: usize, out: &mut Vec<f32>) -> Result<()> {
        let rows = Vec::from_iter(windows.chunks(stride).flat_map(|it| self.hash.rows(&it[..self.hash.size()])));
        let width = self.port.width / self.hash.heads.len();
        out.resize(rows.len() * width, 0.0);
        let mut done = 0;
        let mut is_quick = rows.len() <= ROWS_ALONE;
        while is_quick && done < rows.len() {
            let start = Instant::now();
            self.read(rows[done], &mut out[done * width..][..width])?;
            (done, is_quick) = (done + 1, start.elapsed() < CACHED_READ);
        }
        let each = (rows.len() - done).div_ceil(MOST_READERS).max(1);
        thread::scope(|scope| {
            let spawn = |(rows, out): (_, _)| {
                let read_all = move || self.read_all(rows, out);
                let failure = |why| Error::Device(format!("cannot start a thread to read n-grams: {why}"));
                thread::Builder::new().spawn_scoped(scope, read_all).map_err(failure)
            };
            let shares = rows[done..].chunks(each).zip(out[done * width..].chunks_mut(each * width));
            let readers = shares.map(spawn).collect::<Result<Vec<_>>>()?;
            readers.into_iter().try_for_each(|reader| reader.join().expect("a read does not panic"))
        })
    }

    fn read_all(&self, rows: &[u64], out: &mut [f32]) -> Result<()> {
        let width = out.len() / rows.len();
        rows.iter().zip(out.chunks_mut(width)).try_for_each(|(&row, out)| self.read(row, out))
    }

    fn read(&self, mut row: u64, out: &mut [f32]) -> Result<()> {
        for &Matrix { rows, cols, layout, ref data, .. } in &self.shards {
            if let Some(beyond) = row.checked_sub(rows as u64) {
                row = beyond;
                continue;
            }
            let mut bytes = vec![0; layout.bytes(1, cols) as usize];
            data.read_at(row * bytes.len() as u64, &mut bytes)?;
            let numbers = unpack(&Matrix::new(1, cols, layout, Arc::new(bytes)))?;
            out.iter_mut().zip(numbers).for_each(|(out, number)| *out = number as f32);
            return Ok(());
        }
        Err(Error::Weights("an n-gram's row lies past its table".into()))
    }
}
