//! From candle's tensors to addresses, under candle's locks and in the order of its streams.

use std::cell::RefCell;

use candle_core::backend::BackendDevice;
use candle_core::cpu_backend::CpuDevice;
use candle_core::{
    CpuStorage, DType, Device, DeviceLocation, Error, InplaceOp1, Layout, Result, Shape, Storage, Tensor, bail,
};

/// What runs once a storage's address is known, and may use it until it returns.
type Then<'f> = &'f mut dyn FnMut(u64) -> Result<()>;

const TYPES: [(DType, ferrokern::DType); 10] = [
    (DType::F32, ferrokern::DType::F32),
    (DType::BF16, ferrokern::DType::BF16),
    (DType::F16, ferrokern::DType::F16),
    (DType::U8, ferrokern::DType::U8),
    (DType::U32, ferrokern::DType::U32),
    (DType::I16, ferrokern::DType::I16),
    (DType::I32, ferrokern::DType::I32),
    (DType::I64, ferrokern::DType::I64),
    (DType::F8E4M3, ferrokern::DType::F8E4M3),
    (DType::F8E8M0, ferrokern::DType::F8E8M0),
];

pub fn our_type(name: &str, dtype: DType) -> Result<ferrokern::DType> {
    match TYPES.iter().find(|(theirs, _)| *theirs == dtype) {
        Some(&(_, ours)) => Ok(ours),
        None => bail!("{name} is {}, which no op of ferrokern takes", dtype.as_str()),
    }
}

/// The type that holds an output. Codes are held as u8.
pub fn their_type(dtype: ferrokern::DType) -> DType {
    TYPES.iter().find(|(_, ours)| *ours == dtype).map_or(DType::U8, |&(theirs, _)| theirs)
}

pub fn our_device(device: &Device) -> Result<ferrokern::Device> {
    match device.location() {
        DeviceLocation::Cpu => Ok(ferrokern::Device::cpu()),
        #[cfg(feature = "cuda")]
        DeviceLocation::Cuda { gpu_id } => ferrokern::Device::cuda(gpu_id as u32).map_err(Error::wrap),
        other => Err(unreachable_memory(other)),
    }
}

fn unreachable_memory(place: DeviceLocation) -> Error {
    Error::msg(format!("ferrokern-candle runs on the CPU, and on CUDA with its `cuda` feature, but not on {place:?}"))
}

/// The `CUstream` of a device, or null.
pub fn stream_of(device: &Device) -> *mut std::ffi::c_void {
    match device {
        #[cfg(feature = "cuda")]
        Device::Cuda(gpu) => gpu.cuda_stream().cu_stream().cast(),
        _ => std::ptr::null_mut(),
    }
}

/// # Safety
/// Nothing may read an element before it is written.
pub unsafe fn allocate(device: &Device, dtype: DType, shape: &Shape) -> Result<Storage> {
    // SAFETY: the caller's promise is the same.
    unsafe {
        match device {
            Device::Cpu => CpuDevice.alloc_uninit(shape, dtype).map(Storage::Cpu),
            Device::Cuda(gpu) => gpu.alloc_uninit(shape, dtype).map(Storage::Cuda),
            Device::Metal(_) => Err(unreachable_memory(device.location())),
        }
    }
}

/// Evaluates `$body` with the `$elements` of a storage, whatever their type.
macro_rules! with_elements {
    ($storage:expr, $kind:ident, $elements:ident => $body:expr) => {
        with_elements!($storage, $kind, $elements => $body; U8 U32 I16 I32 I64 BF16 F16 F32 F64 F8E4M3 F6E2M3 F6E3M2 F4 F8E8M0)
    };
    ($storage:expr, $kind:ident, $elements:ident => $body:expr; $($variant:ident)*) => {
        match $storage {
            $($kind::$variant($elements) => $body,)*
        }
    };
}

#[cfg(feature = "cuda")]
mod cuda {
    //! cudarc's guards make the stream wait for other streams' use of a slice, and record this use when they are dropped.

    use candle_core::cuda::CudaStorageSlice;
    use candle_core::cuda::cudarc::driver::{DevicePtr, DevicePtrMut};
    use candle_core::{CudaStorage, Device, Result};

    use super::Then;

    pub fn read(storage: &CudaStorage, device: &Device, then: Then) -> Result<()> {
        let stream = device.as_cuda_device()?.cuda_stream();
        let (address, _guard) = with_elements!(&storage.slice, CudaStorageSlice, slice => slice.device_ptr(&stream));
        then(address)
    }

