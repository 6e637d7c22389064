//! Python packages that come as source.

use crate::need;
use crate::support::git::{commit, serve};
use crate::support::images::{DEBIAN, Files, Layout};
use crate::support::wheels::{Wheel, sdist};
use crate::support::{Project, contains};

#[test]
#[ignore = "scripts/long-tests runs it"]
fn the_example_compiles_the_real_mpi4py_reproducibly_with_its_own_setuptools() {
    let project = Project::new();
    // Optimising would take minutes.
    let quick = "[pip.build.mpi4py]\nenv = { CFLAGS = \"-O0\" }";
    project.write(
        "app.toml",
        include_str!("../../examples/c-extension/c-extension.toml").replace("[pip.build.mpi4py]", quick),
    );
    project.mlimg("lock app.toml").exits(0).says(&[
        "+ tool mpi4py/setuptools 68.",
        "+ pip setuptools 70.3.0",
        "+ tool mpi4py/libmpich-dev",
    ]);
    project.mlimg("build app.lock --check --verify").exits(0).says(&["the same digest", "passed   import mpi4py.MPI"]);
    assert_eq!(
        project.inside("python3 -c 'import setuptools; print(setuptools.__version__)'; command -v gcc || true"),
        "70.3.0"
    );
}

#[test]
fn the_real_rouge_score_is_built_at_its_newest_version() {
    let project = Project::new();
    project.manifest(&DEBIAN.folder, "[pip]\npackages = [\"rouge-score\"]");
    project.mlimg("build app.toml").exits(0).says(&["+ pip rouge-score 0.1.2"]);
    let score = "from rouge_score.rouge_scorer import RougeScorer as R; print(R(['rouge1']).score('a b', 'a c')['rouge1'].recall)";
    assert_eq!(project.inside(&format!("python3 -c \"{score}\"")), "0.5");
}

#[test]
fn a_build_gets_the_images_version_of_what_it_is_told_to_and_tools_may_be_source_too() {
    let project = Project::new();
    let setup = "import setuptools, torch, generator\nopen('kernels.py', 'w').write(f'AGAINST = {torch.VERSION}')\n\
        setuptools.setup(name='kernels', version='1', py_modules=['kernels'])";
    let requires = "[build-system]\nrequires = ['setuptools', 'generator']";
    sdist(&project, "wheels", "kernels-1", &[("setup.py", setup), ("pyproject.toml", requires)]);
    let generator = "import setuptools; setuptools.setup(name='generator', version='1', py_modules=['generator'])";
    sdist(&project, "wheels", "generator-1", &[("setup.py", generator), ("generator.py", "")]);
    ["1", "2"].iter().for_each(|version| Wheel::new("torch", version).save(&project));
    project.pip(&DEBIAN.folder, "packages = [\"kernels\", \"torch<2\"]");
    project.mlimg("lock app.toml").exits(1).says(&["No module named 'torch'", "[pip.build.kernels]", "from-image"]);
    project.write("app.toml", project.read("app.toml") + "\n[pip.build.kernels]\nfrom-image = [\"torch\"]");
    project.mlimg("build app.toml --check").ok();
    assert_eq!(
        project.inside("python3 -c 'import kernels; print(kernels.AGAINST)'; ! python3 -c 'import generator'"),
        "1"
    );
}

#[test]
fn a_git_requirement_is_pinned_and_built_under_the_name_and_version_that_it_has() {
    need!("git", "git-lfs");
    let project = Project::new();
    let settings = "[build-system]\nrequires = ['setuptools>=70', 'setuptools-scm']\n[project]\nname = 'real-name'\n\
        dynamic = ['version']\ndependencies = ['six']\n[tool.setuptools_scm]";
    project.write("git/repo.git/python/pyproject.toml", settings);
    let tagged = commit(&project, "repo.git", "echo 'N = 1' >python/real_name.py");
    commit(&project, "repo.git", "git tag v1.2; echo 'N = 2' >python/real_name.py");
    let server = serve(&project, None);
    let address = format!("git+{}/repo.git@v1.2#subdirectory=python", server.url);
    project.write("requirements.txt", &address);
    project.manifest(&DEBIAN.folder, "[pip]\nrequirements = [\"requirements.txt\"]");
    project.mlimg("build app.toml --verify").exits(0).says(&["+ pip real-name 1.2", "+ pip six"]);
    contains(&project.read("app.lock"), &[&tagged]);
    assert_eq!(project.inside("python3 -c 'import real_name; print(real_name.N)'"), "1");

    project.write("requirements.txt", format!("other @ {address}"));
    project.mlimg("lock app.toml").exits(2).says(&["is the package real-name, not other"]);
}

#[test]
fn protect_does_not_bind_build_tools_but_the_bases_own_build_does() {
    let project = Project::new();
    let base = Files::new().installed(Wheel::new("tool", "70")).installed(Wheel::new("torch", "2+nv"));
    let base = Layout::debian(&project).layer(base).save();
    [("tool", "68"), ("torch", "1")].iter().for_each(|(name, version)| Wheel::new(name, version).save(&project));
    let setup = "import setuptools, tool\nopen('mpi.py', 'w').write(f'TOOL = {tool.VERSION}')\n\
        setuptools.setup(name='mpi', version='1', py_modules=['mpi'])";
    sdist(&project, "wheels", "mpi-1", &[("setup.py", setup)]);
    let manifest = |requires: &str| {
        project
            .pip(&base, &format!("packages = ['mpi']\nprotect = ['tool']\n[pip.build.mpi]\nrequires = ['{requires}']"));
    };
    manifest("tool<69");
    project.mlimg("build app.toml").ok();
    assert_eq!(project.inside("python3 -c 'import mpi, tool; print(mpi.TOOL, tool.VERSION)'"), "68 70");
    manifest("torch<2");
    project.mlimg("lock app.toml").exits(1).says(&["torch 2+nv is the base's own build"]);
}
