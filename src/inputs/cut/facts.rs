//! A step's downloads as people speak of them.

use super::recorded::Recorded;
use crate::inputs::record::Response;
use crate::inputs::record::git::protocol::repository_of;

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Fact {
    /// Such as `pip`, `git` or `download`.
    pub kind: &'static str,
    pub name: String,
    pub version: String,
}

/// The kind and the name of what a response is a part of.
pub fn subject_of(response: &Response) -> (&'static str, &str) {
    let url = response.request.url.as_str();
    let in_hub = || {
        let path = url.splitn(4, '/').nth(3)?;
        let of_api = path.strip_prefix("api/models/").and_then(|rest| {
            let end = ["/revision/", "/tree/", "/paths-info/", "?"].iter().filter_map(|mark| rest.find(mark)).min();
            rest.get(..end.unwrap_or(rest.len()))
        });
        of_api.or_else(|| Some(path.split_once("/resolve/")?.0))
    };
    match (repository_of(url), in_hub()) {
        (Some(repository), _) => ("git", repository),
        (_, Some(repository)) => ("model", repository),
        _ => ("download", url),
    }
}

/// As `--upgrade` takes it: the whole name, or the last part of a repository's or a file's.
pub fn names_of(response: &Response) -> [&str; 2] {
    let (_, name) = subject_of(response);
    [name, name.rsplit('/').next().unwrap_or_default().trim_end_matches(".git")]
}

impl Recorded {
    pub fn facts(&self) -> impl Iterator<Item = Fact> {
        let fetched = self.packages.iter().filter(|package| package.sha256.is_some());
        let packages =
            fetched.map(|it| Fact { kind: it.kind.label(), name: it.name.clone(), version: it.version.clone() });
        let of_response = |response: &Response| {
            let (kind, name) = subject_of(response);
            let version = match kind {
                "download" => {
                    response.sha256.filter(|_| response.is_success() && !name.ends_with(".metadata"))?.short()
                }
                // A partial clone asks for files later, in packs that name no commit.
                _ => response.commit()?.get(..12)?.to_owned(),
            };
            Some(Fact { kind, name: name.to_owned(), version })
        };
        packages.chain(self.responses.iter().filter_map(of_response))
    }

    /// All that `--upgrade` can let go of.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.packages.iter().map(|package| package.name.as_str()).chain(self.responses.iter().flat_map(names_of))
    }
}
