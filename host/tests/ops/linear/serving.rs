//! What a server relies on: states from call to call, packed batches, and speculative decoding.

use ferrokern::{DType, Device, GateSpace, LinearAttention, Rule, StateLayout, StatePool, Tier};
use proptest::collection::vec;
use proptest::prelude::*;

use super::case::*;
use crate::data::{Data, Random};
use crate::lab::{Claim, Lab, Setup, assert_close};
use crate::states::States;
use crate::strategies::*;

fn speculative_cases(setup: impl Strategy<Value = Setup>) -> impl Strategy<Value = Case> {
    let channels = || prop_oneof![fours(140), size(40)];
    let sizes = (size(2), size(2), channels(), channels()).prop_map_into();
    with_channel_gates(3, cases(setup, vec(0..6usize, 1..=3), sizes))
        .prop_map(|case| Case { states: States::Speculative, ..case })
}

pub fn speculative_decoding(device: &Device) {
    for_all(device, 24, speculative_cases(any_setup()), holds);
}

/// Packed batches on a GPU so small that their decodes get a launch of their own.
fn mixed_cases(setup: impl Strategy<Value = Setup>) -> impl Strategy<Value = Case> {
    let lengths =
        (vec(prop_oneof![4 => 0..3usize, 1 => 15..19usize], 7..12), 30..500usize, any::<prop::sample::Index>());
    let lengths = lengths.prop_map(|(mut lengths, prefill, place)| {
        lengths.insert(place.index(lengths.len()), prefill);
        lengths
    });
    let setup = setup.prop_map(|setup| Setup { multiprocessors: 2, ..setup });
    cases(setup, lengths, (size(1), size(1), eights(64), eights(64)).prop_map_into())
        .prop_map(|case| Case { packed: true, ..case })
}

pub fn a_prefill_among_decodes(device: &Device) {
    for_all(device, 8, with_channel_gates(3, mixed_cases(any_setup())), holds);
    for_all(device, 4, mixed_cases(hopper_setup(HALVES)), holds);
    // Here the prefills are split into segments too.
    let lengths = [vec![1; 20], vec![1300, 0, 40, 900], vec![2; 10]].concat();
    let setup = Setup { multiprocessors: 8, ..Setup::fastest(DType::BF16) };
    holds(device, Case { lengths, packed: true, states: States::Pool, ..Case::single(setup, 0, 32, Rule::Delta) });
}

pub fn two_calls_equal_one(device: &Device) {
    let cases = cases(prop_oneof![any_setup(), hopper_setup(HALVES)], vec(2..200usize, 1), hopper_sizes(2));
    for_all(device, 12, (with_channel_gates(4, cases), any::<prop::sample::Index>()), |device, (case, cut)| {
        let case = Case {
            packed: false,
            states: States::Given,
            setup: Setup { needs: None, ..case.setup.for_several_calls() },
            ..case
        };
        let lab = Lab::new(device, &case.setup);
        let inputs = Inputs { return_state: true, ..case.inputs() }.with_f32_states();
        let tokens = case.lengths[0];
        let whole = inputs.run(&lab);
        let cut = cut.index(tokens);
        let first = inputs.tokens(0..cut).run(&lab);
        let second = Inputs { states: Some(first[1].clone()), ..inputs.tokens(cut..tokens) }.run(&lab);
        let joined = Data { values: [&first[0].values[..], &second[0].values].concat(), ..whole[0].clone() };
        assert_close(&joined, &whole[0], case.setup.tolerance());
        assert_close(&second[1], &whole[1], case.setup.tolerance());
    });
}

/// One setup and sequence length for each kind of kernel: general, decode, chunked, and chunked in segments.
fn each_kernel(mut test: impl FnMut(Setup, usize, Rule)) {
    for (dtype, tokens) in [(DType::F32, 45), (DType::F32, 2), (DType::BF16, 45), (DType::F16, 900)] {
        for rule in [Rule::Additive, Rule::Delta] {
            test(Setup { needs: (dtype != DType::F32).then_some(Tier::Hopper), ..Setup::plain(dtype) }, tokens, rule);
        }
    }
}

