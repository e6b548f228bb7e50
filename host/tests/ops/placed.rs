//! Lays test tensors out in memory in awkward ways, and reads them back.

use ferrokern::{DType, Device, Tensor, View, ViewMut};
use memmap2::{MmapMut, MmapOptions};

use crate::data::{Data, Random};

/// Elements before and after each tensor.
const GUARD: usize = 64;
/// This many bytes are past 2³¹ elements of every float type.
const FAR: usize = 1 << 33;

/// How tensors lie in memory. Every gap holds NaN, or an integer that matters if it is read.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Layout {
    Contiguous,
    /// The outer dimensions are shuffled and padded, and rows stay aligned.
    Aligned,
    /// The same, at any offset.
    Unaligned,
    /// As `Aligned`, and some inputs have a stride of 0 along their batch or their heads.
    Broadcast,
    /// As `Aligned`, and on the simulator the outermost dimension reaches past 8 GiB, of which little is ever touched.
    Far,
}

/// A tensor somewhere in a larger buffer.
pub struct Placed {
    device: Device,
    buffer: Tensor,
    offset: usize,
    shape: Vec<usize>,
    strides: Vec<usize>,
    /// Where each run of contiguous elements starts in the buffer, and the length of all.
    lines: (Vec<usize>, usize),
    /// Along this dimension, a reader sees the first slice again and again.
    broadcast: Option<usize>,
    far: Option<Far>,
}

/// A copy of the buffer in which the slices of one dimension lie far apart.
struct Far {
    memory: MmapMut,
    strides: Vec<usize>,
    /// Each run of the buffer's bytes, and where it starts in `memory`.
    runs: Vec<(std::ops::Range<usize>, usize)>,
}

/// What the gaps hold.
fn filler(dtype: DType) -> f64 {
    if matches!(dtype, DType::F32 | DType::BF16 | DType::F16) { f64::NAN } else { 99.0 }
}

impl Placed {
    /// The last `dense` dimensions are contiguous.
    pub fn new(device: &Device, data: &Data, layout: Layout, dense: usize, random: &mut Random) -> Self {
        let rank = data.shape.len();
        let dtype = data.dtype;
        let outer = rank.saturating_sub(dense);
        let mut order = if layout == Layout::Contiguous { Vec::from_iter(0..outer) } else { random.shuffled(outer) };
        order.extend(outer..rank);
        let mut gap = || match layout {
            Layout::Contiguous => 0,
            Layout::Unaligned => random.0.usize(..4),
            _ => 16 * random.0.usize(..2),
        };
        let mut strides = vec![0; rank];
        let mut reach = 1;
        for &axis in order.iter().rev() {
            strides[axis] = reach + if axis < outer { gap() } else { 0 };
            reach = strides[axis] * data.shape[axis].max(1);
        }

        let offset = GUARD + gap();
        let mut starts = vec![offset];
        for (&size, stride) in data.shape[..outer].iter().zip(&strides) {
            starts = starts.iter().flat_map(|start| (0..size).map(move |index| start + index * stride)).collect();
        }
        // Whole slices are copied, as a loop over the elements is slow in an unoptimized build.
        let len = data.shape[outer..].iter().product();
        let mut values = [filler(dtype)].repeat(offset + reach + GUARD);
        for (line, &start) in starts.iter().enumerate() {
            values[start..][..len].copy_from_slice(&data.values[line * len..][..len]);
        }
        let buffer = Tensor::from_f64(device, dtype, &[values.len()], &values).unwrap();

        // A NaN marks what must not be read, so it must not be repeated.
        let can_repeat = layout == Layout::Broadcast && rank >= 3 && !data.values.iter().any(|value| value.is_nan());
        let broadcast = random.pick(&[None, Some(0), Some(2)]).filter(|&axis| can_repeat && axis < outer);
        let shape = data.shape.clone();
        let mut placed =
            Self { device: device.clone(), buffer, offset, shape, strides, lines: (starts, len), broadcast, far: None };
        if layout == Layout::Far && !device.is_gpu() && !data.values.is_empty() {
            placed.far = order[..outer].iter().find(|&&axis| data.shape[axis] > 1).map(|&axis| placed.spread(axis));
        }
        placed
    }

    fn spread(&self, axis: usize) -> Far {
        let bytes = self.buffer.to_bytes().unwrap();
        let count = self.shape[axis];
        let width = self.buffer.dtype().size();
        let gap = (FAR / (count - 1)).next_multiple_of(4096);
        let mut strides = self.strides.clone();
        strides[axis] += gap / width;
        let start = |index: usize| match index {
            0 => 0,
            _ if index == count => bytes.len(),
            _ => (self.offset + index * self.strides[axis]) * width,
        };
        let runs = Vec::from_iter((0..count).map(|index| (start(index)..start(index + 1), start(index) + index * gap)));
        let mut memory = MmapOptions::new().len(bytes.len() + (count - 1) * gap).no_reserve_swap().map_anon().unwrap();
        runs.iter().for_each(|(run, place)| memory[*place..][..run.len()].copy_from_slice(&bytes[run.clone()]));
        Far { memory, strides, runs }
    }

    /// The address of its first element, and its strides.
    fn position(&self) -> (u64, Vec<usize>) {
        let (base, strides) = match &self.far {
            Some(far) => (far.memory.as_ptr().expose_provenance() as u64, &far.strides),
            None => (self.buffer.view().address(), &self.strides),
        };
        (base + (self.offset * self.buffer.dtype().size()) as u64, strides.clone())
    }

    pub fn view(&self) -> View<'_> {
        let (address, mut strides) = self.position();
        self.broadcast.iter().for_each(|&axis| strides[axis] = 0);
        // SAFETY: the elements lie in memory that this borrows.
        unsafe { View::from_raw(&self.device, address, self.buffer.dtype(), &self.shape, &strides) }.unwrap()
    }

    pub fn view_mut(&mut self) -> ViewMut<'_> {
        let (address, strides) = self.position();
        // SAFETY: as above, and the borrow is exclusive.
        unsafe { ViewMut::from_raw(&self.device, address, self.buffer.dtype(), &self.shape, &strides) }.unwrap()
    }

    /// Reads the tensor back, and asserts that the gaps around its elements were not written.
    pub fn read(&self) -> Data {
        let gathered = self.far.as_ref().map(|Far { memory, runs, .. }| {
            let runs = Vec::from_iter(runs.iter().map(|(run, place)| &memory[*place..][..run.len()]));
            Tensor::from_bytes(&self.device, self.buffer.dtype(), self.buffer.shape(), &runs.concat()).unwrap()
        });
        let mut all = gathered.as_ref().unwrap_or(&self.buffer).to_f64().unwrap();
        let gaps = [filler(self.buffer.dtype())].repeat(all.len());
        let (ref starts, len) = self.lines;
        let mut values = Vec::new();
        for &start in starts {
            values.extend_from_slice(&all[start..][..len]);
            all[start..][..len].copy_from_slice(&gaps[..len]);
        }
        let [all, gaps] = [&all, &gaps].map(|values| bytemuck::cast_slice::<f64, u8>(values));
        assert!(all == gaps, "a write fell outside the tensor of {:?}", self.shape);
        Data { dtype: self.buffer.dtype(), shape: self.shape.clone(), values }
    }
}
