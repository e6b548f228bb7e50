//! Plans the decode kernels, which give each split of a small tile to a warp.

use ferrokern_kernels::attention::*;

use super::call::Call;
use super::splits::Division;
use super::tiling::Lengths;
use crate::planner::Planner;
use crate::{Result, View};

/// Fewer keys are not worth a split of their own.
const SHORTEST_SPLIT: usize = 128;

pub fn fits(op: &Params, out: &View) -> bool {
    let fit = |kernel: &DecodeSettings| op.key_dim as usize <= kernel.key_dim && op.alignment >= kernel.alignment;
    ATTENTION_DECODE.find(fit).is_some() && out.has_aligned_fours()
}

fn tile_heads(call: &Call) -> usize {
    call.group.min(DECODE_ROWS as usize)
}

/// The tokens that fit so many `rows` of a tile, or one.
pub fn tile_tokens(call: &Call, rows: u32) -> usize {
    (rows as usize / tile_heads(call)).clamp(1, call.queries.tokens)
}

/// Plans the sequences of these `lengths`, in tiles of so many `tokens`.
pub fn plan(call: &Call, op: Params, tokens: usize, lengths: Lengths, planner: &mut Planner) -> Result<()> {
    let tiling = call.tiling(tokens, tile_heads(call), lengths)?;
    let kernel = ATTENTION_DECODE.get(|kernel| {
        call.key_dim <= kernel.key_dim
            && call.value_dim.min(DECODE_CHANNELS as usize) <= kernel.channels
            && tiling.rows() as usize <= kernel.rows
            && op.alignment >= kernel.alignment
    });
    let channel_runs = call.value_dim.div_ceil(DECODE_CHANNELS as usize);
    let warps = planner.resident_blocks(&kernel.info) * DECODE_WARPS as usize;
    let wave = (warps / channel_runs / tiling.head_groups as usize).max(1);
    division(call, tiling.tiles as usize, wave).plan(Params { tiling, ..op }, planner, |op, jobs, planner| {
        planner.launch_several(kernel, &[jobs, channel_runs], DECODE_WARPS, op)
    })
}

/// A `wave` of splits runs at one time.
fn division(call: &Call, tiles: usize, wave: usize) -> Division {
    let most_per_tile = (call.most_visible_keys() / SHORTEST_SPLIT).max(1);
    // Lengths that only the GPU knows need a launch that reads them.
    let is_ragged = call.queries.is_packed() || call.op.kv_lens.is_some() || call.op.kv_starts.is_some();
    if is_ragged && most_per_tile > 1 && (2..=MAX_SCHEDULED_TILES as usize).contains(&tiles) {
        let room = (split_budget(tiles as u32, wave as u32) as usize).min(tiles + tiles * most_per_tile) as u32;
        return Division::Scheduled(SplitLimits {
            wave: wave as u32,
            room,
            shortest: SHORTEST_SPLIT as u32,
            shortest_later: 0,
        });
    }
    // One wave's worth if the tiles fit in one, and otherwise several.
    let each = if tiles <= wave { wave / tiles } else { (SPLIT_WAVES as usize * wave).div_ceil(tiles) };
    Division::Even(each.min(most_per_tile))
}
