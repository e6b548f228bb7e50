//! The warps that prepare the steps. q, k and the gates pass through their registers, 16 channels at a time.

use super::decayed::{Channels, Products, Runs};
use super::inputs::{Inputs, are_usual, own_channel};
use super::{ChannelGatesParams, STEP, Shared, Stage};
use crate::arch::{F16, fma, lane_id, rolled, sync_warp};
use crate::linear::chunk::inverse::invert_square;
use crate::linear::chunk::recurrence::{MAX_AMPLIFICATION, amplifies_little, damps_errors};
use crate::linear::inverse_norm;
use crate::tile::{Acc, Place};

pub(super) fn prepare<const K: usize, const V: usize, const STAGES: usize>(
    params: &ChannelGatesParams,
    shared: &Shared<K, V, STAGES>,
    first_step: u32,
) {
    let producers = Shared::<K, V, STAGES>::PRODUCERS;
    let mut step = first_step;
    while step < shared.steps() {
        let stage = shared.stage(step);
        let inputs = Inputs::new(params, &shared.work.get().segment.job, step);
        let further = producers * STEP;
        let products = match (are_usual(params), params.has_output) {
            (true, true) => stage.fill_tiles::<true, true>(&inputs, &shared.runs, further),
            (true, false) => stage.fill_tiles::<true, false>(&inputs, &shared.runs, further),
            (false, _) => stage.fill_tiles::<false, true>(&inputs, &shared.runs, further),
        };
        stage.fill_matrices(params, inputs.betas(), &products);
        Shared::<K, V, STAGES>::hand_over(step);
        step += producers;
    }
}

impl<const K: usize> Stage<K> {
    /// Writes the three tiles and the decay. Only `USUAL` inputs leave registers for loading ahead. The warp's next step
    /// lies so many tokens `further`.
    #[inline(always)]
    fn fill_tiles<const USUAL: bool, const QUERIES: bool>(
        &self,
        inputs: &Inputs,
        runs: &Runs,
        further: u32,
    ) -> Products {
        let mut ahead = USUAL.then(|| inputs.fetch::<USUAL, QUERIES>(0));
        inputs.prefetch::<USUAL, K>(further);
        let mut products = Products::default();
        for first in rolled(K as u32 / 16).map(|run| 16 * run) {
            let [q, k, gates] = ahead.unwrap_or_else(|| inputs.fetch::<USUAL, QUERIES>(first));
            let [q, k] = [q, k].map(|x| Channels { values: x.all(), narrowed: if USUAL { x.in_bf16() } else { None } });
            ahead = USUAL.then(|| inputs.fetch::<USUAL, QUERIES>(first + 16));
            let decayed = products.add(runs, QUERIES.then_some(q), k, inputs.logs::<USUAL>(gates.all()));
            let channel = first + own_channel();
            if Place::rows()[1] == STEP - 1 {
                self.decay.set_many(channel, decayed.decay[1]);
            }
            for half in 0..2 {
                let row = Place::rows()[half];
                if QUERIES {
                    self.queries.set_chunk(row, channel, decayed.queries[half]);
                }
                self.recalling.set_chunk(row, channel, decayed.recalling[half]);
                self.writing.set_chunk(row, channel, decayed.writing[half]);
            }
        }
        products
    }

    /// Writes the factors, the two matrices, and the verdict.
    fn fill_matrices(&self, params: &ChannelGatesParams, betas: [f32; 2], products: &Products) {
        let p = &params.chunked.op;
        let [q_norms, k_norms] =
            products.squares().map(|squares| squares.map(|x| if p.normalize { inverse_norm(x) } else { 1.0 }));
        if lane_id().is_multiple_of(4) {
            for half in 0..2 {
                let row = Place::rows()[half];
                self.q_factor.set(row, p.scale * q_norms[half]);
                self.k_factor.set(row, k_norms[half]);
                self.weight.set(row, betas[half] * k_norms[half]);
            }
        }
        sync_warp();
        let weighted =
            |x: Acc<16>, rows: [f32; 2]| x.map_with(&self.weight, 0, |x, weight, at| x * rows[at.half()] * weight);
        if params.has_output {
            self.scores.set(&weighted(products.of_queries(), q_norms.map(|norm| p.scale * norm)));
        }

        let mut is_well_conditioned = true;
        if p.delta {
            let lower = weighted(products.of_keys(), k_norms).narrow::<F16>();
            let inverse = invert_square(&lower);
            self.inverse.set(&inverse);
            let [upper, under] = inverse.fold_rows([0.0; 2], |sum, x| fma(x, x, sum));
            // Some channel may never decay, so only the betas count towards the damping.
            is_well_conditioned =
                amplifies_little(upper + under, MAX_AMPLIFICATION) & damps_errors(betas, 0.0, p.key_dim);
        }
        if lane_id() == 0 {
            self.is_well_conditioned.set(0, is_well_conditioned.into());
        }
    }
}
