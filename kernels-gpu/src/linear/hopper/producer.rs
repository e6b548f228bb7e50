//! The warps that bring chunks in: q, k and v by TMA, and the gates by plain loads, which need no alignment.
//!
//! Several take turns, so that the wait for one chunk's gates holds up no other chunk.

use super::{ChunkedMaps, Stage, origin};
use crate::arch::{Half, lane_id};
use crate::linear::chunk::StashedWork;
use crate::linear::chunk::factors::Gates;
use crate::linear::{CHUNK, Params};
use crate::tile::{Ring, Tile};

pub(super) fn load<
    T: Half,
    const K: usize,
    const V: usize,
    const MATRICES: usize,
    const STAGES: usize,
    const OUTPUT: bool,
>(
    maps: &ChunkedMaps,
    p: &Params,
    ring: &Ring<Stage<T, K, V, MATRICES>, STAGES>,
    work: &StashedWork,
    tokens: u32,
    (warp, warps): (u32, u32),
) {
    for chunk in (warp..tokens.div_ceil(CHUNK)).step_by(warps as usize) {
        let first = chunk * CHUNK;
        let gates = Gates::fetch(p, &work.get().segment.job, first);
        let stage = ring.nth(chunk).wait_empty();
        if lane_id() == 0 {
            let work = work.get();
            let job = &work.segment.job;
            let bytes = (1 + usize::from(OUTPUT)) * size_of_val(&stage.k) + size_of_val(&stage.v);
            let barrier = stage.full_barrier().expect(bytes);
            let keys = origin(job.key_at(p, first, 0));
            stage.k.load(&maps.k, keys, barrier);
            if OUTPUT {
                stage.q.load(&maps.q, keys, barrier);
            }
            stage.v.load(&maps.v, origin(job.value_at(first, work.first_column)), barrier);
        }
        stage.factors.write(p, Stage::<T, K, V, MATRICES>::DELTA, &gates);
        stage.mark_full();
        // With so few columns a block is paced by the way of a stage through its three roles, which a hit in L2 shortens.
        let ahead = first + STAGES as u32 * CHUNK;
        if V < K && lane_id() == 0 && ahead < tokens {
            let work = work.get();
            let job = &work.segment.job;
            // The blocks that share these keys run side by side, so one asks for all.
            if work.first_column == 0 && job.head.is_multiple_of(p.group.max(1)) {
                Tile::<T, 64, K>::prefetch(&maps.k, origin(job.key_at(p, ahead, 0)));
                Tile::<T, 64, K>::prefetch(&maps.q, origin(job.key_at(p, ahead, 0)));
            }
            Tile::<T, 64, V>::prefetch(&maps.v, origin(job.value_at(ahead, work.first_column)));
        }
    }
}
