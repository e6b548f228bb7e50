//! The state of the block that this CPU thread is running.

use std::cell::{Cell, RefCell};

use corosensei::Yielder;

use crate::cluster::Member;
use crate::deferred::Deferred;
use crate::memory::{CHUNK, Memory};
use crate::races::{Clock, Races};
use crate::sync::{Barriers, Wait};
use crate::warp::Warp;
use crate::{Grid, WARP};

pub(crate) struct Block {
    pub index: u32,
    pub grid_size: u32,
    pub is_hopper: bool,
    pub thread: usize,
    pub member: Member,
    pub memory: Memory,
    pub warps: Vec<Warp>,
    pub barriers: Barriers,
    pub deferred: Deferred,
    pub races: Races,
}

impl Block {
    pub fn new(grid: &Grid, index: u32) -> Self {
        let threads = grid.threads as usize;
        Self {
            index,
            grid_size: grid.blocks,
            is_hopper: grid.is_hopper,
            thread: 0,
            member: Member {
                rank: (index % grid.cluster_size) as usize,
                running_threads: grid.threads,
                arrivals: 0,
                heard: vec![Clock::default(); grid.cluster_size as usize],
            },
            memory: Memory::new(grid),
            warps: vec![Warp::default(); threads / WARP],
            barriers: Barriers::default(),
            deferred: Deferred::new(threads),
            races: Races::new(threads, grid.shared_bytes.div_ceil(CHUNK)),
        }
    }
}

thread_local! {
    pub(crate) static BLOCK: RefCell<Option<Block>> = const { RefCell::new(None) };
    /// The running thread's way back to the scheduler.
    pub(crate) static YIELDER: Cell<*const Yielder<(), Wait>> = const { Cell::new(std::ptr::null()) };
}

#[inline]
pub(crate) fn with_block<R>(action: impl FnOnce(&mut Block) -> R) -> R {
    BLOCK.with_borrow_mut(|block| action(block.as_mut().expect("kernel code runs only inside `run`")))
}

/// Lets other threads run until `wait` is over.
pub(crate) fn suspend(wait: Wait) {
    let yielder = YIELDER.get();
    // SAFETY: only a kernel thread gets here, as its caller has just used the block. It set `YIELDER` when it started
    // or last resumed, and its yielder lives as long as it does.
    unsafe { &*yielder }.suspend(wait);
    YIELDER.set(yielder);
}

/// Does `action` in the name of another `lane` of the calling thread's warp.
pub(crate) fn as_lane<R>(lane: usize, action: impl FnOnce() -> R) -> R {
    let own = with_block(|block| block.thread);
    with_block(|block| block.thread = own / WARP * WARP + lane);
    let result = action();
    with_block(|block| block.thread = own);
    result
}

/// Ends the launch with a [`Fault`](crate::Fault) that names the calling thread.
#[cold]
pub fn fault(problem: String) -> ! {
    // Unlike `panic!`, this prints nothing.
    std::panic::resume_unwind(Box::new(problem))
}

/// Faults unless the kernel may use an `instruction` that only Hopper has.
pub fn require_hopper(instruction: &str) {
    if !with_block(|block| block.is_hopper) {
        fault(format!("uses {instruction}, which only Hopper has"));
    }
}

/// The calling thread's index in its block.
pub fn thread_index() -> u32 {
    with_block(|block| block.thread as u32)
}

/// The block's index in the grid.
pub fn block_index() -> u32 {
    with_block(|block| block.index)
}

/// The number of blocks in the grid.
pub fn grid_size() -> u32 {
    with_block(|block| block.grid_size)
}
