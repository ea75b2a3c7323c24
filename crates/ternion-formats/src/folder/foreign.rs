//! Quantization methods and adapters, which are not supported, known by their tensors where `config.json` does not name them.

use safetensors::Dtype;

use super::names::Tensors;
use crate::packing::{OTHER_RELEASES, Quantization};
use crate::tensor::Tensor;
use crate::{Result, adapter};

/// The last component of a name, and the method that stores it. The telling ones come first.
const SIGNS: [(&str, &str); 8] = [
    ("g_idx", "GPTQ"),
    ("qweight", "AWQ or GPTQ"),
    ("absmax", "bitsandbytes"),
    ("SCB", "bitsandbytes"),
    ("weight_packed", "compressed-tensors"),
    ("weight_scale_2", "NVFP4"),
    ("q_weight", "EXL2"),
    ("trellis", "EXL3"),
];

pub fn refuse(tensors: &Tensors, quantization: &Quantization) -> Result<()> {
    let first = |method, shows: &dyn Fn(&Tensor) -> bool| {
        tensors.iter().filter(|tensor| shows(tensor)).min_by_key(|tensor| &tensor.name).map(|tensor| (tensor, method))
    };
    let is_adapter = |tensor: &Tensor| tensor.name.split('.').any(|part| part.starts_with("lora_"));
    if let Some((tensor, method)) = first("LoRA", &is_adapter) {
        let problem = format_args!("is part of a {method} adapter, and adapters are not supported yet");
        return Err(tensor.error(format_args!("{problem}; {}", adapter::MERGE)));
    }
    let by_name = |(sign, method)| first(method, &|tensor| tensor.name.rsplit('.').next() == Some(sign));
    let is_scaled_int8 = |tensor: &Tensor| tensor.dtype == Dtype::I8 && tensors.has(&format!("{}_scale", tensor.name));
    let found = (SIGNS.into_iter().find_map(by_name))
        .or_else(|| first("FP8 with five bits of exponent", &|tensor| tensor.dtype == Dtype::F8_E5M2))
        .or_else(|| first("compressed-tensors", &is_scaled_int8).filter(|_| quantization.ternary.is_none()));
    found.map_or(Ok(()), |(tensor, method)| {
        Err(tensor.error(format_args!("shows that the weights are {method}, which is not supported; {OTHER_RELEASES}")))
    })
}