pub fn a_nan_stays_in_its_sequence(device: &Device) {
    each_kernel(|setup, tokens, rule| {
        let case = Case {
            lengths: vec![tokens, 3, tokens],
            packed: true,
            states: States::Given,
            ..Case::single(setup, 0, 64, rule)
        };
        let mut inputs = Inputs { return_state: true, ..case.inputs() }.with_f32_states();
        // The last sequence starts with a reset, in a slot that held NaN.
        inputs.set_gates(GateSpace::Linear, |token| if token == tokens + 3 { 0.0 } else { 0.99 });
        inputs.states.as_mut().unwrap().values[2 * 64 * 64..].fill(f64::NAN);
        inputs.tensors.iter_mut().for_each(|tensor| tensor.spoil(tokens..tokens + 3));
        inputs.hold(device, &setup);
    });
}

/// The decode kernel would take such a call, but for states that it cannot load in fours.
pub fn no_tokens_pass_the_states_on(device: &Device) {
    let setup = Setup::plain(DType::BF16);
    for (packed, states) in [(false, States::Given), (true, States::Given), (true, States::Pool)] {
        let case = Case { lengths: vec![0, 0], packed, states, ..Case::single(setup, 0, 9, Rule::Delta) };
        Inputs { return_state: true, ..case.inputs() }.hold(device, &setup);
    }
}

pub fn no_sequences_leave_a_pool_alone(device: &Device) {
    let setup = Setup::plain(DType::BF16);
    setup.compare(device, setup.tolerance(), |lab| {
        let [x, gate] = [&[0, 10, 2, 128][..], &[0, 10, 2]].map(|shape| lab.upload(&Data::new(DType::BF16, shape, [])));
        let indices = lab.upload(&Data::new(DType::I32, &[0], []));
        let mut pool = lab.upload(&Random::new(0).centred(DType::F32, &[1, 2, 128, 128], 1.0));
        let mut op = LinearAttention::new(&x, &x, &x, &gate);
        op.pool = Some(StatePool::new(pool.view_mut(), indices.view()));
        lab.run(&op)
    });
}

pub fn a_state_may_be_expanded_over_either_axis(device: &Device) {
    let setup = Setup::plain(DType::F32);
    let inputs = Case::single(setup, 2, 8, Rule::Delta).inputs();
    for (dtype, layout) in [(DType::F32, StateLayout::Kv), (DType::F32, StateLayout::Vk), (DType::F16, StateLayout::Vk)]
    {
        setup.compare(device, setup.tolerance(), |lab| {
            let [q, k, v, gate] = inputs.tensors.each_ref().map(|data| lab.upload(data));
            let row = lab.upload(&Random::new(0).centred(dtype, &[8], 1.0));
            let mut op = LinearAttention::new(&q, &k, &v, &gate);
            op.gate_space = inputs.gate_space;
            op.initial_state = Some(row.strided(0, &[1, 1, 8, 8], &[0, 0, 0, 1]).unwrap());
            op.state_layout = layout;
            lab.run(&op)
        });
    }
}

/// Packed decodes and prefills, some of them long enough to be split into segments.
fn ragged_cases(claim: Claim) -> impl Strategy<Value = Case> {
    let lengths =
        prop_oneof![2 => vec(0..4usize, 1..=4), 3 => vec(length(140), 1..=4), 1 => prefill_lengths(700..900, 200)];
    cases(claiming(claim), lengths, hopper_sizes(1)).prop_map(|case| Case { packed: true, ..case })
}

pub fn the_same_bits(device: &Device) {
    for_all(device, 6, ragged_cases(Claim::Repeatable), holds);
    let setup = Setup { claim: Claim::Repeatable, ..Setup::plain(DType::BF16) };
    holds(device, Case { has_channel_gates: true, ..Case::single(setup, 150, 32, Rule::Delta) });
}

pub fn bad_indices(device: &Device) {
    for_all(device, 48, with_channel_gates(6, ragged_cases(Claim::Contained)), holds);
    for_all(device, 12, speculative_cases(claiming(Claim::Contained)), holds);
    for_all(device, 12, mixed_cases(claiming(Claim::Contained)), holds);
}
