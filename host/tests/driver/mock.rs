//! A stand-in for `libcuda` with four GPUs, whose memory is the host's and whose kernels do nothing.
//!
//! It holds its callers to the rules in `cuda.h` on contexts, captures, launches and tensor maps.

#![allow(non_snake_case, missing_docs, clippy::missing_safety_doc, unsafe_op_in_unsafe_fn)]

use std::alloc::{Layout, alloc_zeroed};
use std::cell::Cell;
use std::ffi::{CStr, c_char};
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

const SUCCESS: u32 = 0;
const INVALID_VALUE: u32 = 1;
const OUT_OF_MEMORY: u32 = 2;
const NO_DEVICE: u32 = 100;
const INVALID_DEVICE: u32 = 101;
const INVALID_CONTEXT: u32 = 201;
const NO_BINARY_FOR_GPU: u32 = 209;
const STREAM_CAPTURE_UNSUPPORTED: u32 = 900;

const JIT_ERROR_LOG_BUFFER: u32 = 5;
const JIT_ERROR_LOG_BUFFER_SIZE_BYTES: u32 = 6;
const CAPTURE_MODE_RELAXED: u32 = 2;

/// The statuses that it can name. `cust` has no error for the first two, and its bindings lack the third.
const STATUSES: [(u32, &CStr, &CStr); 3] = [
    (221, c"CUDA_ERROR_JIT_COMPILER_NOT_FOUND", c"no JIT"),
    (803, c"CUDA_ERROR_SYSTEM_DRIVER_MISMATCH", c"two drivers"),
    (912, c"CUDA_ERROR_INVALID_CLUSTER_SIZE", c"a bad cluster"),
];

/// Each GPU's compute capability, multiprocessors, and the most shared memory that a block may have.
const GPUS: [[i32; 4]; 4] = [[9, 0, 132, 227 << 10], [8, 6, 8, 99 << 10], [7, 5, 40, 64 << 10], [9, 0, 114, 227 << 10]];

/// 0 stands for a machine with no GPU.
#[unsafe(no_mangle)]
pub static VERSION: AtomicI32 = AtomicI32::new(0);
#[unsafe(no_mangle)]
pub static INIT_STATUS: AtomicI32 = AtomicI32::new(0);
/// What loading a module answers. A failure comes with a log.
#[unsafe(no_mangle)]
pub static LOAD_STATUS: AtomicI32 = AtomicI32::new(0);
/// 1 while some thread captures a graph in global mode, and -1 once a forbidden call has invalidated that capture.
#[unsafe(no_mangle)]
pub static CAPTURE: AtomicI32 = AtomicI32::new(0);
#[unsafe(no_mangle)]
pub static FREES: AtomicI32 = AtomicI32::new(0);
#[unsafe(no_mangle)]
pub static IS_FULL: AtomicI32 = AtomicI32::new(0);
/// What a launch answers, if it is otherwise in order.
#[unsafe(no_mangle)]
pub static LAUNCH_STATUS: AtomicI32 = AtomicI32::new(0);
#[unsafe(no_mangle)]
pub static LOADS: AtomicI32 = AtomicI32::new(0);
#[unsafe(no_mangle)]
pub static LAUNCHES: AtomicI32 = AtomicI32::new(0);
/// Those that may start before the earlier kernel ends.
#[unsafe(no_mangle)]
pub static EARLY_LAUNCHES: AtomicI32 = AtomicI32::new(0);
/// The stream of the latest launch.
#[unsafe(no_mangle)]
pub static LAUNCHED_ON: AtomicI32 = AtomicI32::new(0);
/// The stream of the latest wait.
#[unsafe(no_mangle)]
pub static WAITED_FOR: AtomicI32 = AtomicI32::new(0);
/// Calls that wait for the GPU, or allocate.
#[unsafe(no_mangle)]
pub static STALLS: AtomicI32 = AtomicI32::new(0);

static ALLOCATIONS: Mutex<Vec<(Range<usize>, usize)>> = Mutex::new(Vec::new());

