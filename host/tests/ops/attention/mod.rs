mod case;
mod floats;
pub mod latent;

use ferrokern::{DType, Device, Int8Attention, Tier};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use self::case::*;
use self::floats::*;
use crate::data::{Data, Random};
use crate::lab::{Claim, Setup};
use crate::placed::Placed;
use crate::strategies::*;

crate::tests![
    any_shape,
    around_the_contract_shape,
    on_ampere,
    on_hopper,
    decode,
    long_keys,
    many_sequences,
    the_same_bits,
    bad_indices,
    floats_of_any_shape,
    floats_give_the_same_bits,
    floats_with_bad_indices;
    in both tiers:
    sums_of_several_flushes,
    huge_logits_pick_one_key,
    late_keys_outweigh_the_first,
    every_variant,
    decodes_among_prefills,
    few_queries_on_many_keys,
    every_float_variant,
    floats_in_splits_and_flushes,
    keys_with_an_offset_or_outliers,
    float_values_of_any_size,
];

const FLOATS: &[DType] = &[DType::F32, DType::BF16, DType::F16];

fn holds(device: &Device, case: Case) {
    let setup = case.setup;
    let [kv_heads, group, key_dim, value_dim] = case.sizes;
    let mut random = Random::new(setup.seed);
    let ([q_rows, k_rows], indices, hidden) = arrange(&case, &mut random);
    let shapes = [(q_rows, kv_heads * group, key_dim), (k_rows, kv_heads, key_dim), (k_rows, kv_heads, value_dim)];
    let codes = shapes.map(|([outer, tokens], heads, channels)| {
        Data::from_fn(DType::I8, &[outer, tokens, heads, channels], |_| random.0.i8(..).into())
    });
    // Scales of any magnitude must work, as long as the output's type holds the result.
    let skew = random.pick(&[1.0, 1e-9]);
    let value_scale = if setup.dtype == DType::F16 { 0.01 } else { random.pick(&[0.01, 1e-20, 1e20]) };
    let sign = random.pick(&[1.0, 1.0, -1.0]);
    let all_per_head = random.0.u8(..3) == 0;
    let scales = [0, 1, 2].map(|tensor| {
        let per_token = random.0.bool() && !all_per_head;
        let dtype = random.pick(&[DType::F32, DType::BF16]);
        let shape = &codes[tensor].shape[if per_token { 0..3 } else { 2..3 }];
        let size = [0.015 * skew, 0.015 * sign / skew, value_scale][tensor];
        let is_hidden = |index: usize| per_token && tensor > 0 && hidden[index / kv_heads];
        Data::from_fn(dtype, shape, |index| if is_hidden(index) { f64::NAN } else { size * (0.5 + random.0.f64()) })
    });
    let options = Options::draw(&mut random, kv_heads * group);

    let tolerance = if setup.is_exact() {
        2e-5
    } else if setup.dtype == DType::BF16 {
        3e-3
    } else {
        1e-3
    };
    setup.compare(device, tolerance * if options.softcap.is_some() { 2.0 } else { 1.0 }, |lab| {
        let [q, k, v] = codes.each_ref().map(|x| lab.place(x));
        let [q_scale, k_scale, v_scale] = scales.each_ref().map(|x| lab.place(x));
        let indices = indices.each_ref().map(|data| data.as_ref().map(|data| lab.place(data)));
        let mut op = Int8Attention::new(q.view(), k.view(), v.view(), q_scale.view(), k_scale.view(), v_scale.view());
        [op.cu_seqlens_q, op.cu_seqlens_k, op.block_table, op.kv_lens, op.kv_starts] =
            indices.each_ref().map(|x| x.as_ref().map(Placed::view));
        let sinks = options.sinks.as_ref().map(|sinks| lab.place(sinks));
        op.sinks = sinks.as_ref().map(Placed::view);
        Options { causal: op.causal, softmax_scale: op.softmax_scale, window: op.window, .. } = options;
        Options { return_lse: op.return_lse, softcap: op.softcap, .. } = options;
        op.out_dtype = lab.dtype(setup.dtype);
        op.precision = setup.precision;
        lab.run(&op)
    });
}

fn any_shape(device: &Device) {
    let channels = prop_oneof![size(64), size(256)];
    let sizes = (size(2), size(3), channels.clone(), channels).prop_map_into();
    for_all(device, 48, (any_setup(), vec((length(40), length(150)), 1..=3), sizes, cache()).prop_map(case), holds);
}

fn around_the_contract_shape(device: &Device) {
    let case = |[batch, tokens, heads, channels]: [usize; 4]| {
        case((Setup::plain(DType::F32), vec![(tokens, tokens); batch], [heads, 1, channels, channels], Cache::Dense))
    };
    for_all(device, 8, around([2, 72, 4, 32]).prop_map(case), holds);
}

