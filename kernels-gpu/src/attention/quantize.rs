//! Floats to int8 codes. A group of neighbouring lanes takes one head of one token, 16 channels a lane at a time.

use core::array::from_fn;

use super::channel_at;
use crate::arch::{
    Bf16, F16, Half, atomic_max, block_idx, fma, grid_dim, kernel, load_global, max_or_nan, pick_bytes,
    round_to_integer, store_global, thread_idx, warp_shuffle_xor,
};
use crate::{AnyTensor, Block, FloatType, Tensor};

/// Channels that a lane takes at a time.
pub const QUANTIZE_CHUNK: u32 = CHUNK as u32;

pub(super) const CHUNK: usize = 16;
const THREADS: u32 = 256;

/// The scale of values whose largest magnitude is `largest`. It rises with it, as a float and as bits.
pub fn scale_for(largest: f32) -> f32 {
    (if largest < 1e-4 { 1e-4 } else { largest }) / 127.0
}

/// One tensor to quantize.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Quantized {
    /// `[B, S, H, D]`.
    pub x: Tensor<4>,
    /// As x, or a cache.
    pub codes: AnyTensor<4>,
    /// The codes' shape without D. A scale per head has strides of 0.
    pub scale: Tensor<3>,
    /// D.
    pub channels: u32,
    /// Whether each token's scale is computed and stored, rather than read.
    pub stores_scale: bool,
    /// Whether the rows of x and of the codes are made of whole, aligned chunks.
    pub is_aligned: bool,
}

/// Parameters of the kernels that quantize.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct QuantizeParams {
    /// The tensor, or the keys.
    pub first: Quantized,
    /// The values, with `slots`.
    pub second: Quantized,
    /// `[B, S]`: each token's row in the caches. Without them, the new tokens end in each sequence's last row.
    pub slots: AnyTensor<2>,
    /// The caches' first two sizes.
    pub cache: [u32; 2],
    /// B, S and H.
    pub sizes: [u32; 3],
    /// The logarithm of the lanes in a group.
    pub lane_bits: u32,
}

kernel! {
    /// A group for each token and head.
    pub static QUANTIZE: General<(), QuantizeParams> = quantize;
    /// As [`QUANTIZE`], for aligned rows of at most one chunk a lane, which need fewer registers.
    pub static QUANTIZE_SHORT: General<(), QuantizeParams> = quantize_short;
    /// Quantizes keys and values, into the rows that the slots name.
    pub static APPEND: General<(), QuantizeParams> = append;
    /// Raises each head's scale to what its tokens need. There are at least H groups.
    pub static HEAD_SCALES: General<(), QuantizeParams> = raise_scales;
}

/// Parameters of [`QUANTIZE_STEP`].
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct QuantizeStepParams {
    /// The keys and the values, as for [`APPEND`].
    pub append: QuantizeParams,
    /// The queries, as for [`QUANTIZE`].
    pub queries: QuantizeParams,
    /// `[B, S, Hk, D]` in f32, with a stride of 0 along S: what is subtracted from the keys, if it is given.
    pub k_offset: Tensor<4>,
    /// The blocks that the keys take. The values take as many.
    pub kv_blocks: u32,
    /// The blocks that the queries take, after those.
    pub q_blocks: u32,
}

kernel! {
    /// [`APPEND`] and [`QUANTIZE`] in one launch. Keys, values and queries each have their own blocks, as a decode step
    /// has too few rows to hide the latency of one load behind another.
    pub static QUANTIZE_STEP: General<(), QuantizeStepParams> = quantize_step;
}

/// The more blocks share a multiprocessor, the more loads are in flight.
struct Shared<const BLOCKS: u32>;

// SAFETY: it holds nothing.
unsafe impl<const BLOCKS: u32> Block for Shared<BLOCKS> {
    const THREADS: u32 = THREADS;
    const BLOCKS_PER_MULTIPROCESSOR: u32 = BLOCKS;
}

impl QuantizeParams {
    fn group(&self) -> u32 {
        self.group_in(block_idx())
    }

    fn group_in(&self, block: u32) -> u32 {
        block * (THREADS >> self.lane_bits) + (thread_idx() >> self.lane_bits)
    }

    fn rows(&self) -> u32 {
        self.sizes[0] * self.sizes[1] * self.sizes[2]
    }

    fn index(&self, row: u32) -> [u32; 3] {
        let tokens = self.sizes[1].max(1);
        let heads = self.sizes[2].max(1);
        [row / heads / tokens, row / heads % tokens, row % heads]
    }

