//! Checks the arguments of [`Int8Attention`] and [`Attention`].

use super::call::{Arguments, Call};
use super::{Attention, Int8Attention};
use crate::check::{Argument, CODES, FLOATS, INDICES, MAX_HEAD_DIM, MAX_SIZE, check_factor, given, named};
use crate::op::Definition;
use crate::sequences::Sequences;
use crate::{Error, Precision, Result};

/// The kernels need a cap and its inverse in f32, with room to spare.
const SOFTCAPS: std::ops::RangeInclusive<f64> = 1e-30..=1e30;

/// The [`Arguments`] of an op: those that both have, and its `own`.
macro_rules! arguments_of {
    ($op:ident, $($own:tt)*) => {
        Arguments {
            q: &$op.q,
            k: &$op.k,
            v: &$op.v,
            is_latent: false,
            cu_seqlens_q: $op.cu_seqlens_q.as_ref(),
            cu_seqlens_k: $op.cu_seqlens_k.as_ref(),
            kv_lens: $op.kv_lens.as_ref(),
            kv_starts: $op.kv_starts.as_ref(),
            sinks: $op.sinks.as_ref(),
            causal: $op.causal,
            softmax_scale: $op.softmax_scale,
            softcap: $op.softcap,
            window: $op.window,
            return_lse: $op.return_lse,
            tensors: $op.read_tensors(),
            $($own)*
        }
    };
}

impl Definition for Int8Attention<'_> {
    type Checked<'s>
        = Call<'s>
    where
        Self: 's;

    fn check(&self) -> Result<Call<'_>> {
        for (name, codes) in [("q", &self.q), ("k", &self.k), ("v", &self.v)] {
            named(name, codes).of_type(CODES)?;
        }
        let arguments = arguments_of! {
            self,
            scales: Some([&self.q_scale, &self.k_scale, &self.v_scale]),
            block_table: self.block_table.as_ref(),
            out_dtype: self.out_dtype,
            precision: Precision::resolve(self.precision, self.out_dtype),
        };
        arguments.check()
    }
}

impl Definition for Attention<'_> {
    type Checked<'s>
        = Call<'s>
    where
        Self: 's;

    fn check(&self) -> Result<Call<'_>> {
        let q = named("q", &self.q).of_type(FLOATS)?;
        named("k", &self.k).typed_like(q)?;
        named("v", &self.v).typed_like(q)?;
        let arguments =
            arguments_of!(self, scales: None, block_table: None, out_dtype: self.q.dtype, precision: Precision::Fast);
        arguments.check()
    }
}

impl<'v> Arguments<'v> {
    pub fn check(self) -> Result<Call<'v>> {
        let [q, k, v] = [named("q", self.q), named("k", self.k), named("v", self.v)];
        let [_, _, heads, key_dim] = q.sizes("[B, Sq, H, D]")?;
        q.within("H", heads, usize::MAX)?.within("D", key_dim, MAX_HEAD_DIM)?;
        let queries = Sequences::new(q, self.cu_seqlens_q.map(|view| named("cu_seqlens_q", view)))?;
        self.check_options()?;
        check_factor("softmax_scale", self.softmax_scale.unwrap_or(1.0))?;

        let (k_layout, v_layout) = match self.block_table {
            Some(_) => ("[pages, page_size, Hk, D]", "[pages, page_size, Hk, Dv]"),
            None => ("[B, Sk, Hk, D]", "[B, Sk, Hk, Dv]"),
        };
        let [rows, tokens, kv_heads, _] = k.sizes(k_layout)?;
        let [.., value_dim] = v.sizes::<4>(v_layout)?;
        let rows = if self.block_table.is_some() { rows } else { self.q.shape[0] };
        k.shaped(k_layout, &[rows, tokens, kv_heads, key_dim])?;
        v.within("Dv", value_dim, MAX_HEAD_DIM)?.shaped(v_layout, &[rows, tokens, kv_heads, value_dim])?;
        let group = k.group(kv_heads, heads)?;

        let scales = self.scales.into_iter().flatten();
        for (scale, (name, codes)) in scales.zip([("q_scale", q), ("k_scale", k), ("v_scale", v)]) {
            named(name, scale).scales_of(&codes.view.shape)?;
        }
        if let Some(sinks) = self.sinks {
            named("sinks", sinks).of_type(FLOATS)?.shaped("[H]", &[heads])?;
        }
        let keys = self.keys(k, queries.count)?;
        Ok(Call { op: self, queries, keys, heads, group, key_dim, value_dim })
    }

    pub fn check_options(&self) -> Result<()> {
        let packed_keys = self.cu_seqlens_k.is_some();
        let paged = self.block_table.is_some();
        if !FLOATS.contains(&self.out_dtype) {
            Err(Error::dtype("out_dtype", format!("is {}, but must be f32, bf16 or f16", self.out_dtype)))
        } else if self.window == Some(0) {
            Err(Error::value("window", "is 0, but must be at least 1"))
        } else if self.window.is_some() && !self.causal {
            Err(Error::value("window", "needs causal attention"))
        } else if let Some(cap) = self.softcap.filter(|cap| !SOFTCAPS.contains(cap)) {
            Err(Error::value("softcap", format!("is {cap:?}, but must be from 1e-30 to 1e30")))
        } else if paged && self.kv_lens.is_none() {
            Err(Error::missing("kv_lens", "block_table needs it"))
        } else if packed_keys && self.cu_seqlens_q.is_none() {
            Err(Error::missing("cu_seqlens_q", "cu_seqlens_k needs it"))
        } else if packed_keys && (self.kv_lens.is_some() || self.kv_starts.is_some()) {
            Err(Error::value("cu_seqlens_k", "cannot be given beside block_table, kv_lens or kv_starts"))
        } else if self.cu_seqlens_q.is_some() && !packed_keys && !paged {
            let pages = if self.scales.is_some() { ", or a block_table" } else { "" };
            Err(Error::missing("cu_seqlens_k", format!("cu_seqlens_q needs it{pages}")))
        } else {
            Ok(())
        }
    }

    /// Checks what says where the keys of so many sequences lie in k.
    pub fn keys(&self, k: Argument<'v>, count: usize) -> Result<Sequences<'v>> {
        for lengths in given([("kv_lens", self.kv_lens), ("kv_starts", self.kv_starts)]) {
            lengths.of_type(INDICES)?.shaped("one entry a sequence", &[count])?;
        }
        let Some(table) = self.block_table else {
            let bounds = self.cu_seqlens_k.map(|view| named("cu_seqlens_k", view).shaped("[N + 1]", &[count + 1]));
            return Sequences::new(k, bounds.transpose()?);
        };
        let table = named("block_table", table).of_type(INDICES)?;
        let [_, max_pages] = table.sizes("[N, max_pages]")?;
        table.shaped("[N, max_pages]", &[count, max_pages])?;
        k.within("page_size", self.k.shape[1], usize::MAX)?;
        let capacity = if k.view.is_empty() { 0 } else { max_pages.saturating_mul(self.k.shape[1]) };
        Ok(Sequences::uniform(count, capacity.min(MAX_SIZE)))
    }
}
