//! Launches a plan's kernels.

use std::ffi::c_void;
use std::ptr::null_mut;

use ferrokern_kernels::{PANEL_ROW_BYTES, TensorMap};

use super::Gpu;
use super::api::{self, check};
use crate::check::Argument;
use crate::{Plan, Result};

/// `CUlaunchAttribute`.
#[repr(C, align(8))]
struct LaunchAttribute {
    id: [u32; 2],
    value: [u32; 16],
}

impl LaunchAttribute {
    /// `CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION`, which reads the first word of the value.
    const PROGRAMMATIC_DEPENDENT_LAUNCH: Self = Self { id: [6, 0], value: [1; 16] };

    /// `CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION`, which reads three.
    fn cluster_of(blocks: u32) -> Self {
        Self { id: [4, 0], value: std::array::from_fn(|axis| if axis == 0 { blocks } else { 1 }) }
    }
}

/// `CUlaunchConfig`.
#[repr(C)]
pub struct LaunchConfig {
    grid: [u32; 3],
    block: [u32; 3],
    shared_bytes: u32,
    stream: *mut c_void,
    attributes: *const LaunchAttribute,
    attribute_count: u32,
}

impl Gpu {
    /// # Safety
    /// As for [`Op::launch`](crate::Op::launch).
    pub unsafe fn launch<'t>(
        &self,
        plan: &Plan,
        tensors: impl Iterator<Item = &'t Argument<'t>>,
        stream: *mut c_void,
    ) -> Result<()> {
        let _restore = self.enter()?;
        let mut foreign = tensors.filter(|tensor| tensor.view.is_foreign && !tensor.view.is_empty()).peekable();
        if foreign.peek().is_some() {
            let mut capture = 0u32;
            // SAFETY: the driver writes one status. The caller vouches for the stream.
            check("reading the stream", unsafe { api::cuStreamIsCapturing(stream, &mut capture) })?;
            // What a graph allocates while it is captured has no memory yet.
            if capture == 0 {
                foreign.try_for_each(|tensor| self.check_holds(tensor))?;
            }
        }
        // All kernels load first, so that a failure there leaves the outputs untouched.
        let functions: Vec<_> =
            plan.launches.iter().map(|launch| self.function(launch.kernel)).collect::<Result<_>>()?;
        for (launch, function) in plan.launches.iter().zip(functions) {
            let all =
                [LaunchAttribute::PROGRAMMATIC_DEPENDENT_LAUNCH, LaunchAttribute::cluster_of(launch.cluster_size)];
            let attributes = &all[usize::from(!self.has_dependent_launch)..1 + usize::from(launch.cluster_size > 1)];
            let config = LaunchConfig {
                grid: [launch.blocks, 1, 1],
                block: [launch.kernel.threads, 1, 1],
                shared_bytes: launch.kernel.shared_bytes as u32,
                stream,
                attributes: attributes.as_ptr(),
                attribute_count: attributes.len() as u32,
            };
            launch.arguments.encoded(encode, &|mut arguments| {
                // SAFETY: the kernel's one parameter has the type that it was declared with, and the driver copies it.
                // A kernel that may start early was loaded with its wait. The caller vouches for the stream and the
                // tensors.
                let status = unsafe { api::cuLaunchKernelEx(&config, function, &mut arguments, null_mut()) };
                check(launch.kernel.name, status)
            })?;
        }
        Ok(())
    }
}

/// Replaces a map's description with the driver's encoding.
fn encode(map: &mut TensorMap) -> Result<()> {
    const SWIZZLE_128_BYTES: u32 = 3;
    const L2_PROMOTION_128_BYTES: u32 = 2;
    #[repr(C, align(64))]
    struct Aligned(TensorMap);

    // The driver numbers the unsigned types of 1, 2 and 4 bytes from 0. A copy does not care what the bits mean.
    let dtype = map.element_bytes.ilog2();
    let panel = [PANEL_ROW_BYTES / map.element_bytes, map.panel_rows, map.panel_layers, 1];
    let mut encoded = Aligned(*map);
    // SAFETY: the arrays have the lengths that a rank of 4 asks for, and any 128 bytes are a valid `TensorMap`.
    let status = unsafe {
        let target = (&raw mut encoded).cast();
        let sizes = map.sizes.as_ptr();
        let strides = map.strides.as_ptr();
        api::cuTensorMapEncodeTiled(
            target,
            dtype,
            4,
            map.address,
            sizes,
            strides,
            panel.as_ptr(),
            [1; 4].as_ptr(),
            0,
            SWIZZLE_128_BYTES,
            L2_PROMOTION_128_BYTES,
            0,
        )
    };
    check("encoding a tensor map", status).map(|()| *map = encoded.0)
}
