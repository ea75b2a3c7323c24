//! The ways in which a layer's experts are stored.

use safetensors::Dtype;
use ternion_plan::{ExpertShape, ExpertStacks, Matrix, Stack};

use super::{Folder, PARTS, StackShape, microscaled};
use crate::transpose::transpose;
use crate::{Result, rows};

/// Transformers 5's stacks of experts. The first has each expert's gate and then its up.
const FUSED: [&str; 2] = ["experts.gate_up_proj", "experts.down_proj"];

impl Folder {
    pub(super) fn expert_stacks(&self, block: &str, shape: ExpertShape) -> Result<ExpertStacks> {
        self.expect_no_masters(&format!("{block}.experts"))?;
        let count = shape.count;
        let has = |name: &str| self.tensors.has(&format!("{block}.{name}"));
        let stacked = |rows, cols| StackShape { experts: Some(count), rows, cols };
        if PARTS.iter().any(|part| has(&format!("switch_mlp.{part}.weight"))) {
            return shape.load(|part, rows, cols| {
                let module = format!("{block}.switch_mlp.{}", PARTS[part]);
                let biases =
                    shape.biased.then(|| self.floats(&format!("{module}.bias"), &[count, rows])).transpose()?;
                Ok(Stack { matrix: self.matrix(&module, stacked(rows, cols))?, biases })
            });
        }
        let map = self.config.map;
        if map.alternating_experts {
            return shape.load(|part, rows, cols| self.alternating(block, part, [count, rows, cols]));
        }
        let fused = [FUSED].into_iter().chain(map.fused_experts).find(|names| names.iter().any(|name| has(name)));
        let is_stored = |part: &&str| self.has_matrix(&format!("{block}.experts.0.{part}"));
        let own = map.expert_parts.filter(|parts| parts.iter().any(is_stored));
        let whole = |name: &str, shape: StackShape| {
            let name = format!("{block}.{name}");
            let is_transposed = self.tensors.find(&name).is_some_and(|it| it.shape == [count, shape.cols, shape.rows]);
            if map.may_transpose_experts && is_transposed && shape.rows != shape.cols {
                return self.transposed_stack(&name, [count, shape.rows, shape.cols]);
            }
            self.microscaled(&name, shape)?.map_or_else(|| self.floats_or_fp8(&name, shape), Ok)
        };
        shape.load(|part, rows, cols| {
            let matrix = match fused {
                Some([_, down]) if part == 2 => whole(down, stacked(rows, cols))?,
                Some(_) if !shape.gated => whole("experts.up_proj", stacked(rows, cols))?,
                Some([both, _]) if map.interleaves_experts && fused != Some(FUSED) => {
                    rows::alternate(whole(both, stacked(2 * rows, cols))?, part)
                }
                Some([both, _]) => {
                    let half = part * rows..(part + 1) * rows;
                    rows::select(&whole(both, stacked(2 * rows, cols))?, &[half])
                }
                None => {
                    let modules =
                        (0..count).map(|expert| format!("{block}.experts.{expert}.{}", own.unwrap_or(PARTS)[part]));
                    self.stack(modules, StackShape::new(rows, cols))?
                }
            };
            Ok(Stack { matrix, biases: None })
        })
    }

    /// The gate (0), the up (1) or the down (2). See [`super::TensorMap::alternating_experts`].
    fn alternating(&self, block: &str, part: usize, [count, rows, cols]: [usize; 3]) -> Result<Stack> {
        let (name, rows) = if part == 2 { (FUSED[1], rows) } else { (FUSED[0], 2 * rows) };
        let name = format!("{block}.{name}");
        let biases = self.floats(&format!("{name}_bias"), &[count, rows])?;
        let matrix = if self.tensors.has(&format!("{name}_blocks")) {
            self.blocks(&name, StackShape { experts: Some(count), rows, cols })?
        } else {
            self.transposed_stack(&name, [count, rows, cols])?
        };
        Ok(match part {
            2 => Stack { matrix, biases: Some(biases) },
            _ => Stack {
                matrix: rows::alternate(matrix, part),
                biases: Some(biases.into_iter().skip(part).step_by(2).collect()),
            },
        })
    }

    /// Floats that are stored with a row for each input.
    fn transposed_stack(&self, name: &str, [count, rows, cols]: [usize; 3]) -> Result<Matrix> {
        let stored = self.dense(name, StackShape { experts: Some(count), rows: cols, cols: rows })?;
        Ok(rows::stack(&Vec::from_iter((0..count).map(|expert| transpose(rows::expert(&stored, expert))))))
    }

    /// MXFP4 as transformers has it: the bytes of each 32 codes, and their exponent.
    fn blocks(&self, name: &str, shape: StackShape) -> Result<Matrix> {
        let codes = self.tensors.require(&format!("{name}_blocks"))?;
        let scales = self.tensors.require(&format!("{name}_scales"))?;
        if let Some(wrong) = [codes, scales].into_iter().find(|tensor| tensor.dtype != Dtype::U8) {
            return Err(wrong.error(format_args!("is {}, but must be U8", wrong.dtype)));
        }
        if !shape.cols.is_multiple_of(32) {
            return Err(codes.error(format_args!("is for {} columns, which is no multiple of 32", shape.cols)));
        }
        let groups = StackShape { cols: shape.cols / 32, ..shape }.dimensions();
        scales.expect_shape(&groups)?;
        codes.expect_shape(&[&groups[..], &[16]].concat())?;
        Ok(microscaled::mxfp4(codes, scales, shape))
    }

    fn stack(&self, modules: impl Iterator<Item = String>, shape: StackShape) -> Result<Matrix> {
        let mut experts: Vec<Matrix> = Vec::new();
        for module in modules {
            let refuse = |problem: &str| Err(self.refuse(&module, problem));
            let has = |part: &str, dtypes: &[Dtype]| {
                self.tensors.find(&format!("{module}.{part}")).is_some_and(|it| dtypes.contains(&it.dtype))
            };
            let has_other_scales = self.config.quantization.fp8.is_some() || has("weight", &[Dtype::F8_E4M3]);
            let is_ternary = !has_other_scales && has("weight_scale", &[Dtype::F32, Dtype::F16, Dtype::BF16]);
            let expert = if is_ternary { self.ternary_expert(&module, shape)? } else { self.matrix(&module, shape)? };
            if let Some(first) = experts.first().filter(|first| first.layout != expert.layout) {
                return refuse(&format!("is {}, but the layer's first expert is {}", expert.layout, first.layout));
            }
            experts.push(expert);
        }
        Ok(rows::stack(&experts))
    }
}
