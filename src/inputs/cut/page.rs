//! The responses that are made from a lock's indexes.

use crate::inputs::record::{Asked, Made, Response};

pub fn page(request: Asked, content_type: &str, text: String) -> Response {
    Response {
        headers: [("content-type".into(), content_type.into())].into(),
        made: Some(Made::Page { text, signed: None }),
        ..Response::empty(request, 200)
    }
}

/// For the other forms of an index, which a client tries first.
pub fn absent(url: &str) -> Response {
    Response { status: 404, ..page(Asked::get(url), "text/plain", String::new()) }
}

/// The value of `name` in an entry of the form `Name: value; Other: value`.
pub fn field<'a>(entry: &'a str, name: &str) -> Option<&'a str> {
    entry.split("; ").find_map(|pair| pair.strip_prefix(name)?.strip_prefix(": "))
}
