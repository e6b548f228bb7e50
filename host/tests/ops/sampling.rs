//! `FERROKERN_RUNS=n` leaves a case once each of its kernels has run n times on the GPU. racecheck is too slow for more.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Mutex;

use ferrokern::Plan;

struct Left;

/// Unwinds to [`unless_left`] if the plan has no kernel that is short of its runs.
pub fn leave_unless_new(plan: &Plan) {
    static RUNS: Mutex<BTreeMap<&str, usize>> = Mutex::new(BTreeMap::new());
    let Ok(wanted) = std::env::var("FERROKERN_RUNS").map(|runs| runs.parse().expect("a whole number")) else { return };
    let count = |kernel| *RUNS.lock().unwrap().entry(kernel).and_modify(|runs| *runs += 1).or_insert(1);
    let new = Vec::from_iter(plan.kernels().filter(|&kernel| count(kernel) <= wanted));
    if new.is_empty() {
        resume_unwind(Box::new(Left));
    }
    eprintln!("running {}", new.join(" "));
}

/// What a case gives, if it runs to its end.
pub fn unless_left<T>(case: impl FnOnce() -> T) -> Option<T> {
    catch_unwind(AssertUnwindSafe(case)).map_err(|panic| panic.is::<Left>() || resume_unwind(panic)).ok()
}
