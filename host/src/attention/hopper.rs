//! Plans prefill on the Hopper kernels.

use ferrokern_kernels::Kernel;
use ferrokern_kernels::attention::*;

use super::call::Call;
use crate::check::named;
use crate::plan::Unfit;
use crate::planner::{Planner, count_tiles};
use crate::view::optional_param;
use crate::{DType, Result, View};

/// With fewer keys in each of its copies, TMA is slower than the Ampere tier.
const FEWEST_COPIED_KEYS: usize = 4;

pub struct Fitted {
    kernel: &'static Kernel<HopperMaps, HopperParams, HopperSettings>,
    maps: HopperMaps,
}

pub fn fit(call: &Call, out: &View) -> Result<Fitted, Unfit> {
    let op = &call.op;
    let kernel = ATTENTION_HOPPER.get(|kernel| {
        call.key_dim <= kernel.key_dim
            && call.value_dim <= kernel.value_dim
            && kernel.per_token == call.scales_each_key()
    });
    // A copy takes the most keys that divide both a page and a tile.
    let tile_keys = HOPPER_KEYS as usize;
    let key_rows = if op.block_table.is_some() { 1 << (op.k.shape[1] | tile_keys).trailing_zeros() } else { tile_keys };
    if key_rows < FEWEST_COPIED_KEYS {
        return Err(format!("pages of {} keys are not a multiple of {FEWEST_COPIED_KEYS}", op.k.shape[1]));
    }
    let map = |name, view, rows| named(name, view).map(&[3, 1, 2, 0], rows as u32);
    let maps = HopperMaps {
        q: map("q", op.q, kernel.settings.block_q)?,
        k: map("k", op.k, key_rows)?,
        v: map("v", op.v, key_rows)?,
    };
    named("out", out).check_mappable()?;
    Ok(Fitted { kernel, maps })
}

pub fn plan(call: &Call, Fitted { kernel, maps }: Fitted, op: Params, planner: &mut Planner) -> Result<()> {
    let HopperSettings { block_q, value_dim, .. } = kernel.settings;
    let jobs = count_tiles(&[op.queries.tiles(block_q as u32), call.heads])?;
    let blocks = planner.resident_blocks(&kernel.info).min(jobs as usize);
    let counter = planner.scratch_if(jobs as usize > blocks, DType::U32, &[1])?;
    counter.iter().try_for_each(|counter| planner.fill(counter, blocks as u32))?;
    let flushes = call.keys.tokens > FLUSH_KEYS as usize;
    let flushed = planner.scratch_if(flushes, DType::F32, &[blocks, flush_floats(block_q, value_dim)])?;
    let params = HopperParams {
        op: Params { swizzled_heads: call.swizzled_heads(), ..op },
        counter: optional_param(counter.as_ref()),
        flushed: optional_param(flushed.as_ref()),
        jobs,
        panel_rows: maps.k.panel_rows,
    };
    planner.launch(kernel, &[blocks], maps, params)
}
