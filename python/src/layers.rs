//! The ops with weights. A layer is a snapshot, for which all work on the weights must have finished, or live.

use ferrokern::bindings::Declared;
use ferrokern::{DType, Device, LiveMlaProjection, LiveTriangleUpdate, MlaOptions, TriangleOptions, View};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::arguments::Arguments;
use crate::torch::{Outputs, Tensor, Torch, device_of, parse, raise, view_of};

type Weights<'py> = Vec<(String, Tensor<'py>)>;

fn options<T: Declared<'static>>(keywords: Option<&Bound<PyDict>>) -> PyResult<T> {
    T::from_values(Arguments::new(T::PARAMETERS, keywords)?.options()?).map_err(raise)
}

/// Builds a layer on the device of its norm, whose weight has one of these names under `prefix`.
fn snapshot<T>(
    weights: &Weights,
    prefix: &str,
    norms: &[&str],
    build: impl FnOnce(&Device, Vec<(&String, View)>) -> ferrokern::Result<T>,
) -> PyResult<T> {
    // A tensor that we cannot take is an error only if the layer needs it.
    let unusable = View::from_bytes(DType::U8, &[0], &[]).map_err(raise)?;
    let views = weights.iter().map(|(name, weight)| {
        let view = name.starts_with(prefix).then(|| view_of(name, weight).ok());
        (name, view.flatten().unwrap_or(unusable.clone()))
    });
    let norm = weights.iter().find(|(name, _)| name.strip_prefix(prefix).is_some_and(|name| norms.contains(&name)));
    let device = norm.map_or(Ok(Device::cpu()), |(name, weight)| device_of(name, weight))?;
    build(&device, views.collect()).map_err(|error| {
        let needed = weights.iter().find(|(name, _)| Some(name.as_str()) == error.argument());
        needed.and_then(|(name, weight)| view_of(name, weight).err()).unwrap_or_else(|| raise(error))
    })
}

enum Layer<Snapshot, Options> {
    Snapshot(Box<Snapshot>),
    /// Each call brings the weights that go by these names.
    Live {
        names: Vec<String>,
        options: Options,
    },
}

fn live_views<'t, 'py>(
    torch: &'t Torch<'py>,
    names: &'t [String],
    weights: &'t [Tensor<'py>],
) -> PyResult<Vec<(&'t String, View<'t>)>> {
    names.iter().zip(weights).map(|(name, weight)| Ok((name, torch.view(name, weight)?))).collect()
}

#[pyclass(frozen, weakref)]
pub struct TriangleUpdate(Layer<ferrokern::TriangleUpdate, TriangleOptions>);

#[pymethods]
impl TriangleUpdate {
    /// With `weights` it is a snapshot. Without, it is live, and needs their `names`.
    #[new]
    #[pyo3(signature = (*, weights=None, names=Vec::new(), **keywords))]
    fn new(weights: Option<Weights<'_>>, names: Vec<String>, keywords: Option<&Bound<PyDict>>) -> PyResult<Self> {
        let options: TriangleOptions = options(keywords)?;
        let Some(weights) = weights else { return Ok(Self(Layer::Live { names, options })) };
        snapshot(
            &weights,
            &options.prefix,
            &["layer_norm_in.weight", "norm_in.weight", "norm_start.weight"],
            |device, views| Ok(Self(Layer::Snapshot(ferrokern::TriangleUpdate::new(device, views, &options)?.into()))),
        )
    }

    fn call<'py>(
        &self,
        weights: Vec<Tensor<'py>>,
        pair: Tensor<'py>,
        mask: Option<Tensor<'py>>,
        residual: bool,
        precision: Option<String>,
    ) -> Outputs<'py> {
        let torch = Torch::on_device_of("pair", &pair)?;
        let pair = torch.view("pair", &pair)?;
        let live;
        let mut op = match &self.0 {
            Layer::Snapshot(layer) => layer.call(pair),
            Layer::Live { names, options } => {
                live = LiveTriangleUpdate::new(live_views(&torch, names, &weights)?, options).map_err(raise)?;
                live.call(pair)
            }
        };
        op.mask = torch.optional("mask", &mask)?;
        op.residual = residual;
        op.precision = parse(precision)?;
        torch.run(&op)
    }
}

#[pyclass(frozen, weakref)]
pub struct MlaProjection(Layer<ferrokern::MlaProjection, MlaOptions>);

/// Evaluates `$call` with `$layer` bound to either kind of layer.
macro_rules! with_mla_layer {
    ($self:ident, $torch:ident, $weights:ident, |$layer:ident| $call:expr) => {
        match &$self.0 {
            Layer::Snapshot($layer) => $call,
            Layer::Live { names, options } => {
                let $layer = LiveMlaProjection::new(live_views(&$torch, names, &$weights)?, options).map_err(raise)?;
                $call
            }
        }
    };
}

#[pymethods]
impl MlaProjection {
    /// As for [`TriangleUpdate`].
    #[new]
    #[pyo3(signature = (*, weights=None, names=Vec::new(), **keywords))]
    fn new(weights: Option<Weights<'_>>, names: Vec<String>, keywords: Option<&Bound<PyDict>>) -> PyResult<Self> {
        let options: MlaOptions = options(keywords)?;
        let Some(weights) = weights else { return Ok(Self(Layer::Live { names, options })) };
        snapshot(&weights, &options.prefix, &["kv_a_layernorm.weight"], |device, views| {
            Ok(Self(Layer::Snapshot(ferrokern::MlaProjection::new(device, views, &options)?.into())))
        })
    }

    fn compress<'py>(
        &self,
        weights: Vec<Tensor<'py>>,
        hidden: Tensor<'py>,
        cos: Tensor<'py>,
        sin: Tensor<'py>,
        expands: bool,
    ) -> Outputs<'py> {
        let torch = Torch::on_device_of("hidden", &hidden)?;
        let [hidden, cos, sin] = torch.views([("hidden", &hidden), ("cos", &cos), ("sin", &sin)])?;
        with_mla_layer!(self, torch, weights, |layer| match expands {
            true => torch.run(&layer.call(hidden, cos, sin)),
            false => torch.run(&layer.compress(hidden, cos, sin)),
        })
    }

    fn expand<'py>(
        &self,
        weights: Vec<Tensor<'py>>,
        latent: Tensor<'py>,
        rotated: Option<Tensor<'py>>,
    ) -> Outputs<'py> {
        let torch = Torch::on_device_of("latent", &latent)?;
        let latent = torch.view("latent", &latent)?;
        with_mla_layer!(self, torch, weights, |layer| {
            let mut op = layer.expand(latent);
            op.rotated = torch.optional("rotated", &rotated)?;
            torch.run(&op)
        })
    }
}
