//! A kernel that runs every emulated instruction once, so that a test can hold the simulator against the hardware.

use crate::arch::*;
use crate::tile::{Acc, Barrier, Codes, InFlight, Major, Side, Tile, WARPGROUP, Warpgroup, init_barriers, multiply};
use crate::{Block, Maps, Tensor};

/// The side of the square inputs.
pub const SIDE: usize = 128;
/// The results, in the order in which they are written, and whether each is only approximate.
pub const RESULTS: [(&str, bool); 31] = [
    ("wgmma", false),
    ("wgmma from registers, adding", false),
    ("wgmma with both operands transposed", false),
    ("wgmma on i8", false),
    ("wgmma on i8 from registers", false),
    ("wgmma on f16, after stmatrix", false),
    ("ldmatrix", false),
    ("ldmatrix.trans", false),
    ("mma and movmatrix", false),
    ("mma on i8", false),
    ("mma on bf16, from ldmatrix in both layouts", false),
    ("cp.async of 16 bytes, or zeros", false),
    ("cp.async of 8 bytes, or zeros", false),
    ("cp.async of 4 bytes, or zeros", false),
    ("TMA, one row at a time", false),
    ("cvt.rni", false),
    ("max.NaN", false),
    ("shfl.bfly", false),
    ("shfl.idx", false),
    ("vote.all", false),
    ("dp4a", false),
    ("prmt", false),
    ("sub.f16x2", false),
    ("fma.bf16x2", false),
    ("cvt to bf16", false),
    ("cvt to f16", false),
    ("ex2", true),
    ("lg2", true),
    ("rcp", true),
    ("rsqrt", true),
    ("tanh", true),
];
/// The most floats that one thread writes for one result.
pub const SLOTS: usize = 64;

/// Tensor maps of the kernel. Each tensor may be smaller than [`SIDE`], and its panels have that many rows.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct ConformanceMaps {
    /// Small integers in bf16, so that every sum is exact.
    pub floats: TensorMap,
    /// i8.
    pub codes: TensorMap,
    /// The same, with panels of one row.
    pub code_rows: TensorMap,
    /// Gets the transpose of `floats`, through `stmatrix.trans` and a TMA store.
    pub transposed: TensorMap,
}

// SAFETY: it is `repr(C)`, and every field is a map.
unsafe impl Maps for ConformanceMaps {}

/// Parameters of the kernel.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct ConformanceParams {
    /// `[results, 128, SLOTS]` in f32.
    pub out: Tensor<3>,
    /// The address of the codes, of which there are at least 2048.
    pub codes: u64,
}

kernel! {
    /// One block.
    pub static CONFORMANCE: Hopper<ConformanceMaps, ConformanceParams> = exercise;
}

#[repr(C)]
struct Shared {
    floats: Tile<Bf16, SIDE, SIDE>,
    codes: Tile<i8, SIDE, SIDE>,
    by_rows: Tile<i8, SIDE, SIDE>,
    halves: Tile<F16, 64, 64>,
    staging: Tile<Bf16, SIDE, SIDE>,
    copied: Tile<i8, SIDE, SIDE>,
    loaded: Barrier,
}

// SAFETY: it holds only shared cells.
unsafe impl Block for Shared {
    const THREADS: u32 = WARPGROUP;
}

struct Recorder<'a> {
    out: &'a Tensor<3>,
    result: u32,
}

impl Recorder<'_> {
    fn tile<const N: usize>(&mut self, tile: Acc<N>) {
        let mut address = self.out.at([self.result, thread_idx(), 0]);
        tile.for_each(|value, _| {
            store_global(address, value, true);
            address += 4;
        });
        self.result += 1;
        scheduling_barrier();
    }

    fn value(&mut self, value: f32) {
        self.tile(Acc::<8>::from_fn(|_| value));
    }

    fn bits(&mut self, bits: u32) {
        self.tile(Acc::<8>::from_fn(|at| f32::from((bits >> (16 * at.half())) as u16)));
    }
}

