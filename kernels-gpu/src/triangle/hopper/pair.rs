//! How a warpgroup brings each of its tiles of the pair into registers, as the left operand of every product with it.
//!
//! A narrow pair is staged: TMA brings each tile into shared memory, a round ahead. A wide one would leave too little of
//! that for the weights. So it is prefetched into L2, and each thread loads whole chunks of its two rows from there. The
//! weights' columns are then packed in the order that this gives.

use core::array::from_fn;

use super::{HOPPER_MAX_CHANNELS, Position};
use crate::TensorMap;
use crate::arch::{Half, fma, lane_id, rolled, rsqrt, stream_global};
use crate::tile::{Barrier, Frag, Tile, Warpgroup, lanes_sum};
use crate::triangle::Params;
use crate::triangle::epilogue::Activation;

/// The most channels that a thread holds of one row, which four lanes share.
const MAX_OWN: usize = HOPPER_MAX_CHANNELS / 4;

/// The words that hold them.
type Row = [u32; MAX_OWN];

/// A position's mean, and one over its deviation.
pub type Moments = [f32; 2];

/// A warpgroup's shared memory for a pair of `C` channels. `STAGED` is 1 or 0.
#[repr(C)]
pub struct Pair<A, const C: usize, const STAGED: usize> {
    staged: [Tile<A, 64, C>; STAGED],
    loaded: Barrier,
}

impl<A: Activation, const C: usize, const STAGED: usize> Pair<A, C, STAGED> {
    const LOADS_IN_TURN: bool = STAGED == 0 && size_of::<A>() == 4;

    /// Call this within `init_barriers`.
    pub fn init(&self) {
        self.loaded.init(1);
    }

    /// Asks for the tile that the next `take` gives.
    pub fn request(&self, map: &TensorMap, at: Position, warpgroup: Warpgroup) {
        if let Some(tile) = self.staged.first()
            && at.is_real
            && warpgroup.elects()
        {
            tile.load(map, [0, at.j, at.i, at.batch], self.loaded.expect(size_of_val(tile)));
        }
    }

    /// Says that a tile's turn is near. The next tiles of all blocks would not survive in L2 for a whole round.
    pub fn prefetch(&self, map: &TensorMap, at: Position, warpgroup: Warpgroup) {
        if STAGED == 0 && at.is_real && warpgroup.elects() {
            Tile::<A, 64, C>::prefetch(map, [0, at.j, at.i, at.batch]);
        }
    }

    /// Gives the warpgroup's tile number `round`, normalized. `measured` gets the moments of each of the thread's two rows.
    pub fn normalize(
        &self,
        p: &Params,
        at: Position,
        round: u32,
        warpgroup: Warpgroup,
        measured: impl Fn(u32, Moments),
    ) -> Frag<A::Operand, C> {
        self.take(p, at, round, warpgroup, C > 128, |half, row| {
            let moments = Self::measure(row, p.eps);
            measured(half, moments);
            moments
        })
    }

    /// The same by `moments` that are known.
    pub fn normalize_by(
        &self,
        p: &Params,
        at: Position,
        round: u32,
        warpgroup: Warpgroup,
        moments: [Moments; 2],
    ) -> Frag<A::Operand, C> {
        self.take(p, at, round, warpgroup, C > 256 || Self::LOADS_IN_TURN, |half, _| {
            if half == 0 { moments[0] } else { moments[1] }
        })
    }

    /// The registers hold only one wide row in f32, so such rows `take_turns` in a loop.
    fn take(
        &self,
        p: &Params,
        at: Position,
        round: u32,
        warpgroup: Warpgroup,
        take_turns: bool,
        moments: impl Fn(u32, &Row) -> Moments,
    ) -> Frag<A::Operand, C> {
        let load = |half: u32| Self::load(p, at, at.column(half, warpgroup));
        let mut rows = match self.staged.first() {
            Some(tile) => {
                if at.is_real {
                    self.loaded.wait(round);
                }
                let rows = A::read_rows(tile, warpgroup.first_row());
                warpgroup.sync();
                rows
            }
            None if Self::LOADS_IN_TURN => [[0; MAX_OWN]; 2],
            None => [0, 1].map(load),
        };
        for half in if take_turns { rolled(2) } else { 0..2 } {
            let row = if Self::LOADS_IN_TURN { load(half) } else { rows[0] };
            let [mean, factor] = moments(half, &row);
            let pack =
                |pair: usize| A::Operand::pack([0, 1].map(|i| (Self::channel(&row, 2 * pair + i) - mean) * factor));
            rows = [rows[1], from_fn(|pair| if pair < C / 8 { pack(pair) } else { 0 })];
        }
        Frag::from_squares(|square| from_fn(|i| rows[i % 2][2 * square as usize + i / 2]))
    }

    /// Starts loading the thread's chunks of position `j` in a tile's row of the pair. Those past the edge repeat the last.
    fn load(p: &Params, at: Position, j: u32) -> Row {
        let start = p.pair.at([at.batch, at.i, j.min(p.size - 1), 0]) + u64::from(16 * (lane_id() % 4));
        let count = C / 4 / A::PER_CHUNK;
        let chunks: [[u32; 4]; MAX_OWN / 4] =
            from_fn(|chunk| if chunk < count { stream_global(start + 64 * chunk as u64, true) } else { [0; 4] });
        from_fn(|word| chunks[word / 4][word % 4])
    }

    fn channel(row: &Row, slot: usize) -> f32 {
        A::element(from_fn(|i| row[slot / A::PER_CHUNK * 4 + i]), slot % A::PER_CHUNK)
    }

    fn measure(row: &Row, eps: f32) -> Moments {
        let mean_of = |add: &dyn Fn(f32, f32) -> f32| {
            // Several chains keep the pipeline full.
            let mut sums = [0.0; 4];
            (0..C / 4).for_each(|slot| sums[slot % 4] = add(sums[slot % 4], Self::channel(row, slot)));
            lanes_sum::<4>((sums[0] + sums[1]) + (sums[2] + sums[3])) * (1.0 / C as f32)
        };
        let mean = mean_of(&|sum, x| sum + x);
        [mean, rsqrt(mean_of(&|sum, x| fma(x - mean, x - mean, sum)) + eps)]
    }
}