    /// The place in the caches of a `row` of the new tokens, if it has one.
    fn slot(&self, row: u32) -> ([u32; 3], bool) {
        self.slot_of(self.index(row), row < self.rows())
    }

    /// The same by the row's index, if it `exists`.
    pub(super) fn slot_of(&self, [batch, token, head]: [u32; 3], exists: bool) -> ([u32; 3], bool) {
        if !self.slots.is_given() {
            let row = (self.cache[1] + token).wrapping_sub(self.sizes[1]);
            return ([batch, row, head], exists && row < self.cache[1]);
        }
        let slot = if exists { self.slots.index([batch, token]) } else { -1 };
        let to = [slot as u32 / self.cache[1].max(1), slot as u32 % self.cache[1].max(1), head];
        (to, slot >= 0 && to[0] < self.cache[0])
    }

    /// The first channel of this lane's first chunk, and the step to its next.
    pub(super) fn channels(&self) -> (u32, u32) {
        (thread_idx() % (1 << self.lane_bits) * QUANTIZE_CHUNK, QUANTIZE_CHUNK << self.lane_bits)
    }

    pub(super) fn largest_in_group(&self, mut largest: f32) -> f32 {
        for level in 0..5 {
            if level < self.lane_bits {
                largest = max_or_nan(largest, warp_shuffle_xor(largest, 1 << level));
            }
        }
        largest
    }
}

/// Neighbouring channels, and the largest of their magnitudes.
#[derive(Clone, Copy)]
pub(super) struct Chunk {
    values: [f32; CHUNK],
    pub largest: f32,
}

impl Chunk {
    fn new(values: [f32; CHUNK]) -> Self {
        Self { values, largest: (0..CHUNK).fold(0.0, |largest, i| max_or_nan(largest, values[i].abs())) }
    }

    /// A chunk of `tensor`, less that of `offset` if this is given and `is_offset`.
    pub fn centred(
        tensor: &Quantized,
        offset: Tensor<4>,
        is_offset: bool,
        row: [u32; 3],
        channel: u32,
        exists: bool,
    ) -> Self {
        let offset = Quantized { x: Tensor { dtype: FloatType::F32, ..offset }, ..*tensor };
        let offsets = offset.values(row, channel, exists && is_offset && offset.x.is_given());
        let values = tensor.values(row, channel, exists);
        Self::new(from_fn(|i| values[i] - offsets[i]))
    }

    /// The codes under `scale`, each in the low byte of a word.
    pub fn codes(&self, scale: f32) -> [u32; CHUNK] {
        let is_tame = (1e-18..1e18).contains(&scale) && self.largest <= 127.25 * scale;
        if !is_tame {
            return self.values.map(|x| round_to_integer(x / scale).clamp(-127, 127).cast_unsigned());
        }
        // Division alone would take longer than the loads. One step of refinement rounds the quotient as it does, and
        // adding 1.5 · 2²³ then rounds that to an integer.
        let inverse = 1.0 / scale;
        self.values.map(|x| (fma(fma(-scale, x * inverse, x), inverse, x * inverse) + 12_582_912.0).to_bits())
    }
}

/// A chunk's codes, four to a word.
pub(super) fn packed(codes: [u32; CHUNK]) -> [u32; 4] {
    let pair = |first: usize| pick_bytes(codes[first], codes[first + 1], 0x40);
    from_fn(|i| pick_bytes(pair(4 * i), pair(4 * i + 2), 0x5410))
}

impl Quantized {
    fn read(&self, row: [u32; 3], channel: u32, exists: bool) -> Chunk {
        Chunk::new(self.values(row, channel, exists))
    }

    fn values(&self, row: [u32; 3], channel: u32, exists: bool) -> [f32; CHUNK] {
        let address = self.x.at(channel_at(row, channel));
        let exists = exists && channel < self.channels;
        if !self.is_aligned {
            return self.x.fetch_in_rows(|i| (address, i as u32, exists && channel + (i as u32) < self.channels)).all();
        }
        let words = |part: usize| load_global::<[u32; 4]>(address + 16 * part as u64, exists);
        let halves = |unpack: fn(u32) -> [f32; 2]| {
            let parts: [_; 2] = from_fn(words);
            from_fn(|i| unpack(parts[i / 8][i / 2 % 4])[i % 2])
        };
        match self.x.dtype {
            FloatType::F32 => {
                let parts: [_; 4] = from_fn(words);
                from_fn(|i| f32::from_bits(parts[i / 4][i % 4]))
            }
            FloatType::BF16 => halves(Bf16::unpack),
            FloatType::F16 => halves(F16::unpack),
        }
    }