fn exercise(
    maps: &ConformanceMaps,
    ConformanceParams { out, codes: global_codes }: &ConformanceParams,
    shared: &Shared,
) {
    let Shared { floats, codes, by_rows, halves, staging, copied, loaded } = shared;
    let warpgroup = Warpgroup::current();
    let mut record = Recorder { out, result: 0 };
    init_barriers(WARPGROUP, || loaded.init(1));
    if warpgroup.is_leader() {
        floats.load(&maps.floats, [0; 4], loaded.expect(size_of_val(floats) + 2 * size_of_val(codes)));
        codes.load(&maps.codes, [0; 4], loaded);
        (0..SIDE as u32).for_each(|row| by_rows.load_rows(row, &maps.code_rows, [0, row, 0, 0], loaded));
    }
    loaded.wait(0);

    let row = warpgroup.first_row();
    let product = multiply(floats.matrix().part::<64, SIDE>(64, 0), floats.transposed()).wait();
    record.tile(product);
    record.tile(InFlight::new(product).add(floats.read::<SIDE>(row, 0), floats.matrix()).wait());
    record.tile(multiply(floats.transposed().part::<64, SIDE>(64, 0), floats.matrix()).wait());
    record.tile(multiply(codes.matrix().part::<64, SIDE>(0, 0), codes.transposed()).wait().map(|sum, _| sum as f32));
    let held = Codes::<SIDE>::read(codes.fragments(Side::A, Major::K, 64 + row, 0));
    record.tile(multiply(held, codes.transposed()).wait().map(|sum, _| sum as f32));
    halves.write(row, 0, &floats.read::<64>(row, 64).widen().narrow());
    warpgroup.publish();
    record.tile(multiply(halves.matrix(), halves.transposed()).wait());
    record.tile(floats.read::<64>(row, 16).widen());
    record.tile(floats.read_transposed::<64>(16, row).widen());
    let (a, b) = (halves.read::<16>(row, 0), halves.read::<16>(row, 16));
    record.tile(a.widen().add_product(&a, &b.transposed()));

    let words = codes.chunk(warpgroup.thread, 16);
    let x = (warpgroup.thread + 1) as f32 / 37.0;
    let sums = Acc::<8, i32>::from_groups(|_| mma::<i8>([1, 2, 3, 4], words, [words[3], words[0]]));
    record.tile(sums.map(|sum, _| sum as f32));
    let mut sums = Acc::<32>::zero();
    let b = [Major::K, Major::Mn].map(|major| floats.fragments(Side::B, major, 32, 0).read(16, 80));
    _ = [Major::K, Major::Mn]
        .map(|major| sums.accumulate::<Bf16>(0, floats.fragments(Side::A, major, row, 0).read(0, 16), &b));
    record.tile(sums);

    let corner = copied.corner(warpgroup.thread, 0);
    let from = global_codes + u64::from(16 * warpgroup.thread);
    let exists = !warpgroup.thread.is_multiple_of(3);
    (0..3).for_each(|copy| corner.set(0, 16 * copy, [u32::MAX; 4]));
    prefetch_l2(from, true);
    corner.copy::<16>(0, 0, from, exists);
    corner.copy::<8>(0, 16, from + 8, exists);
    corner.copy::<4>(0, 32, from + 4, exists);
    copy_async_commit();
    copy_async_wait::<0>();
    for copy in 0..3 {
        let words = copied.chunk(warpgroup.thread, 16 * copy);
        record.tile(Acc::<16>::from_fn(|at| f32::from((words[at.slot()] >> (16 * at.half())) as u16)));
    }
    record.bits(by_rows.chunk(warpgroup.thread, 32)[1]);
    record.value(
        round_to_integer(if warpgroup.is_leader() { f32::NAN } else { warpgroup.thread as f32 / 2.0 - 9.0 }) as f32
    );
    record.value(max_or_nan(if warpgroup.is_leader() { f32::NAN } else { x }, 1.0).min(9.0));
    record.value(warp_shuffle_xor(x, 5));
    record.bits(warp_shuffle_idx(words[0], lane_id().wrapping_sub(3)));
    record.bits(warp_vote_all(warpgroup.thread != 37).into());
    record.bits(dot4(words[0], words[1], 7).cast_unsigned());
    record.bits(pick_bytes(words[0], words[1], 0x2751));
    record.bits(sub_f16x2(F16::pack([x, 1.0]), F16::pack([0.25, x])));
    record.bits(mul_bf16x2(Bf16::pack([x, -1.7]), Bf16::pack([0.3, x])));
    record.bits(Bf16::pack([x, -x * x]));
    record.bits(F16::pack([x, -x * x]));
    record.value(exp2(x));
    record.value(log2(x));
    record.value(recip(x));
    record.value(rsqrt(x));
    record.value(tanh(x));

    let transpose = |half: u32| staging.write_transposed(0, 64 * half + row, &floats.read::<SIDE>(64 * half + row, 0));
    warpgroup.store_staged(|| (0..2).for_each(transpose), || staging.store(&maps.transposed, [0; 4]));
    warpgroup.finish_stores();
}
