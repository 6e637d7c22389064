use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use super::*;
use crate::oci::layer::list;

/// One entry of each kind, in order.
fn packed(store: &Store) -> Layer {
    let file = |path: &OsStr, size| Entry::new(path, Kind::File { size }, 0o4755).owned_by(3, 4);
    let with_attribute = Entry { xattrs: [("user.a".into(), vec![0, 1])].into(), ..file("d/a".as_ref(), 5) };
    let link = Entry { path: "d/b".into(), kind: Kind::HardLink("d/a".into()), ..with_attribute.clone() };
    let entries = [
        (Entry::new("d", Kind::Folder, 0o700), ""),
        (Entry::whiteout(Path::new("d/gone")), ""),
        (with_attribute, "first"),
        (link, ""),
        (file("d/empty".as_ref(), 0), ""),
        (Entry::new("d/pipe", Kind::Fifo, 0o600), ""),
        (Entry::new("d/to", Kind::Symlink("../x".into()), 0o777), ""),
        (file(OsStr::from_bytes(b"d/\xFF"), 5), "first"),
    ];
    let mut writer = LayerWriter::new(store).unwrap();
    entries.iter().for_each(|(entry, text)| writer.append(entry, text.as_bytes()).unwrap());
    writer.finish().unwrap()
}

#[test]
fn a_layer_comes_back_whole_from_its_loose_form() {
    let folder = tempfile::tempdir().unwrap();
    let store = Store::open(folder.path()).unwrap();
    let packed = packed(&store);
    let listing = list(&store, &packed).unwrap();
    let layer = Loose::read(&store, &packed).unwrap().save(&store).unwrap();
    assert_eq!(list(&store, &layer).unwrap(), listing);

    let loose = Loose::read(&store, &layer).unwrap();
    let mut tar = Vec::new();
    loose.write_tar(&store, &mut tar).unwrap();
    assert_eq!(Digest::of(tar), packed.diff_id);
    assert_eq!(loose.compress(&store, &Streams::default(), 2).unwrap(), packed);
}

#[test]
fn a_layer_whose_contents_are_gone_is_not_at_hand() {
    let folder = tempfile::tempdir().unwrap();
    let store = Store::open(folder.path()).unwrap();
    let loose = Loose::read(&store, &packed(&store)).unwrap();
    let layer = loose.save(&store).unwrap();
    assert!(layer.is_at_hand(&store));
    std::fs::remove_file(store.checked_path(&loose.holders()[0].digest).unwrap()).unwrap();
    assert!(!layer.is_at_hand(&store));
}

#[test]
fn a_place_with_other_bytes_is_an_error() {
    let folder = tempfile::tempdir().unwrap();
    let store = Store::open(folder.path()).unwrap();
    let content = Fingerprint::of(b"right".as_slice(), |_| Ok(())).unwrap();
    let read = |text: &str| {
        let place = Place::whole(store.put(text.as_bytes()).unwrap());
        io::read_to_string(place.open(&store, content).unwrap()).ok()
    };
    assert_eq!([read("right"), read("wrong"), read("righ")], [Some("right".into()), None, None]);
}
