//! The two ways in which warps wait for each other: at a numbered barrier, and on an `mbarrier`.

use std::fmt;

use crate::WARP;
use crate::block::{Block, fault, require_hopper, suspend, with_block};
use crate::cluster::{cluster_rank, reach};
use crate::memory::{POISON, read_shared, write_shared};
use crate::races::{AGENTS, Clock, Stamp};
use crate::warp::exchange;

const NUMBERED_BARRIERS: usize = 16;

/// What a suspended thread waits for.
#[derive(Clone, Copy)]
pub(crate) enum Wait {
    Warp { warp: usize, completed: u64, instruction: &'static str },
    Barrier { id: usize, completed: u32 },
    MBarrier { address: u32, parity: u32 },
    Cluster { arrivals: usize },
}

impl Wait {
    pub fn mbarrier(self) -> Option<u32> {
        if let Self::MBarrier { address, .. } = self { Some(address) } else { None }
    }
}

impl fmt::Display for Wait {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Warp { instruction, .. } => write!(f, "the rest of its warp at {instruction}"),
            Self::Barrier { id, .. } => write!(f, "barrier {id}"),
            Self::MBarrier { address, parity } => write!(f, "phase {parity} of the mbarrier at {address}"),
            Self::Cluster { .. } => write!(f, "the cluster's barrier"),
        }
    }
}

/// What those who have arrived know, and what those of the last complete round knew.
#[derive(Default)]
struct News {
    arriving: Clock,
    complete: Clock,
}

#[derive(Default)]
struct NumberedBarrier {
    /// The warps that have arrived, and what they know.
    warps: Vec<usize>,
    news: Clock,
    completed: u32,
}

struct MBarrier {
    address: u32,
    arrivals: u32,
    missing_arrivals: u32,
    missing_bytes: i64,
    phase: Stamp,
    news: News,
    /// For each rank, the same of arrivals from that block.
    remote_news: Vec<News>,
}

#[derive(Default)]
pub(crate) struct Barriers {
    numbered: [NumberedBarrier; NUMBERED_BARRIERS],
    mbarriers: Vec<MBarrier>,
}

impl Block {
    #[inline]
    pub fn is_over(&mut self, wait: Wait) -> bool {
        match wait {
            Wait::Warp { warp, completed, .. } => self.warps[warp].completed > completed,
            Wait::Barrier { id, completed } => self.barriers.numbered[id].completed > completed,
            Wait::MBarrier { address, parity } => self.barriers.mbarrier(address).phase.epoch % 2 != parity,
            Wait::Cluster { arrivals } => self.member.arrivals >= arrivals,
        }
    }

    /// Brings the running thread's warp to a numbered barrier, and returns how often that had completed before.
    fn arrive(&mut self, id: usize, threads: u32) -> u32 {
        let warp = self.thread / WARP;
        let barrier = &mut self.barriers.numbered[id];
        let completed = barrier.completed;
        barrier.news.join(self.races.synchronize(warp));
        barrier.warps.push(warp);
        if barrier.warps.len() * WARP == threads as usize {
            let news = std::mem::take(&mut barrier.news);
            barrier.warps.drain(..).for_each(|warp| self.races.tell_warp(warp, &news));
            barrier.completed += 1;
        }
        completed
    }
}

impl Barriers {
    fn mbarrier(&mut self, address: u32) -> &mut MBarrier {
        let found = self.mbarriers.iter_mut().find(|barrier| barrier.address == address);
        found.unwrap_or_else(|| fault(format!("uses the mbarrier at {address} before it is initialized")))
    }

    pub fn phase(&mut self, address: u32) -> Stamp {
        self.mbarrier(address).phase
    }

    pub fn update_mbarrier(&mut self, address: u32, arrivals: u32, more_bytes: i64) {
        let barrier = self.mbarrier(address);
        let Some(missing_arrivals) = barrier.missing_arrivals.checked_sub(arrivals) else {
            fault(format!("is one arrival too many at the mbarrier at {address}"))
        };
        barrier.missing_arrivals = missing_arrivals;
        barrier.missing_bytes += more_bytes;
        if barrier.missing_arrivals == 0 && barrier.missing_bytes == 0 {
            barrier.missing_arrivals = barrier.arrivals;
            barrier.phase.epoch += 1;
            barrier.news.arriving.0[usize::from(barrier.phase.agent)] = barrier.phase.epoch;
            barrier.remote_news.iter_mut().chain([&mut barrier.news]).for_each(|news| news.complete = news.arriving);
        }
    }
}

/// Waits until `threads` threads, in whole warps, have reached barrier `id`.
pub fn barrier_sync(id: u32, threads: u32) {
    let [completed, ..] = exchange("bar.sync", [id, threads, 0, 0], |lanes| {
        if lanes.iter().any(|lane| *lane != lanes[0]) {
            fault("the lanes of its warp name different barriers".into());
        }
        [[with_block(|block| block.arrive(id as usize, threads)); 4]; WARP]
    });
    wait_for(Wait::Barrier { id: id as usize, completed });
}

pub(crate) fn wait_for(wait: Wait) {
    if !with_block(|block| block.is_over(wait)) {
        suspend(wait);
    }
}

/// Makes an `mbarrier` whose phases end after `arrivals` arrivals and all the bytes that these announce.
pub fn mbarrier_init(address: u32, arrivals: u32) {
    require_hopper("an mbarrier with a transaction count");
    write_shared(address, 8, bytemuck::cast([POISON; 16]));
    with_block(|block| {
        let agent = block.warps.len() + block.barriers.mbarriers.len();
        if agent >= AGENTS {
            fault(format!("the simulator takes at most {AGENTS} warps and mbarriers"));
        }
        let phase = Stamp { agent: agent as u8, epoch: 0, lane: None };
        let news = News::default();
        let remote_news = Vec::new();
        let barrier =
            MBarrier { address, arrivals, missing_arrivals: arrivals, missing_bytes: 0, phase, news, remote_news };
        block.barriers.mbarriers.insert(0, barrier);
    });
}

/// Arrives at an `mbarrier`, and announces `bytes` that copies will bring in this phase. It releases what the warp did
/// before it last synchronized.
pub fn mbarrier_arrive(address: u32, bytes: u32) {
    with_block(|block| {
        block.barriers.mbarrier(address).news.arriving.join(block.races.clock(block.thread));
        block.barriers.update_mbarrier(address, 1, bytes.into());
    });
}

/// Arrives at an `mbarrier` of the block of this `rank` in the cluster.
pub fn mbarrier_arrive_in(rank: u32, address: u32) {
    let sender = cluster_rank() as usize;
    if rank as usize == sender {
        return mbarrier_arrive(address, 0);
    }
    let news = with_block(|block| *block.races.clock(block.thread));
    reach(rank, || {
        // The sender must know that the barrier has started.
        read_shared(address, 8);
        with_block(|block| {
            let remote_news = &mut block.barriers.mbarrier(address).remote_news;
            remote_news.resize_with(block.member.heard.len(), News::default);
            remote_news[sender].arriving.join(&news);
            block.barriers.update_mbarrier(address, 1, 0);
        });
    });
}

/// Waits for the end of the phase with this `parity`.
pub fn mbarrier_wait(address: u32, parity: u32) {
    wait_for(Wait::MBarrier { address, parity });
    with_block(|block| {
        let MBarrier { news, remote_news, .. } = block.barriers.mbarrier(address);
        block.races.tell_thread(block.thread, &news.complete);
        block.member.heard.iter_mut().zip(remote_news).for_each(|(heard, news)| heard.join(&news.complete));
    });
}
