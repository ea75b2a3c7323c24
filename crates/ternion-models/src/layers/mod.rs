//! The parts that forward passes are made of. Each holds its own sizes, and none sees a config.

mod attention;
mod decoder;
mod experts;
mod feed_forward;
mod hybrid;
mod indexer;
mod latent_attention;
mod net;
mod ngrams;
mod recurrence;
mod rope;
mod sight;
mod streams;
mod trace;

pub use attention::Attention;
pub use decoder::Decoder;
pub use experts::Experts;
pub use feed_forward::FeedForward;
pub use hybrid::{Mixer, Mixers};
pub use indexer::Indexer;
pub use latent_attention::LatentAttention;
pub use net::{Net, Recorded};
pub use ngrams::Ngrams;
pub use recurrence::{GatedDelta, Mamba2, ShortConvolution};
pub use rope::{Rope, RopeScaling, Yarn};
pub use sight::{Sight, TwoWay};
pub use streams::Streams;
pub use trace::{Embedding, Trace, Unembedding};
