//! Plans the backward pass on the tensor cores. It takes the place of the outputs' launch in the forward pass's plan, so the
//! two directions share a sequence split and its transitions.

use ferrokern_kernels::linear::*;
use ferrokern_kernels::{Kernel, KernelInfo};

use super::LinearAttentionBackward;
use super::call::Outputs;
use super::plan::{Shares, gradients};
use crate::check::named;
use crate::linear::ampere::{self, Ampere};
use crate::linear::chunked::{self, ChunkedKernel};
use crate::linear::sequence_split::Pass;
use crate::linear::{Call, Rule, hopper};
use crate::plan::Unfit;
use crate::planner::Planner;
use crate::precision::operand_type;
use crate::tma::tensor_map;
use crate::view::optional_param;
use crate::{DType, Result, View};

const MAX_CHUNKED_HEAD_DIM: usize = 128;
/// Each round rounds the sums of grouped heads to 16 bits.
const MAX_ROUNDS: usize = 4;
/// The 16-bit elements in 16 bytes.
const ALIGNED: usize = 8;

pub fn fit(call: &Call) -> Result<(), Unfit> {
    if call.has_channel_gates() {
        return Err("each channel has its own gate".into());
    }
    if call.key_dim.max(call.value_dim) > MAX_CHUNKED_HEAD_DIM {
        return Err(format!("K or V is above {MAX_CHUNKED_HEAD_DIM}"));
    }
    ampere::fit(call)
}

/// It returns the forward pass's maps, with the gradient of v for its output.
pub fn fit_hopper(op: &LinearAttentionBackward, call: &Call, outputs: &Outputs<&View>) -> Result<ChunkedMaps, Unfit> {
    fit(call)?;
    let maps = hopper::fit(call, outputs.v)?;
    for (name, view) in [("grad_out", &op.grad_out), ("grad_q", outputs.q), ("grad_k", outputs.k)] {
        named(name, view).check_mappable()?;
    }
    Ok(maps)
}

fn is_aligned(op: &LinearAttentionBackward, outputs: &Outputs<&View>) -> bool {
    let tensors = [&op.q, &op.k, &op.v, &op.grad_out, outputs.q, outputs.k, outputs.v];
    // The shares of grouped heads are in 16 bits, whatever the type of q.
    tensors.iter().all(|view| view.has_rows_made_of(16)) && op.q.shape[3].is_multiple_of(ALIGNED)
}

#[expect(clippy::large_enum_variant, reason = "a plan has one, on the stack")]
enum Launcher {
    Ampere(&'static Kernel<(), BackwardParams, BackwardSettings>),
    Hopper {
        kernel: &'static Kernel<BackwardMaps, HopperBackwardParams, BackwardSettings>,
        maps: BackwardMaps,
        rounds: u32,
    },
}

impl Launcher {
    fn describe(&self) -> (&'static KernelInfo, &'static BackwardSettings) {
        match self {
            Self::Ampere(kernel) => (&kernel.info, &kernel.settings),
            Self::Hopper { kernel, .. } => (&kernel.info, &kernel.settings),
        }
    }

    fn launch(&self, planner: &mut Planner, blocks: &[usize], params: BackwardParams) -> Result<()> {
        match *self {
            Self::Ampere(kernel) => planner.launch(kernel, blocks, (), params),
            Self::Hopper { kernel, maps, rounds } => {
                let rounds = if params.is_summary { 1 } else { rounds };
                (0..rounds).try_for_each(|round| {
                    planner.launch(kernel, blocks, maps, HopperBackwardParams { backward: params, rounds, round })
                })
            }
        }
    }
}

/// The launches that follow the forward pass's scan.
struct Backward<'a> {
    call: &'a Call<'a>,
    /// Those of the forward pass, in the Hopper tier.
    maps: Option<&'a ChunkedMaps>,
    kernel: Launcher,
    gradients: Gradients,
    /// Its first states wait for the split.
    checkpoints: Checkpoints,
    is_aligned: bool,
}

