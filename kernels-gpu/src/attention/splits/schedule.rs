//! Gives each tile a number of splits in proportion to its keys, so that one long sequence holds up no batch. An empty
//! tile gets none.

use super::TileSplits;
use crate::Block;
use crate::arch::{kernel, store_global, thread_idx};
use crate::attention::Params;
use crate::attention::job::Job;
use crate::tile::{Array, BlockScan};

/// The most tiles.
pub const MAX_SCHEDULED_TILES: u32 = 1 << 13;
/// Work that does not fit in one wave is divided into this many waves, so that the last one matters little.
pub const SPLIT_WAVES: u32 = 3;

const THREADS: u32 = BlockScan::THREADS;
/// In the place of a tile's number of keys.
const EMPTY: u32 = u32::MAX;

/// Parameters of [`ATTENTION_SCHEDULE`].
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct ScheduleParams {
    /// The launch to schedule.
    pub op: Params,
    /// How far it may divide its keys.
    pub limits: SplitLimits,
}

/// What bounds a schedule.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct SplitLimits {
    /// Splits that run at one time.
    pub wave: u32,
    /// The splits that the partial results have room for. With as many tiles, none is divided.
    pub room: u32,
    /// Fewer keys are not worth a split of their own.
    pub shortest: u32,
    /// Nor are fewer than these worth more than one wave.
    pub shortest_later: u32,
}

kernel! {
    /// One block.
    pub static ATTENTION_SCHEDULE: Ampere<(), ScheduleParams> = schedule;
}

/// The splits to share out among so many `tiles` of unequal length, where a `wave` of splits runs at one time.
pub fn split_budget(tiles: u32, wave: u32) -> u32 {
    // One wave suits tiles that fill under an eighth of it, and two suit up to five eighths.
    // The more tiles are rounded up to whole splits, the more waves it takes to even that out.
    let waves = match 8 * tiles / wave.max(1) {
        0 => 1,
        1..=4 => 2,
        _ => SPLIT_WAVES,
    };
    // Every tile needs a split, so those beyond the first wave come on top.
    waves * wave + tiles.saturating_sub(wave)
}

#[repr(C)]
struct Shared {
    scan: BlockScan,
    /// Each tile's number of keys, which only the thread that has the tile reads.
    keys: Array<u32, { MAX_SCHEDULED_TILES as usize }>,
}

// SAFETY: it holds only shared cells.
unsafe impl Block for Shared {
    const THREADS: u32 = THREADS;
}

fn schedule(_: &(), &ScheduleParams { op: ref p, limits }: &ScheduleParams, shared: &Shared) {
    let SplitLimits { wave, room, shortest, shortest_later } = limits;
    let each = p.tiling.tiles.div_ceil(THREADS);
    let tiles = || thread_idx() * each..p.tiling.tiles.min((thread_idx() + 1) * each);
    for tile in tiles() {
        shared.keys.set(tile, Job::of_tile(p, tile, 0).map_or(EMPTY, |job| job.visible_to_any(p).len() as u32));
    }
    let present = || tiles().map(|tile| (tile, shared.keys.get(tile))).filter(|&(_, keys)| keys != EMPTY);
    // The sums before this thread's tiles and over all. Counts of splits stay exact in f32.
    let scan = |of_keys: &dyn Fn(u32) -> u32| shared.scan.scan(present().map(|(_, keys)| of_keys(keys) as f32).sum());

    let all_keys = scan(&|keys| keys).1;
    let all_tiles = scan(&|_| 1).1 as u32;
    let budget = split_budget(all_tiles, wave).min(room);
    let count = |keys: u32, length: u32| keys.div_ceil(length.max(1)).max(1);
    // The length of a split if `spare` ones are kept back for rounding up, and the scan of the tiles' counts.
    let share_out = |spare: u32| {
        // The margin covers the rounding of the sum.
        let even = |splits: u32| ((all_keys * 1.001 / splits.saturating_sub(spare) as f32) as u32).saturating_add(1);
        let worthwhile = shortest.max(even(wave).min(shortest_later));
        let length = if budget > all_tiles { even(budget).max(worthwhile) } else { u32::MAX };
        (length, scan(&|keys| count(keys, length)))
    };
    // Rounding up costs each tile half a split as a rule, and one at most.
    let (length, (splits_before, all_splits)) = match share_out(5 * all_tiles / 8) {
        (_, (_, all)) if all > budget as f32 => share_out(all_tiles),
        fitting => fitting,
    };
    let (divided_before, all_divided) = scan(&|keys| u32::from(keys > length));

    let mut first = splits_before as u32;
    let mut divided = divided_before as u32;
    for (tile, keys) in present() {
        let owner = TileSplits { tile, first, count: count(keys, length) };
        (first..first + owner.count).for_each(|split| owner.store(&p.splits.owners, split));
        first += owner.count;
        if owner.count > 1 {
            owner.store(&p.splits.divided, divided);
            divided += 1;
        }
    }
    store_global(p.splits.counts.at([0]), [all_splits as u32, all_divided as u32], thread_idx() == 0);
}
