//! The parts that forward passes are made of. Each holds its own sizes, and none sees a config.

mod attention;
mod decoder;
mod feed_forward;
mod hybrid;
mod net;
mod recurrence;
mod rope;

pub use attention::Attention;
pub use decoder::Decoder;
pub use feed_forward::{Experts, FeedForward};
pub use hybrid::{Mixer, Mixers};
pub use net::{Net, Recorded};
pub use recurrence::{GatedDelta, Mamba2};
pub use rope::{Rope, RopeScaling, Yarn};
