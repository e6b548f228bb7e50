//! Finds two accesses to shared memory that nothing orders, whichever of them happened to run first.
//!
//! Each warp counts its synchronizations, and each `mbarrier` its phases. A thread's vector clock says how many of each
//! it knows to be over, as in ThreadSanitizer. Shuffles and products order no memory, so they do not count.

use std::cell::Cell;
use std::fmt;

use crate::WARP;
use crate::block::fault;
use crate::memory::CHUNK;
use crate::reads::{Reads, WORD};

/// The most warps and `mbarrier`s in a block, together. Warps are numbered first.
pub(crate) const AGENTS: usize = 64;

#[derive(Clone, Copy)]
pub(crate) struct Clock(pub [u32; AGENTS]);

impl Default for Clock {
    fn default() -> Self {
        Self([0; AGENTS])
    }
}

impl Clock {
    pub fn join(&mut self, other: &Self) {
        self.0.iter_mut().zip(other.0).for_each(|(own, other)| *own = other.max(*own));
    }
}

/// Who made an access, and when.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Stamp {
    pub agent: u8,
    pub epoch: u32,
    /// None for a copy, or for several lanes.
    pub lane: Option<u8>,
}

#[derive(Clone, Copy)]
struct Access {
    stamp: Stamp,
    /// A bit for each byte of the chunk.
    bytes: u16,
    writes: bool,
}

impl fmt::Display for Access {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(if self.writes { "write" } else { "read" })
    }
}

/// What accesses memory at the moment.
pub(crate) enum Actor {
    Thread,
    /// Work that the thread started when it knew only this much.
    Deferred(Box<Clock>),
    /// A copy that lands. It was checked when it started.
    Copy(Stamp),
}

thread_local! {
    /// The last block's lists. Allocating them anew would take longer than most blocks run.
    static SPARE_CHUNKS: Cell<Vec<Vec<Access>>> = const { Cell::new(Vec::new()) };
}

/// What the lanes of a warp know.
#[derive(Clone, Default)]
struct WarpClocks {
    /// What all of them knew when they last synchronized.
    common: Clock,
    /// The clocks of those that have learnt more since.
    ahead: [Option<Clock>; WARP],
}

impl WarpClocks {
    #[inline]
    fn of(&self, lane: usize) -> &Clock {
        self.ahead[lane].as_ref().unwrap_or(&self.common)
    }
}

pub(crate) struct Races {
    warps: Vec<WarpClocks>,
    pub actor: Actor,
    /// The reads of whole words, which are most accesses.
    reads: Reads,
    /// For each chunk, the other accesses that no later one stands in for.
    chunks: Vec<Vec<Access>>,
}

impl Drop for Races {
    fn drop(&mut self) {
        SPARE_CHUNKS.set(std::mem::take(&mut self.chunks));
    }
}

impl Races {
    pub fn new(threads: usize, chunk_count: usize) -> Self {
        let mut chunks = SPARE_CHUNKS.take();
        chunks.iter_mut().take(chunk_count).for_each(Vec::clear);
        chunks.resize(chunks.len().max(chunk_count), Vec::new());
        let reads = Reads::new(threads / WARP, chunk_count);
        Self { warps: vec![WarpClocks::default(); threads / WARP], actor: Actor::Thread, reads, chunks }
    }

    pub fn clock(&self, thread: usize) -> &Clock {
        self.warps[thread / WARP].of(thread % WARP)
    }

    /// Lets one thread learn `news`.
    pub fn tell_thread(&mut self, thread: usize, news: &Clock) {
        let WarpClocks { common, ahead } = &mut self.warps[thread / WARP];
        ahead[thread % WARP].get_or_insert(*common).join(news);
    }

    /// Lets a warp that has just synchronized learn `news`.
    pub fn tell_warp(&mut self, warp: usize, news: &Clock) {
        self.warps[warp].common.join(news);
    }

    /// Orders all that the warp's lanes have done before all that they will do, and returns what they then know.
    pub fn synchronize(&mut self, warp: usize) -> &Clock {
        let WarpClocks { common, ahead } = &mut self.warps[warp];
        for lane in ahead {
            if let Some(clock) = lane {
                common.join(clock);
                *lane = None;
            }
        }
        common.0[warp] += 1;
        common
    }

    #[inline]
    pub fn access(&mut self, thread: usize, address: u32, len: usize, writes: bool) {
        let warp = thread / WARP;
        let own = self.warps[warp].of(thread % WARP);
        let by_thread = Stamp { agent: warp as u8, epoch: own.0[warp], lane: Some((thread % WARP) as u8) };
        let (stamp, known, offset, len) = match &self.actor {
            Actor::Thread => (by_thread, Some(own), address as usize % CHUNK, len),
            // Such work reads whole chunks, and any of the warp's lanes may stand for the rest.
            Actor::Deferred(known) => (Stamp { lane: None, ..by_thread }, Some(&**known), 0, CHUNK),
            Actor::Copy(stamp) => (*stamp, None, 0, CHUNK),
        };
        let mut new = Access { stamp, bytes: (((1u32 << len) - 1) << offset) as u16, writes };
        let warps = self.warps.len();
        let chunk = address as usize / CHUNK;
        let check = |new: Access, old: Access| {
            let is_over = |known: &Clock| known.0[usize::from(old.stamp.agent)] > old.stamp.epoch;
            if old.bytes & new.bytes != 0 && old.stamp != by_thread && !known.is_none_or(is_over) {
                report(address, new, old, warps);
            }
        };
        let earlier = &mut self.chunks[chunk];
        earlier.iter().filter(|old| writes || old.writes).for_each(|&old| check(new, old));
        if writes {
            self.reads.take(chunk, new.bytes, |stamp| check(new, Access { stamp, writes: false, ..new }));
        } else if len >= WORD {
            return self.reads.record(chunk, offset / WORD..(offset + len) / WORD, stamp);
        }
        earlier.retain_mut(|old| {
            if old.bytes & new.bytes != 0 && (writes || !old.writes && old.stamp.agent == stamp.agent) {
                if !writes && old.stamp.epoch == stamp.epoch && old.stamp != stamp {
                    new.stamp.lane = None;
                }
                old.bytes &= !new.bytes;
            }
            old.bytes != 0
        });
        earlier.push(new);
    }
}

#[cold]
fn report(address: u32, new: Access, old: Access, warps: usize) -> ! {
    let other = match (usize::from(old.stamp.agent), old.stamp.lane) {
        (agent, _) if agent >= warps => "a copy".into(),
        (warp, Some(lane)) => format!("thread {}", warp * WARP + usize::from(lane)),
        (warp, None) => format!("warp {warp}"),
    };
    fault(format!("race: nothing orders its {new} at {address} in shared memory and a {old} by {other}"))
}
