//! The files through which enroot, pyxis and apptainer learn an image's settings, as they do not read its config.

use std::collections::BTreeMap;

use anyhow::Result;

use crate::oci::image::Image;
use crate::text;

/// Without these, enroot's hook gives no GPU, or one without CUDA.
const FOR_GPUS: [(&str, &str); 2] =
    [("NVIDIA_VISIBLE_DEVICES", "all"), ("NVIDIA_DRIVER_CAPABILITIES", "compute,utility")];

/// Each path, with its mode and its text.
pub fn files(image: &Image, origin: &str) -> Result<[(&'static str, u32, String); 6]> {
    let mut variables = BTreeMap::from(FOR_GPUS.map(|(name, value)| (name.to_owned(), value.to_owned())));
    variables.extend(image.environment());
    let (mut environment, mut exports) = (String::new(), String::new());
    for (name, value) in &variables {
        let is_quoted = value.len() > 1 && ['"', '\''].iter().any(|it| value.starts_with(*it) && value.ends_with(*it));
        let fate = match () {
            () if value.contains('\n') || name.contains('\n') => Some("will not have it, as it spans lines"),
            () if name.starts_with("ENROOT_") => Some("drops it"),
            () if value.contains("${") => Some("puts the host's variables into it"),
            () => is_quoted.then_some("takes its quotes off"),
        };
        fate.iter().for_each(|fate| tracing::warn!("the variable {name}: enroot {fate}"));
        if !format!("{name}{value}").contains('\n') {
            environment += &format!("{name}={value}\n");
        }
        if name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
            && !name.starts_with(|c: char| c.is_ascii_digit())
        {
            let value = shlex::try_quote(value)?;
            // What apptainer takes from the host wins, as with the images that it converts itself.
            exports += &match name.as_str() {
                "PATH" => format!("export PATH={value}\n"),
                _ => format!("[ -n \"${{{name}+set}}\" ] || export {name}={value}\n"),
            };
        }
    }
    let volumes: BTreeMap<String, serde_json::Value> = image.setting("Volumes");
    let escaped =
        |path: &String| path.replace('\\', "\\134").replace(' ', "\\040").replace('\t', "\\011").replace('\n', "\\012");
    // enroot looks for a mount's source on the host, and only for its target in the image.
    let mount = |path: String| format!("${{ENROOT_ROOTFS}}{path} {path} none x-create=dir,bind,rw,nosuid,nodev\n");
    let mounts = volumes.keys().map(|path| escaped(&format!("/{}", path.trim_start_matches('/')))).map(mount);
    Ok([
        ("etc/environment", 0o644, environment),
        ("etc/fstab", 0o644, mounts.collect()),
        ("etc/rc", 0o644, start_script(image, origin)?),
        (
            "etc/rc.local",
            0o644,
            "# Commands in this file run when a container starts, before its entry point.\n".into(),
        ),
        (".singularity.d/env/10-docker2singularity.sh", 0o755, exports),
        (".singularity.d/runscript", 0o755, "#!/bin/sh\nexec /bin/sh /etc/rc \"$@\"\n".into()),
    ])
}

fn start_script(image: &Image, origin: &str) -> Result<String> {
    let entry_point = image.entry_point();
    let mut cmd: Vec<String> = image.setting("Cmd");
    if entry_point.is_empty() && cmd.is_empty() {
        cmd.push("/bin/sh".into());
    }
    let quoted = |words: &[String]| shlex::try_join(words.iter().map(String::as_str));
    let labels: BTreeMap<String, String> = image.setting("Labels");
    let comments =
        std::iter::once(origin.to_owned()).chain(labels.iter().map(|(name, value)| format!("{name} {value}")));
    let comments = text::join(comments.map(|line| format!("# {}\n", line.replace(char::is_control, " "))), "");
    let workdir = Some(image.setting::<String>("WorkingDir")).filter(|it| !it.is_empty()).unwrap_or("/".into());
    let (workdir, entry_point, cmd) = (shlex::try_quote(&workdir)?, quoted(&entry_point)?, quoted(&cmd)?);
    Ok(format!(
        "{comments}mkdir -p {workdir} 2>/dev/null
cd {workdir} && unset OLDPWD || exit 1
[ ! -s /etc/rc.local ] || . /etc/rc.local
[ $# -gt 0 ] || set -- {cmd}
exec {entry_point} \"$@\"
"
    ))
}
