//! Recording latent attention, and the products that it takes head by head.

use super::Builder;
use crate::{
    BasicOp, CachePool, DType, FusedOp, LatentAppend, LatentAttention, Matrix, Norm, Role, Rows, Store, Value,
};

impl Builder {
    /// For each token, the numbers of so many `heads`. All layers can share it.
    pub fn every_head(&mut self, heads: usize) -> Value {
        let out = self.graph.value(Role::Scratch, Rows::Tokens, heads, DType::U32);
        self.ops.push(BasicOp::Iota { like: self.ports.batch.positions, out }.into());
        out
    }

    /// Each head of `x` times its own matrix of `stack`. `heads` is from [`Self::every_head`].
    pub fn project_heads(&mut self, x: Value, stack: Matrix, heads: Value) -> Value {
        assert!(stack.experts == heads.width && x.width == heads.width * stack.cols);
        let weight = self.graph.weight(stack);
        self.graph.of_heads.push(weight.id);
        self.record(x, heads.width * weight.rows, |out| match weight.experts {
            1 => BasicOp::MatMul { x, weight, out },
            _ => BasicOp::IndexedMatMul { x, weight, chosen: heads, out },
        })
    }

    /// Declares a cache with so many numbers for each token.
    pub fn latent_cache(&mut self, width: usize) -> Store {
        self.store(CachePool::Full, 1, width)
    }

    /// See [`LatentAppend`].
    pub fn append_latent(&mut self, store: Store, [latent, rotary]: [Value; 2], norm: Norm, rotations: Value) {
        assert!(store.head_dim == rotary.width + latent.width);
        assert!(rotary.width == rotations.width && norm.weight.width == latent.width);
        let batch = self.ports.batch_in(CachePool::Full);
        self.ops.push(FusedOp::LatentAppend(LatentAppend { latent, norm, rotary, rotations, store, batch }).into());
    }

    /// See [`LatentAttention`].
    pub fn latent_attention(
        &mut self,
        store: Store,
        [absorbed, rotary]: [Value; 2],
        rotations: Value,
        scale: f32,
    ) -> Value {
        assert!(absorbed.width + rotary.width == rotary.width / rotations.width * store.head_dim);
        let batch = self.ports.batch_in(CachePool::Full);
        self.record(absorbed, absorbed.width, |out| {
            FusedOp::LatentAttention(LatentAttention { absorbed, rotary, rotations, store, batch, scale, out })
        })
    }
}
