//! The layers, which pack their weights once. What they hold is a constant: no gradient reaches it.

use candle_core::{Device, Error, Result, Tensor};
use ferrokern::bindings::Value;
use ferrokern::{MlaOptions, TriangleOptions, View};

use crate::autograd::attach_refusal;
use crate::launch::{Input, Launcher, Output, with_views};
use crate::memory::our_device;

/// As [`with_views`], for tensors that are only read.
fn reading<R>(
    device: &Device,
    tensors: &[(&str, &Tensor)],
    work: impl for<'v> FnOnce(Vec<View<'v>>, Launcher<'v>) -> Result<R>,
) -> Result<R> {
    let inputs = Vec::from_iter(tensors.iter().map(|&(name, tensor)| Input { name, tensor, is_updated: false }));
    with_views(device, &inputs, |values, launcher| {
        let views =
            values.into_iter().filter_map(|value| if let Value::Tensor(view) = value { Some(view) } else { None });
        work(views.collect(), launcher)
    })
}

/// Has `build` pack the `weights` under a `prefix` for `device`.
fn pack<'w, Layer>(
    device: &Device,
    weights: impl IntoIterator<Item = (impl AsRef<str>, &'w Tensor)>,
    prefix: &str,
    build: impl for<'v> FnOnce(&ferrokern::Device, Vec<(&str, View<'v>)>) -> ferrokern::Result<Layer>,
) -> Result<Layer> {
    let own = Vec::from_iter(weights.into_iter().filter(|(name, _)| name.as_ref().starts_with(prefix)));
    // The library reads what it needs where it lies. candle could not upload every type.
    let home = own.first().map_or(&Device::Cpu, |(_, weight)| weight.device());
    let own: Vec<_> = own.iter().map(|(name, weight)| Ok((name, weight.to_device(home)?))).collect::<Result<_>>()?;
    let named = Vec::from_iter(own.iter().map(|(name, weight)| (name.as_ref(), weight)));
    reading(home, &named, |views, _| {
        // Packing runs on the default stream, which does not wait for candle's.
        home.synchronize()?;
        build(&our_device(device)?, named.iter().map(|(name, _)| *name).zip(views).collect()).map_err(Error::wrap)
    })
}

/// The `N` outputs of a layer's `op`, which `launch` starts on the `inputs` that are given.
fn call<const N: usize>(
    op: &'static str,
    inputs: &[(&'static str, Option<&Tensor>)],
    launch: impl for<'v> FnOnce(Vec<View<'v>>, Launcher<'v>) -> Result<Vec<Output>>,
) -> Result<[Tensor; N]> {
    let given = Vec::from_iter(inputs.iter().filter_map(|&(name, tensor)| Some((name, tensor?))));
    let outputs = reading(given[0].1.device(), &given, launch)?;
    Ok(attach_refusal(op, given, outputs)?.try_into().expect("the op has so many outputs"))
}

/// AlphaFold's triangle multiplicative update. [`ferrokern::TriangleUpdate`] has the shapes and the weights' names.
#[derive(Debug)]
pub struct TriangleUpdate(ferrokern::TriangleUpdate);

impl TriangleUpdate {
    /// Packs the layer for `device`, from a checkpoint's tensors on any device. This waits for the GPU.
    pub fn new<'w>(
        device: &Device,
        weights: impl IntoIterator<Item = (impl AsRef<str>, &'w Tensor)>,
        options: &TriangleOptions,
    ) -> Result<Self> {
        pack(device, weights, &options.prefix, |device, views| ferrokern::TriangleUpdate::new(device, views, options))
            .map(Self)
    }

    /// The update of `pair`, with the pair added to it if `residual`.
    pub fn forward(&self, pair: &Tensor, mask: Option<&Tensor>, residual: bool) -> Result<Tensor> {
        let [out] = call("TriangleUpdate", &[("pair", Some(pair)), ("mask", mask)], |views, launcher| {
            let mut op = self.0.call(views[0].clone());
            op.mask = views.get(1).cloned();
            op.residual = residual;
            launcher.launch(&op)
        })?;
        Ok(out)
    }
}

/// DeepSeek's KV projection. [`ferrokern::MlaProjection`] has the shapes and the weights' names.
#[derive(Debug)]
pub struct MlaProjection(ferrokern::MlaProjection);

impl MlaProjection {
    /// Packs the layer for `device`, from a checkpoint's tensors on any device. This waits for the GPU.
    pub fn new<'w>(
        device: &Device,
        weights: impl IntoIterator<Item = (impl AsRef<str>, &'w Tensor)>,
        options: &MlaOptions,
    ) -> Result<Self> {
        pack(device, weights, &options.prefix, |device, views| ferrokern::MlaProjection::new(device, views, options))
            .map(Self)
    }

    /// The latent of `hidden`.
    pub fn compress(&self, hidden: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
        let inputs = [("hidden", Some(hidden)), ("cos", Some(cos)), ("sin", Some(sin))];
        let [latent] = call("MlaProjection", &inputs, |views, launcher| {
            launcher.launch(&self.0.compress(views[0].clone(), views[1].clone(), views[2].clone()))
        })?;
        Ok(latent)
    }

    /// The keys and the values of a latent, whose `rotated` columns may come apart.
    pub fn expand(&self, latent: &Tensor, rotated: Option<&Tensor>) -> Result<(Tensor, Tensor)> {
        let outputs = call("MlaProjection", &[("latent", Some(latent)), ("rotated", rotated)], |views, launcher| {
            let mut op = self.0.expand(views[0].clone());
            op.rotated = views.get(1).cloned();
            launcher.launch(&op)
        });
        outputs.map(|[k, v]| (k, v))
    }
}
