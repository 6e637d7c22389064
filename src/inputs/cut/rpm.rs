//! The metadata of an RPM repository: `repomd.xml`, and the list of packages that it names.

use std::io::BufRead;

use anyhow::Result;

use super::downloads::{Cutting, Depth, Download};
use super::page::page;
use super::recorded::{Index, Kind, Package, unescaped};
use crate::format::EPOCH;
use crate::inputs::record::{Asked, Response};
use crate::platform::store::Digest;

const TABLE: &str = "repodata/repomd.xml";
const END_OF_PACKAGE: &str = "</package>";
/// The other parts that a step may need, for a group or a module.
const NEEDED_AT_TIMES: [&str; 4] = ["\"group\"", "\"group_gz\"", "\"group_xz\"", "\"modules\""];
/// Elements that are only for people.
const PROSE: [&str; 7] = ["summary", "description", "packager", "url", "rpm:group", "rpm:buildhost", "rpm:license"];

fn between<'a>(text: &'a str, start: &str, end: &str) -> Option<&'a str> {
    Some(text.split_once(start)?.1.split_once(end)?.0)
}

fn location_in(element: &str) -> Option<String> {
    Some(html_escape::decode_html_entities(between(element.split_once("<location")?.1, "href=\"", "\"")?).into())
}

pub fn cut(cutting: &mut Cutting) -> Result<()> {
    let own = cutting.own;
    // A metalink has the table's hash, and a signature covers it.
    let has_metalink = own.keys().any(|url| url.contains("metalink"));
    for (url, table) in own.iter().filter(|(url, _)| url.ends_with(TABLE) && !has_metalink) {
        if !own.contains_key(&format!("{url}.asc")) {
            cut_repository(cutting, table)?;
        }
    }
    Ok(())
}

fn cut_repository(cutting: &mut Cutting, table: &Download) -> Result<()> {
    let own = cutting.own;
    let root = table.url().trim_end_matches(TABLE);
    let download_of = |element: &str| own.get(&unescaped(&format!("{root}{}", location_in(element)?)));
    let text = table.text(cutting.store)?;
    let parts = text.split("<data type=").skip(1).filter_map(|rest| rest.split_once("</data>"));
    let parts: Vec<_> = parts.filter_map(|(part, _)| Some((part, download_of(part)?))).collect();
    let Some((_, list)) = parts.iter().find(|(part, _)| part.starts_with("\"primary\"")) else { return Ok(()) };

    let mut input = list.open(cutting.store)?;
    let mut bytes = Vec::new();
    while input.read_until(b'>', &mut bytes)? > 0 {
        if !bytes.ends_with(END_OF_PACKAGE.as_bytes()) {
            continue;
        }
        let text = String::from_utf8_lossy(&bytes);
        let element = &text[text.find("<package ").unwrap_or(0)..];
        if let Some(file) = download_of(element)
            && let Some(package) = Package::at(file.url())
        {
            cutting
                .add(Package { index: Some(table.url().into()), entry: on_one_line(element), ..package }, Some(file));
        }
        bytes.clear();
    }
    let mut frame = String::new();
    for (part, download) in &parts {
        if cutting.depth > Depth::Taken && NEEDED_AT_TIMES.iter().any(|kind| part.starts_with(kind)) {
            frame += &on_one_line(&format!("<data type={part}</data>"));
        } else {
            cutting.replace(download);
        }
    }
    cutting.found.indexes.push(Index { kind: Kind::Rpm, url: table.url().into(), frame });
    cutting.replace(table);
    Ok(())
}

fn on_one_line(element: &str) -> String {
    let mut element = element.to_owned();
    for name in PROSE {
        let closing = format!("</{name}>");
        if let Some((start, end)) = element.find(&format!("<{name}>")).zip(element.find(&closing)) {
            element.replace_range(start..(end + closing.len()).max(start), "");
        }
    }
    element.split_whitespace().collect::<Vec<_>>().join(" ").replace("> <", "><")
}

pub fn pages(index: &Index, packages: &[&Package]) -> Vec<Response> {
    const START: &str = "<?xml version=\"1.0\" encoding=\"UTF-8\"?>";
    const NAMES: &str = "http://linux.duke.edu/metadata";
    let entries: String = packages.iter().map(|package| format!("{}\n", package.entry)).collect();
    let count = packages.len();
    let list = format!(
        "{START}\n<metadata xmlns=\"{NAMES}/common\" xmlns:rpm=\"{NAMES}/rpm\" packages=\"{count}\">\n{entries}</metadata>\n"
    );
    let hash = Digest::of(&list).hex();
    let path = format!("repodata/{hash}-primary.xml");
    let size = list.len();
    let table = format!(
        "{START}\n<repomd xmlns=\"{NAMES}/repo\"><revision>{EPOCH}</revision><data type=\"primary\">\
         <checksum type=\"sha256\">{hash}</checksum><location href=\"{path}\"/><timestamp>{EPOCH}</timestamp>\
         <size>{size}</size></data>{}</repomd>\n",
        index.frame
    );
    let list_url = format!("{}{path}", index.url.trim_end_matches(TABLE));
    vec![page(Asked::get(&index.url), "text/xml", table), page(Asked::get(&list_url), "text/xml", list)]
}