fn on_ampere(device: &Device) {
    let channels = prop_oneof![aligned_channels(), (eights(136), eights(136)), (size(256), size(256))];
    let sizes = (size(2), size(2), channels).prop_map(|(heads, group, (k, v))| [heads, group, k, v]);
    let lengths = vec((size(180).prop_map(|queries| 16 + queries), size(300)), 1..=2);
    for_all(device, 24, (ampere_setup(), lengths, sizes, cache()).prop_map(case), holds);
}

fn on_hopper(device: &Device) {
    let sizes = (size(2), size(2), aligned_channels()).prop_map(|(heads, group, (k, v))| [heads, group, k, v]);
    let lengths = vec((size(244).prop_map(|queries| 16 + queries), size(560)), 1..=2);
    let cache = cache().prop_map(|cache| match cache {
        Cache::Paged { page_size, packed_queries } => {
            Cache::Paged { page_size: page_size.next_multiple_of(4), packed_queries }
        }
        _ => cache,
    });
    for_all(device, 32, (hopper_setup(FLOATS), lengths, sizes, cache).prop_map(case), holds);
}

fn decode(device: &Device) {
    let group = select(&[1, 2, 3, 4, 8, 20][..]);
    let channels = prop_oneof![4 => aligned_channels(), 1 => (eights(128), eights(128))];
    let sizes = (size(2), group, channels).prop_map(|(heads, group, (k, v))| [heads, group, k, v]);
    let setup = hopper_setup(FLOATS).prop_map(|setup| Setup { precision: None, needs: None, ..setup });
    let lengths = vec((prop_oneof![3 => Just(1), 1 => 0..6usize], prop_oneof![length(40), size(900)]), 1..=3);
    let has_queries = |case: &Case| case.lengths[0].0 > 0;
    for_all(device, 40, (setup, lengths, sizes, cache()).prop_map(case).prop_filter("no queries", has_queries), holds);
}

/// One long sequence among short ones takes more splits than the combine kernel reads at a time. An exact prefill splits too.
fn long_keys(device: &Device) {
    let setup = Setup { needs: Some(Tier::Ampere), ..Setup::plain(DType::F32) };
    let paged = Cache::Paged { page_size: 16, packed_queries: true };
    holds(device, case((setup, vec![(1, 3), (2, 9000), (1, 0), (1, 300)], [1, 4, 32, 32], paged)));
    holds(device, case((setup, vec![(70, 600)], [2, 2, 32, 48], Cache::Dense)));
}

/// Every warp that shares out splits has some sequences, and some threads have two.
fn many_sequences(device: &Device) {
    for seed in 0..4 {
        let setup = Setup { seed, multiprocessors: 2, needs: Some(Tier::Ampere), ..Setup::plain(DType::F32) };
        let lengths = (0..300).map(|sequence| (1, if sequence % 37 == 0 { 900 } else { sequence % 40 })).collect();
        holds(device, case((setup, lengths, [1, 1, 16, 16], Cache::Packed)));
    }
}

/// Each kind of sequence goes to its own kernel, and the one with many keys is divided.
fn decodes_among_prefills(device: &Device) {
    let lengths = [(1, 200), (60, 90), (0, 5), (4, 300), (5, 1300), (1, 0), (1, 70)];
    let caches = [Cache::Paged { page_size: 16, packed_queries: true }, Cache::Packed];
    for (seed, (cache, group)) in (0..).zip(caches.into_iter().zip([4, 7])) {
        let setup = Setup { seed, multiprocessors: 16, ..Setup::fastest(DType::F16) };
        holds(device, case((setup, lengths.into(), [1, group, 64, 64], cache)));
    }
}

fn few_queries_on_many_keys(device: &Device) {
    for (seed, cache) in (0..).zip([Cache::Dense, Cache::Padded, Cache::Paged { page_size: 4, packed_queries: true }]) {
        let setup = Setup { seed, ..Setup::fastest(DType::F16) };
        holds(device, case((setup, vec![(17, 1700)], [1, 2, 32, 48], cache)));
    }
}

