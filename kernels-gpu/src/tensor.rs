//! Tensors in global memory whose type is known only at run time.

use core::array::from_fn;

use crate::arch::{Bf16, F16, Half, load_global, load_global_registers, pin, store_global};
use crate::tile::Words;
use crate::{DType, FloatType};

/// A strided tensor in global memory, by default of floats. Its sizes travel apart, since tensors share them.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Tensor<const RANK: usize, D = FloatType> {
    /// The first element, or 0 for an optional tensor that was left out.
    pub address: u64,
    /// Bytes between neighbours along each dimension.
    pub strides: [u64; RANK],
    /// The type of the elements.
    pub dtype: D,
}

/// A tensor of indices, of codes, or of any other type.
pub type AnyTensor<const RANK: usize> = Tensor<RANK, DType>;

impl<const RANK: usize, D: Copy + Default> Tensor<RANK, D> {
    /// An optional tensor that was left out.
    pub fn absent() -> Self {
        Self { address: 0, strides: [0; RANK], dtype: D::default() }
    }

    /// Whether it is not [`absent`](Self::absent).
    pub fn is_given(&self) -> bool {
        self.address != 0
    }

    /// The address of an element. For one that is not wanted, the index may be anything.
    pub(crate) fn at(&self, index: [u32; RANK]) -> u64 {
        let offset = |axis: usize| u64::from(index[axis]).wrapping_mul(self.strides[axis]);
        (0..RANK).fold(self.address, |address, axis| address.wrapping_add(offset(axis)))
    }

    /// The same tensor behind an optimization barrier, so that its addresses are computed here and no earlier.
    pub(crate) fn pinned(&self) -> Self {
        let pinned = |value: u64| u64::from_words(pin(value.to_words(), 2));
        Self { address: pinned(self.address), strides: self.strides.map(pinned), dtype: self.dtype }
    }

    /// The tensor's first line along `axis`.
    pub(crate) fn along(&self, axis: usize) -> Tensor<1, D> {
        Tensor { address: self.address, strides: [self.strides[axis]], dtype: self.dtype }
    }
}

impl<const RANK: usize> Tensor<RANK> {
    /// Starts reading `N` floats. `place` gives each one's address, and whether it is wanted: the others are 0.
    pub(crate) fn fetch<const N: usize>(&self, place: impl Fn(usize) -> (u64, bool)) -> Fetched<N> {
        let places: [_; N] = from_fn(place);
        self.fetch_in_rows(|index| (places[index].0, 0, places[index].1))
    }

    /// As [`fetch`](Self::fetch), where `place` gives an address and how many elements further the float is. Constant
    /// distances cost no arithmetic.
    pub(crate) fn fetch_in_rows<const N: usize>(&self, place: impl Fn(usize) -> (u64, u32, bool)) -> Fetched<N> {
        let places: [_; N] = from_fn(place);
        // One branch around all the loads, so that they overlap.
        let bits = match self.dtype {
            FloatType::F32 => places.map(|(row, index, wanted)| load_global(row + 4 * u64::from(index), wanted)),
            FloatType::BF16 | FloatType::F16 => {
                places.map(|(row, index, wanted)| load_global_registers::<u16>(row + 2 * u64::from(index), wanted)[0])
            }
        };
        Fetched { bits, dtype: self.dtype }
    }

    /// Reads one float if `wanted`, and gives 0 otherwise.
    pub(crate) fn float(&self, index: [u32; RANK], wanted: bool) -> f32 {
        self.fetch::<1>(|_| (self.at(index), wanted)).get(0)
    }

    /// Writes `N` floats. `entry` gives each one's address, its value, and whether it is wanted.
    pub(crate) fn store<const N: usize>(&self, entry: impl Fn(usize) -> (u64, f32, bool)) {
        let entries: [_; N] = from_fn(entry);
        match self.dtype {
            FloatType::F32 => entries.map(|(address, value, wanted)| store_global(address, value, wanted)),
            FloatType::BF16 | FloatType::F16 => {
                entries.map(|(address, value, wanted)| store_global(address, self.bits_of(value) as u16, wanted))
            }
        };
    }

