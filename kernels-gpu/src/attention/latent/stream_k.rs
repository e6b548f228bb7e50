//! The stream-K schedule: the tiles' keys are laid end to end, and cut into shares of one length. A team of blocks, one for
//! each head group, takes a share.
//!
//! A split's partial result is as large as 100 keys, so a tile should be divided only where a share ends. That is
//! FlashMLA's schedule too. Here each block works it out from the lengths, which saves a launch.

use core::ops::Range;

use super::{LATENT_KEYS, LatentParams};
use crate::arch::{block_idx, grid_dim, lane_id, warp_shuffle_idx};
use crate::attention::job::{Job, WHOLE};
use crate::attention::splits::TileSplits;

/// How work is counted. A tile's cost is its overhead, and then its keys in whole units.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct StreamK {
    /// Keys in a unit: a multiple of [`LATENT_KEYS`]. The cost of all tiles must stay below 2³¹.
    pub unit_keys: u32,
    /// A cost is padded to a multiple of this. With so many teams for each of equal tiles, no share spans two tiles.
    pub granule: u32,
}

impl StreamK {
    /// The units that a job's prologue and epilogue are taken to cost.
    pub const OVERHEAD: u32 = 2;
    /// A shorter share would take longer to combine than it saves.
    pub const SHORTEST_SHARE: u32 = 3;

    /// The units of a tile with so many `keys`, and its cost.
    pub fn measure(&self, keys: u32) -> (u32, u32) {
        let units = keys.div_ceil(self.unit_keys.max(1)).max(1);
        (units, (units + Self::OVERHEAD).next_multiple_of(self.granule.max(1)))
    }
}

impl LatentParams {
    /// Has the calling warp `take` each job of its block, with that job's keys. If it `leads`, it also lists the divided
    /// tiles for the combine kernel.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub(super) fn for_each_job(&self, leads: bool, mut take: impl FnMut(Job, Range<u32>)) {
        let p = &self.op;
        let head_groups = p.tiling.head_groups.max(1);
        let teams = (grid_dim() / head_groups).max(1);
        let team = block_idx() / head_groups;
        let head_group = block_idx() % head_groups;
        let length = self.total_cost().div_ceil(teams).max(StreamK::SHORTEST_SHARE);
        let share = team * length..(team + 1) * length;

        // The list has an entry for each tile or for each team, whichever are fewer. At most one divided tile starts in a share.
        let lists = leads & (head_group == 0) & (lane_id() == 0) & p.splits.divided.is_given();
        let lists_by_team = teams < p.tiling.tiles;
        if lists & lists_by_team {
            TileSplits { tile: 0, first: 0, count: 0 }.store(&p.splits.divided, team);
        }

        let (mut tile, mut position) = self.tiles_before(share.start);
        while let Some((job, keys)) = self.tile(tile, head_group) {
            let (units, cost) = self.stream_k.measure(keys.len() as u32);
            position += cost;
            let start = position - units;
            if start >= share.end {
                break;
            }
            // A tile's splits get neighbouring places among the partial results, of which there are twice the teams.
            let first_team = start / length;
            let splits = TileSplits { tile, first: 2 * first_team, count: (position - 1) / length + 1 - first_team };
            if lists & (team == first_team) {
                splits.store(&p.splits.divided, if lists_by_team { team } else { tile });
            }
            let partial = if splits.count > 1 { (first_team + team) * head_groups + head_group } else { WHOLE };
            let key_at = |unit: u32| keys.start + unit.saturating_sub(start).min(units) * self.stream_k.unit_keys;
            take(Job { partial, ..job }, key_at(share.start)..key_at(share.end).min(keys.end));
            tile += 1;
        }
    }

    /// One head group of a tile if that exists, and its keys from the start of a tile of keys on.
    fn tile(&self, tile: u32, head_group: u32) -> Option<(Job, Range<u32>)> {
        let p = &self.op;
        let job = if tile < p.tiling.tiles { Job::of_tile(p, tile, head_group)? } else { return None };
        let keys = job.visible_to_any(p);
        Some((job, keys.start / LATENT_KEYS as u32 * LATENT_KEYS as u32..keys.end))
    }

    /// The cost of each of the 32 tiles from `first` on, one in each lane.
    fn costs(&self, first: u32) -> u32 {
        self.tile(first + lane_id(), 0).map_or(0, |(_, keys)| self.stream_k.measure(keys.len() as u32).1)
    }

    fn total_cost(&self) -> u32 {
        warp_sum((0..self.op.tiling.tiles).step_by(32).map(|first| self.costs(first)).sum())
    }

    /// How many tiles end at `position` or before, and where the last of them ends.
    fn tiles_before(&self, position: u32) -> (u32, u32) {
        let (mut own_tiles, mut own_cost) = (0, 0);
        let (mut first, mut start) = (0, 0);
        while first < self.op.tiling.tiles && start <= position {
            let cost = self.costs(first);
            let end = start + warp_prefix_sum(cost);
            if cost > 0 && end <= position {
                own_tiles += 1;
                own_cost += cost;
            }
            first += 32;
            start = warp_shuffle_idx(end, 31);
        }
        (warp_sum(own_tiles), warp_sum(own_cost))
    }
}

/// The sum over this lane and those before it.
fn warp_prefix_sum(value: u32) -> u32 {
    (0..5).fold(value, |sum, level| {
        let earlier = warp_shuffle_idx(sum, lane_id().wrapping_sub(1 << level));
        if lane_id() >= 1 << level { sum + earlier } else { sum }
    })
}

fn warp_sum(value: u32) -> u32 {
    warp_shuffle_idx(warp_prefix_sum(value), 31)
}