pub fn plan<'v>(
    op: &LinearAttentionBackward,
    call: &Call,
    outputs: &Outputs<&View<'v>>,
    params: Params,
    maps: Option<ChunkedMaps>,
    planner: &mut Planner,
) -> Result<Shares<'v>> {
    let &Call { heads, key_dim, value_dim, .. } = call;
    let [rows, tokens] = [op.v.shape[0], op.v.shape[1]];
    let dtype = operand_type(op.v.dtype);
    let head_dim = key_dim.max(value_dim);

    let fits = |kernel: &BackwardSettings| kernel.dtype == dtype && head_dim <= kernel.head_dim;
    let rounds = if maps.is_some() && dtype == DType::BF16 {
        rounds(op, call, planner.resident_blocks(&LINEAR_BACKWARD_HOPPER.get(fits).info))
    } else {
        1
    };
    let has_shares = op.q.shape[2] * rounds < heads;
    let pitch = key_dim.next_multiple_of(ALIGNED);
    let for_states = if tokens > CHUNK as usize { state_elements(call) / CHUNK as usize } else { 0 };
    let row_elements = for_states.next_multiple_of(ALIGNED).max(if has_shares { 2 * pitch } else { 0 });
    let states = planner.scratch(dtype, &[rows, heads, tokens, row_elements])?.permuted(&[0, 2, 1, 3]);
    let shares = match has_shares {
        true => [0, pitch].map(|first| states.narrow(3, first..first + key_dim)),
        false => [outputs.q.clone(), outputs.k.clone()],
    };
    let inverses = planner.scratch_if(op.rule == Rule::Delta, dtype, &[rows, heads, tokens, CHUNK as usize])?;
    let inverses = inverses.map(|inverses| inverses.permuted(&[0, 2, 1, 3]));
    let checkpoints = Checkpoints {
        states: states.permuted(&[0, 1, 2]).param(),
        first_states: optional_param(None),
        boundaries: 0,
        inverses: optional_param(inverses.as_ref()),
        notes: planner.scratch(DType::F32, &[rows, tokens, heads, 4])?.permuted(&[0, 1, 2]).param(),
    };

    let kernel = match &maps {
        Some(forward) => {
            let map = |view: &View| tensor_map(view, hopper::AXES, CHUNK);
            let maps = BackwardMaps {
                q: forward.q,
                k: forward.k,
                written: if params.delta { forward.out } else { forward.v },
                inverses: inverses.as_ref().map_or(forward.k, map),
                grad_out: map(&op.grad_out),
                grad_q: map(&shares[0]),
                grad_k: map(&shares[1]),
                grad_v: forward.out,
            };
            Launcher::Hopper { kernel: LINEAR_BACKWARD_HOPPER.get(fits), maps, rounds: rounds as u32 }
        }
        None => Launcher::Ampere(LINEAR_BACKWARD_AMPERE.get(fits)),
    };
    let backward = [Backward {
        call,
        maps: maps.as_ref(),
        kernel,
        gradients: gradients(op, call, outputs, &shares),
        checkpoints,
        is_aligned: is_aligned(op, outputs),
    }];
    match maps.as_ref().and_then(|maps| hopper::summary(call, maps)) {
        Some(summary) => chunked::plan(call, params, &summary, &backward, planner),
        None => chunked::plan(call, params, &Ampere::new(call, outputs.v, false), &backward, planner),
    }?;
    Ok(shares)
}

/// A launch for each head of a group spares the pass that sums their shares. It pays if the key heads alone make as full a
/// use of so many `resident` blocks.
fn rounds(op: &LinearAttentionBackward, call: &Call, resident: usize) -> usize {
    let group = call.heads / op.q.shape[2];
    let blocks = call.sequences.count * op.q.shape[2];
    let keeps_waves = blocks.div_ceil(resident) * group == (blocks * group).div_ceil(resident);
    if keeps_waves && group == call.group && group <= MAX_ROUNDS && !call.sequences.is_packed() { group } else { 1 }
}

/// The 16-bit elements in a checkpoint of the state.
fn state_elements(call: &Call) -> usize {
    Checkpoints::state_bytes(call.key_dim as u32, call.value_dim as u32) as usize / 2
}

impl Backward<'_> {
    fn leave_checkpoints(
        &self,
        planner: &mut Planner,
        blocks: &[usize],
        chunked: ChunkedParams,
        checkpoints: Checkpoints,
    ) -> Result<()> {
        let BackwardSettings { dtype, head_dim, .. } = *self.kernel.describe().1;
        let takes = |kernel: &HopperSettings| {
            (kernel.dtype, kernel.delta, kernel.key_dim) == (dtype, chunked.op.delta, head_dim)
        };
        if let Some((kernel, &maps)) = LINEAR_CHECKPOINTS_HOPPER.find(takes).zip(self.maps) {
            return planner.launch(kernel, blocks, maps, HopperCheckpointParams { chunked, checkpoints });
        }
        let kernel = LINEAR_CHECKPOINTS_AMPERE.get(|kernel| (kernel.dtype, kernel.key_dim) == (dtype, head_dim));
        let forward = AmpereParams { chunked, has_output: false, is_aligned: self.is_aligned };
        planner.launch(kernel, blocks, (), CheckpointParams { forward, checkpoints })
    }
}

impl ChunkedKernel for Backward<'_> {
    fn pass(&self, call: &Call, planner: &Planner) -> Pass {
        Pass {
            parts: 1,
            transition_parts: 0,
            resident_blocks: planner.resident_blocks(self.kernel.describe().0),
            chunk_time: if call.op.rule == Rule::Delta { 12.0 } else { 8.0 },
            later_bytes_per_token: 0,
        }
    }

    fn summary_time(&self) -> Option<f64> {
        Some(2.5)
    }

    fn launch(&self, planner: &mut Planner, blocks: &[usize], chunked: ChunkedParams) -> Result<()> {
        let &Self { call, ref kernel, gradients, is_aligned, .. } = self;
        let boundaries = SequenceSplit::boundaries(&chunked.op, chunked.split.segment_len);
        let slots = boundaries + if call.states.initial.is_some() { call.sequences.count } else { 0 };
        let first_states = planner.scratch(DType::BF16, &[slots, call.heads, state_elements(call)])?;
        let first_states = first_states.permuted(&[0, 1]).param();
        let checkpoints = Checkpoints { first_states, boundaries: boundaries as u32, ..self.checkpoints };
        self.leave_checkpoints(planner, blocks, chunked, checkpoints)?;

        let params = BackwardParams { chunked, gradients, checkpoints, is_summary: false, is_aligned };
        if boundaries > 0 {
            kernel.launch(planner, blocks, BackwardParams { is_summary: true, ..params })?;
            chunked::plan_scan(call, &LINEAR_BACKWARD_SCAN, chunked, planner)?;
        }
        kernel.launch(planner, blocks, params)
    }
}
