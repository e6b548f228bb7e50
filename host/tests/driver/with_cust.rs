//! `cust`'s buffers and streams, on the mock driver.

use std::mem::ManuallyDrop;
use std::sync::atomic::Ordering::Relaxed;

use cust::memory::{DeviceBuffer, DevicePointer};
use cust::stream::{Stream, StreamFlags};
use ferrokern::*;

use crate::Mock;

const STREAM: i32 = 77;

// A program that calls `cust` itself links these from `libcuda`.
#[unsafe(no_mangle)]
extern "C" fn cuStreamCreateWithPriority(stream: &mut usize, _flags: u32, _priority: i32) -> u32 {
    *stream = STREAM as usize;
    0
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamDestroy_v2(_stream: usize) -> u32 {
    0
}

/// The memory of a `tensor` of 16-bit elements, which keeps owning it.
fn buffer(tensor: &Tensor) -> ManuallyDrop<DeviceBuffer<u16>> {
    let pointer = DevicePointer::from_raw(tensor.view().address());
    // SAFETY: the tensor has so many elements, and the buffer never frees them.
    ManuallyDrop::new(unsafe { DeviceBuffer::from_raw_parts(pointer, tensor.shape().iter().product()) })
}

pub fn its_buffers_and_streams_are_taken_safely(mock: &Mock, [gpu, other]: &[Device; 2]) {
    let tensors = [gpu, gpu, other].map(|device| Tensor::empty(device, DType::BF16, &[2, 64, 64]).unwrap());
    let [input, mut out, foreign] = tensors.each_ref().map(buffer);
    let stream = Stream::new(StreamFlags::NON_BLOCKING, None).unwrap();
    let mut run = |device: &Device, input: &DeviceBuffer<u16>, tokens: usize| {
        let weight = View::from_cust(device, input, DType::BF16, &[64, 64])?;
        let hidden = View::from_cust(device, input, DType::BF16, &[1, tokens, 64])?;
        let op = MlaExpand::new(hidden, weight.clone(), weight.clone(), weight);
        op.run_on(device, &mut [ViewMut::from_cust(device, &mut out, DType::BF16, &[1, tokens, 2, 4, 16])?], &stream)
    };

    run(gpu, &input, 64).unwrap();
    assert_eq!(["LAUNCHED_ON", "WAITED_FOR"].map(|name| mock.variable(name).load(Relaxed)), [STREAM; 2]);
    let launches = mock.count("LAUNCHES", || {
        let mut refusal = |device, input, tokens| run(device, input, tokens).unwrap_err().to_string();
        assert_eq!(
            refusal(gpu, &input, 65),
            "shape [1, 65, 2, 4, 16] of bf16 takes 16640 bytes, but the buffer has 16384"
        );
        assert_eq!(refusal(gpu, &foreign, 64), "hidden is in the memory of cuda:1, but the op runs on cuda:0");
        assert_eq!(refusal(&Device::cpu(), &input, 64), "device is cpu, but cust needs a GPU");
    });
    assert_eq!(launches, 0);
}
