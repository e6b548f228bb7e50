//! Runs one cluster of blocks: picks a warp at random and lets it go as far as it can, which is the order that shows most races.

use std::any::Any;
use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind};

use corosensei::stack::DefaultStack;
use corosensei::{Coroutine, CoroutineResult};

use crate::block::{Block, YIELDER, fault, with_block};
use crate::sync::Wait;
use crate::{Fault, Grid, WARP, cluster, deferred};

/// Unoptimized kernels copy their tiles from frame to frame. Only the pages that they touch cost memory.
const STACK_BYTES: usize = 1 << 20;

thread_local! {
    /// Mapping a stack costs more than most threads' whole work.
    static SPARE_STACKS: RefCell<Vec<DefaultStack>> = const { RefCell::new(Vec::new()) };
}

struct Thread {
    coroutine: Coroutine<(), Wait, (), DefaultStack>,
    wait: Option<Wait>,
}

impl Thread {
    /// # Safety
    /// The thread must be dropped before `kernel` is.
    unsafe fn spawn(kernel: &(dyn Fn() + Sync)) -> Self {
        let stack = SPARE_STACKS.with_borrow_mut(Vec::pop);
        let stack = stack.unwrap_or_else(|| DefaultStack::new(STACK_BYTES).expect("memory for a thread's stack"));
        let body = move |yielder: &_, ()| {
            YIELDER.set(yielder);
            kernel();
            deferred::check_drained();
            with_block(|block| block.member.running_threads -= 1);
        };
        // SAFETY: `body` borrows only `kernel`, which the caller keeps alive.
        Self { coroutine: unsafe { Coroutine::with_stack_unchecked(stack, body) }, wait: None }
    }

    /// Runs the thread up to its next wait, if it can run at all.
    fn step(&mut self, index: usize) -> bool {
        let ready = !self.coroutine.done()
            && with_block(|block| {
                block.thread = index;
                self.wait.is_none_or(|wait| block.is_over(wait))
            });
        if ready {
            self.wait = match self.coroutine.resume(()) {
                CoroutineResult::Yield(wait) => Some(wait),
                CoroutineResult::Return(()) => None,
            };
        }
        ready
    }
}

/// Runs the cluster whose first block has this `index`.
pub(crate) fn run_cluster(grid: &Grid, index: u32, kernel: &(dyn Fn() + Sync)) -> Result<(), Fault> {
    let indices = index..index + grid.cluster_size;
    cluster::install(indices.clone().map(|index| Block::new(grid, index)));
    // SAFETY: the threads are consumed below, while `kernel` is still borrowed.
    let spawn = |_| unsafe { Thread::spawn(kernel) };
    let mut blocks = Vec::from_iter(indices.map(|_| Vec::from_iter((0..grid.threads).map(spawn))));
    let mut random = fastrand::Rng::with_seed(grid.seed ^ u64::from(index) << 32);
    let outcome = catch_unwind(AssertUnwindSafe(|| schedule(&mut blocks, &mut random)));
    let (block, thread) = with_block(|block| (block.index, block.thread as u32));
    for Thread { mut coroutine, .. } in blocks.into_iter().flatten() {
        coroutine.force_unwind();
        SPARE_STACKS.with_borrow_mut(|stacks| stacks.push(coroutine.into_stack()));
    }
    cluster::install([]);
    outcome.map_err(|panic| Fault { kernel: grid.kernel.into(), block, thread, problem: message(&*panic) })
}

fn schedule(blocks: &mut [Vec<Thread>], random: &mut fastrand::Rng) {
    let mut ranks = Vec::from_iter(0..blocks.len());
    loop {
        random.shuffle(&mut ranks);
        // Copies land only once no thread can go on.
        let progressed = any_block(&ranks, |rank| run_warps(&mut blocks[rank], random))
            || any_block(&ranks, |rank| complete_copies(&blocks[rank], random));
        if !progressed {
            break;
        }
    }
    for (rank, threads) in blocks.iter().enumerate() {
        cluster::switch_to(rank);
        if let Some((index, wait)) = waiting(threads).next() {
            with_block(|block| block.thread = index);
            fault(format!("deadlock: waits for {wait}, and so do {} threads in all", waiting(threads).count()));
        }
        deferred::check_awaited();
    }
}

/// Tries the blocks of these `ranks` in turn, until one `progresses`.
fn any_block(ranks: &[usize], mut progresses: impl FnMut(usize) -> bool) -> bool {
    ranks.iter().any(|&rank| {
        cluster::switch_to(rank);
        progresses(rank)
    })
}

/// Gives each warp one turn, and tells whether any could use it.
fn run_warps(threads: &mut [Thread], random: &mut fastrand::Rng) -> bool {
    let mut warps = Vec::from_iter(0..threads.len() / WARP);
    let mut lanes: [usize; WARP] = std::array::from_fn(|lane| lane);
    random.shuffle(&mut warps);
    random.shuffle(&mut lanes);
    let mut progressed = false;
    for warp in warps {
        let members = lanes.map(|lane| warp * WARP + lane);
        while members.iter().filter(|&&index| threads[index].step(index)).count() > 0 {
            progressed = true;
        }
    }
    progressed
}

fn complete_copies(threads: &[Thread], random: &mut fastrand::Rng) -> bool {
    let mut awaited = Vec::from_iter(waiting(threads).filter_map(|(_, wait)| wait.mbarrier()));
    awaited.dedup();
    deferred::complete_phase(&awaited, random)
}

fn waiting(threads: &[Thread]) -> impl Iterator<Item = (usize, Wait)> {
    threads.iter().enumerate().filter_map(|(index, thread)| Some((index, thread.wait?)))
}

fn message(panic: &(dyn Any + Send)) -> String {
    let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
    text.unwrap_or("panicked").into()
}