thread_local! {
    /// One more than the ordinal of the GPU, or 0.
    static CONTEXT: Cell<usize> = const { Cell::new(0) };
    static CAPTURE_MODE: Cell<u32> = const { Cell::new(0) };
}

/// A module, which is also its one function.
pub struct Function {
    context: usize,
    shared_bytes: i32,
    waits: bool,
}

#[repr(C)]
pub struct LaunchConfig {
    grid: [i32; 3],
    block: [i32; 3],
    shared_bytes: i32,
    stream: usize,
    attributes: usize,
    attribute_count: u32,
}

fn demand(holds: bool, otherwise: u32) -> u32 {
    if holds { SUCCESS } else { otherwise }
}

fn stall() -> u32 {
    STALLS.fetch_add(1, Relaxed);
    if CAPTURE.load(Relaxed) != 0 && CAPTURE_MODE.get() != CAPTURE_MODE_RELAXED {
        CAPTURE.store(-1, Relaxed);
        return STREAM_CAPTURE_UNSUPPORTED;
    }
    demand(CONTEXT.get() != 0, INVALID_CONTEXT)
}

unsafe fn answer<T>(place: *mut T, value: T) -> u32 {
    place.write(value);
    SUCCESS
}

/// Writes `log` where the JIT's `options` ask for it, if they do.
unsafe fn write_log(log: &CStr, count: u32, options: *const u32, values: *const usize) {
    let value = |option| (0..count as usize).find(|&index| *options.add(index) == option).map(|at| *values.add(at));
    if let (Some(buffer), Some(bytes)) = (value(JIT_ERROR_LOG_BUFFER), value(JIT_ERROR_LOG_BUFFER_SIZE_BYTES)) {
        (buffer as *mut c_char).copy_from(log.as_ptr(), bytes.min(log.count_bytes() + 1));
    }
}

