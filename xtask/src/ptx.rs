//! Keeps the compressed PTX in `host/ptx` in step with the kernels' sources.

use std::fs;
use std::io::{Write, read_to_string};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use flate2::{Compression, read::GzDecoder, write::GzEncoder};
use rayon::prelude::*;

use crate::compiler::{Module, compile};
use crate::family::{FAMILIES, Family};
use crate::ptxas::{self, Targets};

/// Rebuilds the families whose sources have changed. Only modules that differ are assembled and written, since each
/// new file stays in the repository's history for good.
pub fn build() -> Result<()> {
    for_each_family(|family| {
        let hash = family.hash()?;
        if family.is_built_from(&hash) {
            return Ok(());
        }
        let modules = compile(family, &[])?;
        strays(family, &modules)?.iter().try_for_each(fs::remove_file)?;
        // What `--only` or a failed build has written is still unchecked.
        let is_unchecked = family.is_built_from("");
        let changed = Vec::from_iter(modules.into_iter().filter(|module| is_unchecked || !is_saved(family, module)));
        save_unchecked(family, &changed)?;
        ptxas::check(&changed, &family.scratch(), Targets::All)?;
        family.stamp(&hash)
    })
}

/// Shows what some kernels use. They are written too, to be tried on a GPU, but their family still counts as stale.
pub fn build_some(family: &str, parts: &[String]) -> Result<()> {
    let names = FAMILIES.map(|family| family.0);
    let found = FAMILIES.into_iter().find(|known| known.0 == family);
    let family = found.with_context(|| format!("the family is {family}, but must be one of {names:?}"))?;
    let modules = compile(family, parts)?;
    ensure!(!modules.is_empty(), "no kernel of {} has one of {parts:?} in its name", family.0);
    save_unchecked(family, &modules)?;
    ptxas::check(&modules, &family.scratch(), Targets::Own)
}

/// Fails unless the files are what the sources give. A family gets its hash only once `ptxas` has taken them.
pub fn check() -> Result<()> {
    for_each_family(|family| {
        let modules = compile(family, &[])?;
        let differing = modules.iter().filter(|module| !is_saved(family, module)).map(|module| path(family, module));
        let wrong = Vec::from_iter(differing.chain(strays(family, &modules)?));
        ensure!(wrong.is_empty(), "a fresh build does not give {wrong:#?}");
        Ok(())
    })
}

/// Every family is tried, so that one run shows all that is wrong.
fn for_each_family(action: impl Fn(Family) -> Result<()> + Sync) -> Result<()> {
    let failures: Vec<_> = FAMILIES.into_par_iter().filter_map(|family| action(family).err()).collect();
    failures.iter().for_each(|failure| eprintln!("{failure:#}"));
    ensure!(failures.is_empty(), "{} families of kernels failed", failures.len());
    Ok(())
}

fn path(family: Family, module: &Module) -> PathBuf {
    family.folder().join(format!("{}.ptx.gz", module.name))
}

/// The family's files that belong to none of its `modules`.
fn strays(family: Family, modules: &[Module]) -> Result<Vec<PathBuf>> {
    let files = xshell::Shell::new()?.read_dir(family.folder())?;
    let is_stray = |file: &PathBuf| modules.iter().all(|module| path(family, module) != *file);
    Ok(files.into_iter().filter(|file| file.extension().is_some_and(|end| end == "gz") && is_stray(file)).collect())
}

fn is_saved(family: Family, module: &Module) -> bool {
    let saved = fs::File::open(path(family, module)).and_then(|file| read_to_string(GzDecoder::new(file)));
    saved.is_ok_and(|text| text == module.text)
}

/// Writes those that differ, and leaves the family stale.
fn save_unchecked(family: Family, modules: &[Module]) -> Result<()> {
    family.stamp("")?;
    modules.iter().filter(|module| !is_saved(family, module)).try_for_each(|module| save(family, module))
}

fn save(family: Family, module: &Module) -> Result<()> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::best());
    encoder.write_all(module.text.as_bytes())?;
    Ok(fs::write(path(family, module), encoder.finish()?)?)
}
