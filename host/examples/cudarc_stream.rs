//! Runs an op on memory and a stream that cudarc owns, as an engine would. It needs a GPU.
//!
//! `cargo run --release --example cudarc_stream`

use cudarc::driver::{CudaContext, DevicePtr, DevicePtrMut};
use ferrokern::{DType, Device, MlaExpand, Op, View, ViewMut};

const TOKENS: usize = 16;
const WIDTH: usize = 128;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    // Both libraries work in the GPU's primary context.
    let device = Device::cuda(0)?;
    let stream = CudaContext::new(0)?.new_stream()?;
    let hidden = stream.clone_htod(&vec![1f32; TOKENS * WIDTH])?;
    let weight = stream.clone_htod(&vec![0.5f32; WIDTH * WIDTH])?;
    let mut out = stream.alloc_zeros::<f32>(TOKENS * 2 * WIDTH)?;

    // cudarc orders other streams' work by these guards, so they must outlive the launch.
    {
        let (hidden, _reading_hidden) = hidden.device_ptr(&stream);
        let (weight, _reading_weight) = weight.device_ptr(&stream);
        let (out, _writing_out) = out.device_ptr_mut(&stream);
        // SAFETY: each view lies within its slice, and nothing else uses those until the stream has got past the op.
        let (hidden, weight, outputs) = unsafe {
            (
                View::from_raw(&device, hidden, DType::F32, &[1, TOKENS, WIDTH], &[0, WIDTH, 1])?,
                View::from_raw(&device, weight, DType::F32, &[WIDTH, WIDTH], &[WIDTH, 1])?,
                [ViewMut::from_raw(&device, out, DType::F32, &[1, TOKENS, 2, 1, WIDTH], &[0, 2 * WIDTH, WIDTH, 0, 1])?],
            )
        };
        let mut op = MlaExpand::new(hidden, weight.clone(), weight.clone(), weight);
        op.kv_heads = 1;

        let bytes = op.plan(&device, &outputs)?.workspace_bytes();
        let mut workspace = stream.alloc_zeros::<u8>(bytes.max(1))?;
        let (workspace, _writing_workspace) = workspace.device_ptr_mut(&stream);
        // SAFETY: as above. cudarc frees the workspace in the stream's order.
        unsafe {
            let workspace = ViewMut::from_raw(&device, workspace, DType::U8, &[bytes], &[1])?;
            op.launch(&device, &outputs, &workspace, stream.cu_stream().cast())?;
        }
    }

    let values = stream.clone_dtoh(&out)?;
    stream.synchronize()?;
    assert!(values.iter().all(|&value| value == (WIDTH * WIDTH / 4) as f32));
    println!("{} keys and values of {} on {device}", values.len(), values[0]);
    Ok(())
}
