//! Holds every op against the reference. Each test runs on the simulator, and on a GPU where there is one.
//!
//! Cases are seeded. `FERROKERN_CASES=n` runs n rounds of them.

mod attention;
mod cache_step;
mod data;
mod lab;
mod linear;
mod mixer;
mod mla;
mod placed;
mod projection;
mod quantize;
mod refusals;
mod sampling;
mod states;
mod strategies;
mod triangle;

use ferrokern::{Device, Tier};
use libtest_mimic::{Arguments, Failed, Trial};

struct Test {
    name: &'static str,
    body: fn(&Device),
    /// Whether a Hopper device runs it a second time, planning as for `sm_89`.
    runs_in_both_tiers: bool,
}

/// Lists functions as [`Test`]s.
#[macro_export]
macro_rules! tests {
    ($($once:ident),* $(; in both tiers: $($twice:ident),*)? $(,)?) => {
        pub const TESTS: &[$crate::Test] = &[
            $($crate::Test { name: stringify!($once), body: $once, runs_in_both_tiers: false },)*
            $($($crate::Test { name: stringify!($twice), body: $twice, runs_in_both_tiers: true },)*)?
        ];
    };
}

fn trial(name: String, device: ferrokern::Result<Device>, body: fn(&Device)) -> Trial {
    let has_device = device.is_ok();
    let trial = Trial::test(name, move || Ok(device.map(|device| _ = sampling::unless_left(|| body(&device)))?));
    trial.with_ignored_flag(!has_device)
}

fn every_kernel_was_reached(device: &Device) -> Result<(), Failed> {
    let reached = lab::REACHED.lock()?;
    let missed = Vec::from_iter(device.kernels().filter(|&kernel| !reached.contains(&(device.is_gpu(), kernel))));
    if missed.is_empty() { Ok(()) } else { Err(format!("no test runs {missed:?}").into()) }
}

fn main() -> std::process::ExitCode {
    let groups = [
        ("attention", attention::TESTS),
        ("backward", linear::backward::TESTS),
        ("cache_step", cache_step::TESTS),
        ("latent", attention::latent::TESTS),
        ("linear", linear::TESTS),
        ("mixer", mixer::TESTS),
        ("mla", mla::TESTS),
        ("projection", projection::TESTS),
        ("quantize", quantize::TESTS),
        ("refusals", refusals::TESTS),
        ("triangle", triangle::TESTS),
    ];
    let arguments = Arguments::from_args();
    let mut trials = Vec::new();
    let mut afterwards = Vec::new();
    for (backend, device) in [("sim", Ok(Device::sim())), ("cuda", Device::cuda(0))] {
        for (group, tests) in groups {
            for test in tests {
                let name = format!("{backend}::{group}::{}", test.name);
                if test.runs_in_both_tiers && device.as_ref().is_ok_and(|device| device.tier() == Some(Tier::Hopper)) {
                    let lesser = device.clone().and_then(|device| device.planning_for("sm_89"));
                    trials.push(trial(format!("{name}::sm_89"), lesser, test.body));
                }
                trials.push(trial(name, device.clone(), test.body));
            }
        }
        let runs_all = arguments.skip.is_empty() && arguments.filter.as_deref().is_none_or(|filter| filter == backend);
        let is_ignored = !runs_all || device.is_err();
        let name = format!("{backend}::every_kernel_was_reached");
        afterwards.push(Trial::test(name, move || every_kernel_was_reached(&device?)).with_ignored_flag(is_ignored));
    }
    libtest_mimic::run(&arguments, trials).exit_if_failed();
    libtest_mimic::run(&arguments, afterwards).exit_code()
}
