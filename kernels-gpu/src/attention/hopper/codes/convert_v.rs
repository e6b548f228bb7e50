//! The warps that convert each tile of V from int8 to f16. They also multiply scales per token in, which the consumers
//! would otherwise do to every probability.
//!
//! Of every 16 channels, the even ones come first. That is the cheapest order to make, and it leaves each consumer
//! thread with four neighbouring channels to store.

use super::{CONVERT_WARPS, CodeStage, KEYS, QueryStage};
use crate::arch::{F16, Half, fence_async_proxy, lane_id, mul_f16x2};
use crate::attention::widen_codes;
use crate::tile::{Stages, Tile};

pub fn convert_values<'a, const BLOCK_Q: usize, const K_WIDTH: usize, const V_WIDTH: usize, const DV: usize>(
    warp: u32,
    per_token: bool,
    mut jobs: impl Stages<'a, QueryStage<BLOCK_Q, K_WIDTH>>,
    mut codes: impl Stages<'a, CodeStage<K_WIDTH, V_WIDTH>>,
    mut values: impl Stages<'a, Tile<F16, KEYS, DV>>,
) {
    let batches = (KEYS / 32 * DV / 64) as u32;
    let mut batch = warp;
    loop {
        let queries = jobs.advance().wait_full();
        let Some(tiles) = queries.work.tiles() else { return };
        queries.release();
        for _ in 0..tiles.count {
            let (source, target) = (codes.advance(), values.advance());
            let source = source.wait_full();
            let target = target.wait_empty();
            while batch < batches {
                convert_batch(&source, per_token, &target, batch);
                batch += CONVERT_WARPS;
            }
            // The warps go on taking batches in turn, across tiles.
            batch -= batches;
            source.release();
            fence_async_proxy();
            target.mark_full();
        }
    }
}

/// A batch is 32 rows of 64 channels. Lanes take rows below each other, which the swizzle spreads over the banks.
fn convert_batch<const K_WIDTH: usize, const V_WIDTH: usize, const DV: usize>(
    codes: &CodeStage<K_WIDTH, V_WIDTH>,
    per_token: bool,
    values: &Tile<F16, KEYS, DV>,
    batch: u32,
) {
    let row = batch * 32 % KEYS as u32 + lane_id();
    let panel = batch * 32 / KEYS as u32;
    let chunks = [0, 16, 32, 48].map(|column| codes.v.chunk(row, 64 * panel + column));
    let scale = per_token.then(|| F16::pack([codes.scales.v.get(row); 2]));
    let scaled = |pair: u32| scale.map_or(pair, |scale| mul_f16x2(pair, scale));
    for chunk in 0..4 {
        let pairs = chunks[chunk].map(widen_codes);
        let column = 16 * chunk as u32;
        values.panel(panel).set_chunk(row, column, pairs.map(|[even, _]| scaled(even)));
        values.panel(panel).set_chunk(row, column + 8, pairs.map(|[_, odd]| scaled(odd)));
    }
}
