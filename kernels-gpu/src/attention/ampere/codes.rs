//! The Ampere kernel on codes. In its copies, four neighbouring lanes share a row.

use core::array::from_fn;

use super::main_loop::{Keys, Loader, Shared};
use super::{AmpereParams, STEP, THREADS};
use crate::arch::{F16, block_idx, copy_async_commit, kernel, load_global, rolled, thread_idx};
use crate::attention::job::{Job, StashedJob};
use crate::attention::tile_softmax::{Scaling, TileScales, TileSoftmax};
use crate::attention::{Params, channel_at, rolled_for, widen_codes};
use crate::tensor::Fetched;
use crate::tile::{Corner, Tile};

/// Settings of [`ATTENTION_AMPERE`].
pub struct AmpereSettings {
    /// The largest D.
    pub key_dim: usize,
    /// The largest Dv.
    pub value_dim: usize,
    /// Whether k and v may have a scale for each token, and not only for each head.
    pub per_token: bool,
    /// Queries in a job.
    pub block_q: usize,
}

kernel! {
    /// A block for each job.
    pub static ATTENTION_AMPERE: Ampere<(), AmpereParams> = |S: AmpereSettings| attend::<
        { S.block_q },
        { S.block_q / 64 },
        { S.key_dim },
        { S.value_dim },
        { S.key_dim.next_multiple_of(128) },
        { (S.key_dim + S.value_dim).next_multiple_of(128) },
        { S.per_token },
    >;
    ATTENTION_AMPERE_64 { key_dim: 64, value_dim: 64, per_token: false, block_q: 128 }
    ATTENTION_AMPERE_64_PER_TOKEN { key_dim: 64, value_dim: 64, per_token: true, block_q: 128 }
    ATTENTION_AMPERE_128 { key_dim: 128, value_dim: 128, per_token: false, block_q: 128 }
    ATTENTION_AMPERE_128_PER_TOKEN { key_dim: 128, value_dim: 128, per_token: true, block_q: 128 }
    ATTENTION_AMPERE_192_128 { key_dim: 192, value_dim: 128, per_token: false, block_q: 64 }
    ATTENTION_AMPERE_192_128_PER_TOKEN { key_dim: 192, value_dim: 128, per_token: true, block_q: 64 }
    ATTENTION_AMPERE_256 { key_dim: 256, value_dim: 256, per_token: false, block_q: 64 }
    ATTENTION_AMPERE_256_PER_TOKEN { key_dim: 256, value_dim: 256, per_token: true, block_q: 64 }
}

/// A warp takes `TILES` tiles of 16 queries.
fn attend<
    const BLOCK_Q: usize,
    const TILES: usize,
    const D: usize,
    const DV: usize,
    const Q_WIDTH: usize,
    const KV_WIDTH: usize,
    const PER_TOKEN: bool,
>(
    _: &(),
    params: &AmpereParams,
    shared: &Shared<F16, BLOCK_Q, Q_WIDTH, KV_WIDTH, DV>,
) {
    let p = &params.op;
    let Some((job, split)) = Job::find(p, block_idx(), p.splits.in_use(p.tiling.tiles)) else { return };
    let keys = Keys::new(p, &job, split.of(job.visible_to_any(p), STEP as u32));

    // The prologue asks for the queries and the first step.
    let mut loader = CodeLoader::<D, DV, KV_WIDTH, PER_TOKEN>::new(p, &job, keys, shared);
    load_queries::<D, _, _>(p, &job, &shared.q);
    shared.job.set(job, THREADS);
    loader.load(p, keys, 0);
    shared.keys.set(keys, THREADS);
    let scaling = if PER_TOKEN { Scaling::Token } else { Scaling::Head };
    let k_scale = if PER_TOKEN { 1.0 } else { p.k_scale.float([0, 0, job.kv_head], true) };
    let softmax: [_; TILES] = from_fn(|tile| {
        let own = shared.own_rows::<TILES>(p, tile, None);
        let factors = own.rows().map(|row| p.log2_scale * p.q_scale.float(job.query(p, row).at, true) * k_scale);
        TileSoftmax::new(scaling, factors, own)
    });
    shared.attend::<TILES, D, _>(params, loader, softmax);
}

/// The thread's first byte in its row, if the row is copied in pieces of 16.
fn own_byte() -> u32 {
    thread_idx() % 4 * 16
}

/// One row of codes on its way to `WIDTH` columns of a tile.
#[derive(Clone, Copy)]
struct Row<const WIDTH: usize> {
    /// The address of the thread's [own byte](own_byte).
    source: u64,
    /// How many codes exist. The rest become zeros.
    len: u32,
    /// Where it starts in the tile.
    column: u32,
}

impl<const WIDTH: usize> Row<WIDTH> {
    /// Copies the thread's 16 of every 64 bytes to its `corner` of the tile, in aligned pieces of `BYTES`.
    fn copy<const BYTES: u32>(self, corner: Corner<i8>) {
        let per_chunk = 16 / BYTES;
        for offset in (0..WIDTH as u32 / 64 * per_chunk).map(|piece| piece / per_chunk * 64 + piece % per_chunk * BYTES)
        {
            let exists = (offset as i32) < self.len as i32 - own_byte() as i32;
            corner.copy::<BYTES>(0, self.column + offset, self.source + u64::from(offset), exists);
        }
    }

    /// The same at any alignment. Below 4 bytes, the codes come through registers.
    fn copy_unaligned(self, p: &Params, corner: Corner<i8>) {
        for offset in rolled_for::<WIDTH>(WIDTH as u32 / 16).map(|word| word / 4 * 64 + word % 4 * 4) {
            let source = self.source + u64::from(offset);
            let exists = |byte: u32| own_byte() + offset + byte < self.len;
            if p.alignment >= 4 {
                corner.copy::<4>(0, self.column + offset, source, exists(0));
            } else {
                let bytes = [0, 1, 2, 3].map(|byte| load_global(source + u64::from(byte), exists(byte)));
                corner.set(0, self.column + offset, u32::from_le_bytes(bytes));
            }
        }
    }
}

