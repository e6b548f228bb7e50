//! Register tiles, in the layout of the tensor cores: a warp holds 16 rows, and a warpgroup 64.
//!
//! A thread has two rows, 8 apart, and of every 8 columns two neighbours: `N / 2` of a tile's elements. Stable Rust
//! cannot size an array so, hence arrays of `N` whose unused part never reaches a register.

use core::array::from_fn;
use core::marker::PhantomData;

use super::{Array, lanes_max};
use crate::arch::{Element, Half, Word, inverse_power_of_two, lane_id, mma, mma_row, move_matrix, pin};

/// Rows are scaled up from no less than this, so that what is scaled along with them stays within f32.
const SMALLEST_SCALED: f32 = 1e-15;

/// Which element of a register tile a closure is looking at.
#[derive(Clone, Copy)]
pub struct Place(usize);

impl Place {
    /// The element of the thread's row `half` in the `slot`-th of its columns.
    pub fn of(half: usize, slot: usize) -> Self {
        Self(slot / 2 * 4 + half * 2 + slot % 2)
    }

    /// Which of the thread's columns this is.
    pub fn slot(self) -> usize {
        self.0 / 4 * 2 + self.0 % 2
    }

    /// Which of the thread's two rows this is. It indexes values that are kept for each row.
    pub fn half(self) -> usize {
        self.0 / 2 % 2
    }

    /// The row among the warp's 16.
    pub fn row(self) -> u32 {
        Self::rows()[self.half()]
    }

    /// The thread's two rows among the warp's 16.
    pub fn rows() -> [u32; 2] {
        [lane_id() / 4, lane_id() / 4 + 8]
    }

    pub fn column(self) -> u32 {
        lane_id() % 4 * 2 + self.column_offset()
    }

    /// The part of the column that is the same in every lane, and so a constant.
    pub fn column_offset(self) -> u32 {
        (self.0 / 4 * 8 + self.0 % 2) as u32
    }

    /// Prepares masks against `column`, which may lie outside the tile.
    pub fn limit(column: i32) -> Limit {
        Limit(column - (lane_id() % 4 * 2) as i32)
    }

    /// Whether its column is below the limit's.
    pub fn is_before(self, limit: Limit) -> bool {
        (self.column_offset() as i32) < limit.0
    }
}

/// A column, counted from this lane's first. A mask then costs one register a row, rather than one a column.
#[derive(Clone, Copy)]
pub struct Limit(i32);

impl Limit {
    /// The same column, for a tile that starts `columns` further right.
    pub fn minus(self, columns: u32) -> Self {
        Self(self.0 - columns as i32)
    }
}

/// A tile of `N` columns of 32-bit values.
#[derive(Clone, Copy)]
pub struct Acc<const N: usize, A = f32>([A; N]);

impl<const N: usize, A: Word> Acc<N, A> {
    pub fn from_fn(mut element: impl FnMut(Place) -> A) -> Self {
        let mut values = [A::from_registers([0; 4]); N];
        for index in 0..N / 2 {
            values[index] = element(Place(index));
        }
        Self(values)
    }

    /// Builds the tile from neighbouring columns. `pair` gets the place of the first.
    pub fn from_pairs(pair: impl Fn(Place) -> [A; 2]) -> Self {
        Self::from_groups(|group| {
            let pairs = [0, 2].map(|first| pair(Place(4 * group + first)));
            from_fn(|i| pairs[i / 2][i % 2])
        })
    }

    /// Builds the tile from its groups of 8 columns, each laid out as the sums of one `mma`.
    pub fn from_groups(mut group: impl FnMut(usize) -> [A; 4]) -> Self {
        let mut values = Self::zero().0;
        for index in 0..N / 8 {
            let group = group(index);
            (0..4).for_each(|i| values[4 * index + i] = group[i]);
        }
        Self(values)
    }

    /// Builds the tile 16 columns at a time.
    pub fn from_parts(mut part: impl FnMut(usize) -> Acc<16, A>) -> Self {
        let mut values = Self::zero().0;
        for index in 0..N / 16 {
            let part = part(index);
            (0..8).for_each(|i| values[8 * index + i] = part.0[i]);
        }
        Self(values)
    }

    pub fn zero() -> Self {
        Self::from_fn(|_| A::from_registers([0; 4]))
    }

