//! The shell steps of the GitHub action and of the example pipelines, against a registry on the loopback address.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::need;
use crate::support::images::DEBIAN;
use crate::support::servers::{Registry, Response, Server, like_gitlab};
use crate::support::wheels::Wheel;
use crate::support::{MLIMG, Outcome, Project, contains, gpu};

const REPOSITORY: &str = env!("CARGO_MANIFEST_DIR");

fn yaml(path: &str) -> Value {
    serde_saphyr::from_str(&std::fs::read_to_string(format!("{REPOSITORY}/{path}")).unwrap()).unwrap()
}

/// A checkout with a locked manifest, a stand-in GPU, and a cosign that needs no identity service.
fn checkout() -> Project {
    let project = Project::new();
    gpu::driver(&project);
    gpu::cdi(&project, "");
    project.write("images/app.toml", format!("base.image = 'oci:{}'\nuser.name = 'me'", DEBIAN.folder.display()));
    project.write("bin/cosign", "#!/bin/sh\n[ $1 != login ] || cat >/dev/null; echo \"$@\" >>signed");
    project.shell("chmod +x bin/cosign; $MLIMG lock images/app.toml; touch output; echo $PWD/bin >path").ok();
    project
}

/// What a runner does with a job's steps. Other actions than mlimg's are left out.
struct Runner<'a> {
    project: &'a Project,
    context: BTreeMap<String, String>,
    variables: Vec<(&'static str, String)>,
}

impl Runner<'_> {
    fn filled(&self, value: &Value) -> String {
        let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        let fill = |part: &str| match part.split_once(" }}") {
            Some((expression, rest)) => {
                let mut values = expression.split(" || ").filter_map(|name| self.context.get(name));
                format!("{}{rest}", values.find(|value| !value.is_empty()).map_or("", String::as_str))
            }
            None => part.to_owned(),
        };
        text.split("${{ ").map(fill).collect()
    }

    fn run(&mut self, job: &Value) {
        for step in job["steps"].as_array().unwrap() {
            if step["uses"].as_str().is_some_and(|action| action.contains("/mlimg@")) {
                let action = yaml("action.yml");
                for (name, input) in action["inputs"].as_object().unwrap() {
                    let given = [&step["with"][name], &input["default"]].into_iter().find(|value| !value.is_null());
                    let value = given.map(|value| self.filled(value)).unwrap_or_default();
                    self.context.insert(format!("inputs.{name}"), value.replace("ghcr.io", &self.context["registry"]));
                }
                self.run(&action["runs"]);
            } else if let Some(script) = step["run"].as_str() {
                let path = self.project.read("path").replace('\n', ":") + &std::env::var("PATH").unwrap();
                let mut command = self.project.command("bash");
                command.args(["-eo", "pipefail", "-c", script]).env("PATH", path).envs(self.variables.clone());
                let tables = [&job["env"], &step["env"]].into_iter().filter_map(Value::as_object);
                Outcome::of(command.envs(tables.flatten().map(|(name, value)| (name, self.filled(value))))).ok();
            }
        }
    }
}

#[test]
fn the_github_examples_install_a_release_build_verify_and_publish() {
    need!("actionlint", "docker-registry", "gcc", "root");
    let project = checkout();
    project.shell(&format!("actionlint '{REPOSITORY}'/examples/github-actions/*.yml")).ok();
    // A release whose wheel starts the binary under test.
    let wheel = Wheel::new("mlimg", "0.1.0")
        .file("mlimg-0.1.0.data/scripts/mlimg", format!("#!/bin/sh\nexec '{MLIMG}' \"$@\""));
    wheel.save(&project);
    project.shell("cd wheels; python3 -m zipfile -e *.whl x; chmod +x x/*/scripts/*; rm *.whl; cd x; python3 -m zipfile -c ../a.whl *").ok();
    let bytes = std::fs::read(project.path("wheels/a.whl")).unwrap();
    let github = Server::start(move |request| match &*request.path {
        _ if request.header("authorization") != "Bearer t0ken" => Response::new(401, ""),
        "/repos/owner/mlimg/releases/tags/v0.1.0" => {
            let name = format!("mlimg-0.1.0-py3-none-linux_{}.whl", std::env::consts::ARCH);
            Response::new(
                200,
                json!({"assets": [{"name": name, "url": format!("http://{}/asset", request.header("host"))}]})
                    .to_string(),
            )
        }
        "/asset" => Response::new(200, bytes.clone()),
        _ => Response::new(404, ""),
    });
    let registry = Registry::start(&project, None);
    let context = [
        ("registry", &*registry.host),
        ("github.action_ref", "v0.1.0"),
        ("github.action_repository", "owner/mlimg"),
        ("github.repository", "Team/App"),
        ("github.sha", "abc"),
        ("github.token", "t0ken"),
    ];
    let file = |name| project.path(name).display().to_string();
    let mut variables =
        vec![("GITHUB_PATH", file("path")), ("GITHUB_OUTPUT", file("output")), ("RUNNER_TEMP", file(""))];
    variables.extend([("GITHUB_API_URL", github.url.clone()), ("GITHUB_ACTION_PATH", REPOSITORY.into())]);
    // So that nothing is deleted, even if this runs on GitHub.
    variables.push(("RUNNER_ENVIRONMENT", "self-hosted".into()));
    let mut runner = Runner {
        project: &project,
        context: context.map(|(name, value)| (name.into(), value.into())).into(),
        variables,
    };

    let jobs = &yaml("examples/github-actions/image.yml")["jobs"];
    runner.run(&jobs["build"]);
    let image = project.read("output").lines().find_map(|line| line.strip_prefix("image=")).unwrap().to_owned();
    runner.context.insert("needs.build.outputs.image".into(), image.clone());
    runner.run(&jobs["publish"]);
    contains(&project.read("signed"), &[&image]);
    project.mlimg(&format!("diff {image} {}/team/app:latest", registry.host)).ok();
    assert!(project.path("registry/docker/registry/v2/repositories/team/app-cache").exists());
    runner.run(&yaml("examples/github-actions/upgrade.yml")["jobs"]["upgrade"]);
    contains(&project.read("changes.md"), &["```diff"]);

    assert!(!project.path("docker/cli-plugins").exists());
    runner.run(&yaml("examples/github-actions/docker.yml")["jobs"]["build"]);
    contains(&project.shell("docker/cli-plugins/docker-buildx buildx version").ok(), &["mlimg"]);
}

#[test]
fn the_gitlab_example_survives_a_registry_that_refuses_artifact_types() {
    need!("docker-registry", "gcc", "root");
    let (project, pipeline) = (checkout(), yaml("examples/gitlab-ci/.gitlab-ci.yml"));
    let registry = Registry::start(&project, None);
    let gitlab = like_gitlab(&registry);
    project.shell("ln -s $MLIMG bin/mlimg; git init -q; git add images; touch image.env").ok();
    for job in ["build", "publish", "upgrade"] {
        let lines = [&pipeline["default"]["before_script"], &pipeline[job]["script"]]
            .map(|lines| lines.as_array().unwrap().clone());
        let script: Vec<_> = lines.iter().flatten().map(|line| line.as_str().unwrap()).collect();
        let start = format!(
            "set -a; . ./image.env; TMPDIR=$PWD PATH=$PWD/bin:$PATH CI_COMMIT_SHA=abc CI_REGISTRY_IMAGE={}/app",
            gitlab.host
        );
        project.shell(&format!("{start}\n{}", script.join("\n"))).ok();
    }
    project.mlimg(&format!("diff images/app.lock {}/app:latest", registry.host)).ok();
}
