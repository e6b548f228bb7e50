//! A checked call of any attention, and what follows from its arguments.

use ferrokern_reference::Span;

use crate::check::Argument;
use crate::op::Checked;
use crate::sequences::Sequences;
use crate::{DType, Error, OutputSpec, Precision, Result, View};

/// The arguments of all these ops, under the same names.
#[derive(Clone)]
pub struct Arguments<'v> {
    pub q: &'v View<'v>,
    pub k: &'v View<'v>,
    pub v: &'v View<'v>,
    /// Whether v is MLA's latent. A key is then its value, followed by its row of k.
    pub is_latent: bool,
    /// Those of q, k and v, if these are codes.
    pub scales: Option<[&'v View<'v>; 3]>,
    pub cu_seqlens_q: Option<&'v View<'v>>,
    pub cu_seqlens_k: Option<&'v View<'v>>,
    pub block_table: Option<&'v View<'v>>,
    pub kv_lens: Option<&'v View<'v>>,
    pub kv_starts: Option<&'v View<'v>>,
    pub sinks: Option<&'v View<'v>>,
    pub causal: bool,
    pub softmax_scale: Option<f64>,
    pub softcap: Option<f64>,
    pub window: Option<usize>,
    pub out_dtype: DType,
    pub return_lse: bool,
    pub precision: Precision,
    /// All the tensors, with their names.
    pub tensors: Vec<Argument<'v>>,
}

impl Arguments<'_> {
    /// The name under which the caller passed the keys.
    pub fn cache_name(&self) -> &'static str {
        if self.is_latent { "latent" } else { "k" }
    }
}

#[derive(Clone)]
pub struct Call<'v> {
    pub op: Arguments<'v>,
    pub queries: Sequences<'v>,
    /// With pages, each sequence has as many tokens as a row of the table can hold.
    pub keys: Sequences<'v>,
    pub heads: usize,
    pub group: usize,
    pub key_dim: usize,
    pub value_dim: usize,
}

impl Call<'_> {
    pub fn softmax_scale(&self) -> f64 {
        self.op.softmax_scale.unwrap_or((self.key_dim as f64).sqrt().recip())
    }

    /// Whether k or v has a scale for each token.
    pub fn scales_each_key(&self) -> bool {
        self.op.scales.is_some_and(|[_, k, v]| k.shape.len() > 1 || v.shape.len() > 1)
    }

    pub fn kv_heads(&self) -> usize {
        self.heads / self.group
    }

    /// Reads and checks the indices. For each sequence, it gives the runs of k that hold the keys that nothing hides.
    pub fn key_runs(&self) -> Result<Vec<Vec<Span>>> {
        let op = &self.op;
        let mut spans = self.keys.spans()?;
        for (span, len) in spans.iter_mut().zip(self.positions("kv_lens", op.kv_lens)?) {
            span.tokens.end = len;
        }
        for (span, start) in spans.iter_mut().zip(self.positions("kv_starts", op.kv_starts)?) {
            span.tokens.start = start.min(span.tokens.end);
        }
        let Some(table) = &op.block_table else { return Ok(spans.into_iter().map(|span| vec![span]).collect()) };

        let cache = op.cache_name();
        let pages = op.k.shape[0];
        let size = op.k.shape[1];
        let max_pages = table.shape[1];
        let table = table.indices()?;
        let runs = |Span { row: sequence, tokens }: Span| {
            let entries = if tokens.is_empty() { 0..0 } else { tokens.start / size..tokens.end.div_ceil(size) };
            let run = |entry: usize| {
                let page = table[sequence * max_pages + entry];
                let first = entry * size;
                let problem =
                    || format!("names page {page} at [{sequence}, {entry}], outside the {pages} pages of {cache}");
                let row = usize::try_from(page)
                    .ok()
                    .filter(|&page| page < pages)
                    .ok_or_else(|| Error::value("block_table", problem()))?;
                Ok(Span { row, tokens: tokens.start.saturating_sub(first)..size.min(tokens.end - first) })
            };
            entries.map(run).collect()
        };
        spans.into_iter().map(runs).collect()
    }

    fn positions(&self, name: &str, positions: Option<&View>) -> Result<Vec<usize>> {
        let capacity = self.keys.tokens;
        let holder = if self.op.block_table.is_some() { "block_table" } else { self.op.cache_name() };
        let position = |value: i64| {
            let problem =
                || format!("holds {value}, but must be from 0 to the {capacity} keys that {holder} has room for");
            usize::try_from(value).ok().filter(|&value| value <= capacity).ok_or_else(|| Error::value(name, problem()))
        };
        positions.map_or(Ok(vec![]), |positions| positions.indices()?.into_iter().map(position).collect())
    }
}

impl Checked for Call<'_> {
    fn inputs(&self) -> Vec<Argument<'_>> {
        self.op.tensors.clone()
    }

    fn outputs(&self) -> Vec<OutputSpec> {
        let batch = self.op.q.shape[0];
        let tokens = self.queries.tokens;
        let mut outputs = vec![OutputSpec::new("out", self.op.out_dtype, &[batch, tokens, self.heads, self.value_dim])];
        if self.op.return_lse {
            outputs.push(OutputSpec::new("lse", DType::F32, &[batch, self.heads, tokens]));
        }
        outputs
    }

    fn check_indices(&self) -> Result<()> {
        self.queries.check_bounds()?;
        if self.op.kv_lens.is_some() || self.op.kv_starts.is_some() {
            self.key_runs().map(drop)
        } else {
            self.keys.check_bounds()
        }
    }
}
