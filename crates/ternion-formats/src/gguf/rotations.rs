//! The keys under `prism.hadamard`, with which Ternary Bonsai 2 says which of its matrices read a rotated input.

use std::collections::{HashMap, HashSet};

use ternion_plan::{Basis, ScanShape};

use super::split::Stored;
use crate::Result;
use crate::json::Object;
use crate::packing::expect;

const PREFIX: &str = "prism.hadamard.";
const KEYS: &str = "version tied_output transform axis block_size sign_mode sign_widths sign_values weight_names \
    inverse_weight_names gdn_v_grouped";
/// The one table whose rows may be rotated.
pub const TABLE: &str = "token_embd.weight";

#[derive(Default)]
pub struct Rotations {
    block: usize,
    /// By the width of the input. `None` if there are no signs.
    signs: Option<HashMap<usize, Vec<f32>>>,
    /// The tensors that are rotated, a table's too.
    names: HashSet<String>,
    /// Whether the delta rule's output takes its heads in transformers' order, and not in the rest of the file's.
    groups_heads: bool,
}

fn key(name: &str) -> String {
    format!("{PREFIX}{name}")
}

/// Whether `name` is one of the keys that are read here, in a file that has them.
pub fn describes_rotations(metadata: &Object, name: &str) -> bool {
    let is_known = name.strip_prefix(PREFIX).is_some_and(|name| KEYS.split_whitespace().any(|known| known == name));
    is_known && metadata.mentions(&key("version"))
}

impl Rotations {
    pub fn read(metadata: &Object) -> Result<Self> {
        if !metadata.mentions(&key("version")) {
            return Ok(Self::default());
        }
        // The second version only adds that the table may be the head too.
        metadata.integer(&key("version"), 1..=2)?;
        expect(metadata, &key("transform"), &["normalized-sylvester-walsh-hadamard"])?;
        expect(metadata, &key("axis"), &["input-last-dimension"])?;
        let mode = expect(metadata, &key("sign_mode"), &["explicit", "identity"])?;
        let has_signs = mode.ok_or_else(|| metadata.missing(&key("sign_mode")))? == "explicit";

        let mut names: HashSet<String> = metadata.require(&key("weight_names"))?;
        let tables: Vec<String> = metadata.field(&key("inverse_weight_names"))?.unwrap_or_default();
        if names.contains(TABLE) || tables.iter().any(|name| name != TABLE) {
            let problem = format_args!("must have `{TABLE}` if that is rotated, and nothing else");
            return Err(metadata.error(&key("inverse_weight_names"), problem));
        }
        names.extend(tables);
        Ok(Self {
            block: metadata.size(&key("block_size"), Basis::MAX_BLOCK)?,
            signs: has_signs.then(|| read_signs(metadata)).transpose()?,
            names,
            groups_heads: metadata.is_set(&key("gdn_v_grouped"))?,
        })
    }

    pub fn has(&self, tensor: &Stored) -> bool {
        self.names.contains(&tensor.name)
    }

    /// The basis of a tensor with so many `cols`. See [`super::TensorMap::tiled_heads`].
    pub fn of(&self, tensor: &Stored, cols: usize, tiled_heads: Option<ScanShape>) -> Result<Option<Basis>> {
        let block = self.block;
        if !self.has(tensor) {
            return Ok(None);
        }
        if !Basis::suits(block, cols) {
            return Err(tensor.error(format_args!("has {cols} columns, which cannot be rotated in blocks of {block}")));
        }
        let unsigned = || tensor.error(format_args!("has {cols} columns, and `{PREFIX}sign_widths` lacks that width"));
        let signs = self.signs.as_ref().map(|all| all.get(&cols).cloned().ok_or_else(unsigned)).transpose()?;
        let tiled_heads = tiled_heads.filter(|_| self.groups_heads && tensor.name.ends_with(".ssm_out.weight"));
        let order = tiled_heads.map(|ScanShape { heads, key_heads, value_dim, .. }| {
            let sharing = heads / key_heads;
            let starts = (0..heads).map(|head| (head % sharing * key_heads + head / sharing) * value_dim);
            starts.flat_map(|start| start as u32..(start + value_dim) as u32).collect()
        });
        Ok(Some(Basis { order, signs, block }))
    }
}

/// The values are one vector for each of the widths in turn.
fn read_signs(metadata: &Object) -> Result<HashMap<usize, Vec<f32>>> {
    let widths: Vec<u32> = metadata.require(&key("sign_widths"))?;
    let values: Vec<f32> = metadata.require(&key("sign_values"))?;
    let total: u64 = widths.iter().copied().map(u64::from).sum();
    if total != values.len() as u64 || values.iter().any(|sign| sign.abs() != 1.0) {
        return Err(metadata.error(&key("sign_values"), format_args!("must be {total} signs, each 1 or -1")));
    }
    let mut values = values.into_iter();
    Ok(widths.into_iter().map(|width| (width as usize, values.by_ref().take(width as usize).collect())).collect())
}