macro_rules! driver {
    ($($name:ident($($argument:tt: $type:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name($($argument: $type),*) -> u32 $body
    )*};
}

driver! {
    cuInit(_: u32) { demand(VERSION.load(Relaxed) != 0, NO_DEVICE) | INIT_STATUS.load(Relaxed) as u32 }
    cuGetErrorName(status: u32, name: *mut *const c_char) {
        STATUSES.iter().find(|known| known.0 == status).map_or(INVALID_VALUE, |known| answer(name, known.1.as_ptr()))
    }
    cuGetErrorString(status: u32, text: *mut *const c_char) {
        STATUSES.iter().find(|known| known.0 == status).map_or(INVALID_VALUE, |known| answer(text, known.2.as_ptr()))
    }
    cuDriverGetVersion(version: *mut i32) { answer(version, VERSION.load(Relaxed)) }
    cuDeviceGet(device: *mut u32, ordinal: u32) {
        answer(device, ordinal) | demand((ordinal as usize) < GPUS.len(), INVALID_DEVICE)
    }
    cuDeviceGetName(name: *mut [u8; 5], _: i32, _: u32) { answer(name, *b"Mock\0") }
    cuDeviceGetAttribute(value: *mut i32, attribute: u32, device: u32) {
        let field = [75, 76, 16].iter().position(|&known| known == attribute);
        field.map_or(INVALID_VALUE, |field| answer(value, GPUS[device as usize][field]))
    }
    cuDevicePrimaryCtxRetain(context: *mut usize, device: u32) { answer(context, device as usize + 1) }
    cuCtxGetCurrent(context: *mut usize) { answer(context, CONTEXT.get()) }
    cuCtxSetCurrent(context: usize) {
        CONTEXT.set(context);
        SUCCESS
    }

    cuMemAlloc_v2(address: *mut usize, bytes: usize) {
        if IS_FULL.load(Relaxed) != 0 {
            return OUT_OF_MEMORY;
        }
        let start = alloc_zeroed(Layout::from_size_align_unchecked(bytes, 256)) as usize;
        ALLOCATIONS.lock().unwrap().push((start..start + bytes, CONTEXT.get()));
        answer(address, start) | stall()
    }
    cuMemFree_v2(_: usize) {
        FREES.fetch_add(1, Relaxed);
        stall()
    }
    cuMemcpyHtoD_v2(to: *mut u8, from: *const u8, bytes: usize) {
        to.copy_from(from, bytes);
        stall()
    }
    cuMemcpyDtoH_v2(to: *mut u8, from: *const u8, bytes: usize) { cuMemcpyHtoD_v2(to, from, bytes) }
    cuStreamSynchronize(stream: usize) {
        WAITED_FOR.store(stream as i32, Relaxed);
        stall()
    }
    cuThreadExchangeStreamCaptureMode(mode: *mut u32) { answer(mode, CAPTURE_MODE.replace(*mode)) }
    cuStreamIsCapturing(_: usize, status: *mut u32) { answer(status, 0) }
    cuPointerGetAttributes(count: u32, attributes: *const u32, answers: *const *mut usize, address: usize) {
        let owner = ALLOCATIONS.lock().unwrap().iter().find(|(range, _)| range.contains(&address)).map(|found| found.1);
        for index in 0..count as usize {
            let value = match (*attributes.add(index), owner) {
                (2, Some(_)) => 2,
                (9, Some(context)) => context as u32 - 1,
                _ => 0,
            };
            answer((*answers.add(index)).cast(), value);
        }
        SUCCESS
    }

    cuModuleLoadDataEx(
        module: *mut *mut Function, image: *const c_char, count: u32, options: *const u32, values: *const usize
    ) {
        LOADS.fetch_add(1, Relaxed);
        if let status @ 1.. = LOAD_STATUS.load(Relaxed) {
            write_log(c"line 3: error\nptxas fatal\n", count, options, values);
            return status as u32;
        }
        let context = CONTEXT.get();
        let ptx = CStr::from_ptr(image).to_string_lossy();
        if context == 0 {
            return INVALID_CONTEXT;
        }
        let waits = ptx.lines().any(|line| line.trim() == "griddepcontrol.wait;");
        let runs = if ptx.contains(".target sm_90") { GPUS[context - 1][0] == 9 && waits } else { !waits };
        answer(module, Box::into_raw(Box::new(Function { context, shared_bytes: 48 << 10, waits })))
            | demand(runs, NO_BINARY_FOR_GPU)
    }
    cuModuleGetFunction(function: *mut usize, module: usize, _: usize) { answer(function, module) }
    cuFuncSetAttribute(function: &mut Function, _: u32, shared_bytes: i32) {
        function.shared_bytes = shared_bytes;
        demand(shared_bytes <= GPUS[function.context - 1][3], INVALID_VALUE)
    }
    cuLaunchKernelEx(config: &LaunchConfig, function: &Function) {
        LAUNCHES.fetch_add(1, Relaxed);
        LAUNCHED_ON.store(config.stream as i32, Relaxed);
        EARLY_LAUNCHES.fetch_add(config.attribute_count as i32, Relaxed);
        let fits = config.grid[0] > 0
            && (1..=1024).contains(&config.block[0])
            && config.shared_bytes <= function.shared_bytes
            && (config.attribute_count == 0 || function.waits);
        demand(function.context == CONTEXT.get(), INVALID_CONTEXT)
            | demand(fits, INVALID_VALUE)
            | LAUNCH_STATUS.load(Relaxed) as u32
    }
    cuTensorMapEncodeTiled(
        map: usize, dtype: u32, rank: u32, address: usize, sizes: &[u64; 4], strides: &[u64; 3], panel: &[u32; 4]
    ) {
        let is_valid = map.is_multiple_of(64)
            && rank == 4
            && address.is_multiple_of(16)
            && sizes.iter().all(|size| (1..=1 << 32).contains(size))
            && strides.iter().all(|&stride| stride.is_multiple_of(16) && stride < 1 << 40)
            && panel.iter().all(|size| (1..=256).contains(size))
            && panel[0] << dtype == 128;
        demand(is_valid, INVALID_VALUE)
    }
}
