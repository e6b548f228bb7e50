//! How the `cuda` back end uses the driver, and how it takes its failures. The driver is a mock, so no kernel runs.

#![cfg(target_os = "linux")]

use std::path::Path;
use std::process::Command;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

use ferrokern::*;
use libloading::Library;

// It is built as a library of its own. This only shows it to the formatter.
#[cfg(false)]
mod mock;

#[cfg(feature = "cust")]
mod with_cust;

struct Mock(Library);

impl Mock {
    /// Once it is loaded, opening the driver by name finds it.
    fn load() -> Self {
        let library = Path::new(env!("CARGO_TARGET_TMPDIR")).join("libmock.so");
        let flags = ["--edition=2024", "--crate-type=cdylib", "-Clink-arg=-Wl,-soname,libcuda.so.1", "-o"];
        assert!(
            Command::new("rustc").args(flags).arg(&library).arg("tests/driver/mock.rs").status().unwrap().success()
        );
        // SAFETY: it has no initializers.
        Self(unsafe { Library::new(library) }.unwrap())
    }

    fn variable(&self, name: &str) -> &AtomicI32 {
        // SAFETY: every variable that it exports has this type.
        unsafe { *self.0.get(name.as_bytes()).unwrap() }
    }

    /// How much a counter grows during `work`.
    fn count(&self, name: &str, work: impl FnOnce()) -> i32 {
        let before = self.variable(name).load(Relaxed);
        work();
        self.variable(name).load(Relaxed) - before
    }

    /// Runs `work` while a variable has this `value`.
    fn with<T>(&self, name: &str, value: i32, work: impl FnOnce() -> T) -> T {
        let before = self.variable(name).swap(value, Relaxed);
        let result = work();
        self.variable(name).store(before, Relaxed);
        result
    }

    fn context(&self) -> usize {
        let mut context = usize::MAX;
        // SAFETY: this is the function's signature.
        unsafe { self.0.get::<extern "C" fn(&mut usize) -> u32>(b"cuCtxGetCurrent").unwrap()(&mut context) };
        context
    }
}

/// Launches a bf16 product on `hidden`, `[1, 64, 64]`, and counts the waits and allocations in that launch.
fn launch(mock: &Mock, device: &Device, hidden: View) -> Result<i32> {
    let weight = Tensor::empty(device, DType::BF16, &[64, 64])?;
    let op = MlaExpand::new(hidden, &weight, &weight, &weight);
    let mut out = Tensor::empty(device, DType::BF16, &op.outputs()?[0].shape)?;
    let outputs = [out.view_mut()];
    let mut workspace = Tensor::empty(device, DType::U8, &[op.plan(device, &outputs)?.workspace_bytes()])?;
    let mut launched = Ok(());
    let stalls = mock.count("STALLS", || {
        // SAFETY: no kernel runs.
        launched = unsafe { op.launch(device, &outputs, &workspace.view_mut(), null_mut()) }
    });
    launched.map(|()| stalls)
}

fn run(mock: &Mock, device: &Device) -> Result<i32> {
    launch(mock, device, Tensor::empty(device, DType::BF16, &[1, 64, 64])?.view())
}

fn gpus_that_will_not_do_are_refused(mock: &Mock) {
    for (version, ordinal, cause) in [
        (0, 0, "sees no GPU"),
        (11080, 0, "the driver is for CUDA 11.8, but 12.0 is needed"),
        (12000, 2, "Mock has compute capability 7.5, but 8.0 is needed"),
        (12000, 4, "there is no GPU number 4"),
    ] {
        mock.variable("VERSION").store(version, Relaxed);
        let error = Device::cuda(ordinal).unwrap_err();
        assert!(matches!(error, Error::NoGpu { .. }) && error.to_string().contains(cause), "{error}");
    }
}

fn a_driver_that_does_not_start_is_quoted(mock: &Mock) {
    for (status, cause) in [
        (34, "CUDA_ERROR_STUB_LIBRARY (34)"),
        (803, "the driver answers CUDA_ERROR_SYSTEM_DRIVER_MISMATCH (803), two drivers"),
        (12345, "the driver answers status 12345"),
    ] {
        let error = mock.with("INIT_STATUS", status, || Device::cuda(0)).unwrap_err();
        assert!(matches!(error, Error::NoGpu { .. }) && error.to_string().ends_with(cause), "{error}");
    }
}

fn a_kernel_that_does_not_load_comes_with_the_log(mock: &Mock, gpu: &Device) {
    for (status, cause) in [
        (221, "CUDA_ERROR_JIT_COMPILER_NOT_FOUND (221), no JIT"),
        (912, "CUDA_ERROR_INVALID_CLUSTER_SIZE (912), a bad cluster"),
    ] {
        let error = mock.with("LOAD_STATUS", status, || run(mock, gpu)).unwrap_err().to_string();
        assert!(error.starts_with("the CUDA driver failed at loading M"), "{error}");
        assert!(error.ends_with(&format!("{cause}. The JIT's log: line 3: error; ptxas fatal")), "{error}");
    }
}

