//! The states of a call: their checks, and the slots that each sequence reads and writes.

use ferrokern_reference::Span;
use ndarray::Array2;

use super::StateLayout;
use crate::check::{Argument, FLOATS, INDICES, named};
use crate::sequences::Sequences;
use crate::{DType, Error, Result, View};

#[derive(Clone, Copy)]
pub struct States<'v> {
    /// One for each sequence, or a pool.
    pub initial: Option<Argument<'v>>,
    /// Whether the final states replace those.
    pub is_updated: bool,
    pub layout: StateLayout,
    pub indices: Option<&'v View<'v>>,
    pub accepted: Option<&'v View<'v>>,
    pub has_state: Option<&'v View<'v>>,
}

/// Where the states of a sequence that is no padding lie.
pub struct Slots {
    /// The slot that it starts from. Its final state goes there too, but for speculative decoding.
    pub start: usize,
    pub has_state: bool,
    /// In speculative decoding, where the state after each token goes.
    pub after_tokens: Option<Vec<Option<usize>>>,
}

impl Slots {
    /// Reads a `part` of what the sequence starts from in `states`, which has this `shape`.
    pub fn read(
        &self,
        states: Option<&View>,
        part: impl for<'v> Fn(View<'v>) -> View<'v>,
        shape: [usize; 2],
    ) -> Result<Array2<f64>> {
        match states.filter(|_| self.has_state) {
            Some(states) => part(states.at(self.start)).values(),
            None => Ok(Array2::zeros(shape)),
        }
    }
}

impl<'v> States<'v> {
    /// Checks them for so many `sequences`. `sizes` are H, K and V.
    pub fn check(&self, sequences: usize, sizes: [usize; 3]) -> Result<()> {
        if let Some(indices) = self.indices {
            let indices = named("state_indices", indices).of_type(INDICES)?;
            match self.token_slots() {
                Some(tokens) => indices.shaped("[N, T]", &[sequences, tokens])?.within("T", tokens, usize::MAX)?,
                None => indices.shaped("[N]", &[sequences])?,
            };
        }
        if let Some(accepted) = self.accepted {
            if self.token_slots().is_none() {
                return Err(Error::value("accepted", "needs state_indices of [N, T]"));
            }
            named("accepted", accepted).of_type(INDICES)?.shaped("[N]", &[sequences])?;
        }
        if let Some(has_state) = self.has_state {
            named("has_state", has_state).of_type(&[DType::Bool])?.shaped("[N]", &[sequences])?;
        }
        let Some(initial) = self.initial else { return Ok(()) };
        let (layout, shape) = self.shape(self.pool_size().unwrap_or(sequences), sizes);
        initial.of_type(FLOATS)?.shaped(layout, &shape).map(drop)
    }

    /// The layout and the shape of `count` states.
    pub fn shape(&self, count: usize, [heads, key_dim, value_dim]: [usize; 3]) -> (&'static str, [usize; 4]) {
        match self.layout {
            StateLayout::Kv => ("[N, H, K, V]", [count, heads, key_dim, value_dim]),
            StateLayout::Vk => ("[N, H, V, K]", [count, heads, value_dim, key_dim]),
        }
    }

    /// The type in which they are stored.
    pub fn dtype(&self) -> DType {
        self.initial.map_or(DType::F32, |initial| initial.view.dtype)
    }

    pub fn pool_size(&self) -> Option<usize> {
        self.indices.and(self.initial).map(|pool| pool.view.shape.first().copied().unwrap_or(0))
    }

    /// T, in speculative decoding.
    pub fn token_slots(&self) -> Option<usize> {
        self.indices.and_then(|indices| if let [_, tokens] = indices.shape[..] { Some(tokens) } else { None })
    }

    /// The initial and the final states, if any, as they are stored. The call may have `returned` ones.
    pub fn stored<'o>(&self, returned: Option<&'o View<'o>>) -> [Option<&'o View<'o>>; 2]
    where
        'v: 'o,
    {
        let initial = self.initial.map(|initial| initial.view);
        [initial, if self.is_updated { initial } else { returned }]
    }

    /// The same, each as `[slots, H, K, V]`.
    pub fn ends<'o>(&self, returned: Option<&'o View<'o>>) -> [Option<View<'o>>; 2]
    where
        'v: 'o,
    {
        self.stored(returned).map(|states| self.keys_first(states))
    }

    /// Any `states` in this layout, or their gradients, as `[N, H, K, V]`.
    pub fn keys_first<'o>(&self, states: Option<&View<'o>>) -> Option<View<'o>> {
        Some(states?.permuted(if self.layout == StateLayout::Kv { &[0, 1, 2, 3] } else { &[0, 1, 3, 2] }))
    }

    /// Reads and checks the bounds of the `sequences`, and their slots.
    pub fn check_indices(&self, sequences: &Sequences) -> Result<()> {
        if self.indices.is_some() { self.slots(&sequences.spans()?).map(drop) } else { sequences.check_bounds() }
    }

    /// Reads and checks the slots of the sequences that have these `spans`. Padding has none.
    pub fn slots(&self, spans: &[Span]) -> Result<Vec<Option<Slots>>> {
        let flags = self.has_state.map(View::flat_values).transpose()?;
        let slots = |sequence: usize, start, after_tokens| Slots {
            start,
            has_state: flags.as_ref().is_none_or(|flags| flags[sequence] != 0.0),
            after_tokens,
        };
        let (Some(indices), Some(pool_size)) = (self.indices, self.pool_size()) else {
            return Ok((0..spans.len()).map(|sequence| Some(slots(sequence, sequence, None))).collect());
        };
        let mut check = named("state_indices", indices).slot_checker(pool_size);
        let accepted = self.accepted.map(View::indices).transpose()?;
        let entries = indices.indices()?;
        let of_sequence = |(sequence, entries): (usize, &[i64])| {
            let first = first_entry(accepted.as_ref().map_or(1, |accepted| accepted[sequence]), entries.len())?;
            let Some(start) = check(entries[first])? else { return Ok(None) };
            let tokens = spans[sequence].tokens.len();
            let after_tokens = self.token_slots().map(|most| {
                if tokens > most {
                    let problem = format!("has T = {most}, but sequence {sequence} has {tokens} tokens");
                    return Err(Error::value("state_indices", problem));
                }
                (0..tokens).map(|token| if token == first { Ok(Some(start)) } else { check(entries[token]) }).collect()
            });
            Ok(Some(slots(sequence, start, after_tokens.transpose()?)))
        };
        entries.chunks(self.token_slots().unwrap_or(1)).enumerate().map(of_sequence).collect()
    }
}

/// The entry that a sequence starts from, among so many `entries`.
fn first_entry(accepted: i64, entries: usize) -> Result<usize> {
    match usize::try_from(accepted) {
        Ok(accepted) if (1..=entries).contains(&accepted) => Ok(accepted - 1),
        _ => Err(Error::value("accepted", format!("holds {accepted}, but must be from 1 to T = {entries}"))),
    }
}
