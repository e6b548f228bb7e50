use ferrokern::{CacheStep, DType, Device, Tier};
use proptest::prelude::*;

use crate::data::{Data, Random};
use crate::lab::{Claim, Lab, Setup, assert_close};
use crate::placed::Placed;
use crate::strategies::*;

crate::tests![any_later_step, no_tokens_change_nothing, one_token, one_token_with_bad_indices, a_first_step];

/// B, S, the cache's rows, Hk, the group, D and Dv.
type Sizes = [usize; 7];

struct Case {
    /// q, k and v.
    new: [Data; 3],
    /// Both caches, then both scales.
    cache: [Data; 4],
    k_offset: Option<Data>,
    slots: Option<Data>,
    kv_lens: Option<Data>,
    kv_starts: Option<Data>,
    sinks: Option<Data>,
    window: Option<usize>,
    softcap: Option<f64>,
    is_first: bool,
}

impl Case {
    fn new(setup: &Setup, [batch, tokens, rows, heads, group, key_dim, value_dim]: Sizes, is_first: bool) -> Self {
        let mut random = Random::new(setup.seed);
        let new = [(group * heads, key_dim), (heads, key_dim), (heads, value_dim)]
            .map(|(heads, last)| random.centred(setup.dtype, &[batch, tokens, heads, last], 1.0));
        let shape = |last| [batch, rows, heads, last];
        let [k_cache, v_cache] =
            [key_dim, value_dim].map(|last| random.uniform(DType::I8, &shape(last), -127.0, 127.0));
        let [k_scale, v_scale] = [(); 2].map(|()| random.uniform(DType::F32, &shape(0)[..3], 0.01, 0.02));
        let index_type = random.index_type();
        let is_indexed = !is_first && tokens <= rows && random.0.bool();
        let lens = is_indexed.then(|| Vec::from_iter((0..batch).map(|_| random.0.usize(tokens..=rows))));
        let slot = |lens: &[usize], i: usize| (i / tokens * rows + lens[i / tokens] - tokens + i % tokens) as f64;
        Self {
            new,
            cache: [k_cache, v_cache, k_scale, v_scale],
            k_offset: random.0.bool().then(|| random.centred(DType::F32, &[batch, heads, key_dim], 1.0)),
            slots: lens.as_ref().map(|lens| Data::from_fn(index_type, &[batch, tokens], |i| slot(lens, i))),
            kv_lens: lens.map(|lens| Data::indices(index_type, lens.into_iter().map(|len| len as i64))),
            kv_starts: (!is_first && random.0.bool())
                .then(|| Data::indices(index_type, (0..batch).map(|_| random.0.i64(0..=rows as i64 / 2)))),
            sinks: random.0.bool().then(|| random.centred(DType::F32, &[group * heads], 1.0)),
            window: random.pick(&[None, None, Some(rows / 2 + 1)]),
            softcap: random.pick(&[None, Some(3.0)]),
            is_first,
        }
    }

    /// Gives out, the cache, and the offset if there is one.
    fn run(&self, lab: &Lab) -> Vec<Data> {
        let [q, k, v] = self.new.each_ref().map(|data| lab.place(data));
        let mut cache = self.cache.each_ref().map(|data| lab.place(data));
        let [mut k_offset, slots, kv_lens, kv_starts, sinks] =
            [&self.k_offset, &self.slots, &self.kv_lens, &self.kv_starts, &self.sinks]
                .map(|data| data.as_ref().map(|data| lab.place(data)));
        let [k_cache, v_cache, k_scale, v_scale] = cache.each_mut().map(Placed::view_mut);
        let mut results = lab.run(&CacheStep {
            q: q.view(),
            k: k.view(),
            v: v.view(),
            k_cache,
            v_cache,
            k_scale,
            v_scale,
            k_offset: k_offset.as_mut().map(Placed::view_mut),
            slots: slots.as_ref().map(Placed::view),
            kv_lens: kv_lens.as_ref().map(Placed::view),
            kv_starts: kv_starts.as_ref().map(Placed::view),
            block_table: None,
            sinks: sinks.as_ref().map(Placed::view),
            window: self.window,
            softmax_scale: None,
            softcap: self.softcap,
            precision: None,
            is_first: self.is_first,
        });
        results.extend(cache.iter().chain(&k_offset).map(Placed::read));
        results
    }
}

/// The output is within attention's tolerance, and the cache has the reference's very bits.
fn check_later_step(device: &Device, (setup, sizes): (Setup, Sizes)) {
    let setup = Setup { needs: None, ..setup.for_several_calls() };
    let case = Case::new(&setup, sizes, false);
    let got = case.run(&Lab::new(device, &setup));
    if setup.claim == Claim::Contained {
        return;
    }
    let wanted = case.run(&Lab::reference(&setup));
    let tolerance = match setup.dtype {
        DType::F32 => 2e-5,
        DType::F16 => 1e-3,
        _ => 3e-3,
    };
    assert_close(&got[0], &wanted[0], if case.softcap.is_some() { 2.0 * tolerance } else { tolerance });
    got.iter().zip(&wanted).skip(1).for_each(|(got, wanted)| assert_close(got, wanted, 0.0));
}

fn any_later_step(device: &Device) {
    let sizes = (size(3), size(9), size(40), size(2), size(3), size(256), size(256)).prop_map_into();
    for_all(device, 16, (any_setup(), sizes), check_later_step);
}

fn no_tokens_change_nothing(device: &Device) {
    check_later_step(device, (Setup::plain(DType::BF16), [2, 0, 5, 1, 2, 16, 16]));
}

/// Sizes that suit the kernel for short caches, with rows enough for splits.
fn one_token_sizes() -> impl Strategy<Value = Sizes> {
    let channels = || size(16).prop_map(|chunks| 16 * chunks);
    let rows = prop_oneof![3 => size(300), 1 => 800..1100usize];
    (size(2), Just(1), rows, size(2), size(2), channels(), channels()).prop_map_into()
}

fn one_token_setup() -> impl Strategy<Value = Setup> {
    let setups = hopper_setup(&[DType::F32, DType::BF16, DType::F16]);
    setups.prop_map(|setup| Setup { ceiling: Tier::Ampere, multiprocessors: 16, ..setup })
}

fn one_token(device: &Device) {
    for_all(device, 16, (one_token_setup(), one_token_sizes()), check_later_step);
}

fn one_token_with_bad_indices(device: &Device) {
    let setup = one_token_setup().prop_map(|setup| Setup { claim: Claim::Contained, ..setup });
    for_all(device, 8, (setup, one_token_sizes()), check_later_step);
}

/// Up to 64 tokens, the offset is the mean of all keys that nothing hides. Its rounding may move a code by one.
fn a_first_step(device: &Device) {
    let channels = prop_oneof![Just(64), 16..100usize];
    let sizes = (size(2), 8..=64usize, size(70), size(2), size(2), channels, size(70)).prop_map_into();
    for_all(device, 12, (any_setup(), sizes), |device, (setup, sizes): (Setup, Sizes)| {
        let setup = setup.for_several_calls();
        let mut case = Case::new(&setup, sizes, true);
        case.kv_starts =
            setup.seed.is_multiple_of(2).then(|| Data::from_fn(DType::I32, &sizes[..1], |row| 3.0 * row as f64 + 1.0));
        let (got, wanted) = (case.run(&Lab::new(device, &setup)), case.run(&Lab::reference(&setup)));
        let tolerances = [3e-2, 5e-3, 0.0, 1e-5, 0.0, 1e-5];
        (0..got.len()).for_each(|i| assert_close(&got[i], &wanted[i], tolerances[i]));
    });
}