fn kernels_load_once_from_any_thread(mock: &Mock, gpu: &Device) {
    std::thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| assert!(run(mock, gpu).is_ok() && mock.context() == 0));
        }
    });
    assert_eq!(mock.count("LOADS", || assert_eq!(run(mock, gpu).unwrap(), 0)), 0);
    assert!(mock.count("LOADS", || gpu.preload().unwrap()) > gpu.kernels().count() as i32 - 3);
    assert_eq!(mock.count("LOADS", || gpu.preload().unwrap()), 0);
}

fn foreign_memory_never_reaches_a_kernel(mock: &Mock, [gpu, other]: &[Device; 2]) {
    let tensors = [other, &Device::cpu()].map(|device| Tensor::empty(device, DType::BF16, &[1, 64, 64]).unwrap());
    for (tensor, place) in tensors.iter().zip(["the memory of cuda:1", "no GPU's memory"]) {
        // SAFETY: the claim about the device is false, but no kernel runs.
        let disguised = unsafe { View::from_raw(gpu, tensor.view().address(), DType::BF16, &[1, 64, 64], &[0, 64, 1]) };
        let launches = mock.count("LAUNCHES", || {
            assert!(matches!(launch(mock, gpu, tensor.view()), Err(Error::Layout { .. })));
            let error = launch(mock, gpu, disguised.unwrap()).unwrap_err();
            assert_eq!(error.to_string(), format!("hidden is in {place}, but the op runs on cuda:0"));
        });
        assert_eq!(launches, 0);
    }
}

fn a_failure_is_typed_and_the_next_call_works(mock: &Mock, gpu: &Device) {
    let failure = |variable, value| {
        let error = mock.with(variable, value, || run(mock, gpu)).unwrap_err();
        assert!(run(mock, gpu).is_ok() && mock.context() == 0);
        error
    };
    assert!(matches!(failure("IS_FULL", 1), Error::OutOfMemory { bytes: 8192, .. }));
    for (status, cause) in [(701, "status 701"), (912, "CUDA_ERROR_INVALID_CLUSTER_SIZE (912), a bad cluster")] {
        let error = failure("LAUNCH_STATUS", status);
        assert!(matches!(error, Error::Driver { .. }) && error.to_string().ends_with(cause), "{error}");
    }
}

fn a_tensor_may_be_dropped_during_a_capture(mock: &Mock, gpu: &Device) {
    let allocate = || Tensor::empty(gpu, DType::F32, &[4]);
    let here = allocate().unwrap();
    let elsewhere = allocate().unwrap();
    mock.with("CAPTURE", 1, || {
        assert_eq!(mock.count("FREES", || drop(here)), 1);
        assert_eq!(mock.count("FREES", || std::thread::spawn(|| drop(elsewhere)).join().unwrap()), 1);
        assert_eq!(mock.variable("CAPTURE").load(Relaxed), 1, "the capture is still valid");
        assert!(allocate().is_err(), "the thread has its strict mode back");
    });
}

fn launches_overlap_only_on_hopper_with_a_driver_that_captures_them(mock: &Mock, old: &[Device; 2]) {
    mock.variable("VERSION").store(12030, Relaxed);
    let new = Device::cuda(3).unwrap();
    // The mock refuses a kernel for sm_90 that never waits.
    new.preload().unwrap();
    for (gpu, overlaps) in [(&old[0], false), (&old[1], false), (&new, true), (&new.clone().general_only(), true)] {
        assert_eq!(mock.count("EARLY_LAUNCHES", || _ = run(mock, gpu).unwrap()) > 0, overlaps);
    }
}

/// One test, since the driver's state is the process's.
#[test]
fn the_driver_is_used_by_its_rules() {
    let mock = Mock::load();
    gpus_that_will_not_do_are_refused(&mock);
    a_driver_that_does_not_start_is_quoted(&mock);
    let gpus = [0, 1].map(|ordinal| Device::cuda(ordinal).unwrap());
    assert_eq!(gpus[1].details(), Some("compute capability 8.6, 8 multiprocessors, a driver for CUDA 12.0"));
    assert!(gpus[0].details().unwrap().ends_with("CUDA 12.0 (12.8 or later compiles faster kernels)"));
    assert_eq!(gpus.each_ref().map(Device::tier), [Some(Tier::Hopper), Some(Tier::Ampere)]);
    a_kernel_that_does_not_load_comes_with_the_log(&mock, &gpus[0]);
    gpus.iter().for_each(|gpu| kernels_load_once_from_any_thread(&mock, gpu));
    foreign_memory_never_reaches_a_kernel(&mock, &gpus);
    a_failure_is_typed_and_the_next_call_works(&mock, &gpus[0]);
    a_tensor_may_be_dropped_during_a_capture(&mock, &gpus[0]);
    #[cfg(feature = "cust")]
    with_cust::its_buffers_and_streams_are_taken_safely(&mock, &gpus);
    launches_overlap_only_on_hopper_with_a_driver_that_captures_them(&mock, &gpus);
}
