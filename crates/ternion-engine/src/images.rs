//! The tokens of a prompt that stand for images, whose embeddings come from a vision tower.
//!
//! In a sequence, each such token is a *mark*, which no vocabulary has and which only that part of that image gets. So the prefix cache
//! tells images apart as it does texts, and an image that it has is never encoded again.

use std::collections::HashMap;
use std::fmt::Debug;
use std::ops::Range;
use std::sync::Arc;
use std::task::Poll;

use ternion_plan::{FROM_SAMPLED, OptionalInputs};

use crate::{Error, Result};

/// Set in every mark.
const MARK: u32 = FROM_SAMPLED >> 1;
/// Beyond so many runs, the known ones are forgotten. They then get new marks, and only miss the cache.
const MOST_KNOWN_RUNS: usize = 1 << 16;

/// What gives the features of one view of an image: a row for each of its tokens.
pub trait Features: Debug + Send + Sync {
    /// A hash of all that the rows depend on.
    fn digest(&self) -> [u8; 32];

    /// Starts to make the rows unless that has begun, and never waits. The engine asks only for those that it is about to use, and
    /// again if it has to compute their tokens anew.
    fn poll(&self) -> Poll<Result<Arc<[f32]>, ImageFailure>>;
}

/// Why an image has no features.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ImageFailure {
    /// Its file is at fault.
    File(String),
    /// The tower or its device is.
    Tower(String),
}

/// Neighbouring tokens of a prompt that take neighbouring rows of some features.
#[derive(Clone, Debug)]
pub struct ImageRun {
    /// Their places. The prompt has one id at all of them.
    pub tokens: Range<usize>,
    /// What the model looks up for them besides their features, if not that id.
    pub stand_in: Option<u32>,
    /// How many of them lie side by side in the image, if the model's positions have axes.
    pub columns: usize,
    /// Where they come from.
    pub features: Arc<dyn Features>,
    /// That of the first token.
    pub first_row: usize,
}

/// What a plan takes for images.
#[derive(Clone, Copy, Debug)]
pub struct Sight {
    /// The numbers in a row of features.
    pub width: usize,
    /// Whether its positions are a time, a row and a column.
    pub has_axes: bool,
    /// Whether the tokens of a run see one another both ways, so that no step may end among them.
    pub is_two_way: bool,
}

impl Sight {
    pub fn of(inputs: &OptionalInputs) -> Option<Self> {
        let [_, rows] = inputs.given_embeddings?;
        Some(Self { width: rows.width, has_axes: inputs.coordinates.is_some(), is_two_way: inputs.horizons.is_some() })
    }
}

/// Refuses `runs` that are not in order within `prompt`, or that have more tokens than `longest`.
pub fn check(runs: &[ImageRun], prompt: &[u32], longest: usize) -> Result<()> {
    let mut free = 0;
    for ImageRun { tokens, columns, .. } in runs {
        let is_sound = free <= tokens.start && tokens.start < tokens.end && tokens.end <= prompt.len();
        if !is_sound || !tokens.len().is_multiple_of(*columns) {
            return Err(Error::request("images", format!("tokens {tokens:?} of the prompt cannot be an image")));
        }
        if tokens.len() > longest {
            let message =
                format!("an image of {} tokens must be read in one step, which takes {longest}", tokens.len());
            return Err(Error::request("images", message));
        }
        free = tokens.end;
    }
    Ok(())
}

/// Gives equal runs the same mark.
#[derive(Default)]
pub struct Marks {
    known: HashMap<([u8; 32], [usize; 3]), u32>,
    /// It wraps only long after the cache has dropped any block with a forgotten mark, since nothing can use such a block again.
    next: u32,
}

impl Marks {
    fn of(&mut self, run: &ImageRun) -> u32 {
        if self.known.len() == MOST_KNOWN_RUNS {
            self.known.clear();
        }
        *self.known.entry((run.features.digest(), [run.first_row, run.tokens.len(), run.columns])).or_insert_with(
            || {
                self.next = (self.next + 1) % MARK;
                MARK | self.next
            },
        )
    }
}

struct Placed {
    run: ImageRun,
    /// What the device looks up in its place.
    id: u32,
    /// That of its first token, on every axis.
    position: usize,
    /// Held from shortly before its first step until its last.
    rows: Option<Arc<[f32]>>,
}

impl Placed {
    /// Text goes on after its largest coordinate.
    fn next_position(&self) -> usize {
        self.position + self.run.columns.max(self.run.tokens.len() / self.run.columns)
    }
}

/// Those of one sequence.
#[derive(Default)]
pub struct Images {
    runs: Vec<Placed>,
    is_two_way: bool,
}

