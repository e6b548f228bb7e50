//! Executes a plan on the simulator.

use std::sync::atomic::{AtomicU64, Ordering};

use ferrokern_sim::{Grid, Region};

use crate::check::Argument;
use crate::plan::Launch;
use crate::{Error, Plan, Result, Tier};

/// Every launch runs its warps in another order, and a program's run still repeats.
static SEED: AtomicU64 = AtomicU64::new(0);

/// # Safety
/// The tensors must be live host memory, and nothing else may write them, nor read those that are `written`.
pub unsafe fn run(plan: &Plan, read: &[Argument], written: &[Argument]) -> Result<()> {
    let region = |writable| move |argument: &Argument| Region { addresses: argument.view.addresses(), writable };
    let regions: Vec<_> = read.iter().map(region(false)).chain(written.iter().map(region(true))).collect();
    let gpu = plan.device.properties;
    for &Launch { kernel, blocks, cluster_size, ref arguments } in &plan.launches {
        let grid = Grid {
            kernel: kernel.name,
            blocks,
            cluster_size,
            threads: kernel.threads,
            shared_bytes: kernel.shared_bytes,
            max_shared_bytes: gpu.shared_budget,
            is_hopper: kernel.tier.min(gpu.tier) == Tier::Hopper,
            regions: &regions,
            seed: SEED.fetch_add(1, Ordering::Relaxed),
        };
        // SAFETY: the caller vouches for the regions, and within a launch no cluster touches what another writes.
        let outcome = unsafe { ferrokern_sim::run(&grid, &|| arguments.simulate()) };
        outcome.map_err(|fault| Error::Simulator { report: fault.to_string() })?;
    }
    Ok(())
}
