//! How a language model takes the features of images. Its tower says which way.

use ternion_plan::{Error, Rows, Value};

use super::{Net, Recorded};

/// The layers in which the tokens of an image see one another both ways.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum TwoWay {
    #[default]
    Nowhere,
    InWindows,
    Everywhere,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Sight {
    /// So many of the first layers have further features added to their results.
    pub deep_layers: usize,
    /// Set if positions are a time, a row and a column: the most pairs of a RoPE that turn with the row, and with the column.
    pub sections: Option<[usize; 2]>,
    pub two_way: TwoWay,
}

impl Sight {
    /// The axis that a pair turns with. The three take turns until the last two have had their sections.
    pub fn axis(sections: [usize; 2], pair: usize) -> usize {
        let axis = pair % 3;
        if axis > 0 && pair / 3 < sections[axis - 1] { axis } else { 0 }
    }
}

impl Net<'_> {
    /// The embeddings `x`, with those of images in their places. These take none of the table's scale.
    pub(super) fn with_images(&mut self, x: Value) -> Value {
        let Some(Sight { deep_layers, .. }) = self.sight else { return x };
        let rows = self.plan.given_rows((1 + deep_layers) * x.width);
        self.features = Some(rows);
        let embeddings = if deep_layers == 0 { rows } else { self.plan.slice(rows, 1, 0..x.width) };
        self.plan.where_given(x, embeddings)
    }

    /// The result `x` of `layer`, plus any features of images for that layer.
    pub fn with_deep_features(&mut self, layer: usize, x: Value) -> Recorded {
        let Some(rows) = self.features.filter(|rows| (layer + 1) * x.width < rows.width) else { return Ok(x) };
        if x.rows != Rows::Tokens {
            return Err(Error::Invalid(
                "the vision tower has features for as many layers as the model has, or more".into(),
            ));
        }
        let own = self.plan.slice(rows, 1, (layer + 1) * x.width..(layer + 2) * x.width);
        let sum = self.plan.add(x, own);
        Ok(self.plan.where_given(x, sum))
    }

    /// The last position that each token sees in a layer with this `window`, if that may be a later one.
    pub fn horizons_in(&mut self, window: Option<usize>) -> Option<Value> {
        let looks_ahead = match self.sight.unwrap_or_default().two_way {
            TwoWay::Nowhere => false,
            TwoWay::InWindows => window.is_some(),
            TwoWay::Everywhere => true,
        };
        self.horizons.or_else(|| looks_ahead.then(|| self.plan.horizons()))
    }
}
