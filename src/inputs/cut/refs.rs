//! A git server's list of its branches and tags, which for a large project has thousands.

use std::collections::BTreeSet;

use anyhow::Result;

use crate::inputs::record::Response;
use crate::inputs::record::git::protocol;
use crate::platform::store::Store;

/// Keeps the refs that lead to what the step has fetched.
pub fn cut(store: &Store, responses: &mut [Response]) -> Result<()> {
    let mut wanted = BTreeSet::new();
    for pack in responses.iter().filter(|response| response.is_pack()) {
        let request = pack.request.body.filter(|body| store.find(body).is_some());
        let request = request.map(|body| store.read(&body)).transpose()?.unwrap_or_default();
        let repository = protocol::repository_of(&pack.request.url).unwrap_or_default();
        wanted.extend(protocol::wants(&request).map(|id| (repository.to_owned(), id.to_owned())));
    }
    for list in responses.iter_mut().filter(|response| response.is_success() && !response.is_pack()) {
        let Some(repository) = protocol::repository_of(&list.request.url) else { continue };
        let ids: BTreeSet<_> = wanted.iter().filter(|(of, _)| of == repository).map(|(_, id)| id.as_str()).collect();
        let Some(blob) = list.blob().filter(|blob| !ids.is_empty() && store.has(blob)) else { continue };
        let body = store.read(&blob.digest)?;
        let lines: Vec<_> = protocol::lines(&body).collect();
        if lines.iter().map(Vec::len).sum::<usize>() == body.len() {
            list.set_body(store.put(with_only(&lines, &ids).as_slice())?);
        }
    }
    Ok(())
}

fn with_only(lines: &[Vec<u8>], ids: &BTreeSet<&str>) -> Vec<u8> {
    // In the protocol's first version, what a tag leads to has a line of its own.
    fn name_in(line: &[u8]) -> Option<&str> {
        protocol::ref_in(line).map(|name| name.trim_end_matches("^{}"))
    }
    let has_an_id =
        |line: &&Vec<u8>| String::from_utf8_lossy(&line[4..]).split([' ', ':', '\n']).any(|it| ids.contains(it));
    let mut names: BTreeSet<_> = lines.iter().filter(has_an_id).filter_map(|line| name_in(line)).collect();
    // The first line may also say what the server can do.
    names.extend(lines.iter().find_map(|line| name_in(line)));
    lines.iter().filter(|line| name_in(line).is_none_or(|name| names.contains(name))).flatten().copied().collect()
}
