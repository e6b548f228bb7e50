//! Checks the arguments of [`MlaAttention`].

use ferrokern_kernels::attention::{MAX_LATENT_RANK, MAX_LATENT_ROTATED};

use super::{LatentCall, MlaAttention};
use crate::check::{FLOATS, check_factor, named};
use crate::op::Definition;
use crate::{Error, Result};

impl Definition for MlaAttention<'_> {
    type Checked<'s>
        = LatentCall<'s>
    where
        Self: 's;

    fn check(&self) -> Result<LatentCall<'_>> {
        let q = named("q", &self.q).of_type(FLOATS)?;
        let [batch, _, heads, width] = q.sizes("[B, Sq, H, R + P]")?;
        q.within("H", heads, usize::MAX)?;
        let rank = self.rank;
        if !(1..=width).contains(&rank) {
            return Err(Error::value("rank", format!("is {rank}, but must be from 1 to the {width} channels of q")));
        }
        named("rank", &self.q).within("R", rank, MAX_LATENT_RANK)?;
        q.within("P", (width - rank).max(1), MAX_LATENT_ROTATED)?;
        check_factor("softmax_scale", self.softmax_scale)?;

        let is_paged = self.block_table.is_some();
        let layout = |columns: &str| format!("[{}, {columns}]", if is_paged { "pages, page_size" } else { "B, Sk" });
        let latent = named("latent", &self.latent).typed_like(q)?;
        let latent_layout = layout(if self.rotated.is_some() { "R" } else { "R + P" });
        let [pages, tokens, _] = latent.sizes(&latent_layout)?;
        let rows = if is_paged { pages } else { batch };
        let parts = match &self.rotated {
            Some(rotated) => {
                latent.shaped(&latent_layout, &[rows, tokens, rank])?;
                named("rotated", rotated).typed_like(q)?.shaped(&layout("P"), &[rows, tokens, width - rank])?;
                [self.latent.clone(), rotated.clone()]
            }
            None => {
                latent.shaped(&latent_layout, &[rows, tokens, width])?;
                [self.latent.narrow(2, 0..rank), self.latent.narrow(2, rank..width)]
            }
        };

        let arguments = self.arguments([&self.latent; 2]);
        arguments.check_options()?;
        let keys = arguments.keys(latent, batch)?;
        Ok(LatentCall { op: self, parts: parts.map(|part| part.with_axis(2)), keys })
    }
}
