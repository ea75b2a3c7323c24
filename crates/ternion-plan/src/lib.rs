//! Internal to Ternion, with no stable interface: use the `ternion` crate.
//!
//! A model records coarse [`Op`]s on a [`Builder`], giving a [`Plan`]. [`lower`] fuses them and picks kernels or
//! fallbacks for a [`Backend`], and [`verify`] holds each of those to the scalar reference.
//! This crate knows no device, file or model.

mod backend;
mod builder;
mod dtype;
mod error;
mod fallback;
mod fused;
mod fusion;
mod graph;
mod kind;
mod lower;
mod norm;
mod once;
mod op;
mod operands;
mod placement;
pub mod reference;
mod sampling;
mod value;
pub mod verify;
mod weights;

pub use backend::{ALIGNMENT, Address, Backend, DeviceInfo, Program};
pub use builder::{Builder, Layer, Plan, Ports, Stage};
pub use dtype::DType;
pub use error::{Error, Result};
pub use fallback::fallback;
pub use fused::{FusedOp, NoFuse};
pub use graph::{Graph, Role};
pub use kind::BackendKind;
pub use lower::{Lowered, lower, lower_for};
pub use norm::{NormInput, NormKind, NormVjp};
pub use once::run_once;
pub use op::{
    Activation, Attention, Batch, Cache, FROM_SAMPLED, Finish, Incoming, Linear, Norm, Op, Operator, Segment,
};
pub use operands::Operands;
pub use placement::{Placement, place};
pub use sampling::{NO_TOKEN, SamplingRow};
pub use value::{BLOCK_TOKENS, RowClass, Rows, Sizes, Value, Weight};
pub use weights::{ByteSource, InputPrecision, Layout, Matrix, Projection, TernaryScale, WeightSource};
