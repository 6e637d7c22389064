use super::AnyLock;
use super::dockerfile::{Build, DockerfileLock};
use super::pins::{ImagePin, Pins, StepPin};
use crate::documents::manifest::Proof;
use crate::inputs::cut::Recorded;
use crate::inputs::record::Response;
use crate::oci::image::Platform;
use crate::platform::store::Digest;

fn build(target: &str) -> Build {
    toml::from_str(&format!("id = '{target}'\ncontext = '.'\nplatform = 'linux/amd64'\ntarget = '{target}'")).unwrap()
}

/// One image, and a step for each path.
fn pins(paths: &[&str]) -> Pins {
    let step = |path: &&str| {
        let response = format!("status = 200\nrequest = {{ url = 'http://h.test/{path}', method = 'GET' }}");
        StepPin {
            recorded: Recorded::whole(vec![toml::from_str::<Response>(&response).unwrap()]),
            proof: Some(Proof { inputs: Digest::of(path), files: Digest::of(path), needs_secrets: false }),
            ..StepPin::blank(path, "1-run", &format!("get {path}"))
        }
    };
    let image = ImagePin::new("base".into(), Platform::Amd64, Digest::of("base"), false);
    Pins { images: vec![image], sources: Vec::new(), steps: paths.iter().map(step).collect() }
}

fn with_two_targets() -> DockerfileLock {
    let mut lock = DockerfileLock::new("Dockerfile".into()).unwrap();
    lock.set(build("cpu"), pins(&["shared", "cpu"]), Default::default());
    lock.set(build("gpu"), pins(&["shared", "gpu"]), Default::default());
    lock
}

fn stages_for(lock: &DockerfileLock, target: &str) -> Vec<String> {
    lock.pins_for(&build(target)).steps.into_iter().map(|pin| pin.stage).collect()
}

#[test]
fn targets_share_their_pins_and_each_gets_its_own_first() {
    let lock = with_two_targets();
    assert_eq!(stages_for(&lock, "cpu"), ["cpu", "shared", "gpu"]);
    assert_eq!(stages_for(&lock, "gpu"), ["gpu", "shared", "cpu"]);
    let text = lock.to_toml().unwrap();
    assert_eq!([text.matches("h.test/shared").count(), text.matches("[[image]]").count()], [1, 1]);
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("Dockerfile.lock");
    lock.write(&path).unwrap();
    assert!(matches!(AnyLock::read(&path).unwrap(), AnyLock::Pins(read) if *read == lock));
}

#[test]
fn a_pin_goes_when_no_build_has_it() {
    let mut lock = with_two_targets();
    lock.set(build("cpu"), pins(&["new"]), Default::default());
    assert_eq!(stages_for(&lock, "cpu"), ["new", "gpu", "shared"]);
}

#[test]
fn the_same_pins_again_change_nothing() {
    let mut lock = with_two_targets();
    let before = lock.to_toml().unwrap();
    lock.set(build("cpu"), pins(&["shared", "cpu"]), Default::default());
    assert_eq!(lock.to_toml().unwrap(), before);
}