fn load_queries<const D: usize, const ROWS: usize, const WIDTH: usize>(
    p: &Params,
    job: &Job,
    q: &Tile<i8, ROWS, WIDTH>,
) {
    for query in rolled(ROWS as u32 / (THREADS / 4)).map(|pass| (pass * THREADS + thread_idx()) / 4) {
        let source = p.q.at(channel_at(job.query(p, query).at, 0)) + u64::from(own_byte());
        let row = Row::<D> { source, len: p.key_dim, column: 0 };
        let corner = q.corner(query, own_byte());
        if p.alignment == 16 { row.copy::<16>(corner) } else { row.copy_unaligned(p, corner) }
    }
}

/// Loads the steps of a job's keys in turn, and converts their values. A thread has one key of each.
struct CodeLoader<'a, const D: usize, const DV: usize, const WIDTH: usize, const PER_TOKEN: bool> {
    job: &'a StashedJob,
    codes: (&'a [Tile<i8, STEP, WIDTH>; 2], Corner<'a, i8>),
    values: (&'a [Tile<F16, STEP, DV>; 2], Corner<'a, F16>),
    /// With pages, the page of the thread's next key, on its way from memory.
    page: u32,
    /// The scales of the thread's latest key, on their way from memory.
    scales: Option<[Fetched<1>; 2]>,
}

impl<'a, const D: usize, const DV: usize, const WIDTH: usize, const PER_TOKEN: bool>
    CodeLoader<'a, D, DV, WIDTH, PER_TOKEN>
{
    fn new<const BLOCK_Q: usize, const Q_WIDTH: usize>(
        p: &Params,
        job: &Job,
        keys: Keys,
        shared: &'a Shared<F16, BLOCK_Q, Q_WIDTH, WIDTH, DV>,
    ) -> Self {
        let Shared { codes, values, .. } = shared;
        let row = thread_idx() / 4;
        Self {
            job: &shared.job,
            codes: (codes, codes[0].corner(row, own_byte())),
            values: (values, values[0].corner(row, own_byte())),
            page: job.page_of(p, keys.first + row, row < keys.len),
            scales: None,
        }
    }

    /// A key's rows of k and of v, which start at the `sources`.
    fn rows(p: &Params, sources: [u64; 2], exists: bool) -> (Row<D>, Row<DV>) {
        let [k, v] = sources.map(|row| row + u64::from(own_byte()));
        let len = |len: u32| if exists { len } else { 0 };
        (Row { source: k, len: len(p.key_dim), column: 0 }, Row { source: v, len: len(p.value_dim), column: D as u32 })
    }
}

impl<const D: usize, const DV: usize, const WIDTH: usize, const PER_TOKEN: bool> Loader
    for CodeLoader<'_, D, DV, WIDTH, PER_TOKEN>
{
    /// Whether the call has no pages, no scales to load, and aligned rows.
    fn is_plain(p: &Params) -> bool {
        !PER_TOKEN & !p.block_table.is_given() & (p.alignment == 16)
    }

    fn load_plain(&mut self, p: &Params, keys: Keys, step: u32) {
        let own = Keys::own_key(step);
        let (k, v) = Self::rows(p, keys.dense_rows(p, own), own < keys.len);
        let corner = self.codes.1.in_stage(self.codes.0, step);
        k.copy::<16>(corner);
        v.copy::<16>(corner);
        copy_async_commit();
    }

    fn load(&mut self, p: &Params, keys: Keys, step: u32) {
        let own = Keys::own_key(step);
        let exists = own < keys.len;
        let sources = if PER_TOKEN || p.block_table.is_given() {
            let job = self.job.get();
            let at = job.key_at(p, keys.first + own, self.page);
            self.scales =
                PER_TOKEN.then(|| [&p.k_scale, &p.v_scale].map(|scale| scale.fetch(|_| (scale.at(at), exists))));
            self.page = job.page_of(p, keys.first + own + STEP as u32, own + (STEP as u32) < keys.len);
            Keys::rows_at(p, at)
        } else {
            keys.dense_rows(p, own)
        };
        let (k, v) = Self::rows(p, sources, exists);
        let corner = self.codes.1.in_stage(self.codes.0, step);
        if p.alignment == 16 {
            k.copy::<16>(corner);
            v.copy::<16>(corner);
        } else if p.alignment == 8 {
            k.copy::<8>(corner);
            v.copy::<8>(corner);
        } else {
            k.copy_unaligned(p, corner);
            v.copy_unaligned(p, corner);
        }
        copy_async_commit();
    }

    /// Of every 16 channels the even ones come first.
    fn convert_values(&self, step: u32) {
        let codes = self.codes.1.in_stage(self.codes.0, step);
        let values = self.values.1.in_stage(self.values.0, step);
        for column in (0..DV as u32 / 64).map(|run| 64 * run) {
            let pairs = codes.get::<[u32; 4]>(0, D as u32 + column).map(widen_codes);
            (0..2).for_each(|odd| values.set(0, column + 8 * odd as u32, pairs.map(|pair| pair[odd])));
        }
    }

    fn store_scales(&self, scales: &TileScales<STEP>) {
        if let Some([k, v]) = self.scales.filter(|_| thread_idx().is_multiple_of(4)) {
            scales.set_keys(thread_idx() / 4, [k.get(0)]);
            scales.v.set(thread_idx() / 4, v.get(0));
        }
    }
}
