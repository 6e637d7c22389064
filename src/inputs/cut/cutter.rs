//! From the responses of a build's steps to what its lock keeps of them.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;

use super::downloads::{Cutting, Depth, Download};
use super::recorded::{Kind, Package, Recorded};
use super::serve::served;
use super::{apt, conda, npm, python, refs, rpm};
use crate::inputs::record::{Asked, Response};
use crate::platform::store::Store;

/// Words of a command that may need a package's entry and never its file.
const QUERIES: [&str; 4] = ["remove", "purge", "apt-mark", "apt-cache"];

pub struct Run<'a> {
    /// The position of the nearest run below it, which is an earlier one.
    pub below: Option<usize>,
    pub command: &'a str,
    /// The pins that it ran from.
    pub shown: &'a Recorded,
    /// What it was answered. `None` if those pins are proven, so that it did not run.
    pub responses: Option<&'a [Response]>,
    /// The paths in its layer.
    pub paths: &'a [String],
    pub depth: Depth,
}

/// `earlier` has all that the lock had before. What has not changed is spelled as there.
pub fn cut(store: &Store, runs: &[Run], earlier: &Recorded) -> Result<Vec<Recorded>> {
    let shown: Vec<_> = runs.iter().map(|run| served(run.shown)).collect();
    let answers = |position: usize| runs[position].responses.unwrap_or(&shown[position]);
    let downloads: Vec<_> = (0..runs.len()).map(|position| Download::all_of(position, answers(position))).collect();
    let all_below = |position: usize| std::iter::successors(runs[position].below, |below| runs[*below].below);

    let mut replaced = BTreeSet::new();
    let mut passed_down = vec![(Vec::new(), BTreeSet::new()); runs.len()];
    let mut found = vec![Recorded::default(); runs.len()];
    // apt may fetch its lists in one step and packages in a later one, so those come first.
    for (position, run) in runs.iter().enumerate().rev() {
        let (from_above, mut mentioned) = std::mem::take(&mut passed_down[position]);
        if QUERIES.iter().any(|word| run.command.contains(word)) {
            mentioned.extend(run.command.split(|letter: char| letter.is_whitespace() || ";&|\"'".contains(letter)));
        }
        let mut cutting = Cutting {
            store,
            depth: run.depth,
            run: position,
            responses: answers(position),
            own: &downloads[position],
            below: all_below(position).map(|below| &downloads[below]).collect(),
            from_above,
            mentioned,
            paths: run.paths,
            found: Recorded::default(),
            replaced: BTreeSet::new(),
        };
        match (run.responses, run.depth) {
            (None, _) | (_, Depth::Whole) => keep_shown(&mut cutting, run),
            (Some(_), _) => cut_indexes(&mut cutting, earlier)?,
        }
        let Cutting { from_above: mut debs, mentioned, found: own, replaced: covered, .. } = cutting;
        replaced.extend(covered);
        found[position] = own;
        let Some(below) = run.below else { continue };
        debs.extend(downloads[position].values().cloned());
        if run.responses.is_none() {
            // Which of these it took is not known.
            let pinned = all_below(position).flat_map(|below| Download::all_of(below, &shown[below]).into_values());
            debs.extend(pinned);
        }
        debs.retain(|deb| deb.url().ends_with(".deb") && !is_replaced(&replaced, deb.run, deb.response));
        debs.sort_by_key(|deb| (deb.url(), deb.run));
        debs.dedup_by_key(|deb| (deb.url(), deb.run));
        passed_down[below].0.extend(debs);
        passed_down[below].1.extend(mentioned);
    }

    for (position, (run, found)) in runs.iter().zip(&mut found).enumerate() {
        match run.responses {
            None => found.clone_from(run.shown),
            Some(responses) => add_the_rest(found, position, responses, &downloads[position], &replaced),
        }
        if run.responses.is_some() && run.depth == Depth::Taken {
            refs::cut(store, &mut found.responses)?;
        }
        keep_times(found, earlier);
        found.put_in_order();
    }
    Ok(found)
}

fn is_replaced(replaced: &BTreeSet<(usize, Asked)>, run: usize, response: &Response) -> bool {
    replaced.contains(&(run, response.request.clone()))
}

fn cut_indexes(cutting: &mut Cutting, earlier: &Recorded) -> Result<()> {
    apt::cut(cutting, earlier)?;
    conda::cut(cutting)?;
    npm::cut(cutting)?;
    python::cut(cutting)?;
    rpm::cut(cutting)
}

/// An index that was cut already stays so, as its server may have moved on.
fn keep_shown(cutting: &mut Cutting, run: &Run) {
    cutting.found.indexes.clone_from(&run.shown.indexes);
    cutting.found.packages = run.shown.packages.iter().filter(|package| package.index.is_some()).cloned().collect();
    let listed: BTreeSet<_> = cutting.found.packages.iter().map(|package| package.url.clone()).collect();
    let downloads: Vec<_> = cutting.own.values().chain(&cutting.from_above).cloned().collect();
    for download in downloads.iter().filter(|download| listed.contains(download.url())) {
        cutting.replace(download);
    }
}

/// Adds the responses that no index stands for, and tells the packages among them by their names.
fn add_the_rest(
    found: &mut Recorded,
    run: usize,
    responses: &[Response],
    downloads: &BTreeMap<String, Download>,
    replaced: &BTreeSet<(usize, Asked)>,
) {
    let mut packages = BTreeSet::new();
    for Download { way, response, .. } in downloads.values().filter(|it| !is_replaced(replaced, run, it.response)) {
        let has_plain_headers = response.headers.keys().all(|name| name == "content-type");
        let package = Package::at(&response.request.url).filter(|_| way.is_empty() && has_plain_headers);
        if let Some((package, blob)) = package.zip(response.blob()) {
            let login = response.request.login;
            found.packages.push(Package { sha256: Some(blob.digest), size: Some(blob.size), login, ..package });
            packages.extend([response.request.clone(), response.request.as_head()]);
        }
    }
    let is_left = |response: &&Response| {
        response.page().is_none() && !is_replaced(replaced, run, response) && !packages.contains(&response.request)
    };
    found
        .responses
        .extend(responses.iter().filter(is_left).map(|response| Response { made: None, ..response.clone() }));
}

/// A deb's line then changes only with its version.
fn keep_times(found: &mut Recorded, earlier: &Recorded) {
    let debs = earlier.packages.iter().filter(|package| package.kind == Kind::Apt);
    let times: BTreeMap<_, _> = debs.filter_map(|deb| Some((deb.sha256?, deb.seen.as_ref()?))).collect();
    for deb in found.packages.iter_mut().filter(|package| package.seen.is_some()) {
        if let Some(time) = deb.sha256.and_then(|digest| times.get(&digest)) {
            deb.seen = Some(String::clone(time));
        }
    }
}
