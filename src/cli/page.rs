//! `inspect --html`: one page, with no script and nothing to fetch.

use std::cmp::Reverse;

use html_escape::encode_double_quoted_attribute as escape;
use indicatif::HumanBytes;

use crate::deliver::inspect::Overview;
use crate::text;

/// The treemap's width over its height, as page.css has it.
const ASPECT: f64 = 2.0;

const PACKAGES_IN_VIEW: usize = 15;

pub fn render(overview: &Overview, report: Option<&str>) -> String {
    let layers = (1..).zip(&overview.layers).map(|(number, layer)| {
        let all = text::join(&layer.packages, ", ");
        let holds = match layer.packages.len() {
            0..=3 => escape(&layer.summary()).into_owned(),
            _ => format!("<details><summary>{}</summary>{}</details>", escape(&layer.summary()), escape(&all)),
        };
        let (size, unpacked) = (HumanBytes(layer.size), HumanBytes(layer.unpacked));
        format!(
            "<tr><td class=n>{number} <i style=\"{}\"></i><td class=n>{size}<td class=n>{unpacked}<td>{holds}",
            colour(number)
        )
    });
    let waste =
        overview.waste.iter().map(|waste| format!("<li><b>{}</b>: {}", HumanBytes(waste.size), escape(&waste.detail)));
    let base = overview.base.iter().map(|change| format!("<li>{}", escape(&crate::deliver::inspect::fate(change))));
    let list = |items: String, otherwise: &str| {
        if items.is_empty() { format!("<p>{otherwise}</p>") } else { format!("<ul>{items}</ul>") }
    };
    format!(
        "<!doctype html>\n<html lang=en><meta charset=utf-8><meta name=viewport content=\"width=device-width\">
<title>{name}</title><style>{}</style>
<h1>{name}</h1><p><code>{}</code><br>{}, {} to pull, {} unpacked</p>
<div class=map>{}</div>{}
<h2>Waste</h2>{}
<h2>Latest verify report</h2>{}
<h2>The base's packages</h2>{}
<h2>Layers</h2><table><tr><th class=n>Layer<th class=n>Size<th class=n>Unpacked<th>Holds{}</table>\n",
        include_str!("page.css"),
        overview.digest,
        escape(&overview.platform),
        HumanBytes(overview.size),
        HumanBytes(overview.unpacked),
        treemap(overview),
        explanation(overview),
        list(waste.collect(), "None found."),
        report.map_or("<p>This image has not been verified on this machine.</p>".into(), |report| format!(
            "<pre>{}</pre>",
            escape(report)
        )),
        list(base.collect(), "No lock records one as used, replaced or removed."),
        layers.collect::<String>(),
        name = escape(&overview.name),
    )
}

/// The sections that only some images have.
fn explanation(Overview { weights, before, .. }: &Overview) -> String {
    let mut sections = String::new();
    if let Some(before) = before {
        let changes = String::from_iter(
            before.changes.iter().map(|change| format!("<li><code>{}</code>", escape(&change.to_string()))),
        );
        sections += &format!("\n<h2>What has changed</h2><p>{}.</p><ul>{changes}</ul>", before.summary());
    }
    if !weights.lines.is_empty() {
        sections += "\n<h2>The Dockerfile's lines</h2><table><tr><th class=n>Line<th class=n>Unpacked<th>Instruction";
        for line in &weights.lines {
            sections += &format!(
                "<tr><td class=n>{}<td class=n>{}<td><code>{}</code>",
                line.line,
                HumanBytes(line.unpacked),
                escape(&line.text)
            );
        }
        sections += "</table>";
    }
    if !weights.packages.is_empty() {
        let rows = weights
            .packages
            .iter()
            .map(|it| format!("<tr><td class=n>{}<td>{}", HumanBytes(it.unpacked), escape(&it.name)));
        let rows = Vec::from_iter(rows);
        let (largest, others) = rows.split_at(rows.len().min(PACKAGES_IN_VIEW));
        sections += &format!("\n<h2>Packages</h2><table>{}</table>", largest.concat());
        if !others.is_empty() {
            sections += &format!(
                "<details><summary>{} smaller ones</summary><table>{}</table></details>",
                others.len(),
                others.concat()
            );
        }
    }
    sections
}

fn colour(layer: usize) -> String {
    format!("background:hsl({} 55% 80%)", layer * 137 % 360)
}

fn treemap(overview: &Overview) -> String {
    let mut tiles = String::new();
    let layers = (1..).zip(&overview.layers).map(|(number, layer)| (layer.unpacked, (number, layer)));
    for (area, _, (number, layer)) in share([0.0, 0.0, 100.0, 100.0], layers.collect()) {
        for ([left, top, width, height], size, name) in
            share(area, layer.parts.iter().map(|(name, size)| (*size, name)).collect())
        {
            let (name, size) = (escape(name), HumanBytes(size));
            let label = if width > 5.0 && height > 5.0 { format!("<b>{name}</b><br>{size}") } else { String::new() };
            let place =
                format!("left:{left:.2}%;top:{top:.2}%;width:{width:.2}%;height:{height:.2}%;{}", colour(number));
            tiles += &format!("<div title=\"{name}, {size}, in layer {number}\" style=\"{place}\">{label}</div>\n");
        }
    }
    tiles
}

/// Cuts an area (left, top, width, height) across its longer side, at about half the size, until each item has its own.
fn share<T>(area: [f64; 4], mut items: Vec<(u64, T)>) -> Vec<([f64; 4], u64, T)> {
    items.retain(|(size, _)| *size > 0);
    items.sort_by_key(|(size, _)| Reverse(*size));
    if items.len() < 2 {
        return items.into_iter().map(|(size, item)| (area, size, item)).collect();
    }
    let sum = |items: &[(u64, T)]| items.iter().map(|(size, _)| *size as f64).sum::<f64>();
    let (total, mut so_far) = (sum(&items), 0.0);
    let half = items.iter().take_while(|(size, _)| {
        so_far += *size as f64;
        so_far <= total / 2.0
    });
    let count = half.count().clamp(1, items.len() - 1);
    let (rest, axis) = (items.split_off(count), usize::from(area[2] * ASPECT < area[3]));
    let (mut first, mut second) = (area, area);
    first[axis + 2] *= sum(&items) / total;
    (second[axis], second[axis + 2]) = (area[axis] + first[axis + 2], area[axis + 2] - first[axis + 2]);
    share(first, items).into_iter().chain(share(second, rest)).collect()
}
