//! Plans prefill on the Hopper kernels.

use ferrokern_kernels::attention::*;
use ferrokern_kernels::{Kernel, Maps, TensorMap};

use super::call::Call;
use super::params;
use super::splits::Division;
use super::tiling::Lengths;
use crate::check::named;
use crate::plan::Unfit;
use crate::planner::Planner;
use crate::view::optional_param;
use crate::{DType, Result, View};

/// The axes of the maps of k and v.
pub const KEY_AXES: &[usize] = &[3, 1, 2, 0];
/// With fewer keys in each of its copies, TMA is slower than the Ampere tier.
const FEWEST_COPIED_KEYS: u32 = 4;

/// One of the kernels, ready for a call.
pub struct Launch<M: 'static, S: 'static> {
    pub kernel: &'static Kernel<M, HopperParams, S>,
    pub maps: M,
    /// The floats that each block may flush.
    pub flush_floats: usize,
    /// The keys in one copy.
    pub panel_rows: u32,
}

/// The keys that one copy takes: the most that divide both a page and a tile of so many.
pub fn copied_keys(call: &Call, tile_keys: usize) -> Result<u32, Unfit> {
    let page_size = if call.op.block_table.is_some() { call.op.k.shape[1] } else { tile_keys };
    match 1 << (page_size | tile_keys).trailing_zeros() {
        ..FEWEST_COPIED_KEYS => Err(format!("pages of {page_size} keys are not a multiple of {FEWEST_COPIED_KEYS}")),
        keys => Ok(keys),
    }
}

pub fn fit_codes(call: &Call, out: &View) -> Result<Launch<HopperMaps, HopperSettings>, Unfit> {
    let op = &call.op;
    let kernel = ATTENTION_HOPPER.get(|kernel| {
        call.key_dim <= kernel.key_dim
            && call.value_dim <= kernel.value_dim
            && kernel.per_token == call.scales_each_key()
    });
    let key_rows = copied_keys(call, HOPPER_KEYS as usize)?;
    let maps = HopperMaps {
        q: named("q", op.q).map(&[3, 2, 1, 0], 1)?,
        k: named("k", op.k).map(KEY_AXES, key_rows)?,
        v: named("v", op.v).map(KEY_AXES, key_rows)?,
    };
    check_out(out)?;
    let flush_floats = flush_floats(kernel.settings.block_q, kernel.settings.value_dim);
    Ok(Launch { kernel, maps, flush_floats, panel_rows: key_rows })
}

/// The Hopper kernels store four elements at a time.
pub fn check_out(out: &View) -> Result<(), Unfit> {
    if out.has_aligned_fours() {
        Ok(())
    } else {
        Err("the rows of out are not made of aligned runs of 4 elements".into())
    }
}

pub fn plan_codes(
    call: &Call,
    mut launch: Launch<HopperMaps, HopperSettings>,
    op: Params,
    lengths: Lengths,
    out: &View,
    planner: &mut Planner,
) -> Result<()> {
    let tiling = call.prefill_tiling(launch.kernel.settings.block_q, lengths)?;
    launch.maps.q = TensorMap { panel_rows: tiling.heads, panel_layers: tiling.tokens, ..launch.maps.q };
    launch.plan(call, Params { tiling, ..op }, out, planner)
}

impl<M: Maps + Send, S> Launch<M, S> {
    /// Adds it, with its splits.
    pub fn plan(self, call: &Call, op: Params, out: &View, planner: &mut Planner) -> Result<()> {
        let resident = planner.resident_blocks(&self.kernel.info);
        Division::of_prefill(call, &op.tiling, resident, out).plan(op, planner, |op, jobs, planner| {
            let blocks = resident.min(jobs);
            let counter = planner.scratch_if(jobs > blocks, DType::U32, &[1])?;
            counter.iter().try_for_each(|counter| planner.fill(counter, blocks as u32))?;
            let params = HopperParams {
                op,
                counter: optional_param(counter.as_ref()),
                flushed: params::flush_workspace(call, blocks, self.flush_floats, planner)?,
                panel_rows: self.panel_rows,
            };
            planner.launch(self.kernel, &[blocks], self.maps, params)
        })
    }
}
