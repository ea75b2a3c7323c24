//! The ways in which the gate, up and down matrices of feed-forward blocks and of experts are stored.

use ternion_plan::{Matrix, Projection};

use super::{Folder, StackShape};
use crate::{Result, rows};

/// The usual names of a block's gate, up and down projections.
pub const PARTS: [&str; 3] = ["gate_proj", "up_proj", "down_proj"];
/// Transformers 5's stacks of experts. The first has each expert's gate and then its up.
const FUSED: [&str; 2] = ["experts.gate_up_proj", "experts.down_proj"];

impl Folder {
    pub(super) fn dense_block(
        &self,
        block: &str,
        hidden: usize,
        inner: usize,
        biased: bool,
    ) -> Result<[Projection; 3]> {
        let fused = self.config.map.fused_feed_forward.filter(|fused| block.ends_with(fused.block));
        let split = fused.map_or(block.into(), |fused| fused.split_name(block));
        let Some(fused) = fused.filter(|_| !self.tensors.has(&format!("{split}.gate_proj.weight"))) else {
            return each_part(PARTS, hidden, inner, |part, rows, cols| {
                self.linear(&format!("{split}.{part}"), rows, cols, biased)
            });
        };
        let both = self.linear(&format!("{block}.{}", fused.gate_up), 2 * inner, hidden, biased)?;
        let [gate, up] = [0..inner, inner..2 * inner].map(|half| rows::select_rows(&both, &[half]));
        Ok([gate, up, self.linear(&format!("{block}.{}", fused.down), hidden, inner, biased)?])
    }

    pub(super) fn expert_stacks(&self, block: &str, count: usize, hidden: usize, inner: usize) -> Result<[Matrix; 3]> {
        self.expect_no_masters(&format!("{block}.experts"))?;
        let has = |name: &str| self.tensors.has(&format!("{block}.{name}"));
        let stack = |rows, cols| StackShape { experts: Some(count), rows, cols };
        if PARTS.iter().any(|part| has(&format!("switch_mlp.{part}.weight"))) {
            return each_part(PARTS, hidden, inner, |part, rows, cols| {
                self.matrix(&format!("{block}.switch_mlp.{part}"), stack(rows, cols))
            });
        }
        let map = self.config.map;
        if let Some([both, down]) =
            [FUSED].into_iter().chain(map.fused_experts).find(|names| names.iter().any(|name| has(name)))
        {
            let both = self.dense(&format!("{block}.{both}"), stack(2 * inner, hidden))?;
            let [gate, up] = [0..inner, inner..2 * inner].map(|half| rows::select(&both, &[half]));
            return Ok([gate, up, self.dense(&format!("{block}.{down}"), stack(hidden, inner))?]);
        }
        let own = map.expert_parts.filter(|parts| parts.iter().any(|part| has(&format!("experts.0.{part}.weight"))));
        each_part(own.unwrap_or(PARTS), hidden, inner, |part, rows, cols| {
            self.stack((0..count).map(|expert| format!("{block}.experts.{expert}.{part}")), StackShape::new(rows, cols))
        })
    }

    fn stack(&self, modules: impl Iterator<Item = String>, shape: StackShape) -> Result<Matrix> {
        let mut experts: Vec<Matrix> = Vec::new();
        for module in modules {
            let refuse = |problem: &str| Err(self.tensors.require(&format!("{module}.weight"))?.error(problem));
            if self.tensors.has(&format!("{module}.weight_scale")) {
                return refuse("has a `weight_scale`, and ternary experts are not supported");
            }
            let expert = self.matrix(&module, shape)?;
            if let Some(first) = experts.first().filter(|first| first.layout != expert.layout) {
                return refuse(&format!("is {}, but the layer's first expert is {}", expert.layout, first.layout));
            }
            experts.push(expert);
        }
        Ok(rows::stack(&experts))
    }
}

/// Loads the gate, the up and the down, given each one's name, rows and columns.
fn each_part<T>(
    [gate, up, down]: [&str; 3],
    hidden: usize,
    inner: usize,
    load: impl Fn(&str, usize, usize) -> Result<T>,
) -> Result<[T; 3]> {
    Ok([load(gate, inner, hidden)?, load(up, inner, hidden)?, load(down, hidden, inner)?])
}
