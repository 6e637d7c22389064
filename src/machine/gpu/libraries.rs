//! Libraries that get in the way of the host's driver or of the base's own builds.

use std::collections::BTreeMap;

use crate::oci::layer::{Shape, Tree};

/// Whether this file comes from the host, with the GPU.
pub fn is_drivers(file_name: &str) -> bool {
    ["libcuda.so", "libcudadebugger.so", "libnvidia-", "libnvcuvid.so", "libnvoptix.so"]
        .iter()
        .any(|start| file_name.starts_with(start))
}

/// Whether this Debian or Ubuntu package has the driver's libcuda or libnvidia-ml.
pub fn is_driver_package(name: &str) -> bool {
    let is_debians = |end| name.starts_with("libnvidia-") && name.ends_with(end);
    name.starts_with("libnvidia-compute") || name == "libcuda1" || is_debians("-ml1") || is_debians("-cuda1")
}

/// Such as `libucp.so.0`, from any of that library's file names.
fn soname(path: &str) -> Option<&str> {
    let name = path.rsplit('/').next().filter(|name| name.starts_with("lib"))?;
    let version = name.find(".so.")? + ".so.".len();
    Some(&name[..name[version..].find('.').map_or(name.len(), |end| version + end)])
}

/// The libraries that a base has outside dpkg's folders, as NGC has HPC-X, and only there.
pub struct OwnBuilds(BTreeMap<String, String>);

impl OwnBuilds {
    pub fn of(base: &Tree) -> Self {
        let (mut found, mut todo) = (BTreeMap::new(), vec!["/opt".to_owned(), "/usr/local".to_owned()]);
        while let Some(folder) = todo.pop() {
            for (name, node) in base.get(&folder).into_iter().flat_map(|node| &node.children) {
                // Python packages load their copies by path.
                if node.shape == Shape::Folder && !name.ends_with("-packages") {
                    todo.push(format!("{folder}/{name}"));
                } else if let Some(soname) =
                    soname(name).filter(|_| folder.ends_with("/lib") || folder.ends_with("/lib64"))
                {
                    found.entry(soname.to_owned()).or_insert_with(|| folder.clone());
                }
            }
        }
        let system = ["x86_64", "aarch64"].map(|machine| format!("/usr/lib/{machine}-linux-gnu"));
        found.retain(|soname, _| system.iter().all(|folder| base.get(&format!("{folder}/{soname}")).is_none()));
        Self(found)
    }

    /// A warning for each of them of which `added` has a second copy on the system's search path.
    pub fn shadowed_by<'a>(&self, added: impl Iterator<Item = &'a str>) -> Vec<String> {
        let on_path = added.filter(|path| path.rsplit('/').nth(1).is_some_and(|folder| folder.ends_with("-linux-gnu")));
        let twice: BTreeMap<_, _> = on_path
            .filter_map(|path| Some((self.0.get_key_value(soname(path)?)?, path.trim_start_matches('/'))))
            .collect();
        let warn = |((soname, folder), path)| {
            format!("/{path} can shadow the base's {soname} in {folder}; leave its apt package out")
        };
        twice.into_iter().map(warn).collect()
    }
}
