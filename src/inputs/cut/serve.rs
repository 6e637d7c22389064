//! From what a lock has of a step to the responses that answer it.

use super::recorded::{Kind, Package, Recorded};
use super::{apt, conda, npm, python, rpm};
use crate::inputs::record::{Asked, Made, Response};

/// Sorted by request.
pub fn served(recorded: &Recorded) -> Vec<Response> {
    let mut all = recorded.responses.clone();
    let indexes = recorded.all_indexes();
    for index in &indexes {
        let packages: Vec<_> = recorded.listed_in(index).collect();
        all.extend(match index.kind {
            Kind::Apt => apt::pages(index, &indexes, recorded),
            Kind::Conda => conda::pages(index, &packages),
            Kind::Npm => npm::pages(index, &packages),
            Kind::Pip => python::pages(index, &packages),
            Kind::Rpm => rpm::pages(index, &packages),
        });
    }
    let file = |package: &Package| {
        let snapshot = apt::in_snapshot(package, &indexes);
        let mut response = Response::empty(Asked::get(&package.url), 200);
        response.set_body(package.blob()?);
        Some(Response { made: Some(Made::File { lasts: package.lasts(), snapshot }), ..response })
    };
    all.extend(recorded.packages.iter().filter_map(file));
    all.sort_by(|one, other| one.request.cmp(&other.request));
    all.dedup_by(|later, first| later.request == first.request);
    all
}
