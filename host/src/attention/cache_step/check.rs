//! Checks the arguments of [`CacheStep`].

use super::{CacheStep, Step};
use crate::attention::call::Arguments;
use crate::check::{FLOATS, given, named};
use crate::op::Definition;
use crate::quantize::Append;
use crate::{DType, Error, Precision, Result};

impl Definition for CacheStep<'_> {
    type Checked<'s>
        = Step<'s>
    where
        Self: 's;

    fn check(&self) -> Result<Step<'_>> {
        let q = named("q", &self.q).of_type(FLOATS)?;
        let caches = [&self.k_cache, &self.v_cache, &self.k_scale, &self.v_scale];
        let read = given([
            ("q", Some(&self.q)),
            ("k", Some(&self.k)),
            ("v", Some(&self.v)),
            ("k_offset", self.k_offset.as_ref().filter(|_| !self.is_first).map(|offset| &offset.view)),
            ("slots", self.slots.as_ref()),
            ("kv_lens", self.kv_lens.as_ref()),
            ("kv_starts", self.kv_starts.as_ref()),
            ("block_table", self.block_table.as_ref()),
            ("sinks", self.sinks.as_ref()),
        ]);
        let append = Append::checked([&self.k, &self.v], caches, self.slots.as_ref(), read)?;
        for [new, _, scale] in append.sides {
            scale.of_type(&[DType::F32])?.sizes::<3>("the cache's shape without D")?;
            if self.is_first {
                new.typed_like(q)?;
            }
        }
        if self.block_table.is_some() && (self.is_first || self.slots.is_none()) {
            return Err(Error::value("block_table", "needs slots, and cannot serve a first step"));
        }
        let attention = Arguments {
            q: &self.q,
            k: if self.is_first { &self.k } else { &self.k_cache.view },
            v: if self.is_first { &self.v } else { &self.v_cache.view },
            is_latent: false,
            scales: None,
            cu_seqlens_q: None,
            cu_seqlens_k: None,
            block_table: self.block_table.as_ref(),
            kv_lens: self.kv_lens.as_ref(),
            kv_starts: self.kv_starts.as_ref(),
            sinks: self.sinks.as_ref(),
            causal: true,
            softmax_scale: self.softmax_scale,
            softcap: self.softcap,
            window: self.window,
            out_dtype: self.q.dtype,
            return_lse: false,
            precision: if self.is_first { Precision::Fast } else { Precision::resolve(self.precision, self.q.dtype) },
            tensors: Vec::new(),
        };
        let attention = attention.check()?;
        let [batch, heads, channels] = [self.q.shape[0], attention.kv_heads(), attention.key_dim];
        named("k", &self.k).shaped("[B, S, Hk, D]", &[batch, self.k.shape[1], heads, channels])?;
        if let Some(offset) = &self.k_offset {
            named("k_offset", &offset.view).of_type(&[DType::F32])?.shaped("[B, Hk, D]", &[batch, heads, channels])?;
        }
        Ok(Step { op: self, append, attention })
    }
}
