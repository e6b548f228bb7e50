use ferrokern::{DType, Device, MlaExpand};
use proptest::prelude::*;

use crate::data::Random;
use crate::lab::Setup;
use crate::strategies::*;

crate::tests![
    any_shape,
    around_the_contract_shape,
    on_ampere,
    on_hopper,
    several_chunks_in_one_launch,
    large_tiles;
    in both tiers:
    few_tokens_of_a_deep_model,
    the_latent_may_leave_f16,
    every_variant,
];

const SMALL_RANK: usize = 64;

fn holds(device: &Device, (setup, shape): (Setup, [usize; 6])) {
    holds_with_latent_of(1.0, device, setup, shape);
}

fn holds_with_latent_of(size: f64, device: &Device, setup: Setup, shape: [usize; 6]) {
    let [batch, tokens, model_dim, rank, heads, head_dim] = shape;
    let mut random = Random::new(setup.seed);
    let factor = size.sqrt();
    let hidden = random.centred(setup.dtype, &[batch, tokens, model_dim], factor);
    let up = ([rank, heads * head_dim], factor.recip());
    let weights = [([model_dim, rank], factor), up, up].map(|(shape, factor)| {
        // Other types of weights cost f16 its tensor cores, and leave a small call to its one general kernel.
        let is_same = setup.needs.is_some() && (setup.dtype == DType::F16 || rank <= SMALL_RANK);
        let dtype = if is_same { setup.dtype } else { random.float_type() };
        random.centred(dtype, &shape, factor / (shape[0] as f64).sqrt())
    });
    setup.compare(device, setup.tolerance(), |lab| {
        let hidden = lab.place(&hidden);
        let [w_down, w_up_k, w_up_v] = weights.each_ref().map(|weight| lab.place(weight));
        let mut op = MlaExpand::new(hidden.view(), w_down.view(), w_up_k.view(), w_up_v.view());
        op.kv_heads = heads;
        op.precision = setup.precision;
        lab.run(&op)
    });
}

fn any_shape(device: &Device) {
    let shape = (length(3), length(70), size(130), size(70), size(3), size(40));
    for_all(device, 32, (any_setup(), shape.prop_map_into()), holds);
}

fn around_the_contract_shape(device: &Device) {
    for_all(device, 8, (Just(Setup::plain(DType::F32)), around([4, 96, 256, 48, 4, 32])), holds);
}

fn on_ampere(device: &Device) {
    let shape = (size(2), size(150), size(200), size(100).prop_map(|more| SMALL_RANK + more), size(3), size(70));
    for_all(device, 16, (ampere_setup(), shape.prop_map_into()), holds);
}

fn on_hopper(device: &Device) {
    let shape = (size(2), size(200), eights(320), eights(280), size(3), eights(128));
    for_all(device, 24, (hopper_setup(&[DType::BF16, DType::F16]), shape.prop_map_into()), holds);
}

/// The first product runs by split-K.
fn few_tokens_of_a_deep_model(device: &Device) {
    let shape = (size(2), size(20), eights(400).prop_map(|more| 1024 + more), eights(200), size(2), eights(32));
    let setup = prop_oneof![any_setup(), hopper_setup(&[DType::BF16, DType::F16])];
    for_all(
        device,
        10,
        (setup.prop_map(|setup| Setup { multiprocessors: 132, ..setup }), shape.prop_map_into()),
        holds,
    );
}

fn several_chunks_in_one_launch(device: &Device) {
    holds(device, (Setup::plain(DType::F32), [1, 5, 600, 20, 2, 8]));
}

fn large_tiles(device: &Device) {
    holds(device, (Setup { multiprocessors: 2, ..Setup::plain(DType::F32) }, [1, 250, 70, 120, 3, 82]));
}

fn the_latent_may_leave_f16(device: &Device) {
    let setup = Setup { multiprocessors: 2, ..Setup::fastest(DType::F16) };
    for size in [1e6, 1e-7] {
        // In one launch, and in three.
        holds_with_latent_of(size, device, setup, [1, 200, 72, 64, 2, 40]);
        holds_with_latent_of(size, device, setup, [2, 9, 72, 264, 2, 136]);
    }
}

fn every_variant(device: &Device) {
    for dtype in [DType::BF16, DType::F16] {
        for rank in [128, 256] {
            let setup = Setup { multiprocessors: 2, ..Setup::fastest(dtype) };
            holds(device, (setup, [1, 200, 72, rank, 2, 40]));
        }
        holds(device, (Setup { multiprocessors: 2, ..Setup::fastest(dtype) }, [1, 250, 40, 128, 2, 128]));
        // The second product has two tiles, and they are no wider than they must be.
        for columns in [64, 128, 192, 256] {
            holds(device, (Setup { multiprocessors: 2, ..Setup::fastest(dtype) }, [1, 9, 16, 512, 1, columns]));
        }
        // The first product by split-K, with narrow tiles and with wide ones.
        for (multiprocessors, model, rank) in [(132, 1024, 64), (4, 1024, 192), (8, 8192, 192)] {
            holds(device, (Setup { multiprocessors, ..Setup::fastest(dtype) }, [1, 9, model, rank, 1, 8]));
        }
    }
    // Tiles of 96 rows, and tiles that are long enough for clusters.
    holds(device, (Setup { multiprocessors: 10, ..Setup::fastest(DType::F16) }, [1, 180, 16, 320, 1, 8]));
    holds(device, (Setup { multiprocessors: 2, ..Setup::fastest(DType::BF16) }, [1, 250, 16, 264, 8, 128]));
    // Every tier splits so deep a product many times.
    holds(device, (Setup { multiprocessors: 132, ..Setup::fastest(DType::BF16) }, [1, 9, 4096, 72, 1, 8]));
}
