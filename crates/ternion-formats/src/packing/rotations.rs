//! The list in Ternary Bonsai 2's MLX checkpoints of the modules that read a rotated input.

use std::collections::HashMap;

use serde::Deserialize;

use super::expect;
use crate::Result;
use crate::json::Object;

#[derive(Deserialize)]
struct Module {
    path: String,
    /// Zero if it is not rotated.
    block: usize,
}

/// The size of each rotated module's blocks.
pub fn parse(file: &Object) -> Result<HashMap<String, usize>> {
    if !file.string("model_type")?.is_some_and(|name| name.starts_with("prism_hadamard")) {
        return Ok(HashMap::new());
    }
    file.integer("schema_version", 2..=2)?;
    expect(file, "gdn_activation_layout", &["grouped"])?;
    let modules: Vec<Module> = file.require("modules")?;
    Ok(modules.into_iter().filter(|it| it.block > 0).map(|it| (it.path, it.block)).collect())
}
