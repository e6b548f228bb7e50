//! The warps that turn each tile of the values' codes into f16.
//!
//! Of every 16 channels, the even ones come first. That is the cheapest order to make, and it leaves each consumer
//! thread with four neighbouring channels to store.

use super::{Shared, WIDENERS};
use crate::arch::{fence_async_proxy, lane_id};
use crate::attention::widen_codes;

impl<const DV: usize, const KW: usize, const VW: usize, const KEYS: usize, const JOBS: usize>
    Shared<DV, KW, VW, KEYS, JOBS>
{
    pub(super) fn widen(&self, warp: u32) {
        let (mut queries, mut codes, mut values) = (self.queries.slots(), self.codes.slots(), self.values.slots());
        let mut batch = warp;
        loop {
            let slot = queries.advance();
            let Some(work) = slot.loaded().posted.get() else { return };
            slot.release();
            for _ in 0..work.tiles {
                let (source, target) = (codes.advance(), values.advance());
                let (from, to) = (&source.loaded().v, target.free());
                // A batch is 32 rows of 64 channels. Lanes take rows below each other, which the swizzle spreads over
                // the banks.
                while batch < (KEYS * DV / 2048) as u32 {
                    let (row, panel) = (batch * 32 % KEYS as u32 + lane_id(), batch * 32 / KEYS as u32);
                    let chunks = [0, 16, 32, 48].map(|column| from.chunk(row, 64 * panel + column));
                    for chunk in 0..4 {
                        let (pairs, column) = (chunks[chunk].map(widen_codes), 16 * chunk as u32);
                        to.panel(panel).set_chunk(row, column, pairs.map(|[even, _]| even));
                        to.panel(panel).set_chunk(row, column + 8, pairs.map(|[_, odd]| odd));
                    }
                    batch += WIDENERS;
                }
                // The warps go on taking batches in turn, across tiles.
                batch -= (KEYS * DV / 2048) as u32;
                source.release();
                fence_async_proxy();
                target.loading().arrive_warp();
            }
        }
    }
}
