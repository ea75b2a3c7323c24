//! Runs of stored elements, widened to f32.

use bytemuck::{Pod, cast_slice_mut, zeroed_vec};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use ternion_plan::DType;

/// `count` elements from the `first` on, out of the bytes that `read_at` gives.
pub fn read<E>(
    dtype: DType,
    first: u64,
    count: usize,
    read_at: impl FnOnce(u64, &mut [u8]) -> Result<(), E>,
) -> Result<Vec<f32>, E> {
    fn elements<T: Pod, E>(count: usize, fill: impl FnOnce(&mut [u8]) -> Result<(), E>) -> Result<Vec<T>, E> {
        let mut elements = zeroed_vec(count);
        fill(cast_slice_mut(&mut elements)).map(|()| elements)
    }
    let fill = |bytes: &mut [u8]| read_at(first * dtype.size() as u64, bytes);
    Ok(match dtype {
        DType::F32 => elements(count, fill)?,
        DType::F16 => elements::<f16, E>(count, fill)?.to_f32_vec(),
        DType::BF16 => elements::<bf16, E>(count, fill)?.to_f32_vec(),
        DType::I8 => elements::<i8, E>(count, fill)?.into_iter().map(f32::from).collect(),
        DType::U32 => elements::<u32, E>(count, fill)?.into_iter().map(|element| element as f32).collect(),
    })
}