    /// Writes `count` aligned runs of four floats. `run` gives each one's distance from `start` in elements, its values,
    /// and whether it is wanted.
    pub(crate) fn store_fours(&self, start: u64, count: usize, run: impl Fn(usize) -> (u32, [f32; 4], bool)) {
        let narrow = |pack: fn([f32; 2]) -> u32| {
            (0..count).map(&run).for_each(|(at, [a, b, c, d], wanted)| {
                store_global(start + 2 * u64::from(at), [pack([a, b]), pack([c, d])], wanted);
            });
        };
        match self.dtype {
            FloatType::BF16 => narrow(Bf16::pack),
            FloatType::F16 => narrow(F16::pack),
            FloatType::F32 => (0..count)
                .map(&run)
                .for_each(|(at, four, wanted)| store_global(start + 4 * u64::from(at), four, wanted)),
        }
    }

    /// Starts reading `N` runs of four floats. `run` gives each one's address, and how many of them exist: the others are
    /// 0. If the runs `are_aligned` to their size, each must exist whole or not at all.
    pub(crate) fn fetch_fours<const N: usize>(&self, are_aligned: bool, run: impl Fn(usize) -> (u64, i32)) -> Fours<N> {
        let runs: [_; N] = from_fn(run);
        let bits = match (self.dtype, are_aligned) {
            (FloatType::F32, true) => runs.map(|(address, count)| load_global(address, count > 0)),
            (FloatType::F32, false) => {
                runs.map(|(address, count)| from_fn(|i| load_global(address + 4 * i as u64, count > i as i32)))
            }
            (FloatType::BF16 | FloatType::F16, true) => runs.map(|(address, count)| {
                let [low, high] = load_global(address, count > 0);
                [low, high, 0, 0]
            }),
            (FloatType::BF16 | FloatType::F16, false) => runs.map(|(address, count)| {
                let half = |i: u32| u32::from(load_global::<u16>(address + 2 * u64::from(i), count > i as i32));
                [half(0) | half(1) << 16, half(2) | half(3) << 16, 0, 0]
            }),
        };
        Fours { bits, dtype: self.dtype }
    }

    /// Widens two neighbours of a tensor of 16-bit floats.
    pub(crate) fn widen_pair(&self, bits: u32) -> [f32; 2] {
        if self.dtype == FloatType::F16 { F16::unpack(bits) } else { Bf16::unpack(bits) }
    }

    /// Rounds two neighbours for a tensor of 16-bit floats.
    pub(crate) fn narrow_pair(&self, pair: [f32; 2]) -> u32 {
        if self.dtype == FloatType::F16 { F16::pack(pair) } else { Bf16::pack(pair) }
    }

    /// What `value` becomes once it is stored in this tensor.
    pub(crate) fn rounded(&self, value: f32) -> f32 {
        Fetched { bits: [self.bits_of(value)], dtype: self.dtype }.get(0)
    }

    fn bits_of(&self, value: f32) -> u32 {
        match self.dtype {
            FloatType::F32 => value.to_bits(),
            FloatType::BF16 => Bf16::pack([value, 0.0]),
            FloatType::F16 => F16::pack([value, 0.0]),
        }
    }
}

impl<const RANK: usize> AnyTensor<RANK> {
    /// The same tensor, if it holds floats.
    pub(crate) fn as_floats(&self) -> Option<Tensor<RANK>> {
        Some(Tensor { address: self.address, strides: self.strides, dtype: self.dtype.try_into().ok()? })
    }

    /// Reads an element of an index tensor. A u32 from 2³¹ up is negative, and an i64 saturates.
    pub(crate) fn index(&self, index: [u32; RANK]) -> i32 {
        let address = self.at(index);
        let low: i32 = load_global(address, true);
        let high: i32 = load_global(address + 4, self.dtype == DType::I64);
        if self.dtype != DType::I64 || high == low >> 31 { low } else { i32::MAX ^ high >> 31 }
    }

