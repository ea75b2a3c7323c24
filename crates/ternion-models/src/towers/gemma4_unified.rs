//! What Gemma 4's 12B has in the place of a tower: one projection of each cell's pixels, and a learned position for each row and each
//! column, with LayerNorms between them.

use ternion_formats::rows::select;
use ternion_plan::Basis;

use super::gemma4::{self, Text};
use super::prelude::*;

pub(super) const KIND: Kind = Kind {
    model_types: &["gemma4_unified"],
    safetensors: TensorMap {
        aliases: &[("vision_embedder.", "embed_vision."), ("embed_vision.", "embed_vision.multimodal_embedder.")],
        ..NAMES
    },
    from_config,
    projector_type: "gemma4uv",
    from_mmproj,
};

/// That of the LayerNorms, which no key sets.
const EPS: f32 = 1e-5;
const POSITIONS: &str = "model.vision_embedder.pos_embedding";

#[derive(Deserialize)]
struct Config {
    patch_size: Patch,
    pooling_kernel_size: Merge,
    mm_embed_dim: HiddenSize,
    mm_posemb_size: Size<{ 1 << 16 }>,
    rms_norm_eps: Epsilon,
}

#[derive(Debug)]
struct Unified {
    processor: Processor,
    width: usize,
    /// On each axis.
    positions: usize,
    eps: f32,
    /// Whether its weights take a cell's colours one after another, and its table has the axes first, as in an mmproj file.
    is_planar: bool,
    text: Text,
}

fn from_config(configs: &Configs<'_>) -> Result<Box<dyn Tower>> {
    let defaults = json!({"patch_size": 16, "pooling_kernel_size": 3, "mm_embed_dim": 3840, "mm_posemb_size": 1120, "rms_norm_eps": 1e-6});
    let config: Config = configs.vision.clone().with_defaults(&defaults).parse()?;
    let positions = config.mm_posemb_size.0;
    Ok(Box::new(Unified {
        processor: gemma4::processor(configs, positions, config.patch_size.0 * config.pooling_kernel_size.0, 1)?,
        width: config.mm_embed_dim.0,
        positions,
        eps: config.rms_norm_eps.0,
        is_planar: configs.is_of_mmproj,
        text: Text::from_config(configs)?,
    }))
}

impl Tower for Unified {
    fn processor(&self) -> Processor {
        self.processor
    }

    fn markup(&self) -> &Markup {
        &self.text.markup
    }

    /// Unlike its relatives', its layers with no window look both ways too.
    fn sight(&self) -> Sight {
        Sight { two_way: if self.text.looks_ahead { TwoWay::Everywhere } else { TwoWay::Nowhere }, ..Sight::default() }
    }

    fn stand_in(&self) -> Option<u32> {
        Some(self.text.pad_token)
    }

    fn locate(&self, [row, column]: [usize; 2], _: Grid, input: &mut TowerInput) {
        input.tokens.push(column as u32);
        input.types.push(row as u32);
    }

    fn forward(&self, net: &mut Net<'_>, weights: &dyn Weights) -> Recorded {
        let Self { width, positions, .. } = *self;
        let mut x = net.plan.patches(self.processor.patch_width());
        if self.is_planar {
            let pixels = x.width / 3;
            let order = (0..x.width).map(|column| (column % pixels * 3 + column / pixels) as u32);
            x = net.plan.change_basis(x, Basis { order: Some(order.collect()), signs: None, block: 1 });
        }
        net.enter("model.vision_embedder.");
        let x = net.layer_norm("patch_ln1", x, EPS)?;
        let x = net.linear("patch_dense", x, width, true)?;
        let x = net.layer_norm("patch_ln2", x, EPS)?;

        let shape = if self.is_planar { [2, positions, width] } else { [positions, 2, width] };
        let (table, _) = weights.tensor(POSITIONS, &[&shape])?;
        let [of_columns, of_rows] = [0, 1].map(|axis| {
            let rows = (0..positions).map(|at| if self.is_planar { axis * positions + at } else { 2 * at + axis });
            net.plan.matrix(select(&table, &Vec::from_iter(rows.map(|row| row..row + 1))))
        });
        let (of_column, of_row) = (net.plan.embed(of_columns), net.plan.embed_token_types(of_rows));
        let x = net.plan.add(x, of_column);
        let x = net.plan.add(x, of_row);
        let x = net.layer_norm("pos_norm", x, EPS)?;

        net.leave_layers();
        let cells = net.plan.cells(x, 1);
        let norm = net.bare_norm(width, self.eps);
        let x = net.plan.rms_norm(cells, norm);
        net.linear("model.embed_vision.embedding_projection", x, self.text.width, false)
    }
}

fn from_mmproj(file: &Mmproj<'_>) -> Result<Form> {
    let names = [
        ("v.patch_norm.1", "model.vision_embedder.patch_ln1"),
        ("v.patch_embd", "model.vision_embedder.patch_dense"),
        ("v.patch_norm.2", "model.vision_embedder.patch_ln2"),
        ("v.position_embd.weight", POSITIONS),
        ("v.patch_norm.3", "model.vision_embedder.pos_norm"),
        ("mm.input_projection", "model.embed_vision.embedding_projection"),
    ];
    let vision = json!({"patch_size": file.size("patch_size", Patch::MAX)?, "rms_norm_eps": file.eps()?,
        "pooling_kernel_size": file.size_or("projector.scale_factor", Merge::MAX, 3)?,
        "mm_embed_dim": file.size("embedding_length", HiddenSize::MAX)?,
        "mm_posemb_size": file.shape("v.position_embd.weight").and_then(|shape| shape.get(1))});
    let names = names.map(|(stored, asked)| (stored.into(), asked.into())).into();
    Ok(Form { config: json!({"vision_config": vision}), names, ..Form::default() })
}
