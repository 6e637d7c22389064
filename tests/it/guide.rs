//! The guide's commands and recipes, as they are written.

use crate::need;
use crate::support::servers::Registry;
use crate::support::{MLIMG, Project};

fn blocks(language: &str) -> Vec<&'static str> {
    let all = include_str!("../../docs/guide.md").split("```").skip(1).step_by(2);
    all.filter_map(|block| block.strip_prefix(language)).collect()
}

fn follow(project: &mut Project, commands: &[&str]) {
    let registry = Registry::start(project, None);
    let folder = std::path::Path::new(MLIMG).parent().unwrap().display();
    project.variables.push(("PATH", format!("{folder}:{}", std::env::var("PATH").unwrap())));
    project.variables.push(("IMAGE", format!("{}/app:1", registry.host)));
    let script = format!("cd code\n{}", commands.concat());
    project.shell(&script).exits(0).says(&["0 failed", "Python 3.", "Pushed", "up to date"]);
}

#[test]
fn from_a_folder_to_a_registry_and_the_recipes_for_uv_and_conda() {
    need!("docker-registry");
    let (mut project, commands, recipes) = (Project::new(), blocks("sh"), blocks("toml"));
    let text =
        "[project]\nname = 'app'\nversion = '1'\ndependencies = ['iniconfig']\noptional-dependencies.serve = ['six']
        [build-system]\nrequires = ['flit_core']\nbuild-backend = 'flit_core.buildapi'";
    project.write("code/pyproject.toml", text);
    project.write("code/app.py", "");
    project.write("code/environment.yml", "dependencies:\n  - python=3.12\n  - pip:\n    - six");
    project.share_uv(".");
    project.shell("./uv lock --no-cache --project code --python /usr/bin/python3").ok();
    follow(&mut project, &commands);
    project.shell("cd code; $MLIMG run -- python3 -I -c 'import app, iniconfig'").ok();
    for (recipe, proof) in
        recipes.iter().zip(["python3.12 -I -c 'import app, six'", "sh -ec 'jq -n 1; python3 -m six'"])
    {
        project.write("code/app.toml", recipe);
        project.shell(&format!("cd code; $MLIMG build app.toml; $MLIMG run -- {proof}")).ok();
    }
    assert!(include_str!("../../examples/cuda-extension/cuda-extension.toml").ends_with(recipes[2]));
}

#[test]
#[ignore = "it downloads CUDA and compiles for minutes"]
fn the_recipe_for_a_cuda_extension() {
    need!("docker-registry");
    let mut project = Project::new();
    project.shell(&format!("cp -r '{}/examples/cuda-extension' code", env!("CARGO_MANIFEST_DIR"))).ok();
    project.write("code/app.toml", blocks("toml")[2]);
    follow(&mut project, &blocks("sh")[1..]);
}