    fn write(&self, row: [u32; 3], channel: u32, codes: [u32; CHUNK]) {
        let address = self.codes.at(channel_at(row, channel));
        if self.is_aligned {
            store_global(address, packed(codes), true);
        } else {
            (0..CHUNK)
                .for_each(|i| store_global(address + i as u64, codes[i] as u8, channel + (i as u32) < self.channels));
        }
    }

    /// The scale of `row` of the codes: read, or else made from each lane's `largest` magnitude, and stored.
    fn scale_of(&self, p: &QuantizeParams, row: [u32; 3], exists: bool, largest: impl FnOnce() -> f32) -> f32 {
        if !self.stores_scale {
            return self.scale.float(row, exists);
        }
        let scale = self.scale.rounded(scale_for(p.largest_in_group(largest())));
        self.scale.store::<1>(|_| (self.scale.at(row), scale, exists && p.channels().0 == 0));
        scale
    }

    /// Quantizes row `from` of x into row `to` of the codes.
    fn convert(&self, p: &QuantizeParams, from: [u32; 3], to: [u32; 3], exists: bool) {
        self.convert_from(p, |channel| self.read(from, channel, exists), to, exists);
    }

    /// Quantizes the row whose chunks `read` gives. One of up to 512 channels is read once.
    fn convert_from(&self, p: &QuantizeParams, read: impl Fn(u32) -> Chunk, to: [u32; 3], exists: bool) {
        let (mut channel, step) = p.channels();
        let mut chunk = read(channel);
        let scale = self.scale_of(p, to, exists, || {
            let rest = (channel + step..self.channels).step_by(step as usize);
            rest.fold(chunk.largest, |largest, channel| max_or_nan(largest, read(channel).largest))
        });
        while exists && channel < self.channels {
            self.write(to, channel, chunk.codes(scale));
            channel += step;
            if channel < self.channels {
                chunk = read(channel);
            }
        }
    }
}

fn quantize_short(_: &(), p: &QuantizeParams, _: &Shared<6>) {
    let row = p.index(p.group());
    let (channel, _) = p.channels();
    let exists = p.group() < p.rows();
    let tensor = Quantized { is_aligned: true, ..p.first };
    let chunk = tensor.read(row, channel, exists);
    let scale = tensor.scale_of(p, row, exists, || chunk.largest);
    if exists && channel < tensor.channels {
        tensor.write(row, channel, chunk.codes(scale));
    }
}

fn quantize(_: &(), p: &QuantizeParams, _: &Shared<4>) {
    let row = p.index(p.group());
    p.first.convert(p, row, row, p.group() < p.rows());
}

fn append(_: &(), p: &QuantizeParams, _: &Shared<4>) {
    let from = p.index(p.group());
    let (to, exists) = p.slot(p.group());
    p.first.convert(p, from, to, exists);
    p.second.convert(p, from, to, exists);
}

fn quantize_step(_: &(), step: &QuantizeStepParams, _: &Shared<2>) {
    if let Some(block) = block_idx().checked_sub(2 * step.kv_blocks) {
        let p = &step.queries;
        let row = p.group_in(block);
        return p.first.convert(p, p.index(row), p.index(row), row < p.rows());
    }
    let p = &step.append;
    let row = p.group_in(block_idx() % step.kv_blocks.max(1));
    let from = p.index(row);
    let (to, exists) = p.slot(row);
    if block_idx() >= step.kv_blocks {
        return p.second.convert(p, from, to, exists);
    }
    let centred = |channel| Chunk::centred(&p.first, step.k_offset, true, from, channel, exists);
    p.first.convert_from(p, centred, to, exists);
}

fn raise_scales(_: &(), p: &QuantizeParams, _: &Shared<4>) {
    let heads = p.sizes[2].max(1);
    let (first, step) = p.channels();
    // A step of whole tokens keeps each group on one head.
    let groups = (grid_dim() * (THREADS >> p.lane_bits) / heads * heads).max(1);
    let rows = if p.group() < groups { p.group()..p.rows() } else { 0..0 };
    let mut largest = 0.0;
    for row in rows.step_by(groups as usize) {
        for channel in (first..p.first.channels).step_by(step as usize) {
            largest = max_or_nan(largest, p.first.read(p.index(row), channel, true).largest);
        }
    }
    let scale = scale_for(p.largest_in_group(largest));
    if first == 0 {
        atomic_max(p.first.scale.at([0, 0, p.group() % heads]), scale.to_bits());
    }
}
