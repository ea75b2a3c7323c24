//! Quantization methods and adapters that `config.json` does not name, known by their tensors.

use safetensors::Dtype;

use super::names::Tensors;
use crate::packing::{OTHER_RELEASES, Quantization};
use crate::tensor::Tensor;
use crate::{Result, adapter};

/// The last component of a name, and the method that stores it. The telling ones come first.
const SIGNS: [(&str, &str); 5] = [
    ("absmax", "bitsandbytes"),
    ("SCB", "bitsandbytes"),
    ("pre_quant_scale", "ModelOpt's AWQ"),
    ("q_weight", "EXL2"),
    ("trellis", "EXL3"),
];
/// Likewise, for the methods that run, but whose tensors do not say all that must be known.
const SIGNS_OF_INTEGERS: [(&str, &str); 3] =
    [("g_idx", "GPTQ"), ("qweight", "AWQ or GPTQ"), ("weight_packed", "compressed-tensors")];

pub fn refuse(tensors: &Tensors, quantization: &Quantization) -> Result<()> {
    let first = |method, shows: &dyn Fn(&Tensor) -> bool| {
        tensors.iter().filter(|tensor| shows(tensor)).min_by_key(|tensor| &tensor.name).map(|tensor| (tensor, method))
    };
    let is_adapter = |tensor: &Tensor| tensor.name.split('.').any(|part| part.starts_with("lora_"));
    if let Some((tensor, method)) = first("LoRA", &is_adapter) {
        let problem = format_args!("is part of a {method} adapter within the model's own files");
        return Err(tensor.error(format_args!("{problem}; {}", adapter::MERGE)));
    }
    let by_name = |(sign, method)| first(method, &|tensor| tensor.name.rsplit('.').next() == Some(sign));
    let is_scaled_int8 = |tensor: &Tensor| tensor.dtype == Dtype::I8 && tensors.has(&format!("{}_scale", tensor.name));
    let unsupported = (SIGNS.into_iter().find_map(by_name))
        .or_else(|| first("FP8 with five bits of exponent", &|tensor| tensor.dtype == Dtype::F8_E5M2));
    if let Some((tensor, method)) = unsupported {
        let problem = format_args!("shows that the weights are {method}, which is not supported; {OTHER_RELEASES}");
        return Err(tensor.error(problem));
    }
    // Four-bit floats are packed in bytes, and say all that there is to know.
    let integers = (SIGNS_OF_INTEGERS.into_iter().find_map(by_name).filter(|(tensor, _)| tensor.dtype != Dtype::U8))
        .or_else(|| first("compressed-tensors", &is_scaled_int8).filter(|_| quantization.ternary.is_none()));
    integers.filter(|_| quantization.integers.is_none()).map_or(Ok(()), |(tensor, method)| {
        let problem = "but config.json has no `quantization_config` that describes them";
        Err(tensor.error(format_args!("shows that the weights are {method}, {problem}")))
    })
}