    /// Starts reading `N` elements. `place` gives each one's address, and whether it is wanted.
    pub(crate) fn fetch_numbers<const N: usize>(&self, place: impl Fn(usize) -> (u64, bool)) -> [Number; N] {
        // A branch on the size would end in moves between registers, and those wait for the loads.
        from_fn(|index| {
            let (address, wanted) = place(index);
            let size = self.dtype.size();
            let low = [
                load_global_registers::<u8>(address, wanted && size == 1)[0],
                load_global_registers::<u16>(address, wanted && size == 2)[0],
                load_global(address, wanted && size >= 4),
            ];
            Number { low, high: load_global(address + 4, wanted && size == 8), dtype: self.dtype }
        })
    }
}

/// An element of any type on its way from memory.
#[derive(Clone, Copy)]
pub(crate) struct Number {
    /// The results of a load of 1, 2 and 4 bytes, of which one has run.
    low: [u32; 3],
    high: u32,
    dtype: DType,
}

impl Number {
    pub fn get(self) -> f32 {
        let low = self.low[0] | self.low[1] | self.low[2];
        match self.dtype {
            DType::F32 => f32::from_bits(low),
            DType::BF16 => Bf16::unpack(low)[0],
            DType::F16 => F16::unpack(low)[0],
            DType::I8 => (low as i8).into(),
            DType::I16 => (low as i16).into(),
            DType::I32 => low.cast_signed() as f32,
            // The host refuses fp8 here. Only `convert` reads it.
            DType::U8 | DType::Bool | DType::U32 | DType::F8E4M3 | DType::F8E8M0 => low as f32,
            DType::I64 => (u64::from(self.high) << 32 | u64::from(low)).cast_signed() as f32,
        }
    }
}

/// Runs of four floats on their way from memory.
#[derive(Clone, Copy)]
pub(crate) struct Fours<const N: usize> {
    bits: [[u32; 4]; N],
    dtype: FloatType,
}

impl<const N: usize> Fours<N> {
    pub fn zeros() -> Self {
        Self { bits: [[0; 4]; N], dtype: FloatType::F32 }
    }

    /// The runs as they lie in memory, if they are in bf16.
    pub fn in_bf16(&self) -> Option<[[u32; 2]; N]> {
        (self.dtype == FloatType::BF16).then(|| self.bits.map(|bits| [bits[0], bits[1]]))
    }

    pub fn all(&self) -> [[f32; 4]; N] {
        match self.dtype {
            FloatType::F32 => self.bits.map(|bits| bits.map(f32::from_bits)),
            FloatType::BF16 => self.bits.map(|bits| from_fn(|i| Bf16::unpack(bits[i / 2])[i % 2])),
            FloatType::F16 => self.bits.map(|bits| from_fn(|i| F16::unpack(bits[i / 2])[i % 2])),
        }
    }
}

/// Floats on their way from memory. Nothing waits for one until [`Fetched::get`] widens it.
#[derive(Clone, Copy)]
pub(crate) struct Fetched<const N: usize> {
    bits: [u32; N],
    dtype: FloatType,
}

impl<const N: usize> Fetched<N> {
    /// Widens one float, with selects and no branch.
    pub fn get(&self, index: usize) -> f32 {
        let bits = self.bits[index];
        let shifted = f32::from_bits(bits << if self.dtype == FloatType::BF16 { 16 } else { 0 });
        if self.dtype == FloatType::F16 { F16::unpack(bits)[0] } else { shifted }
    }

    pub fn all(&self) -> [f32; N] {
        match self.dtype {
            FloatType::F32 => self.bits.map(f32::from_bits),
            FloatType::BF16 => self.bits.map(|bits| Bf16::unpack(bits)[0]),
            FloatType::F16 => self.bits.map(|bits| F16::unpack(bits)[0]),
        }
    }
}
