//! Builds wheels from source with their projects' own backends, and installs the tools for that and for steps.

use anyhow::{Context, Result, bail, ensure};
use std::collections::BTreeMap;
use std::marker::PhantomData;

use super::assembly::Assembly;
use super::debs;
use super::script::{Results, Script};
use super::tool_layers::ToolLayers;
use crate::documents::lockfile::Recipe;
use crate::graph::operation::Tools;
use crate::oci::layer::Layer;
use crate::packages::apt;

use crate::machine::sandbox::INPUTS;
use crate::packages::python::sdist::{Sdist, tools_scheme};
use crate::packages::python::{Group, Installer, Layout, PackageName, Pin, Scheme};
use crate::packages::source::Place;
use crate::platform::parallel;
use crate::platform::store::{Digest, Key, PARALLEL_TRANSFERS};
use crate::report::Problem;
use crate::text;

/// The answer to one of a backend's hooks, which is a `T`. It is hashed as a list, as the `key!` macro does it.
struct HookKey<'a, T> {
    format: String,
    layers: &'a [Layer],
    variables: &'a BTreeMap<String, String>,
    workdir: &'a Option<String>,
    command: &'a str,
    source: Digest,
    answer: PhantomData<T>,
}

impl<T> serde::Serialize for HookKey<'_, T> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self { format, layers, variables, workdir, command, source, answer: _ } = self;
        (format, layers, variables, workdir, command, source).serialize(serializer)
    }
}

impl<T: serde::Serialize + serde::de::DeserializeOwned> Key for HookKey<'_, T> {
    const KIND: &'static str = "backend";
    type Value = T;
}

pub fn tools(assembly: &Assembly, tools: &Tools) -> Result<ToolLayers> {
    let builder = SourceBuilder { assembly, scheme: tools.scheme.as_ref(), recipes: &tools.recipes };
    builder.tools(tools.debs.as_ref(), &tools.wheels)
}

#[derive(Clone, Copy)]
pub struct SourceBuilder<'a> {
    /// The image below its Python packages.
    pub assembly: &'a Assembly<'a>,
    pub scheme: Option<&'a Scheme>,
    pub recipes: &'a [Recipe],
}

