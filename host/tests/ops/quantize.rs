use ferrokern::{AppendKvInt8, DType, Device, Int8Attention, Op, Per, QuantizeInt8, Tensor, ViewMut};
use proptest::prelude::*;

use crate::data::{Data, Random};
use crate::lab::{Claim, Lab, Setup, assert_close};
use crate::placed::Placed;
use crate::strategies::*;

crate::tests![any_shape, appending, appending_and_decoding_equals_one_prefill, interleaved_caches];

fn channels() -> impl Strategy<Value = usize> + Clone {
    prop_oneof![size(40), size(16).prop_map(|chunks| 16 * chunks), size(1100)]
}

/// Values of many sizes, with ties for a scale of 1, and now and then a NaN or an infinity.
fn values(random: &mut Random, dtype: DType, shape: &[usize]) -> Data {
    let size = random.pick(&[1e-6, 0.5, 3.0]);
    let odd_one = random.pick(&[0.0, 0.0, f64::NAN, f64::INFINITY]);
    let place = random.0.usize(..=shape.iter().product::<usize>());
    Data::from_fn(
        dtype,
        shape,
        |index| if index == place { odd_one } else { size * f64::from(random.0.i16(-300..300)) },
    )
}

fn any_shape(device: &Device) {
    let cases = (any_setup(), (length(3), length(30), size(5), channels()).prop_map_into(), 0..4);
    for_all(device, 48, cases, |device, (setup, shape, form): (Setup, [usize; 4], _)| {
        let mut random = Random::new(setup.seed);
        let x = values(&mut random, setup.dtype, &shape);
        let dtype = random.float_type();
        let scale =
            Data::from_fn(dtype, &shape[if form == 2 { 2..3 } else { 0..3 }], |_| random.pick(&[1.0, -0.3, 0.0]));
        setup.compare(device, 0.0, |lab| {
            let x = lab.place(&x);
            let scale = lab.place(&scale);
            let mut op = QuantizeInt8::new(x.view());
            op.per = if form == 0 { Per::Head } else { Per::Token };
            op.scale = (form >= 2).then(|| scale.view());
            lab.run(&op)
        });
    });
}

/// `cache` is both caches, then both scales.
fn append(lab: &Lab, [k, v, slots]: [&Data; 3], cache: &mut [Placed; 4]) {
    let [k, v, slots] = [k, v, slots].map(|data| lab.place(data));
    let [k_cache, v_cache, k_scale, v_scale] = cache.each_mut().map(Placed::view_mut);
    lab.run(&AppendKvInt8::new(k.view(), v.view(), k_cache, v_cache, k_scale, v_scale, slots.view()));
}

/// Half of the cases have bad slots.
fn appending(device: &Device) {
    let sizes = (size(3), length(5), size(3), size(6), channels(), channels()).prop_map_into();
    let setup = prop_oneof![any_setup(), claiming(Claim::Contained)];
    for_all(device, 48, (setup, sizes), |device, (setup, sizes): (Setup, [usize; 6])| {
        let [batch, tokens, heads, page_size, key_dim, value_dim] = sizes;
        let mut random = Random::new(setup.seed);
        let pages = (batch * tokens).div_ceil(page_size) + 1;
        let dtype = random.index_type();
        let [k, v] = [key_dim, value_dim].map(|last| values(&mut random, setup.dtype, &[batch, tokens, heads, last]));
        let slots = random.shuffled(pages * page_size).into_iter().take(batch * tokens);
        let slots = Data::indices(dtype, slots.map(|slot| if slot % 4 == 3 { -1 } else { slot as i64 }));
        let slots = Data { shape: vec![batch, tokens], ..slots };
        let shape = |last| [pages, page_size, heads, last];
        let [k_cache, v_cache] = [key_dim, value_dim].map(|last| random.uniform(DType::I8, &shape(last), -9.0, 9.0));
        let [k_scale, v_scale] = [(); 2].map(|()| {
            let axes = if random.0.bool() { 2..3 } else { 0..3 };
            random.uniform(DType::F32, &shape(0)[axes], 1.0, 2.0)
        });
        setup.compare(device, 0.0, |lab| {
            let mut cache = [&k_cache, &v_cache, &k_scale, &v_scale].map(|data| lab.place(data));
            append(lab, [&k, &v, &slots], &mut cache);
            cache.iter().map(Placed::read).collect()
        });
    });
}

