//! The mixers of a model in which some layers attend and the others are recurrent.

use ternion_formats::Result;

use super::Attention;

/// The block through which a layer sees earlier tokens.
#[derive(Clone, Debug)]
pub enum Mixer<R> {
    Attention(Attention),
    Recurrence(R),
}

impl<R> Mixer<R> {
    pub fn attends(&self) -> bool {
        matches!(self, Self::Attention(_))
    }
}

/// Each layer's mixer. Those of one kind are alike.
#[derive(Debug)]
pub struct Mixers<R>(Vec<Mixer<R>>);

impl<R: Clone> Mixers<R> {
    /// `recurs` has an entry for each layer. A kind of mixer that no layer has is not asked for, and so needs no keys.
    pub fn new(
        recurs: Vec<bool>,
        attention: impl FnOnce() -> Result<Attention>,
        recurrence: impl FnOnce() -> Result<R>,
    ) -> Result<Self> {
        let attention = recurs.contains(&false).then(attention).transpose()?.map(Mixer::Attention);
        let recurrence = recurs.contains(&true).then(recurrence).transpose()?.map(Mixer::Recurrence);
        Ok(Self(recurs.iter().filter_map(|&recurs| if recurs { &recurrence } else { &attention }.clone()).collect()))
    }

    pub fn iter(&self) -> impl Iterator<Item = &Mixer<R>> {
        self.0.iter()
    }

    /// That of the layers which attend, if any does.
    pub fn attention(&self) -> Option<&Attention> {
        self.iter().find_map(|mixer| if let Mixer::Attention(attention) = mixer { Some(attention) } else { None })
    }

    /// That of the recurrent layers, if there are any.
    pub fn recurrence(&self) -> Option<&R> {
        self.iter().find_map(|mixer| if let Mixer::Recurrence(recurrence) = mixer { Some(recurrence) } else { None })
    }
}
