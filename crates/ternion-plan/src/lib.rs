//! Internal to Ternion, with no stable interface: use the `ternion` crate.
//!
//! A model records coarse [`Op`]s on a [`Builder`], giving a [`Plan`]. [`lower`] fuses them and picks kernels or
//! fallbacks for a [`Backend`], and [`verify`] holds each of those to the scalar reference.
//! This crate knows no device, file or model.

mod affine;
mod backend;
mod builder;
mod dtype;
mod error;
mod fallback;
mod fp8;
mod fusion;
mod graph;
mod kind;
mod lattice;
mod lending;
mod loan;
mod lower;
mod narrowing;
mod ngrams;
mod no_fuse;
mod once;
mod op;
mod partition;
mod placement;
mod plan;
pub mod reference;
mod sampling;
mod shortcut;
mod source;
mod value;
pub mod verify;
mod weights;

pub use affine::{Affine, Factors, Form, Table};
pub use backend::{ALIGNMENT, Address, Backend, DeviceInfo, Program};
pub use builder::{AttentionSpec, Builder, ExpertLayers, LinearLayer, Router};
pub use dtype::DType;
pub use error::{Error, Result};
pub use fallback::{fallback, parts};
pub use fp8::Fp8;
pub use graph::{Graph, Role};
pub use kind::BackendKind;
pub use lattice::{Lattice, LatticeUnit};
pub use lending::{LentCache, with_loan};
pub use loan::{Lent, Loan, LoanTerms};
pub use lower::{Lowered, lower, lower_for};
pub use ngrams::{NgramHash, NgramTable};
pub use no_fuse::{Fusion, NoFuse};
pub use once::run_once;
pub use op::{
    Activation, Adapter, Attention, BasicOp, BasisChange, Batch, BiasLayout, Cache, CacheType, Convolution,
    ERFC_SERIES, Epilogue, ExpertGroups, Extras, FROM_SAMPLED, FusedOp, GELU_TANH_SERIES, Gating, LatentAppend,
    LatentAttention, Linear, LogProb, Mask, Moe, NO_SLOT, NewKv, Norm, NormInput, NormKind, NormVjp, Op, Operands,
    Operator, Penalize, PenaltyRow, Pooling, Query, Routing, Rowwise, Rule, Scan, ScanShape, ScoreFunction, Segment,
    Select, Selection, SharedExpert, State, Store, TokenRecord,
};
pub use partition::{Assignment, LayerDevices, Piece, partition};
pub use placement::{Placement, allocate_all, place};
pub use plan::{Ending, OptionalInputs, Plan, Ports, Stage};
pub use sampling::{NO_TOKEN, SamplingRow};
pub use shortcut::{SampledHead, Shortcut};
pub use source::{
    Basis, ExpertShape, ExpertStacks, InputNorm, LatentShape, LowRank, Projection, Stack, Term, WeightSource,
};
pub use value::{BLOCK_TOKENS, CachePool, RowClass, Rows, Sizes, Value, Weight};
pub use weights::{ByteSource, InputPrecision, Layout, Matrix, TernaryScale};
