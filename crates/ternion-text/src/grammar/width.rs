//! How many items the parser can be led to add to one row. It searches the row for each, so its time is their square.

use super::meter::{Fault, Meter, Outcome};

/// Enough for an object with 8,000 optional properties.
const MAX_WIDTH: usize = 16_100;

/// A grammar's skeleton. Symbols are numbered from zero.
#[derive(Default)]
pub struct Items {
    /// For each place in each choice, the symbol that comes next. At a choice's end there is none.
    next: Vec<Option<usize>>,
    /// Each choice's symbol, and its first place.
    choices: Vec<(usize, usize)>,
}

impl Items {
    pub fn count(&self) -> usize {
        self.next.len()
    }

    pub fn add_choice(&mut self, head: usize, parts: impl Iterator<Item = usize>) {
        self.choices.push((head, self.next.len()));
        self.next.extend(parts.map(Some).chain([None]));
    }

    /// The most items that any one brings with it by prediction, in a grammar of so many symbols.
    pub fn width(&self, symbols: usize, meter: &Meter) -> Outcome<usize> {
        let mut starts = vec![Vec::new(); symbols];
        self.choices.iter().for_each(|&(head, start)| starts[head].push(start));
        let is_nullable = self.nullable(symbols, meter)?;
        // The last item that each was reached from. One that was reached brings no more than that one did.
        let mut reached_from = vec![None; self.next.len()];
        let mut predicted_from = vec![None; symbols];
        let mut widest = 0;
        for seed in 0..self.next.len() {
            meter.check()?;
            let mut pending = Vec::from_iter(reached_from[seed].is_none().then_some(seed));
            let mut width = 0;
            while let Some(item) = pending.pop() {
                if reached_from[item].replace(seed) == Some(seed) {
                    continue;
                }
                width += 1;
                let Some(symbol) = self.next[item] else { continue };
                if predicted_from[symbol].replace(seed) != Some(seed) {
                    pending.extend(&starts[symbol]);
                }
                pending.extend(is_nullable[symbol].then_some(item + 1));
            }
            widest = widest.max(width);
            if widest > MAX_WIDTH {
                return Err(Fault::Exhausted("it has too many alternatives at one place".into()));
            }
        }
        Ok(widest)
    }

    /// llguidance finds these in the same way, so a grammar for which that takes long ends here.
    fn nullable(&self, symbols: usize, meter: &Meter) -> Outcome<Vec<bool>> {
        let mut is_nullable = vec![false; symbols];
        let mut has_grown = true;
        while std::mem::take(&mut has_grown) {
            meter.check()?;
            for &(head, start) in &self.choices {
                if !is_nullable[head] && self.next[start..].iter().map_while(|&it| it).all(|part| is_nullable[part]) {
                    is_nullable[head] = true;
                    has_grown = true;
                }
            }
        }
        Ok(is_nullable)
    }
}
