//! A thread's column in a generated kernel, with enough known of its range to settle most indexing beforehand.

use std::fmt;

/// `least + offset`, where the offset is an expression that is less than `count`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Column {
    least: usize,
    count: usize,
    offset: String,
}

impl Column {
    fn new(least: usize, count: usize, offset: impl Into<String>) -> Self {
        Self { least, count, offset: if count > 1 { offset.into() } else { String::new() } }
    }

    /// The runs of `lanes` columns that cover `width`. In the last, the lanes past the end repeat its last column.
    pub fn tiles(width: usize, lanes: usize) -> impl Iterator<Item = Self> {
        (0..width).step_by(lanes).map(move |first| Self::new(first, lanes, "lane").at_most(width - 1))
    }

    pub fn least(&self) -> usize {
        self.least
    }

    pub fn most(&self) -> usize {
        self.least + self.count - 1
    }

    pub fn quotient(&self, divisor: usize) -> Self {
        let (least, most) = (self.least / divisor, self.most() / divisor);
        match divisor {
            1 => self.clone(),
            _ => Self::new(least, most - least + 1, format!("({} / {divisor})", self.less(least * divisor))),
        }
    }

    pub fn remainder(&self, divisor: usize) -> Self {
        let within = self.less(self.least / divisor * divisor);
        if within.most() < divisor { within } else { Self::new(0, divisor, format!("({within} % {divisor})")) }
    }

    pub fn times(&self, factor: usize) -> Self {
        let offset = if factor == 1 { self.offset.clone() } else { format!("{} * {factor}", self.offset) };
        Self::new(self.least * factor, (self.count - 1) * factor + 1, offset)
    }

    pub fn plus(&self, other: &Self) -> Self {
        let offset = match (self.count, other.count) {
            (1, _) => other.offset.clone(),
            (_, 1) => self.offset.clone(),
            _ => format!("({} + {})", self.offset, other.offset),
        };
        Self::new(self.least + other.least, self.count + other.count - 1, offset)
    }

    pub fn after(&self, columns: usize) -> Self {
        Self { least: self.least + columns, ..self.clone() }
    }

    /// Less `columns`, but no less than zero. `columns` is at most [`Self::most`].
    pub fn less(&self, columns: usize) -> Self {
        match columns.saturating_sub(self.least) {
            0 => Self { least: self.least - columns, ..self.clone() },
            below => Self::new(0, self.count - below, format!("(greatest_of({}, {below}) - {below})", self.offset)),
        }
    }

    /// `most` is at least [`Self::least`].
    pub fn at_most(&self, most: usize) -> Self {
        match most - self.least {
            _ if self.most() <= most => self.clone(),
            last => Self::new(self.least, last + 1, format!("least_of({}, {last})", self.offset)),
        }
    }
}

impl fmt::Display for Column {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.least, self.count) {
            (least, 1) => write!(formatter, "{least}"),
            (0, _) => write!(formatter, "{}", self.offset),
            (least, _) => write!(formatter, "({least} + {})", self.offset),
        }
    }
}
