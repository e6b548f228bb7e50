//! The host's part of the stream-K schedule: how many teams there are, and how they count their work.

use ferrokern_kernels::attention::{LATENT_KEYS, StreamK};

use crate::attention::call::Call;
use crate::planner::count_tiles;
use crate::{DType, Precision, Result};

/// A cache of up to this many keys is never divided, which saves the launch that combines.
const UNDIVIDED_KEYS: usize = 256;
/// With more teams than this for each tile, few shares span two tiles in any case.
const LARGEST_GRANULE: usize = 4;

pub struct Schedule {
    pub stream_k: StreamK,
    pub teams: usize,
    /// Whether a tile can have several splits.
    pub may_divide: bool,
}

impl Schedule {
    /// For so many `tiles`, on a GPU that runs so many teams at one time.
    pub fn new(call: &Call, tiles: usize, resident_teams: usize) -> Result<Self> {
        let keys = call.keys.tokens;
        // Equal tiles are divided least if the teams are a small multiple of them, or divide them. That is worth a few idle ones.
        let suits_tiles = |&teams: &usize| {
            tiles.is_multiple_of(teams) || (teams.is_multiple_of(tiles) && teams <= LARGEST_GRANULE * tiles)
        };
        let suited = (resident_teams - resident_teams / 16..=resident_teams).rfind(suits_tiles);
        let granule = suited.map_or(1, |teams| teams.div_ceil(tiles)) as u32;

        let unit_keys = if keys <= UNDIVIDED_KEYS { UNDIVIDED_KEYS } else { LATENT_KEYS } as u32;
        let mut stream_k = StreamK { unit_keys, granule };
        let most_cost = |stream_k: StreamK| count_tiles(&[tiles, stream_k.measure(keys as u32).1 as usize]);
        while most_cost(stream_k).is_err() && (stream_k.unit_keys as usize) < keys {
            stream_k.unit_keys *= 2;
        }
        let most_shares = most_cost(stream_k)?.div_ceil(StreamK::SHORTEST_SHARE) as usize;

        let longest = longest_split(call);
        let fewest_teams = if keys > longest { tiles.saturating_mul(keys) / longest } else { 0 };
        let one_wave = suited.unwrap_or(resident_teams);
        let teams = if fewest_teams > one_wave { fewest_teams.next_multiple_of(resident_teams) } else { one_wave };
        let teams = teams.min(most_shares);
        Ok(Self { stream_k, teams, may_divide: teams > 1 && keys > stream_k.unit_keys as usize })
    }
}

/// The keys over which one running sum stays well within the tolerance. The tensor cores truncate, and so lose up to 2⁻²³
/// of the sum for every 16 keys.
fn longest_split(call: &Call) -> usize {
    match (call.op.precision, call.op.out_dtype) {
        (Precision::Exact, DType::F32) => 1 << 15,
        (_, DType::F16) => 1 << 17,
        _ => 1 << 19,
    }
}
