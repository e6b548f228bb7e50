//! A warpgroup's products in either tier: by `wgmma`, or by each warp's `mma.sync`.
//!
//! In f16 an operand comes with the units that it must be multiplied by. In bf16 they are all 1, and cost nothing.

use core::marker::PhantomData;

use crate::Tier;
use crate::arch::{Half, recip, thread_idx};
use crate::linear::chunk::state::Units;
use crate::tile::{Acc, Frag, InFlight, LeftOperand, Major, Side, Tile, multiply};

/// In f16, the size to which the rows of a left operand are scaled.
const ROW_SIZE: f32 = 1024.0;

/// A left operand of 64 rows and `K` columns.
pub trait Left<T, const K: usize>: Copy {
    fn for_wgmma(self) -> impl LeftOperand<T, K>;

    /// The warp's 16 rows of the 16 columns with this number.
    fn square(&self, index: usize) -> [u32; 4];

    fn units(&self) -> Units {
        [1.0; 2]
    }
}

/// A right operand of `K` rows and `N` columns.
pub trait Right<T, const K: usize, const N: usize>: Copy {
    /// Starts adding `a` times this to any `sums`.
    fn start(self, sums: Option<InFlight<N>>, a: impl LeftOperand<T, K>) -> InFlight<N>;

    /// The square in these rows and columns of squares, as two operands of `mma.sync`.
    fn square(&self, down: usize, across: usize) -> [u32; 4];
}

/// Rows in registers, with their units.
#[derive(Clone, Copy)]
pub struct Scaled<T, const K: usize>(pub Frag<T, K>, pub Units);

impl<T: Half, const K: usize> Scaled<T, K> {
    pub fn new(values: &Acc<K>) -> Self {
        let (rows, units) = values.narrow_scaled(ROW_SIZE);
        Self(rows, units)
    }
}

impl<T: Half, const K: usize> Left<T, K> for Scaled<T, K> {
    fn for_wgmma(self) -> impl LeftOperand<T, K> {
        self.0
    }

    fn square(&self, index: usize) -> [u32; 4] {
        self.0.square(index)
    }

    fn units(&self) -> Units {
        self.1
    }
}

impl<T: Half, const K: usize> Left<T, K> for &Tile<T, 64, K> {
    fn for_wgmma(self) -> impl LeftOperand<T, K> {
        self.matrix()
    }

    fn square(&self, index: usize) -> [u32; 4] {
        self.fragments(Side::A, Major::K, thread_idx() / 32 % 4 * 16, 0).read(0, 16 * index as u32)
    }
}

impl<T: Half, const K: usize, const N: usize> Right<T, K, N> for &Tile<T, K, N> {
    fn start(self, sums: Option<InFlight<N>>, a: impl LeftOperand<T, K>) -> InFlight<N> {
        match sums {
            Some(sums) => sums.add(a, self.matrix()),
            None => multiply(a, self.matrix()),
        }
    }

    fn square(&self, down: usize, across: usize) -> [u32; 4] {
        self.fragments(Side::B, Major::Mn, 0, 0).read(16 * down as u32, 16 * across as u32)
    }
}

/// A tile's transpose.
#[derive(Clone, Copy)]
pub struct Transposed<'a, T, const ROWS: usize, const COLUMNS: usize>(pub &'a Tile<T, ROWS, COLUMNS>);

impl<T: Half, const K: usize, const N: usize> Right<T, K, N> for Transposed<'_, T, N, K> {
    fn start(self, sums: Option<InFlight<N>>, a: impl LeftOperand<T, K>) -> InFlight<N> {
        match sums {
            Some(sums) => sums.add(a, self.0.transposed()),
            None => multiply(a, self.0.transposed()),
        }
    }

    fn square(&self, down: usize, across: usize) -> [u32; 4] {
        self.0.fragments(Side::B, Major::K, 0, 0).read(16 * across as u32, 16 * down as u32)
    }
}

/// The instructions of a tier.
pub trait Cores {
    const TIER: Tier;

    /// Sums that products may still be adding to.
    type Pending<const N: usize>;

    fn resume<const N: usize>(sums: Acc<N>) -> Self::Pending<N>;

