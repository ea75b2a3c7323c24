//! GGUF's names for the modules that models ask for.

/// Within a layer. A mixer's own modules are listed without the name of its block.
const MODULES: [(&str, &str); 32] = [
    ("input_layernorm", "attn_norm"),
    ("norm", "attn_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("self_attn.attn_sub_norm", "attn_sub_norm"),
    ("mlp.ffn_sub_norm", "ffn_sub_norm"),
    ("mlp.gate", "ffn_gate_inp"),
    ("mlp.shared_expert_gate", "ffn_gate_inp_shexp"),
    ("block_sparse_moe.gate", "ffn_gate_inp"),
    ("block_sparse_moe.router.layer", "ffn_gate_inp"),
    ("mlp", "ffn"),
    ("mlp.shared_expert", "ffn"),
    ("shared_mlp", "ffn"),
    ("block_sparse_moe", "ffn"),
    (".in_proj", "ssm_in"),
    (".in_proj_qkvz", "ssm_in"),
    (".in_proj_qkv", "attn_qkv"),
    (".in_proj_z", "attn_gate"),
    (".in_proj_ba", "ssm_ba"),
    (".in_proj_b", "ssm_beta"),
    (".in_proj_a", "ssm_alpha"),
    (".conv1d", "ssm_conv1d"),
    (".dt_bias", "ssm_dt.bias"),
    (".A_log", "ssm_a"),
    (".D", "ssm_d"),
    (".norm", "ssm_norm"),
    (".out_proj", "ssm_out"),
];
const OUTSIDE_LAYERS: [(&str, &str); 3] =
    [("model.embed_tokens", "token_embd"), ("model.norm", "output_norm"), ("lm_head", "output")];
const RECURRENT_BLOCKS: [&str; 3] = ["mixer", "mamba", "linear_attn"];

/// GGUF's name for a module, or for a tensor. One that it has no name for stays as it is, and is then found missing.
pub fn stored(name: &str) -> String {
    let suffix = [".weight", ".bias"].into_iter().find(|suffix| name.ends_with(suffix)).unwrap_or("");
    let module = &name[..name.len() - suffix.len()];
    let look_up = |table: &[(&str, &'static str)], module| table.iter().find(|entry| entry.0 == module).map(|it| it.1);
    let found = match module.strip_prefix("model.layers.").and_then(|rest| rest.split_once('.')) {
        None => look_up(&OUTSIDE_LAYERS, module).map(str::to_owned),
        Some((layer, module)) => {
            let own = RECURRENT_BLOCKS.iter().find_map(|block| module.strip_prefix(block));
            look_up(&MODULES, own.unwrap_or(module)).map(|stored| format!("blk.{layer}.{stored}"))
        }
    };
    found.map_or_else(|| name.into(), |module| module + suffix)
}
