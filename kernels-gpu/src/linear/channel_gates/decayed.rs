//! One step's q and k under their gates, and the products A and P, for gates of any steepness.
//!
//! Nothing divides by a gate. The 16 tokens join in blocks of 1, 2, 4 and 8. At each level, the tokens of a later block
//! have decayed since that block's start, and those of the earlier block beside it up to its end. So the products between
//! the two are one `mma` on operands that have only shrunk, and every pair of tokens meets at exactly one level.
//!
//! Each of those decays sums the logarithms of a run of tokens. The tensor cores do that too, with matrices of ones.

use core::array::from_fn;

use super::Square;
use crate::arch::{Bf16, Half, exp2, fma, mma, mul_bf16x2};
use crate::tile::{Acc, Place, lanes_sum};

/// A thread's four channels of each of its two tokens.
pub type Values = [[f32; 4]; 2];

const LEVELS: usize = 4;

/// Matrices with a row for each token, and a 1 at the tokens whose gates it takes. In registers, they would be pieced
/// together again at every use.
#[repr(C)]
pub struct Runs {
    levels: [Square; LEVELS],
    since_start: Square,
    until_end: Square,
}

impl Runs {
    /// One warp calls this.
    pub fn init(&self) {
        let set = |square: &Square, takes: &dyn Fn(u32, u32) -> bool| {
            square.set(&Acc::from_fn(|at| takes(at.row(), at.column()).into()));
        };
        for level in 0..LEVELS {
            let size = 1 << level;
            set(&self.levels[level], &|own, other| own ^ other < size && (other <= own) == (own & size != 0));
        }
        set(&self.since_start, &|own, other| other <= own);
        set(&self.until_end, &|own, other| other > own);
    }
}

/// 16 channels within the whole step.
pub struct Decayed {
    /// γ.
    pub decay: Values,
    /// γ ∘ Q.
    pub queries: [Narrowed; 2],
    /// γ ∘ K.
    pub recalling: [Narrowed; 2],
    /// γ_last / γ ∘ K.
    pub writing: [Narrowed; 2],
}

/// Four channels of one token in bf16.
type Narrowed = [u32; 2];

/// Those channels of q or of k.
#[derive(Clone, Copy)]
pub struct Channels {
    pub values: Values,
    /// The same, where they are known to be in bf16. One instruction then multiplies two.
    pub narrowed: Option<[Narrowed; 2]>,
}

impl Channels {
    fn times(&self, factors: Values) -> [Narrowed; 2] {
        from_fn(|half| {
            from_fn(|pair| {
                let slots = [2 * pair, 2 * pair + 1];
                match self.narrowed {
                    Some(narrowed) => {
                        mul_bf16x2(narrowed[half][pair], Bf16::pack(slots.map(|slot| factors[half][slot])))
                    }
                    None => Bf16::pack(slots.map(|slot| self.values[half][slot] * factors[half][slot])),
                }
            })
        })
    }
}

fn powers_of_two(logs: Acc<16>) -> Values {
    from_fn(|half| from_fn(|slot| exp2(logs[Place::of(half, slot)])))
}

/// The products of 8 tokens with 8 earlier keys: the thread's two of A, and then its two of P.
type Eighth = [f32; 4];

/// Stacks 8 keys on their queries, so that one `mma` serves both.
fn add_eighth(sums: Eighth, keys: Narrowed, queries: Narrowed, earlier: Narrowed) -> Eighth {
    mma::<Bf16>(sums, [keys[0], queries[0], keys[1], queries[1]], earlier)
}

/// A step's sums over the channels so far.
#[derive(Default)]
pub struct Products {
    /// For each of the three lower levels, those within the first 8 tokens and within the last 8.
    within: [[Eighth; 2]; LEVELS - 1],
    /// Those of the last 8 tokens with the first 8.
    across: Eighth,
    /// For each of the thread's tokens, its share of q · q, k · k and q · k.
    dots: [[f32; 3]; 2],
}

impl Products {
    /// Takes in 16 channels, with the log2 of their gates. A summary needs no `q`.
    #[inline(always)]
    pub fn add(&mut self, runs: &Runs, q: Option<Channels>, k: Channels, logs: Values) -> Decayed {
        let levels = runs.levels.each_ref().map(Square::get);
        let [since_start, until_end] = [&runs.since_start, &runs.until_end].map(Square::get);
        for half in 0..2 {
            let add = |sum: f32, a: Channels, b: Channels| {
                (0..4).fold(sum, |sum, i| fma(a.values[half][i], b.values[half][i], sum))
            };
            let [qq, kk, qk] = self.dots[half];
            self.dots[half] = [q.map_or(qq, |q| add(qq, q, q)), add(kk, k, k), q.map_or(qk, |q| add(qk, q, k))];
        }
        let queries_times = |decay: Values| q.map_or([[0; 2]; 2], |q| q.times(decay));

        // Rounding a logarithm by a share ε moves a decay by ε / e at most, which is less than its operand's own rounding.
        let logs = Acc::<16>::from_fn(|at| logs[at.half()][at.slot()]);
        let rounded = logs.narrow::<Bf16>();
        let by_channel = rounded.transposed();
        let sums_over = |run| Acc::zero().add_product(run, &by_channel);
        for level in 0..LEVELS {
            let decay = powers_of_two(sums_over(&levels[level]));
            let [queries, keys] = [queries_times(decay), k.times(decay)];
            if level == LEVELS - 1 {
                self.across = add_eighth(self.across, keys[1], queries[1], keys[0]);
            } else {
                self.within[level] =
                    from_fn(|half| add_eighth(self.within[level][half], keys[half], queries[half], keys[half]));
            }
        }

        // A row of the state may be as large as its decay is small, so that decay needs the rest of the digits.
        let rest = rounded.widen().map(|rounded, at| logs[at] - rounded).narrow::<Bf16>().transposed();
        let decay = powers_of_two(sums_over(&since_start).add_product(&since_start, &rest));
        let writing = k.times(powers_of_two(sums_over(&until_end)));
        Decayed { decay, queries: queries_times(decay), recalling: k.times(decay), writing }
    }

    /// The squared lengths of q and of k, at each of the thread's tokens.
    pub fn squares(&self) -> [[f32; 2]; 2] {
        [0, 1].map(|which| self.dots.map(|dots| lanes_sum::<4>(dots[which])))
    }

    /// strict(A).
    pub fn of_keys(&self) -> Acc<16> {
        self.lower_triangle(0, [0.0; 2])
    }

    /// P.
    pub fn of_queries(&self) -> Acc<16> {
        self.lower_triangle(2, self.dots.map(|dots| lanes_sum::<4>(dots[2])))
    }

    /// Picks each entry from the level at which its tokens meet. `first` is where the entries start in an [`Eighth`].
    fn lower_triangle(&self, first: usize, diagonal: [f32; 2]) -> Acc<16> {
        Acc::from_fn(|at: Place| {
            let index = first + at.slot() % 2;
            let [ones, twos, fours] = self.within.map(|halves| halves[at.half()][index]);
            match (at.half(), at.slot() / 2) {
                (0, 1) => 0.0,
                (1, 0) => self.across[index],
                _ if at.column() > at.row() => 0.0,
                _ => {
                    let differing = at.row() ^ at.column();
                    let near = if differing == 0 { diagonal[at.half()] } else { ones };
                    let far = if differing < 4 { twos } else { fours };
                    if differing < 2 { near } else { far }
                }
            }
        })
    }
}
