//! One model's part of a device that several take turns on.
//!
//! It depends only on the budget and on the models that are offered, and not on which are loaded. So a model has the
//! same context each time that it is loaded.

use ternion_engine::{Blueprint, HEADROOM_BYTES, Limits, USEFUL_CONTEXT};
use ternion_plan::{Backend, Plan};

/// A model makes room for others only as far as it keeps this much context.
pub(super) const ROOMY_CONTEXT: usize = 32 << 10;
/// More models that generate are seldom used at once.
const MOST_TOGETHER: u64 = 4;

#[derive(Clone, Copy)]
pub struct Share {
    /// The bytes that all loaded models may take together.
    pub budget: u64,
    /// What the encoders that may work beside a model take.
    pub for_encoders: u64,
    /// The models that generate.
    pub generators: usize,
}

impl Share {
    /// `limits`, for a model that may take so many `bytes`.
    pub fn limited_to(bytes: u64, limits: Limits) -> Limits {
        Limits {
            max_memory: limits.max_memory.map(|_| bytes),
            free_memory: Some(bytes.saturating_add(HEADROOM_BYTES)),
            ..limits
        }
    }

    /// `limits`, for a model that generates with `plan`.
    pub fn of_generator(self, plan: &Plan, backend: &dyn Backend, limits: Limits) -> Limits {
        let fits = |bytes: u64, context: usize| {
            let context = Some(limits.context.unwrap_or(context.min(limits.model_context)));
            Blueprint::new(plan.clone(), backend, Self::limited_to(bytes, Limits { context, ..limits })).is_ok()
        };
        let beside_encoders = self.budget.saturating_sub(self.for_encoders);
        let bytes = if fits(beside_encoders, USEFUL_CONTEXT) { beside_encoders } else { self.budget };
        let mut parts = (2..=MOST_TOGETHER.min(self.generators as u64)).rev().map(|together| bytes / together);
        Self::limited_to(parts.find(|&part| fits(part, ROOMY_CONTEXT)).unwrap_or(bytes), limits)
    }
}
