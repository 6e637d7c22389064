//! Keeps the values of build arguments out of a Dockerfile's lock, and out of an image's copy of that.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use url::{Position, Url};

use super::Lock;
use super::pins::Pins;
use crate::inputs::record::Response;
use crate::packages::source;
use crate::platform::WebUrl;
use crate::platform::store::Digest;

/// A shorter value, such as a version, is left in a URL.
const SHORTEST: usize = 12;

const MASK_START: &str = "mlimg-argument-";

/// Each value that is long enough, with the text that takes its place in a URL. The longest comes first.
pub struct Masks(Vec<(String, String)>);

/// What is left of a value once it is part of a recorded URL.
fn spellings(value: &str) -> Vec<String> {
    if let Some(url) = Url::parse(value).ok().filter(|url| url.has_host()) {
        return vec![url[Position::BeforeHost..Position::AfterQuery].trim_end_matches('/').to_owned()];
    }
    let mut url = Url::parse("http://host").expect("this is a URL");
    url.set_path(value);
    let in_query = url::form_urlencoded::byte_serialize(value.as_bytes()).collect();
    vec![value.trim_matches('/').to_owned(), url.path().trim_matches('/').to_owned(), in_query]
}

impl Masks {
    /// With a `salt`, a mask has a hash that tells one value from another.
    pub fn new(arguments: &BTreeMap<String, String>, salt: Option<&str>) -> Self {
        let mut masks = Vec::new();
        for (name, value) in arguments.iter().filter(|(_, value)| value.len() >= SHORTEST) {
            // It may stand where a host's name does.
            let name = name.to_lowercase().replace(|letter: char| !letter.is_ascii_alphanumeric(), "-");
            for text in spellings(value).into_iter().filter(|text| !text.is_empty()) {
                let hash = salt.map(|salt| format!("-{}", Digest::of(format!("{salt} {text}")).short()));
                // A URL that ends in a host's name would gain a slash.
                let path = if text.contains('/') { "/-" } else { "" };
                let mask = format!("{MASK_START}{name}{}{path}", hash.unwrap_or_default());
                masks.push((text, mask));
            }
        }
        masks.sort_by_key(|(text, _)| std::cmp::Reverse(text.len()));
        masks.dedup();
        Self(masks)
    }

    fn hidden(&self, url: &str) -> String {
        self.0.iter().fold(url.to_owned(), |url, (text, mask)| url.replace(text, mask))
    }

    /// The mask of another value stays, so its pin matches nothing.
    fn revealed(&self, url: &str) -> String {
        self.0.iter().rfold(url.to_owned(), |url, (text, mask)| url.replace(mask, text))
    }

    pub fn hide_in_description(&self, lock: &mut Lock) -> Result<()> {
        let responses = lock.steps.iter_mut().flat_map(|step| &mut step.responses);
        edit_urls(responses, lock.sources.values_mut(), &|url| self.hidden(url))
    }

    pub fn hide(&self, pins: Pins) -> Result<Pins> {
        edit_pins(pins, &|url| self.hidden(url))
    }

    pub fn reveal(&self, pins: Pins) -> Result<Pins> {
        let mut pins = edit_pins(pins, &|url| self.revealed(url))?;
        for step in &mut pins.steps {
            // An index must not list a mask.
            let is_masked = |texts: [&String; 4]| texts.iter().any(|text| text.contains(MASK_START));
            step.recorded.packages.retain(|it| !is_masked([&it.name, &it.version, &it.url, &it.entry]));
            step.recorded.put_in_order();
        }
        Ok(pins)
    }
}

fn edit_pins(mut pins: Pins, edit: &dyn Fn(&str) -> String) -> Result<Pins> {
    pins.images.iter_mut().for_each(|image| image.name = edit(&image.name));
    for recorded in pins.steps.iter_mut().map(|step| &mut step.recorded) {
        let of_indexes = recorded.indexes.iter_mut().flat_map(|index| [&mut index.url, &mut index.frame]);
        let of_packages = recorded.packages.iter_mut().flat_map(|package| {
            [&mut package.name, &mut package.version, &mut package.url, &mut package.entry]
                .into_iter()
                .chain(&mut package.index)
        });
        of_indexes.chain(of_packages).for_each(|text| *text = edit(text));
    }
    edit_urls(pins.steps.iter_mut().flat_map(|step| &mut step.recorded.responses), pins.sources.iter_mut(), edit)?;
    Ok(pins)
}

fn edit_urls<'a>(
    responses: impl Iterator<Item = &'a mut Response>,
    sources: impl Iterator<Item = &'a mut source::Pin>,
    edit: &dyn Fn(&str) -> String,
) -> Result<()> {
    for response in responses {
        response.request.url = edit(&response.request.url);
        response.headers.values_mut().for_each(|value| *value = edit(value));
    }
    let failed = "cannot keep a build argument out of the address of an ADD";
    for pin in sources {
        pin.url = pin.url.as_ref().map(|url| WebUrl::foreign(&edit(url.url().as_str()))).transpose().context(failed)?;
        pin.git = pin.git.as_ref().map(|remote| edit(&remote.to_string()).parse()).transpose().context(failed)?;
        pin.rev = pin.rev.as_deref().map(edit);
    }
    Ok(())
}