    pub fn map<B: Word>(&self, mut change: impl FnMut(A, Place) -> B) -> Acc<N, B> {
        Acc::from_fn(|at| change(self[at], at))
    }

    pub fn for_each(&self, mut action: impl FnMut(A, Place)) {
        (0..N / 2).for_each(|index| action(self.0[index], Place(index)));
    }

    /// Visits neighbouring columns together, with the place of the first.
    pub fn for_each_pair(&self, mut action: impl FnMut([A; 2], Place)) {
        (0..N / 4).for_each(|pair| action([self.0[2 * pair], self.0[2 * pair + 1]], Place(2 * pair)));
    }

    /// Part number `part` of the parts of `WIDTH` columns.
    pub fn part<const WIDTH: usize>(&self, part: usize) -> Acc<WIDTH, A> {
        Acc::from_fn(|at| self.0[part * WIDTH / 2 + at.0])
    }

    /// An optimization barrier: the compiler must finish the work on the tile here, and not later or on both sides of a
    /// branch.
    pub fn settled(self) -> Self {
        Self::from_bits(pin(self.to_bits(), N / 2))
    }

    /// Adds `a · bᵀ` within one warp, for the rows of b that make the columns from `16 * part` on. Each of `b` has 16 rows.
    pub fn accumulate<T: Element<Sum = A>>(&mut self, part: usize, a: [u32; 4], b: &[[u32; 4]]) {
        mma_row::<T>(&mut self.0[8 * part..8 * (part + b.len())], a, b.as_flattened());
    }

    pub(super) fn to_bits(self) -> [u32; N] {
        self.map(|value, _| value.to_registers()[0]).0
    }

    pub(super) fn from_bits(bits: [u32; N]) -> Self {
        Acc(bits).map(|bits, _| A::from_registers([bits; 4]))
    }
}

impl<const N: usize, A> core::ops::Index<Place> for Acc<N, A> {
    type Output = A;

    fn index(&self, at: Place) -> &A {
        &self.0[at.0]
    }
}

impl<const N: usize> Acc<N> {
    /// Folds the thread's own elements of each of its rows.
    pub fn fold_rows(&self, mut folded: [f32; 2], combine: impl Fn(f32, f32) -> f32) -> [f32; 2] {
        self.for_each(|value, at| folded[at.half()] = combine(folded[at.half()], value));
        folded
    }

    /// Combines each element with its column's entry of `vector[first..]`. Unlike [`Columns`], it holds few at a time.
    pub fn map_with<const LEN: usize>(
        &self,
        vector: &Array<f32, LEN>,
        first: u32,
        change: impl Fn(f32, f32, Place) -> f32,
    ) -> Self {
        Self::from_groups(|group| {
            let entries: [f32; 2] = vector.get_many(first + Place(4 * group).column());
            from_fn(|i| change(self.0[4 * group + i], entries[i % 2], Place(4 * group + i)))
        })
    }

    /// The maxima of the thread's two rows, and of `floor`.
    pub fn row_maxima(&self, floor: [f32; 2]) -> [f32; 2] {
        // Two chains a row keep the pipeline full.
        let mut maxima = [floor; 2];
        self.for_each(|x, at| maxima[at.slot() % 2][at.half()] = maxima[at.slot() % 2][at.half()].max(x));
        [0, 1].map(|half| lanes_max::<4>(maxima[0][half].max(maxima[1][half])))
    }

    /// Rounds to 16 bits.
    pub fn narrow<T: Half>(&self) -> Frag<T, N> {
        let mut pairs = [0; N];
        self.for_each_pair(|pair, at| pairs[at.0 / 2] = T::pack(pair));
        Frag(pairs, PhantomData)
    }
}

impl<const N: usize> Acc<N> {
    /// Scales each row by the power of two that brings its largest magnitude to between `target` and twice that, and returns
    /// the units that undo it. This is how values of any size get into f16. `target` is a power of two.
    pub fn scale_rows_to(&self, target: f32) -> (Self, [f32; 2]) {
        let maxima = self.map(|x, _| x.abs()).row_maxima([SMALLEST_SCALED; 2]);
        let factors = maxima.map(|largest| target * inverse_power_of_two(largest));
        (self.map(|x, at| x * factors[at.half()]), factors.map(inverse_power_of_two))
    }

