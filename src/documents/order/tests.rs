use super::*;

/// A lock on a base of two layers. Each pin is a name, a size in MiB, and its further keys.
fn lock(image: &str, pins: &[(&str, u64, &str)], rest: &str) -> Lock {
    let hash = "0".repeat(64);
    let pin = |(name, size, keys): &(&str, u64, &str)| {
        format!("[[pip.package]]\nname = '{name}'\nversion = '1'\nsha256 = '{hash}'\nsize = {}\n{keys}\n", size << 20)
    };
    let scheme = ["executable", "cache-tag", "purelib", "platlib", "scripts", "data", "headers"]
        .map(|key| format!("{key} = ''\n"))
        .concat();
    let text = format!(
        "version = 1\nformat = 1\n[image]\nname = 'a'\nplatform = 'linux/amd64'\n{image}\n[base]\ndigest = '{hash}'\nlayers = 2\n\
         [pip]\nbytecode = true\n[pip.python]\nversion = '3'\n{scheme}{}{rest}",
        pins.iter().map(pin).collect::<String>()
    );
    Lock::parse("test", &text).unwrap()
}

fn grouped(lock: &Lock, deletes: bool) -> String {
    let layers = budget::wheel_layers(lock, deletes).unwrap();
    text::join(layers.iter().map(|pins| text::join(pins.iter().map(|pin| &pin.name), " ")), " | ")
}

const STEPS: &str = "[[copy]]\nlink = 'a'\nto = '/late'\nlate = true\n[[copy]]\nfrom = 'step:make/a'\nto = '/output'\n\
    [[copy]]\nlink = 'a'\nto = '/early'\n[[step]]\nname = 'make'\nrun = ''\nwheels = ['*']\n[[step]]\nname = 'tidy'\nrun = ''\n";

#[test]
fn what_changes_often_comes_last() {
    let lock = lock("", &[("torch", 9, ""), ("app", 0, "late = true")], &format!("{STEPS}[apt.removed]\na = '1'"));
    let describe = |part: &Part| match part {
        Part::Wheels { pins, .. } => wheels_label(pins),
        Part::StepWheels(step) => format!("wheels of {}", step.name),
        other => other.label(),
    };
    let labels: Vec<_> = parts(&lock).iter().map(describe).filter(|label| !label.is_empty()).collect();
    assert_eq!(
        labels.join(", "),
        "apt packages, copy /early, pip torch==1, step make, wheels of make, copy /output, step tidy, pip app==1, copy /late, user and lock"
    );
}

#[test]
fn a_layer_is_traced_to_the_part_that_locked_its_wheels() {
    let lock = lock("", &[("torch", 9, ""), ("app", 0, "late = true")], STEPS);
    let parts = parts(&lock);
    let pins = |label| installer_of(&parts, label).map(|position| wheels_label(parts[position].pins()));
    assert_eq!(pins("pip app==1").unwrap(), "pip app==1");
    assert_eq!((pins("pip built-by-a-step==1"), pins("copy /late")), (None, None));
}

#[test]
fn large_wheels_lie_alone_until_layers_run_short() {
    let pins = [("torch", 900, ""), ("numpy", 9, ""), ("six", 0, ""), ("app", 0, "late = true")];
    assert_eq!(grouped(&lock("", &pins, ""), false), "numpy | torch | six | app");
    assert_eq!(grouped(&lock("max-layers = 6", &pins, ""), false), "torch | numpy six | app");
    assert_eq!(grouped(&lock("max-layers = 6", &pins, ""), true), "numpy six torch | app");
    assert_eq!(grouped(&lock("max-layers = 4", &pins, ""), false), "app numpy six torch");
}

#[test]
fn a_new_size_or_another_package_moves_no_small_wheel() {
    let names = ["a", "b", "c", "d", "e", "f", "g", "h", "i", "j"].map(|name| (name, 0, ""));
    let before = grouped(&lock("", &names, ""), false);
    let after = grouped(&lock("", &[&names[1..], &[("a", 7, ""), ("z", 99, "")]].concat(), ""), false);
    assert_eq!(after, format!("z | {before}"));
}

#[test]
fn a_plan_that_cannot_fit_names_what_it_needs() {
    let pins = [("torch", 9, ""), ("app", 0, "late = true\nreplaces = '0'")];
    assert_eq!(grouped(&lock("max-layers = 12", &pins, STEPS), false), "torch | app");
    let error = budget::wheel_layers(&lock("max-layers = 11", &pins, STEPS), false).unwrap_err();
    assert_eq!(error.to_string(), "the image needs 12 layers, 2 of them the base's, and may have 11");
}