/// A prefill flushes its sums every 16,384 keys. Here the logits and the values' scales go on rising after that.
fn sums_of_several_flushes(device: &Device) {
    const KEYS: usize = 33_000;
    let setup = Setup { multiprocessors: 1, ..Setup::fastest(DType::F16) };
    let mut random = Random::new(0);
    let ones = Data::new(DType::F32, &[1], [1.0]);
    let q = Data::from_fn(DType::I8, &[1, 17, 1, 16], |index| (index / 16) as f64 - 4.0);
    let k = Data::from_fn(DType::I8, &[1, KEYS, 1, 16], |index| (index / 16 / 300 + random.0.usize(..8)) as f64);
    let rising = Data::from_fn(DType::F32, &[1, KEYS, 1], |key| 1.0 + key as f64 / 5000.0);
    for (value_dim, v_scale) in [(16, &ones), (80, &rising)] {
        // The Ampere tier has room for several blocks. Odd rows of out keep it from dividing the keys among them.
        let value_dim = value_dim - usize::from(device.tier() != Some(Tier::Hopper));
        let value = |index: usize| (index % value_dim / 2 + index / value_dim / 1000 + random.0.usize(..8)) as f64;
        let v = Data::from_fn(DType::I8, &[1, KEYS, 1, value_dim], value);
        setup.compare(device, 1e-3, |lab| {
            let [q, k, v, one, v_scale] = [&q, &k, &v, &ones, v_scale].map(|x| lab.place(x));
            let mut op = Int8Attention::new(q.view(), k.view(), v.view(), one.view(), one.view(), v_scale.view());
            op.out_dtype = lab.dtype(setup.dtype);
            op.softmax_scale = Some(3e-4);
            op.return_lse = true;
            lab.run(&op)
        });
    }
}

fn huge_logits_pick_one_key(device: &Device) {
    let setup = Setup::fastest(DType::F16);
    let mut random = Random::new(0);
    let codes = [(); 3].map(|()| Data::from_fn(DType::I8, &[1, 150, 1, 16], |_| random.0.i8(..).into()));
    for scale in [30.0, 150.0, 1e6] {
        setup.compare(device, 1e-3, |lab| {
            let [q, k, v] = codes.each_ref().map(|x| lab.place(x));
            let [scale, one] = [scale, 1.0].map(|x| lab.place(&Data::new(DType::F32, &[1], [x])));
            let mut op = Int8Attention::new(q.view(), k.view(), v.view(), scale.view(), scale.view(), one.view());
            op.out_dtype = lab.dtype(setup.dtype);
            lab.run(&op)
        });
    }
}

/// A prefill skips the rescale where the earlier keys allow it. These leap past f16 for some rows, and past f32 for
/// others.
fn late_keys_outweigh_the_first(device: &Device) {
    let setup = Setup::fastest(DType::F16);
    let mut random = Random::new(0);
    let q = Data::from_fn(DType::I8, &[1, 128, 1, 16], |index| (index / 16) as f64 - 8.0);
    let k = Data::from_fn(DType::I8, &[1, 400, 1, 16], |index| (index / 16 / 90 * 25 + random.0.usize(..2)) as f64);
    let v = Data::from_fn(DType::I8, &[1, 400, 1, 16], |_| random.0.i8(..).into());
    let one = Data::new(DType::F32, &[1], [1.0]);
    // So do the values' scales, where each has its own.
    for v_scale in [&one, &Data::from_fn(DType::F32, &[1, 400, 1], |key| 1e-3 * 300f64.powi(key as i32 / 200))] {
        setup.compare(device, 1e-3, |lab| {
            let [q, k, v, one, v_scale] = [&q, &k, &v, &one, v_scale].map(|x| lab.place(x));
            let mut op = Int8Attention::new(q.view(), k.view(), v.view(), one.view(), one.view(), v_scale.view());
            op.out_dtype = lab.dtype(setup.dtype);
            op.softmax_scale = Some(3e-3);
            op.causal = false;
            lab.run(&op)
        });
    }
}

/// The seeds give scales per head and scales per token.
fn every_variant(device: &Device) {
    for (key_dim, value_dim) in [(64, 64), (128, 128), (192, 128), (256, 256)] {
        for seed in 0..6 {
            let setup = Setup { seed, ..Setup::fastest(DType::F16) };
            holds(device, case((setup, vec![(20, 70)], [1, 1, key_dim, value_dim], Cache::Dense)));
        }
    }
}

/// Prefills and decodes over every kind of cache that has indices.
fn indexed_cases(claim: Claim) -> impl Strategy<Value = Case> {
    let lengths = prop_oneof![vec((length(90), length(300)), 1..=3), vec((0..3usize, length(900)), 1..=4)];
    let sizes = (size(2), size(2), prop_oneof![3 => aligned_channels(), 1 => (size(40), size(40))]);
    let sizes = sizes.prop_map(|(heads, group, (k, v))| [heads, group, k, v]);
    let cache = cache();
    (claiming(claim), lengths, sizes, cache.prop_filter("no indices", |&cache| cache != Cache::Dense)).prop_map(case)
}

fn the_same_bits(device: &Device) {
    for_all(device, 6, indexed_cases(Claim::Repeatable), holds);
}

fn bad_indices(device: &Device) {
    for_all(device, 64, indexed_cases(Claim::Contained), holds);
}