    pub fn write(storage: &mut CudaStorage, device: &Device, then: Then) -> Result<()> {
        let stream = device.as_cuda_device()?.cuda_stream();
        let (address, _guard) =
            with_elements!(&mut storage.slice, CudaStorageSlice, slice => slice.device_ptr_mut(&stream));
        then(address)
    }
}

/// Lends a storage to be read by work on `device`.
fn read(storage: &Storage, device: &Device, then: Then) -> Result<()> {
    match storage {
        Storage::Cpu(storage) => {
            then(with_elements!(storage, CpuStorage, elements => elements.as_ptr().expose_provenance() as u64))
        }
        #[cfg(feature = "cuda")]
        Storage::Cuda(storage) => cuda::read(storage, device, then),
        _ => Err(unreachable_memory(device.location())),
    }
}

fn write_on_cpu(storage: &mut CpuStorage, then: Then) -> Result<()> {
    then(with_elements!(storage, CpuStorage, elements => elements.as_mut_ptr().expose_provenance() as u64))
}

/// Lends a storage to be written by work on `device`.
pub fn write(storage: &mut Storage, device: &Device, then: Then) -> Result<()> {
    match storage {
        Storage::Cpu(storage) => write_on_cpu(storage, then),
        #[cfg(feature = "cuda")]
        Storage::Cuda(storage) => cuda::write(storage, device, then),
        _ => Err(unreachable_memory(device.location())),
    }
}

/// candle gives a storage's write lock only to an in-place op.
struct UnderWriteLock<'f> {
    #[cfg_attr(not(feature = "cuda"), expect(dead_code))]
    device: &'f Device,
    then: RefCell<Then<'f>>,
}

impl InplaceOp1 for UnderWriteLock<'_> {
    fn name(&self) -> &'static str {
        "ferrokern"
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, _: &Layout) -> Result<()> {
        write_on_cpu(storage, *self.then.borrow_mut())
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(&self, storage: &mut candle_core::CudaStorage, _: &Layout) -> Result<()> {
        cuda::write(storage, self.device, *self.then.borrow_mut())
    }
}

/// One storage of a call.
struct Lock<'t> {
    /// It tells storages apart, and orders them.
    identity: usize,
    tensor: &'t Tensor,
    is_written: bool,
}

fn identity(tensor: &Tensor) -> usize {
    std::ptr::from_ref::<Storage>(&tensor.storage_and_layout().0).addr()
}

/// Runs `work` with the address of each tensor's first element. Each comes with whether it is written.
///
/// Tensors may share a storage, which is then locked once. Locks are taken in one order, so two calls cannot deadlock.
pub fn with_addresses<R>(
    device: &Device,
    tensors: &[(&Tensor, bool)],
    work: impl FnOnce(Vec<u64>) -> Result<R>,
) -> Result<R> {
    let identities = Vec::from_iter(tensors.iter().map(|(tensor, _)| identity(tensor)));
    let locks = tensors.iter().zip(&identities);
    let mut locks =
        Vec::from_iter(locks.map(|(&(tensor, is_written), &identity)| Lock { identity, tensor, is_written }));
    locks.sort_by_key(|lock| (lock.identity, !lock.is_written));
    locks.dedup_by_key(|lock| lock.identity);

    let mut work = Some(work);
    let mut result = None;
    hold(device, &locks, &mut Vec::new(), &mut |starts| {
        let address = |(&(tensor, _), identity): (&(&Tensor, bool), &usize)| {
            let offset = tensor.layout().start_offset() * tensor.dtype().size_in_bytes();
            starts[locks.partition_point(|lock| lock.identity < *identity)] + offset as u64
        };
        result = work.take().map(|work| work(tensors.iter().zip(&identities).map(address).collect()));
        Ok(())
    })?;
    result.expect("with every lock held, the work has run")
}

/// Takes the `locks` one inside the other, adds their storages' addresses to `starts`, and runs `work` on those.
fn hold(
    device: &Device,
    locks: &[Lock],
    starts: &mut Vec<u64>,
    work: &mut dyn FnMut(&[u64]) -> Result<()>,
) -> Result<()> {
    let Some((lock, others)) = locks.split_first() else { return work(starts) };
    let then: Then = &mut |start| {
        starts.push(start);
        hold(device, others, starts, work)
    };
    if lock.is_written {
        lock.tensor.inplace_op1(&UnderWriteLock { device, then: RefCell::new(then) })
    } else {
        read(&lock.tensor.storage_and_layout().0, device, then)
    }
}
