pub mod backward;
mod case;
mod channel_gates;
mod numbers;
mod serving;

use ferrokern::{DType, Device, LinearAttention, Rule, Tier};
use proptest::collection::vec;
use proptest::prelude::*;

use self::case::*;
use self::channel_gates::*;
use self::numbers::*;
use self::serving::*;
use crate::lab::Setup;
use crate::strategies::*;

crate::tests![
    any_shape,
    around_the_contract_shape,
    decode,
    speculative_decoding,
    a_prefill_among_decodes,
    channel_gates,
    channel_gates_as_kda_passes_them,
    a_channels_gate_holds_for_its_row_alone,
    on_ampere,
    on_ampere_in_segments,
    on_hopper,
    on_hopper_in_segments,
    on_hopper_with_large_keys,
    two_calls_equal_one,
    exact_takes_any_finite_gate,
    growing_gates_neither_overflow_nor_cancel,
    reflections_keep_their_length_in_f32,
    one_head_of_q_and_k_may_be_expanded,
    a_state_may_be_expanded_over_either_axis,
    no_tokens_pass_the_states_on,
    no_sequences_leave_a_pool_alone,
    the_same_bits,
    bad_indices;
    in both tiers:
    a_nan_stays_in_its_sequence,
    fast_is_never_finite_and_wrong,
    slow_decay_does_not_drift,
    repeated_keys_stay_close,
    reflections_do_not_diverge,
    a_state_may_outgrow_f16,
    f16_takes_any_size_of_state_and_values,
    f16_takes_small_betas_and_keys,
    every_variant,
];

fn any_shape(device: &Device) {
    let channels = prop_oneof![2 => size(40), 1 => size(256)];
    let sizes = (size(2), size(2), channels.clone(), channels).prop_map_into();
    for_all(device, 48, with_channel_gates(3, cases(any_setup(), vec(length(70), 1..=3), sizes)), holds);
}

fn around_the_contract_shape(device: &Device) {
    let case = |[batch, tokens, heads, key_dim, value_dim]: [usize; 5]| Case {
        lengths: vec![tokens; batch],
        sizes: [heads, 1, key_dim, value_dim],
        ..Case::single(Setup::plain(DType::F32), 0, 0, Rule::Additive)
    };
    for_all(device, 8, around([2, 128, 4, 24, 24]).prop_map(case), holds);
}

fn decode(device: &Device) {
    let sizes = (size(2), size(2), fours(256), fours(256)).prop_map_into();
    for_all(device, 32, with_channel_gates(3, cases(any_setup(), vec(0..4usize, 1..=4), sizes)), holds);
}

fn on_ampere(device: &Device) {
    for_all(device, 20, cases(ampere_setup(), prefill_lengths(13..150, 70), ampere_sizes(2)), holds);
}

fn on_ampere_in_segments(device: &Device) {
    let setup = ampere_setup().prop_map(|setup| Setup { multiprocessors: 132, ..setup });
    for_all(device, 6, cases(setup, prefill_lengths(700..1300, 300), ampere_sizes(1)), holds);
}

fn on_hopper(device: &Device) {
    for_all(device, 32, cases(hopper_setup(HALVES), prefill_lengths(13..270, 140), hopper_sizes(2)), holds);
}

fn on_hopper_in_segments(device: &Device) {
    let setup = hopper_setup(HALVES).prop_map(|setup| Setup { multiprocessors: 132, ..setup });
    for_all(device, 16, cases(setup, prefill_lengths(700..1500, 600), hopper_sizes(1)), holds);
}

fn on_hopper_with_large_keys(device: &Device) {
    let sizes = (size(1), size(2), eights(128).prop_map(|more| 128 + more), eights(80)).prop_map_into();
    for_all(device, 6, cases(hopper_setup(&[DType::BF16]), prefill_lengths(13..200, 70), sizes), holds);
}

fn one_head_of_q_and_k_may_be_expanded(device: &Device) {
    let setup = Setup::fastest(DType::BF16);
    let inputs = Case { sizes: [1, 3, 64, 64], ..Case::single(setup, 70, 0, Rule::Additive) }.inputs();
    setup.compare(device, setup.tolerance(), |lab| {
        let [q, k, v, gate] = inputs.tensors.each_ref().map(|data| lab.upload(data));
        let [q, k] = [&q, &k].map(|head| head.strided(0, &[1, 70, 3, 64], &[0, 64, 0, 1]).unwrap());
        let mut op = LinearAttention::new(q, k, &v, &gate);
        op.gate_space = inputs.gate_space;
        lab.run(&op)
    });
}

fn every_variant(device: &Device) {
    let is_ampere = device.tier() == Some(Tier::Ampere);
    for (dtype, rule) in HALVES.iter().flat_map(|&dtype| [(dtype, Rule::Additive), (dtype, Rule::Delta)]) {
        let case = |multiprocessors, tokens, [key_dim, value_dim]: [usize; 2]| {
            let setup = Setup { multiprocessors, ..Setup::fastest(dtype) };
            holds(device, Case { sizes: [1, 1, key_dim, value_dim], ..Case::single(setup, tokens, 0, rule) });
        };
        // Two multiprocessors share a head's columns, and many its segments.
        case(132, 800, [64, 64]);
        case(1, 150, [128, 128]);
        case(2, 300, [128, 128]);
        case(132, if is_ampere { 800 } else { 1800 }, [128, 72]);
        // On Hopper the largest keys take their summaries from the Ampere kernel, and f16 its outputs too.
        if dtype == DType::BF16 && rule == Rule::Delta || dtype == DType::F16 && rule == Rule::Additive && is_ampere {
            case(132, 1800, [256, 8]);
        }
    }
}
