//! Checks that the image's user finds each model, and may read all of it.

use anyhow::Result;

use super::{Verifier, report};
use crate::packages::model::Pin;
use crate::report::Finding;
use crate::text;

/// Prints the snapshot's folder. Without the Hub's client it prints nothing.
const BY_CLIENT: &str = "import importlib.util, os, sys
if importlib.util.find_spec('huggingface_hub'):
    from huggingface_hub import hf_hub_download
    print(hf_hub_download(sys.argv[1], sys.argv[2], local_files_only=True)[:-len(sys.argv[2])])";
const BY_LAYOUT: &str = r#"cd "$HF_HUB_CACHE/$1" && cd "snapshots/$(cat refs/main)" && pwd"#;
const SIZES: &str = r#"cd "$0" && for file; do : <"./$file" && stat -Lc %s "./$file" || exit; done"#;

impl Verifier<'_> {
    pub(super) fn model(&self, pin: &Pin) -> Result<Finding> {
        let (mut folder, mut how) = (pin.folder(), format!("are in {}", pin.to));
        if let Some(first) = pin.files.first().filter(|_| pin.cache) {
            let mut found = self.run([self.python(), "-c", BY_CLIENT, pin.repo.as_str(), first.path.as_str()])?;
            how = format!("are found as {} by the Hub's client", pin.repo);
            if found.code == Some(127) || (found.succeeded() && found.text()?.is_empty()) {
                found = self.run(["/bin/sh", "-c", BY_LAYOUT, "sh", folder.rsplit('/').next().unwrap_or_default()])?;
                how = format!("are in the cache as {}; the image has no huggingface_hub to ask", pin.repo);
            }
            if !found.succeeded() {
                return Ok(report::finding(&found)?.hint(format!("HF_HUB_CACHE must be {}", pin.to)));
            }
            folder = found.text()?.lines().last().unwrap_or_default().trim_end_matches('/').to_owned();
            if !folder.ends_with(pin.commit.as_str()) {
                return Ok(Finding::failed(format!("{} leads to {folder}, and not to {}", pin.repo, pin.commit)));
            }
        }
        let mut wrong = Vec::new();
        for files in pin.files.chunks(500) {
            let names = files.iter().map(|file| file.path.as_str());
            let sizes = self.run(["/bin/sh", "-c", SIZES, &folder].into_iter().chain(names))?;
            if !sizes.succeeded() {
                return report::finding(&sizes);
            }
            let sizes = sizes.text()?;
            let found = files.iter().rev().zip(sizes.lines().rev());
            wrong.extend(found.filter(|(file, size)| size.parse() != Ok(file.size)).map(|(file, _)| &file.path));
        }
        Ok(match wrong.as_slice() {
            [] => Finding::passed(format!("{} files {how}", pin.files.len())),
            _ => Finding::failed(format!("these do not have their locked sizes: {}", text::some_of(&wrong, 5))),
        })
    }
}
