//! Granite: Llama with constant factors on the embeddings, the attention scores, each block's output and the logits.
//! The decoder folds them into the neighbouring products, so the layer is Llama's own.

pub use crate::llama::layer;
