//! The sequences of a call, and the ways in which their keys are stored.

use proptest::prelude::*;
use proptest::sample::select;

use crate::data::{Data, Random};
use crate::lab::Setup;
use crate::strategies::*;

/// How the keys are stored.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cache {
    Dense,
    /// With `kv_lens` and `kv_starts`.
    Padded,
    Packed,
    Paged {
        page_size: usize,
        packed_queries: bool,
    },
}

#[derive(Clone, Debug)]
pub struct Case {
    pub setup: Setup,
    /// Each sequence's queries and keys. Where a cache has one length for all, it is the first's.
    pub lengths: Vec<(usize, usize)>,
    /// Hk, H / Hk, D and Dv.
    pub sizes: [usize; 4],
    pub cache: Cache,
}

/// `cu_seqlens_q`, `cu_seqlens_k`, `block_table`, `kv_lens` and `kv_starts`.
pub type Indices = [Option<Data>; 5];

/// The first two sizes of q and of k, the indices, and which rows of k nothing may read.
pub fn arrange(case: &Case, random: &mut Random) -> ([[usize; 2]; 2], Indices, Vec<bool>) {
    let (queries, keys): (Vec<_>, Vec<_>) = case.lengths.iter().copied().unzip();
    let count = keys.len();
    let longest = *keys.iter().max().unwrap();
    let dtype = random.index_type();
    let dense_queries = [count, queries[0]];
    let packed_queries = [1, queries.iter().sum::<usize>() + random.0.usize(..3)];
    let starts = Vec::from_iter(keys.iter().map(|&len| if random.0.bool() { 0 } else { random.0.usize(..=len) }));
    let [kv_lens, kv_starts] =
        [&keys, &starts].map(|values| Some(Data::indices(dtype, values.iter().map(|&value| value as i64))));
    let [cu_q, cu_k] = [&queries, &keys].map(|lengths| Some(Data::bounds(dtype, lengths)));
    let is_hidden = |sequence: usize, key| !(starts[sequence]..keys[sequence]).contains(&key);
    match case.cache {
        Cache::Dense => ([dense_queries, [count, keys[0]]], Indices::default(), vec![false; count * keys[0]]),
        Cache::Padded => {
            let hidden = (0..count * longest).map(|row| is_hidden(row / longest, row % longest)).collect();
            ([dense_queries, [count, longest]], [None, None, None, kv_lens, kv_starts], hidden)
        }
        Cache::Packed => {
            let total: usize = keys.iter().sum();
            (
                [packed_queries, [1, total + 2]],
                [cu_q, cu_k, None, None, None],
                (0..total + 2).map(|row| row >= total).collect(),
            )
        }
        Cache::Paged { page_size, packed_queries: packs } => {
            let width = longest.div_ceil(page_size) + 1;
            let pages = random.shuffled(count * width);
            let mut hidden = vec![true; count * width * page_size];
            for (entry, page) in pages.iter().enumerate() {
                (0..page_size).for_each(|row| {
                    hidden[page * page_size + row] = is_hidden(entry / width, entry % width * page_size + row)
                });
            }
            let is_used = |entry: usize| entry % width * page_size < keys[entry / width];
            let table = Data::indices(
                dtype,
                (0..pages.len()).map(|entry| if is_used(entry) { pages[entry] as i64 } else { -7 }),
            );
            let indices =
                [cu_q.filter(|_| packs), None, Some(Data { shape: vec![count, width], ..table }), kv_lens, kv_starts];
            ([if packs { packed_queries } else { dense_queries }, [pages.len(), page_size]], indices, hidden)
        }
    }
}

pub fn case((setup, lengths, sizes, cache): (Setup, Vec<(usize, usize)>, [usize; 4], Cache)) -> Case {
    Case { setup, lengths, sizes, cache }
}

pub fn cache() -> impl Strategy<Value = Cache> {
    let page_size = prop_oneof![size(40), select(&[16, 64, 256][..])];
    let paged =
        (page_size, any::<bool>()).prop_map(|(page_size, packed_queries)| Cache::Paged { page_size, packed_queries });
    prop_oneof![3 => select(&[Cache::Dense, Cache::Padded, Cache::Packed][..]), 2 => paged]
}

/// D and Dv that the tensor cores take.
pub fn aligned_channels() -> impl Strategy<Value = (usize, usize)> {
    let common = select(&[(64, 64), (128, 128), (192, 128), (256, 256)][..]);
    prop_oneof![common.clone(), (common, 1..=4usize, 1..=4usize).prop_map(|((k, v), i, j)| (k * i / 4, v * j / 4))]
}

/// The options that both ops have.
pub struct Options {
    pub causal: bool,
    pub softmax_scale: Option<f64>,
    pub window: Option<usize>,
    pub return_lse: bool,
    pub softcap: Option<f64>,
    pub sinks: Option<Data>,
}

impl Options {
    pub fn draw(random: &mut Random, heads: usize) -> Self {
        let causal = random.pick(&[true, true, false]);
        let sinks_type = random.float_type();
        Self {
            causal,
            softmax_scale: random.pick(&[None, Some(0.1)]),
            window: random.pick(&[None, None, Some(1), Some(40), Some(150)]).filter(|_| causal),
            return_lse: random.0.bool(),
            softcap: random.pick(&[None, None, None, None, Some(2.0), Some(50.0)]),
            sinks: (random.0.u8(..3) == 0).then(|| random.uniform(sinks_type, &[heads], -2.0, 6.0)),
        }
    }
}
