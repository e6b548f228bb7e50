//! The prologue of a prefill from floats: each warp makes the codes of its own queries.

use core::array::from_fn;

use super::rotate::{Pairs, codes, own_channel, own_largest, rotate};
use crate::arch::{Half, fma, lane_id, load_global, max_or_nan, recip, sync_warp};
use crate::attention::channel_at;
use crate::attention::tile_softmax::OwnRows;
use crate::tile::{Tile, lanes_reduce, lanes_sum};

/// Writes the codes and the shifts of 16 rows, for their warp to read, and returns the factors of the thread's two.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
pub fn quantize_queries<T: Half, const D: usize, const ROWS: usize, const WIDTH: usize>(
    own: OwnRows,
    tile: &Tile<i8, ROWS, WIDTH>,
) -> [f32; 2] {
    let p = own.p;
    let job = own.job.get();
    let rows = own.rows();
    let has_run = |run: usize| run < D / 32 && own_channel(run) < p.key_dim;
    let pairs: Pairs = rows.map(|row| {
        let start = p.q.at(channel_at(job.query(p, row).at, 0)) + 2 * u64::from(own_channel(0));
        from_fn(|run| if run < D / 32 { load_global(start + 64 * run as u64, has_run(run)) } else { [0; 4] })
    });

    let mut shifts = [0.0; 2];
    if p.key_means.is_given() && job.sequence < p.queries.count {
        let means = p.key_means.at([job.sequence, job.kv_head, 0]) + 4 * u64::from(own_channel(0));
        for four in 0..D / 16 {
            let mean: [f32; 4] = load_global(means + (128 * (four / 2) + 16 * (four % 2)) as u64, true);
            let q = |half: usize, i: usize| T::unpack(pairs[half][four / 2][four % 2 * 2 + i / 2])[i % 2];
            shifts = from_fn(|half| (0..4).fold(shifts[half], |sum, i| fma(q(half, i), mean[i], sum)));
        }
        shifts = shifts.map(|shift| p.log2_scale * lanes_sum::<4>(shift));
    }

    let rotated = rotate::<T, D>(&pairs);
    let largest = own_largest(&rotated).map(|largest| lanes_reduce(largest, 2, max_or_nan));
    // The warp's reads of the last job's rows come first.
    sync_warp();
    for half in 0..2 {
        for chunk in 0..D / 64 {
            let column = 64 * chunk as u32 + lane_id() % 4 * 16;
            tile.set_chunk(rows[half], column, codes(&rotated, half, chunk, 127.0 * recip(largest[half])));
        }
        if let Some(shared) = own.shifts.filter(|_| lane_id().is_multiple_of(4)) {
            shared.set(rows[half], shifts[half]);
        }
    }
    sync_warp();
    // Each of the two rotations has stretched its rows by √D.
    largest.map(|largest| largest * (1.0 / (127 * D) as f32) * p.log2_scale)
}