    fn add<T: Half, const K: usize, const N: usize>(
        sums: Option<Self::Pending<N>>,
        a: impl Left<T, K>,
        b: impl Right<T, K, N>,
    ) -> Self::Pending<N>;

    fn wait<const N: usize>(sums: Self::Pending<N>) -> Acc<N>;

    /// Writes the transpose of a warp's rows into the 16 columns of a tile from `column` on.
    fn write_transposed<T: Half, const N: usize>(tile: &Tile<T, 64, N>, column: u32, rows: &Frag<T, 64>);
}

pub struct Wgmma;

impl Cores for Wgmma {
    const TIER: Tier = Tier::Hopper;
    type Pending<const N: usize> = InFlight<N>;

    fn resume<const N: usize>(sums: Acc<N>) -> InFlight<N> {
        InFlight::new(sums)
    }

    fn add<T: Half, const K: usize, const N: usize>(
        sums: Option<InFlight<N>>,
        a: impl Left<T, K>,
        b: impl Right<T, K, N>,
    ) -> InFlight<N> {
        b.start(sums, a.for_wgmma())
    }

    fn wait<const N: usize>(sums: InFlight<N>) -> Acc<N> {
        sums.wait()
    }

    fn write_transposed<T: Half, const N: usize>(tile: &Tile<T, 64, N>, column: u32, rows: &Frag<T, 64>) {
        tile.write_transposed(0, column, rows);
    }
}

pub struct MmaSync;

impl Cores for MmaSync {
    const TIER: Tier = Tier::Ampere;
    type Pending<const N: usize> = Acc<N>;

    fn resume<const N: usize>(sums: Acc<N>) -> Acc<N> {
        sums
    }

    fn add<T: Half, const K: usize, const N: usize>(
        sums: Option<Acc<N>>,
        a: impl Left<T, K>,
        b: impl Right<T, K, N>,
    ) -> Acc<N> {
        let mut sums = sums.unwrap_or_else(Acc::zero);
        for step in 0..K / 16 {
            let a = a.square(step);
            for pair in 0..N / 32 {
                sums.accumulate::<T>(2 * pair, a, &[b.square(step, 2 * pair), b.square(step, 2 * pair + 1)]);
            }
        }
        sums
    }

    fn wait<const N: usize>(sums: Acc<N>) -> Acc<N> {
        sums
    }

    fn write_transposed<T: Half, const N: usize>(tile: &Tile<T, 64, N>, column: u32, rows: &Frag<T, 64>) {
        for square in 0..4 {
            tile.write_on(Tier::Ampere, 16 * square as u32, column, &rows.part::<16>(square).transposed());
        }
    }
}

/// A sum of products.
#[must_use]
pub struct Sums<C: Cores, T, const N: usize> {
    pending: C::Pending<N>,
    units: Units,
    operands: PhantomData<T>,
}

impl<C: Cores, T: Half, const N: usize> Sums<C, T, N> {
    /// Starts `a · b · unit`.
    pub fn product<const K: usize>(a: impl Left<T, K>, b: impl Right<T, K, N>, unit: f32) -> Self {
        Self { pending: C::add(None, a, b), units: a.units().map(|own| own * unit), operands: PhantomData }
    }

    pub fn from(sums: Acc<N>) -> Self {
        Self { pending: C::resume(sums), units: [1.0; 2], operands: PhantomData }
    }

    /// Starts adding `a · b · unit`. The sums move to the units of that, so only one operand may have been scaled.
    pub fn add<const K: usize>(self, a: impl Left<T, K>, b: impl Right<T, K, N>, unit: f32) -> Self {
        let units = a.units().map(|own| own * unit);
        let ratios = [0, 1].map(|half| self.units[half] * recip(units[half]));
        let sums =
            if T::IS_F16 { C::resume(C::wait(self.pending).map(|x, at| x * ratios[at.half()])) } else { self.pending };
        Self { pending: C::add(Some(sums), a, b), units, operands: self.operands }
    }

    pub fn wait(self) -> Acc<N> {
        let sums = C::wait(self.pending);
        if T::IS_F16 { sums.map(|x, at| x * self.units[at.half()]) } else { sums }
    }
}