    /// Rounds to 16 bits, and returns the factor by which each row of a product with the result must be multiplied.
    /// Only f16 needs [scaling](Self::scale_rows_to).
    pub fn narrow_scaled<T: Half>(&self, target: f32) -> (Frag<T, N>, [f32; 2]) {
        let (scaled, units) = if T::IS_F16 { self.scale_rows_to(target) } else { (*self, [1.0; 2]) };
        (scaled.narrow(), units)
    }
}

impl Acc<16> {
    /// `self + a · bᵀ` within one warp.
    pub fn add_product<T: Half>(&self, a: &Frag<T, 16>, b: &Frag<T, 16>) -> Self {
        let halves: [_; 2] = from_fn(|i| mma::<T>(from_fn(|j| self.0[4 * i + j]), a.square(0), [b.0[i], b.0[i + 2]]));
        Self::from_fn(|at| halves[at.0 / 4][at.0 % 4])
    }
}

/// A tile of `N` columns of 16-bit floats: the left operand of a product, or a result on its way to shared memory.
#[derive(Clone, Copy)]
pub struct Frag<T, const N: usize>(pub(super) [u32; N], PhantomData<T>);

impl<T: Half, const N: usize> Frag<T, N> {
    pub fn zero() -> Self {
        Self::from_squares(|_| [0; 4])
    }

    /// Builds the tile from its squares of 16 × 16.
    pub fn from_squares(mut square: impl FnMut(u32) -> [u32; 4]) -> Self {
        let mut pairs = [0; N];
        for index in 0..N / 16 {
            let square = square(index as u32);
            (0..4).for_each(|i| pairs[4 * index + i] = square[i]);
        }
        Self(pairs, PhantomData)
    }

    /// Part number `part` of the parts of `WIDTH` columns.
    pub fn part<const WIDTH: usize>(&self, part: usize) -> Frag<T, WIDTH> {
        Frag::from_squares(|index| self.square(part * WIDTH / 16 + index as usize))
    }

    /// Square number `index`, as the left operand of one `mma`.
    pub fn square(&self, index: usize) -> [u32; 4] {
        from_fn(|i| self.0[4 * index + i])
    }

    /// See [`Acc::settled`].
    pub fn settled(self) -> Self {
        Self(pin(self.0, N / 4), PhantomData)
    }

    pub fn widen(&self) -> Acc<N> {
        Acc::from_fn(|at| T::unpack(self.0[at.0 / 2])[at.0 % 2])
    }
}

impl<T: Half> Frag<T, 16> {
    pub fn transposed(&self) -> Self {
        Self::from_squares(|_| [0, 2, 1, 3].map(|i| move_matrix(self.0[i])))
    }
}

/// One value for each of a register tile's `N` columns.
pub struct Columns<const N: usize>([[f32; 2]; N]);

impl<const N: usize> Columns<N> {
    /// Builds it from pairs of neighbours. `pair` gets the column of the first.
    pub(super) fn from_pairs(pair: impl Fn(u32) -> [f32; 2]) -> Self {
        let mut pairs = [[0.0; 2]; N];
        for group in 0..N / 8 {
            pairs[group] = pair(Place(4 * group).column());
        }
        Self(pairs)
    }

    /// Builds it from each column's distance from this lane's first, which is a constant.
    pub fn from_offsets(value: impl Fn(u32) -> f32) -> Self {
        let mut pairs = [[0.0; 2]; N];
        for group in 0..N / 8 {
            pairs[group] = [0, 1].map(|i| value(Place(4 * group + i).column_offset()));
        }
        Self(pairs)
    }

    pub fn map(&self, change: impl Fn(f32) -> f32) -> Self {
        Self::from_offsets(|offset| change(self.0[offset as usize / 8][offset as usize % 2]))
    }

    /// Reads `vector[first..first + N]`.
    pub fn read<const LEN: usize>(vector: &Array<f32, LEN>, first: u32) -> Self {
        Self::from_pairs(|column| vector.get_many(first + column))
    }
}

impl<const N: usize> core::ops::Index<Place> for Columns<N> {
    type Output = f32;

    fn index(&self, at: Place) -> &f32 {
        &self.0[at.0 / 4][at.0 % 2]
    }
}