impl SourceBuilder<'_> {
    fn scheme(&self) -> Result<&Scheme> {
        self.scheme.ok_or_else(|| Problem::usage("the lock has Python tools but no [pip]").into())
    }

    pub fn tools(&self, debs: Option<&apt::Plan>, pins: &[Pin]) -> Result<ToolLayers> {
        let Assembly { format, apt_top, ref fetcher, ref tree, .. } = *self.assembly;
        let apt = debs.filter(|plan| !plan.changes_nothing()).map(|plan| debs::layer(self.assembly, plan));
        let apt = apt.transpose()?.map(|layer| (apt_top, layer));
        if pins.is_empty() {
            return Ok(ToolLayers { apt, pip: None });
        }
        fetcher.all(pins.iter().filter(|pin| !pin.is_wheel()))?;
        let (scheme, wheels) = (tools_scheme(self.scheme()?), pins.iter().map(|pin| self.wheel(pin)));
        let wheels = wheels.collect::<Result<Vec<_>>>()?;
        let layouts = parallel::map(PARALLEL_TRANSFERS, &wheels, |pin| {
            Layout::new(pin.name.clone(), pin.sha256, fetcher.outline(pin)?, &scheme, tree)
        })?;
        let group = Group { label: "build tools".into(), wheels: wheels.iter().zip(&layouts).collect() };
        let layer = Installer { fetcher, format, tree, scheme: &scheme, compiler: None }.layers(&[group], |_| ())?[0];
        Ok(ToolLayers { apt, pip: Some((scheme, layer)) })
    }

    pub fn sdist(&self, pin: &Pin) -> Result<Sdist> {
        let store = self.assembly.machine.store;
        match pin.source.as_ref().filter(|_| pin.file.is_empty()) {
            Some(place) => Sdist::of_project(store, &self.assembly.sources, place),
            None => Sdist::of_archive(store, &pin.name, &pin.sha256, &pin.file),
        }
    }

    /// `pin` with the file and hash of its wheel, which is built if need be.
    pub fn wheel(&self, pin: &Pin) -> Result<Pin> {
        if pin.is_wheel() {
            return Ok(pin.clone());
        }
        let is_own = |recipe: &Recipe| (&recipe.package, recipe.sha256) == (&pin.name, Some(pin.sha256));
        let (own, others): (Vec<_>, Vec<_>) = self.recipes.iter().cloned().partition(is_own);
        let recipe =
            own.first().ok_or_else(|| Problem::usage(format!("the lock does not say how to build {}", pin.name)))?;
        let machine = self.assembly.machine;
        let is_usable = |wheel: &Pin| machine.reuses_results && machine.store.has(&wheel.blob());
        // Without its own recipe, so that tools that need each other come to an end.
        let wheel = SourceBuilder { recipes: &others, ..*self }.hook(
            "wheel",
            &self.sdist(pin)?,
            recipe,
            is_usable,
            |results| results.wheels(machine)?.pop().context("its backend made no wheel"),
        )?;
        let is_users = |name| self.assembly.sources.0.get(name).is_some_and(|(source, _)| source.own_code);
        if wheel.name == pin.name && matches!(&pin.source, Some(Place::Source(name, _)) if is_users(name)) {
            return Ok(Pin {
                version: wheel.version,
                file: wheel.file,
                sha256: wheel.sha256,
                size: wheel.size,
                ..pin.clone()
            });
        }
        // A build may add a local version, such as `+cu12`.
        if wheel.name != pin.name || ![&wheel.version, &wheel.version.clone().without_local()].contains(&&pin.version) {
            bail!(Problem::failed(format!("building {} {} gave {}", pin.name, pin.version, wheel.file)).hint(format!(
                "most backends take the version from a variable; set that in `env` in [pip.build.{}]",
                pin.name
            )));
        }
        Ok(Pin { file: wheel.file, sha256: wheel.sha256, ..pin.clone() })
    }

    /// The backend's answer to `requires` or `metadata`.
    pub fn ask(&self, question: &str, sdist: &Sdist, recipe: &Recipe) -> Result<String> {
        self.hook(
            question,
            sdist,
            recipe,
            |_| true,
            |results| {
                let file = results.open(question)?;
                ensure!(file.metadata()?.len() < 16 << 20, "its backend's answer is too long");
                Ok(std::io::read_to_string(file)?)
            },
        )
    }

    fn hook<T: serde::Serialize + serde::de::DeserializeOwned>(
        &self,
        hook: &str,
        sdist: &Sdist,
        recipe: &Recipe,
        is_usable: impl Fn(&T) -> bool,
        read: impl FnOnce(Results) -> Result<T>,
    ) -> Result<T> {
        let (Assembly { machine, format, image, .. }, package) = (self.assembly, &recipe.package);
        let tools = self.tools(recipe.apt.as_ref(), &recipe.pip)?;
        let (layers, mut job) = (tools.layers(image), tools.job(image, &recipe.env, |_| true));
        // Without it, TensorRT's archives declare nothing, and run pip themselves.
        job.environment.insert("NVIDIA_TENSORRT_DISABLE_INTERNAL_PIP".into(), "1".into());
        if !recipe.config_settings.is_empty() {
            job.environment.insert("MLIMG_CONFIG_SETTINGS".into(), serde_json::to_string(&recipe.config_settings)?);
        }
        job.workdir = Some(format!("/src/{}/{}", sdist.name, sdist.subfolder));
        let Scheme { executable, purelib, .. } = tools_scheme(self.scheme()?);
        let start = [executable, format!("{INPUTS}/backend.py"), hook.into(), INPUTS.into(), purelib];
        let mut run = shlex::try_join(start.iter().chain(&sdist.backend_arguments()).map(String::as_str))?;
        if sdist.lacks_flits_description() {
            run.insert_str(0, "sed -i '/^\\[project\\]/a description = \"\"' pyproject.toml\n");
        }
        let key = HookKey {
            format: format.key(),
            layers: &layers,
            variables: &job.environment,
            workdir: &job.workdir,
            command: &run,
            source: sdist.files.digest(),
            answer: PhantomData,
        }
        .hashed()?;
        let hint = format!(
            "it had {}; in [pip.build.{package}], `constraints` and `requires` change that, `from-image` gives it the \
             image's torch, and `apt = [\"build-essential\", \"python3-dev\"]` a compiler",
            tools_of(recipe)
        );
        let title = match hook {
            "wheel" => format!("the build of {package}"),
            _ => format!("the build backend of {package} ({hook})"),
        };
        machine.store.memoize(&key, is_usable, || {
            let mut job = job.clone();
            job.overlays.push(sdist.files.checkout(machine.store, &format!("src/{}", sdist.name))?);
            let jobs = machine.workers.to_string();
            for name in ["MLIMG_JOBS", "MAX_JOBS"] {
                job.environment.entry(name.into()).or_insert(jobs.clone());
            }
            let script = Script {
                title,
                slug: format!("{package}-{hook}-{}", key.digest.short()),
                known_causes: &known_causes(package),
                run: run.clone(),
                files: &[("backend.py", format.backend_script)],
                hint,
                ..Script::default()
            };
            read(script.run(machine, *format, &layers, &job)?)
        })
    }
}

fn tools_of(recipe: &Recipe) -> String {
    let tools: Vec<_> = recipe.pip.iter().map(|pin| format!("{} {}", pin.name, pin.version)).collect();
    if tools.is_empty() { "only the image's packages".into() } else { text::some_of(&tools, 4) }
}

/// What a build says when it lacks something, and the lines that supply it.
fn known_causes(package: &PackageName) -> Vec<(&'static [&'static str], String)> {
    let table = format!("add this to the manifest:\n[pip.build.{package}]");
    let nvcc = "it needs nvcc for the CUDA that torch was built with. Use a base that has it, or add this to the manifest, \
                with torch's version of CUDA:\n[conda]\npackages = [\"cuda-nvcc\", \"cuda-libraries-dev\", \"cuda-version=12.8\"]";
    vec![
        (&["no module named 'torch'"], format!("{table}\nfrom-image = [\"torch\"]")),
        (
            &[
                "cuda_home environment",
                "nvcc was not found",
                "/nvcc'",
                "'nvcc'",
                "nvcc: not found",
                "detected cuda version",
                "cusparse.h: no such",
            ],
            nvcc.into(),
        ),
        (
            &[
                "python.h: no such",
                "gcc' failed: no such",
                "g++' failed: no such",
                "c++: not found",
                "'which', 'c++'",
                "'which', 'g++'",
                "gcc: no such",
                "'cc' failed: no such",
            ],
            format!("{table}\napt = [\"build-essential\", \"python3-dev\"]"),
        ),
        (&["no such file or directory: 'git'"], format!("{table}\napt = [\"git\"]")),
    ]
}
