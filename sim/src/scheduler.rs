//! Runs one block: picks a warp at random and lets it go as far as it can, which is the order that shows most races.

use std::any::Any;
use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind};

use corosensei::stack::DefaultStack;
use corosensei::{Coroutine, CoroutineResult};

use crate::block::{BLOCK, Block, YIELDER, fault, with_block};
use crate::sync::Wait;
use crate::{Fault, Grid, WARP, deferred};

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

pub(crate) fn run_block(grid: &Grid, index: u32, kernel: &(dyn Fn() + Sync)) -> Result<(), Fault> {
    BLOCK.set(Some(Block::new(grid, index)));
    // SAFETY: the threads are consumed below, while `kernel` is still borrowed.
    let mut threads: Vec<_> = (0..grid.threads).map(|_| unsafe { Thread::spawn(kernel) }).collect();
    let mut random = fastrand::Rng::with_seed(grid.seed ^ u64::from(index) << 32);
    let outcome = catch_unwind(AssertUnwindSafe(|| schedule(&mut threads, &mut random)));
    let thread = with_block(|block| block.thread as u32);
    for Thread { mut coroutine, .. } in threads {
        coroutine.force_unwind();
        SPARE_STACKS.with_borrow_mut(|stacks| stacks.push(coroutine.into_stack()));
    }
    BLOCK.set(None);
    outcome.map_err(|panic| Fault { kernel: grid.kernel.into(), block: index, thread, problem: message(&*panic) })
}

fn schedule(threads: &mut [Thread], random: &mut fastrand::Rng) {
    let mut warps: Vec<_> = (0..threads.len() / WARP).collect();
    let mut lanes: [usize; WARP] = std::array::from_fn(|lane| lane);
    loop {
        random.shuffle(&mut warps);
        random.shuffle(&mut lanes);
        let mut progressed = false;
        for warp in &warps {
            let members = lanes.map(|lane| warp * WARP + lane);
            while members.iter().filter(|&&index| threads[index].step(index)).count() > 0 {
                progressed = true;
            }
        }
        if progressed {
            continue;
        }
        let waiting = || threads.iter().enumerate().filter_map(|(index, thread)| Some((index, thread.wait?)));
        let mut awaited = Vec::from_iter(waiting().filter_map(|(_, wait)| wait.mbarrier()));
        awaited.dedup();
        if deferred::complete_phase(&awaited, random) {
            continue;
        }
        let Some((index, wait)) = waiting().next() else { return deferred::check_awaited() };
        with_block(|block| block.thread = index);
        fault(format!("deadlock: waits for {wait}, and so do {} threads in all", waiting().count()));
    }
}

fn message(panic: &(dyn Any + Send)) -> String {
    let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
    text.unwrap_or("panicked").into()
}
