use super::*;

/// It has every key of version 1, as the first release wrote them.
const EVERY_KEY: &str = include_str!("../../../tests/fixtures/every-key.lock");

fn parse(text: &str) -> Lock {
    Lock::parse("a.lock", text).unwrap()
}

#[test]
fn version_1_is_written_as_it_always_was() {
    assert_eq!(parse(EVERY_KEY).to_toml().unwrap(), EVERY_KEY);
}

#[test]
fn version_2_is_written_as_it_always_was() {
    let every_key = include_str!("../../../tests/fixtures/release-2/every-key.lock");
    assert_eq!(parse(every_key).to_toml().unwrap(), every_key);
}

#[test]
fn the_newest_version_keeps_all_that_version_1_has() {
    let mut lock = parse(EVERY_KEY);
    (lock.version, lock.format) = (Format::NEWEST.number, Format::NEWEST);
    assert_eq!(parse(&lock.to_toml().unwrap()), lock);
}

#[test]
fn a_lockfile_is_read_strictly() {
    for (from, to, said) in [
        ("format = 1", "format = 9", "has version 1 and format 9; this mlimg knows 1 to 3"),
        ("[pip.kept]", "[pip.stray]\n'/a' = 'b'\n[pip.kept]", "has a key that version 1 does not have"),
        ("[verify]", "[verify]\nlinks = true", "unknown key `links`"),
    ] {
        let error = Lock::parse("a.lock", &EVERY_KEY.replacen(from, to, 1)).unwrap_err().to_string();
        assert!(error.contains(said), "{error}");
    }
}

#[test]
fn an_images_lock_from_the_future_is_read_as_far_as_it_is_understood() {
    let future = EVERY_KEY
        .replacen("format = 1", "format = 7\ncargo = { packages = [] }", 1)
        .replace("[[pip.package]]", "[[pip.package]]\nlicence = 'MIT'")
        .replace("quantization = \"fp8\"", "quantization = \"fp4\"\nbandwidth = 9");
    let Embedded { lock, unknown } = Embedded::parse(&future).unwrap();
    assert_eq!(
        text::join(unknown, " "),
        "cargo format pip.package.licence verify.gpu.bandwidth verify.gpu.quantization"
    );
    assert_eq!((lock.pip, lock.user), (parse(EVERY_KEY).pip, parse(EVERY_KEY).user));
    assert!(Embedded::parse("format = 7").is_err());
}

#[test]
fn changes_name_each_pin_that_moved() {
    let (old, mut new) = (parse(EVERY_KEY), parse(EVERY_KEY));
    (new.format, new.apt) = (Format::NEWEST, None);
    new.pip.as_mut().unwrap().packages[0].version = "2".parse().unwrap();
    assert_eq!(
        text::join(changes(Some(&old), &new), "\n"),
        "- apt a 1 (the base has 0)\n- apt b removed (the base has 1)\n~ pip a 1 (the base has 0) -> 2 (the base has 0)\n~ format number 1 -> 3"
    );
}
