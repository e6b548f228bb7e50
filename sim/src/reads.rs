//! Each warp's last read of each word of shared memory, for the race detector. Recording one takes no search.

use std::cell::Cell;

use crate::WARP;
use crate::memory::CHUNK;
use crate::races::Stamp;

/// Bytes in a word.
pub(crate) const WORD: usize = 4;

/// A [`Stamp`] without its agent: the epoch counted from 1, and below it the lane. 0 is no read.
type Entry = u32;
type Entries = [Entry; CHUNK / WORD];

const LANE_BITS: u32 = 6;
/// In the place of the lane, for a read by several.
const SEVERAL: Entry = (1 << LANE_BITS) - 1;

thread_local! {
    /// The last block's entries. Clearing them would take longer than most blocks run.
    static SPARE_ENTRIES: Cell<Vec<Entries>> = const { Cell::new(Vec::new()) };
}

pub(crate) struct Reads {
    /// For each chunk, a bit for each warp whose entries hold.
    readers: Vec<u32>,
    /// By warp, and then by chunk.
    entries: Vec<Entries>,
}

impl Drop for Reads {
    fn drop(&mut self) {
        SPARE_ENTRIES.set(std::mem::take(&mut self.entries));
    }
}

impl Reads {
    pub fn new(warps: usize, chunks: usize) -> Self {
        let mut entries = SPARE_ENTRIES.take();
        entries.resize(entries.len().max(warps * chunks), Entries::default());
        Self { readers: vec![0; chunks], entries }
    }

    #[inline(always)]
    pub fn record(&mut self, chunk: usize, bytes: u16, stamp: Stamp) {
        let entries = &mut self.entries[usize::from(stamp.agent) * self.readers.len() + chunk];
        let warp = 1 << stamp.agent;
        if self.readers[chunk] & warp == 0 {
            self.readers[chunk] |= warp;
            *entries = Entries::default();
        }
        let new = (stamp.epoch + 1) << LANE_BITS | stamp.lane.map_or(SEVERAL, Entry::from);
        // With masks in place of branches, the four words take one vector instruction a step.
        let mask = |condition: bool| Entry::from(condition).wrapping_neg();
        for (word, old) in entries.iter_mut().enumerate() {
            let is_read = mask(u32::from(bytes) & 1 << (WORD * word) != 0);
            let is_shared = mask(*old != new) & mask(*old | SEVERAL == new | SEVERAL);
            *old = is_read & (new | is_shared & SEVERAL) | !is_read & *old;
        }
    }

    /// Shows `visit` the reads of these `bytes` of a chunk, and forgets those of the words that they cover whole.
    #[inline]
    pub fn take(&mut self, chunk: usize, bytes: u16, visit: impl Fn(Stamp)) {
        let mut readers = self.readers[chunk];
        while readers != 0 {
            let warp = readers.trailing_zeros() as usize;
            readers &= readers - 1;
            let entries = &mut self.entries[warp * self.readers.len() + chunk];
            for (word, entry) in entries.iter_mut().enumerate() {
                let covered = bytes >> (WORD * word) & 0xf;
                if covered != 0 && *entry != 0 {
                    let lane = Some((*entry & SEVERAL) as u8).filter(|&lane| usize::from(lane) < WARP);
                    visit(Stamp { agent: warp as u8, epoch: (*entry >> LANE_BITS) - 1, lane });
                }
                if covered == 0xf {
                    *entry = 0;
                }
            }
            if *entries == Entries::default() {
                self.readers[chunk] &= !(1 << warp);
            }
        }
    }
}