fn appending_and_decoding_equals_one_prefill(device: &Device) {
    const TOKENS: usize = 40;
    let lab = Lab::new(device, &Setup::plain(DType::F32));
    let mut random = Random::new(0);
    let [q, k, v] = [4, 2, 2].map(|heads| random.centred(DType::BF16, &[1, TOKENS, heads, 32], 1.0));
    let quantize = |x: &Data| {
        let x = lab.place(x);
        let mut op = QuantizeInt8::new(x.view());
        op.per = Per::Token;
        <[Data; 2]>::try_from(lab.run(&op)).ok().unwrap().map(|data| lab.place(&data))
    };
    let [[q_codes, q_scale], [k_codes, k_scale], [v_codes, v_scale]] = [&q, &k, &v].map(quantize);
    let op = Int8Attention::new(
        q_codes.view(),
        k_codes.view(),
        v_codes.view(),
        q_scale.view(),
        k_scale.view(),
        v_scale.view(),
    );
    let prefill = lab.run(&op).remove(0);

    let pages = [2, 0, 1];
    let table = lab.place(&Data::new(DType::I32, &[1, 3], pages.map(|page| page as f64)));
    let codes = Data::from_fn(DType::I8, &[3, 16, 2, 32], |_| 99.0);
    let scales = Data::from_fn(DType::F32, &[3, 16, 2], |_| f64::NAN);
    let mut cache = [&codes, &codes, &scales, &scales].map(|data| lab.place(data));
    for token in 0..TOKENS {
        let [q, k, v] = [&q, &k, &v].map(|x| x.tokens(token..token + 1));
        let slot = Data::new(DType::I64, &[1, 1], [(pages[token / 16] * 16 + token % 16) as f64]);
        append(&lab, [&k, &v, &slot], &mut cache);
        let [q, q_scale] = quantize(&q);
        let length = lab.place(&Data::indices(DType::I32, [token as i64 + 1]));
        let [k, v, k_scale, v_scale] = cache.each_ref().map(Placed::view);
        let mut op = Int8Attention::new(q.view(), k, v, q_scale.view(), k_scale, v_scale);
        op.block_table = Some(table.view());
        op.kv_lens = Some(length.view());
        assert_close(&lab.run(&op)[0], &prefill.tokens(token..token + 1), 2e-5);
    }
}

/// Servers keep each page's keys and values side by side in one tensor.
fn interleaved_caches(device: &Device) {
    let new = Tensor::from_slice(device, &[1, 1, 1, 2], &[1f32, 2.0]).unwrap();
    let slots = Tensor::from_slice(device, &[1, 1], &[1i32]).unwrap();
    let [mut k_scale, mut v_scale] = [1f32, 0.5].map(|scale| Tensor::from_slice(device, &[1], &[scale]).unwrap());
    let cache = Tensor::from_slice(device, &[2, 2, 2], &[0i8; 8]).unwrap();
    let mut append = |v_offset: u64| {
        // SAFETY: both lie in `cache`, which nothing else uses meanwhile.
        let [k_cache, v_cache] = [0, v_offset].map(|offset| unsafe {
            ViewMut::from_raw(device, cache.view().address() + offset, DType::I8, &[2, 1, 1, 2], &[4, 2, 2, 1]).unwrap()
        });
        AppendKvInt8::new(&new, &new, k_cache, v_cache, &mut k_scale, &mut v_scale, &slots).run(device)
    };
    assert_eq!(append(1).unwrap_err().to_string(), "v_cache is written, but overlaps k_cache");
    append(2).unwrap();
    assert_eq!(cache.to_vec::<i8>().unwrap(), [0, 0, 0, 0, 1, 2, 2, 4]);
}