impl Images {
    /// Puts their marks among `tokens`.
    pub fn new(runs: Vec<ImageRun>, tokens: &mut [u32], marks: &mut Marks, sight: Option<Sight>) -> Self {
        let mut images = Self { runs: Vec::new(), is_two_way: sight.is_some_and(|it| it.is_two_way) };
        for run in runs {
            let id = run.stand_in.unwrap_or(tokens[run.tokens.start]);
            let [position, ..] = images.coordinates(run.tokens.start);
            tokens[run.tokens.clone()].fill(marks.of(&run));
            images.runs.push(Placed { run, id, position: position as usize, rows: None });
        }
        images
    }

    /// Those that end after `tokens` start, and start before they end.
    fn among(&self, tokens: Range<usize>) -> impl Iterator<Item = &Placed> {
        let first = self.runs.partition_point(|it| it.run.tokens.end <= tokens.start);
        self.runs[first..].iter().take_while(move |it| it.run.tokens.start < tokens.end)
    }

    fn at(&self, index: usize) -> Option<&Placed> {
        self.among(index..index + 1).next()
    }

    /// Asks for the features of the runs that have tokens among `due`, and lets go of all others.
    pub fn fetch(&mut self, due: Range<usize>, width: usize) -> Result<(), ImageFailure> {
        for Placed { run, rows, .. } in &mut self.runs {
            if run.tokens.end <= due.start || due.end <= run.tokens.start {
                *rows = None;
            } else if rows.is_none()
                && let Poll::Ready(made) = run.features.poll()
            {
                let (made, wanted) = (made?, (run.first_row + run.tokens.len()) * width);
                if made.len() < wanted || !made.len().is_multiple_of(width) {
                    let problem =
                        format!("it gave {} numbers, and the model needs {wanted} in rows of {width}", made.len());
                    return Err(ImageFailure::Tower(problem));
                }
                *rows = Some(made);
            }
        }
        Ok(())
    }

    /// Lets go of all features.
    pub fn release(&mut self) {
        self.runs.iter_mut().for_each(|it| it.rows = None);
    }

    /// The latest that a step may end, if it would have these `tokens`. That is their start if it can have none.
    pub fn last_end(&self, tokens: Range<usize>) -> usize {
        let is_cut = |it: &Placed| it.rows.is_none() || self.is_two_way && tokens.end < it.run.tokens.end;
        self.among(tokens.clone()).find(|it| is_cut(it)).map_or(tokens.end, |it| it.run.tokens.start.max(tokens.start))
    }

    /// Whether the token at `index` is waiting for its features.
    pub fn is_awaited(&self, index: usize) -> bool {
        self.at(index).is_some_and(|it| it.rows.is_none())
    }

    /// What the device looks up for `token`, which is at `index`.
    pub fn unmarked(&self, index: usize, token: u32) -> u32 {
        self.at(index).map_or(token, |it| it.id)
    }

    /// The last token that the one at `index` sees.
    pub fn horizon(&self, index: usize) -> usize {
        self.at(index).filter(|_| self.is_two_way).map_or(index, |it| it.run.tokens.end - 1)
    }

    /// Its time, its row and its column. For text they are equal.
    pub fn coordinates(&self, index: usize) -> [u32; 3] {
        let before = self.runs[..self.runs.partition_point(|it| it.run.tokens.start <= index)].last();
        let coordinates = match before {
            None => [index; 3],
            Some(it) if it.run.tokens.end <= index => [it.next_position() + index - it.run.tokens.end; 3],
            Some(&Placed { ref run, position, .. }) => {
                let within = index - run.tokens.start;
                [position, position + within / run.columns, position + within % run.columns]
            }
        };
        coordinates.map(|it| it as u32)
    }

    /// The features of those among `tokens` that have some.
    pub fn given(&self, tokens: Range<usize>) -> impl Iterator<Item = Given> {
        let whole = |Placed { run, rows, .. }: &Placed| Given {
            tokens: run.tokens.clone(),
            rows: rows.clone().expect("only tokens whose features are there are granted"),
            first_row: run.first_row,
        };
        self.among(tokens.clone()).map(whole).filter_map(move |it| it.within(&tokens))
    }
}

/// The features of some of a step's tokens.
#[derive(Clone, Debug)]
pub struct Given {
    pub tokens: Range<usize>,
    pub rows: Arc<[f32]>,
    pub first_row: usize,
}

impl Given {
    /// As it is in a step that has only these of its `tokens`.
    pub fn within(&self, tokens: &Range<usize>) -> Option<Self> {
        let own = self.tokens.start.max(tokens.start)..self.tokens.end.min(tokens.end);
        let first_row = self.first_row + own.start - self.tokens.start;
        (!own.is_empty()).then(|| Self {
            tokens: own.start - tokens.start..own.end - tokens.start,
            first_row,
            ..self.clone()
        })
    }
}
