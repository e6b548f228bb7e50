//! Attention on MLA's latent cache.

use ferrokern::{DType, Device, MlaAttention, Tier};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use super::case::*;
use crate::data::{Data, Random};
use crate::lab::{Claim, Setup};
use crate::placed::Placed;
use crate::strategies::*;

crate::tests!(
    any_shape,
    on_hopper,
    on_ampere,
    same_bits,
    bad_indices,
    no_keys_or_no_queries,
    many_ragged_sequences,
    one_sequences_nan_stays_in_it;
    in both tiers: every_variant,
    drifting_keys_in_splits
);

struct Inputs {
    q: Data,
    /// The cache, whole or in its two parts.
    cache: Vec<Data>,
    indices: Indices,
    rank: usize,
    softmax_scale: f64,
    return_lse: bool,
}

impl Inputs {
    /// The sizes are 1, H, R + P and R. Whatever the indices hide is NaN. `key` changes each value, given its row.
    fn new(case: &Case, key: impl Fn(f64, usize) -> f64) -> Self {
        let [_, heads, width, rank] = case.sizes;
        let dtype = case.setup.dtype;
        let mut random = Random::new(case.setup.seed);
        let ([[batch, queries], [rows, tokens]], indices, hidden) = arrange(case, &mut random);
        let widths = if random.0.bool() { vec![width] } else { vec![rank, width - rank] };
        let cache = Vec::from_iter(widths.into_iter().map(|width| {
            let Data { shape, values, .. } = random.centred(dtype, &[rows, tokens, width], 1.0);
            Data::from_fn(dtype, &shape, |i| if hidden[i / width] { f64::NAN } else { key(values[i], i / width) })
        }));
        let q = random.centred(dtype, &[batch, queries, heads, width], 1.0);
        let softmax_scale = random.pick(&[1.0, 2.0, -1.0]) / (width as f64).sqrt();
        // A lone lse may lie near 0, where a logarithm's relative error has no bound.
        let return_lse = random.0.bool() && batch * queries * heads != 1;
        Self { q, cache, indices, rank, softmax_scale, return_lse }
    }

    fn hold(&self, device: &Device, setup: Setup) {
        setup.compare(device, setup.tolerance(), |lab| {
            let q = lab.place(&self.q);
            let cache = Vec::from_iter(self.cache.iter().map(|part| lab.place(part)));
            let indices = self.indices.each_ref().map(|data| data.as_ref().map(|data| lab.place(data)));
            let mut op = MlaAttention::new(q.view(), cache[0].view(), self.rank, self.softmax_scale);
            op.rotated = cache.get(1).map(Placed::view);
            [_, _, op.block_table, op.kv_lens, op.kv_starts] = indices.each_ref().map(|x| x.as_ref().map(Placed::view));
            op.return_lse = self.return_lse;
            op.precision = setup.precision;
            lab.run(&op)
        });
    }
}

fn holds(device: &Device, case: Case) {
    Inputs::new(&case, |key, _| key).hold(device, case.setup);
}

fn paged(page_size: usize) -> Cache {
    Cache::Paged { page_size, packed_queries: false }
}

/// `widths` are R and P.
fn cases(
    setup: impl Strategy<Value = Setup>,
    widths: impl Strategy<Value = (usize, usize)>,
    page_sizes: impl Strategy<Value = usize>,
) -> impl Strategy<Value = Case> {
    let sizes = (prop_oneof![3 => size(20), 1 => size(70)], widths).prop_map(|(heads, (r, p))| [1, heads, r + p, r]);
    let lengths = vec((prop_oneof![Just(1), size(3)], prop_oneof![3 => size(100), 1 => size(330)]), 1..=2);
    let cache = prop_oneof![select(&[Cache::Dense, Cache::Padded][..]), page_sizes.prop_map(paged)];
    (setup, lengths, sizes, cache).prop_map(case)
}

fn any_cases(setup: impl Strategy<Value = Setup>) -> impl Strategy<Value = Case> {
    let widths = prop_oneof![(size(512), length(64)), (eights(128), eights(64))];
    cases(setup, widths, prop_oneof![size(40), Just(16), Just(64)])
}

fn any_shape(device: &Device) {
    for_all(device, 24, any_cases(any_setup()), holds);
}

fn on_hopper(device: &Device) {
    let widths = (eights(512), prop_oneof![1 => Just(0), 4 => eights(64)]);
    let page_sizes = prop_oneof![fours(40), select(&[16, 64, 256][..])];
    for_all(device, 30, cases(hopper_setup(&[DType::BF16, DType::F16]), widths, page_sizes), holds);
}

fn on_ampere(device: &Device) {
    for_all(device, 20, any_cases(ampere_setup()), holds);
}

fn same_bits(device: &Device) {
    for_all(device, 2, any_cases(claiming(Claim::Repeatable)), holds);
}

fn bad_indices(device: &Device) {
    for_all(device, 12, any_cases(claiming(Claim::Contained)), holds);
}

fn no_keys_or_no_queries(device: &Device) {
    for (lengths, cache) in [((2, 0), Cache::Dense), ((2, 0), paged(16)), ((0, 5), Cache::Padded)] {
        for dtype in [DType::F32, DType::BF16] {
            holds(device, case((Setup::plain(dtype), vec![lengths], [1, 2, 16, 8], cache)));
        }
    }
}

fn every_variant(device: &Device) {
    for dtype in [DType::BF16, DType::F16] {
        for sizes in [[1, 16, 288, 256], [1, 40, 576, 512]] {
            holds(device, case((Setup::fastest(dtype), vec![(1, 130)], sizes, paged(64))));
        }
    }
}

/// Later keys outgrow the maxima so far. The tiles are fewer than the teams, as many, and more.
fn drifting_keys_in_splits(device: &Device) {
    for (multiprocessors, lengths) in [(16, vec![(2, 700)]), (2, vec![(1, 400); 2]), (2, vec![(1, 270); 5])] {
        let setup = Setup { multiprocessors, ..Setup::fastest(DType::F16) };
        let case = case((setup, lengths, [1, 3, 24, 16], Cache::Dense));
        Inputs { return_lse: true, ..Inputs::new(&case, |key, row| key * (1 + row / 100 % 4) as f64) }
            .hold(device, setup);
    }
}

/// The schedule reads the lengths 32 at a time. The general kernel shares it, and is the quickest to simulate.
fn many_ragged_sequences(device: &Device) {
    let lengths = vec((Just(1), prop_oneof![8 => length(20), 1 => size(600)]), 30..70);
    for_all(device, 3, (any::<u64>(), select(&[1, 7, 60][..]), lengths), |device, (seed, multiprocessors, lengths)| {
        let setup = Setup { seed, multiprocessors, ceiling: Tier::General, ..Setup::plain(DType::F32) };
        holds(device, case((setup, lengths, [1, 1, 5, 3], paged(16))));
    });
}

fn one_sequences_nan_stays_in_it(device: &Device) {
    for ceiling in [Tier::General, Tier::Ampere, Tier::Hopper] {
        let setup = Setup { ceiling, multiprocessors: 1, ..Setup::plain(DType::BF16) };
        let case = case((setup, vec![(1, 20); 3], [1, 2, 16, 8], Cache::Dense));
        Inputs::new(&case, |key, row| if row == 5 { f64::NAN } else { key }).hold(device, setup);
    }
}
