//! The functions that bake has without their being declared.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Map, Value};
use sha1::Digest as _;

use super::formats;
use super::values::{list_of, number, number_of, object_of, position_of, truth_of, whole_number_of};
use crate::frontend::buildx::entry::text_of;
use crate::platform::store::Digest;
use crate::text;

/// As in HCL's own library.
const LONGEST_RANGE: usize = 1024;

type Family = fn(&str, &[Value]) -> Result<Option<Value>>;

pub fn call(name: &str, arguments: &[Value]) -> Result<Value> {
    for family in [of_numbers as Family, of_texts, of_lists, of_objects] {
        if let Some(value) = family(name, arguments).with_context(|| format!("the function {name}"))? {
            return Ok(value);
        }
    }
    bail!("mlimg has no function {name} that takes {} arguments", arguments.len())
}

fn of_numbers(name: &str, arguments: &[Value]) -> Result<Option<Value>> {
    let all = || arguments.iter().map(number_of).collect::<Result<Vec<_>>>();
    Ok(Some(match (name, arguments) {
        ("equal", [left, right]) => (left == right).into(),
        ("notequal", [left, right]) => (left != right).into(),
        ("and", [left, right]) => (truth_of(left)? & truth_of(right)?).into(),
        ("or", [left, right]) => (truth_of(left)? | truth_of(right)?).into(),
        ("not", [only]) => (!truth_of(only)?).into(),
        ("lessthan", [left, right]) => (number_of(left)? < number_of(right)?).into(),
        ("lessthanorequalto", [left, right]) => (number_of(left)? <= number_of(right)?).into(),
        ("greaterthan", [left, right]) => (number_of(left)? > number_of(right)?).into(),
        ("greaterthanorequalto", [left, right]) => (number_of(left)? >= number_of(right)?).into(),
        ("add", [left, right]) => number(number_of(left)? + number_of(right)?)?,
        ("subtract", [left, right]) => number(number_of(left)? - number_of(right)?)?,
        ("multiply", [left, right]) => number(number_of(left)? * number_of(right)?)?,
        ("divide", [left, right]) => number(number_of(left)? / number_of(right)?)?,
        ("modulo", [left, right]) => number(number_of(left)? % number_of(right)?)?,
        ("negate", [only]) => number(-number_of(only)?)?,
        ("absolute", [only]) => number(number_of(only)?.abs())?,
        ("ceil", [only]) => number(number_of(only)?.ceil())?,
        ("floor", [only]) => number(number_of(only)?.floor())?,
        ("int", [only]) => number(number_of(only)?.trunc())?,
        ("max", [_, ..]) => number(all()?.into_iter().fold(f64::MIN, f64::max))?,
        ("min", [_, ..]) => number(all()?.into_iter().fold(f64::MAX, f64::min))?,
        ("range", [end]) => range(0, whole_number_of(end)?)?,
        ("range", [start, end]) => range(whole_number_of(start)?, whole_number_of(end)?)?,
        _ => return Ok(None),
    }))
}

fn range(start: i64, end: i64) -> Result<Value> {
    ensure!(start.abs_diff(end) <= LONGEST_RANGE as u64, "it would have more than {LONGEST_RANGE} numbers");
    Ok(if start <= end { (start..end).collect() } else { (end + 1..=start).rev().collect() })
}

fn of_texts(name: &str, arguments: &[Value]) -> Result<Option<Value>> {
    match (name, arguments) {
        ("format", [pattern, rest @ ..]) => return Ok(Some(formats::format(&text_of(pattern)?, rest)?.into())),
        ("formatlist", [pattern, rest @ ..]) => return formats::format_each(&text_of(pattern)?, rest).map(Some),
        _ => {}
    }
    let Ok(texts) = arguments.iter().map(text_of).collect::<Result<Vec<_>>>() else { return Ok(None) };
    Ok(Some(match (name, &Vec::from_iter(texts.iter().map(String::as_str))[..]) {
        ("lower", [text]) => text.to_lowercase().into(),
        ("upper", [text]) => text.to_uppercase().into(),
        ("strlen", [text]) => text.chars().count().into(),
        ("chomp", [text]) => text.trim_end_matches(['\r', '\n']).into(),
        ("trimspace", [text]) => text.trim().into(),
        ("trim", [text, characters]) => text.trim_matches(|c| characters.contains(c)).into(),
        ("trimprefix", [text, start]) => text.strip_prefix(start).unwrap_or(text).into(),
        ("trimsuffix", [text, end]) => text.strip_suffix(end).unwrap_or(text).into(),
        ("replace", [text, old, new]) => text.replace(old, new).into(),
        ("split", ["", text]) => text.chars().map(String::from).collect(),
        ("split", [separator, text]) => text.split(separator).collect(),
        ("substr", [text, _, _]) => substring(text, whole_number_of(&arguments[1])?, whole_number_of(&arguments[2])?),
        ("sanitize", [text]) => text.replace(|c: char| !c.is_ascii_alphanumeric() && c != '-', "_").into(),
        ("basename", [path]) => {
            Path::new(path).file_name().map_or((*path).into(), |name| name.to_string_lossy().into())
        }
        ("regex", [pattern, text]) => formats::matches(pattern, text)?.into_iter().next().context("nothing matches")?,
        ("regexall", [pattern, text]) => formats::matches(pattern, text)?.into(),
        ("regex_replace", [text, pattern, new]) => regex::Regex::new(pattern)?.replace_all(text, *new).into(),
        ("timestamp", []) => jiff::Timestamp::now().strftime("%Y-%m-%dT%H:%M:%SZ").to_string().into(),
        ("formatdate" | "formattimestamp", [pattern, time]) => formats::date(pattern, time)?.into(),
        ("base64encode", [text]) => BASE64_STANDARD.encode(text).into(),
        ("base64decode", [text]) => String::from_utf8(BASE64_STANDARD.decode(text)?)?.into(),
        ("sha1", [text]) => text::hex(&sha1::Sha1::digest(text)).into(),
        ("sha256", [text]) => Digest::of(text).hex().into(),
        ("jsondecode", [text]) => serde_json::from_str(text)?,
        ("homedir", []) => std::env::var("HOME")?.into(),
        _ => return Ok(None),
    }))
}

/// A negative `start` counts from the end, and a negative `length` means all the rest.
fn substring(text: &str, start: i64, length: i64) -> Value {
    let from_the_end = text.chars().count().saturating_sub(start.unsigned_abs() as usize);
    let rest = text.chars().skip(usize::try_from(start).unwrap_or(from_the_end));
    String::from_iter(rest.take(usize::try_from(length).unwrap_or(usize::MAX))).into()
}

fn of_lists(name: &str, arguments: &[Value]) -> Result<Option<Value>> {
    let items =
        |lists: &[Value]| Ok::<_, anyhow::Error>(lists.iter().map(list_of).collect::<Result<Vec<_>>>()?.concat());
    let texts = |items: &[Value]| items.iter().filter(|it| !it.is_null()).map(text_of).collect::<Result<Vec<_>>>();
    Ok(Some(match (name, arguments) {
        ("concat", [_, ..]) => items(arguments)?.into(),
        ("join", [separator, lists @ ..]) => texts(&items(lists)?)?.join(&text_of(separator)?).into(),
        ("compact", [list]) => texts(list_of(list)?)?.into_iter().filter(|text| !text.is_empty()).collect(),
        ("coalesce", _) => arguments.iter().find(|it| !it.is_null()).context("all are null")?.clone(),
        ("coalescelist", _) => arguments.iter().find(|it| it.get(0).is_some()).context("all are empty")?.clone(),
        ("contains", [list, item]) => list_of(list)?.contains(item).into(),
        ("indexof", [list, item]) => list_of(list)?.iter().position(|it| it == item).context("it is not there")?.into(),
        ("length", [Value::Array(list)]) => list.len().into(),
        ("reverselist", [list]) => list_of(list)?.iter().rev().cloned().collect(),
        ("flatten", [list]) => list_of(list)?.iter().flat_map(flattened).collect(),
        ("distinct", [list]) => {
            let list = list_of(list)?;
            let is_first = |(position, item): &(usize, &Value)| !list[..*position].contains(item);
            list.iter().enumerate().filter(is_first).map(|(_, item)| item.clone()).collect()
        }
        ("sort", [list]) => {
            let mut sorted = texts(list_of(list)?)?;
            sorted.sort();
            sorted.into()
        }
        ("element", [list, position]) => {
            let list = list_of(list)?;
            list[position_of(position)?.checked_rem(list.len()).context("the list is empty")?].clone()
        }
        ("slice", [list, start, end]) => {
            list_of(list)?.get(position_of(start)?..position_of(end)?).context("the list is too short")?.into()
        }
        _ => return Ok(None),
    }))
}

fn flattened(value: &Value) -> Vec<Value> {
    value.as_array().map_or_else(|| vec![value.clone()], |items| items.iter().flat_map(flattened).collect())
}

fn of_objects(name: &str, arguments: &[Value]) -> Result<Option<Value>> {
    Ok(Some(match (name, arguments) {
        ("length", [Value::Object(table)]) => table.len().into(),
        ("keys", [table]) => object_of(table)?.into_keys().cloned().collect(),
        ("values", [table]) => object_of(table)?.into_values().cloned().collect(),
        ("lookup", [table, key, default]) => object_of(table)?.get(&text_of(key)?).copied().unwrap_or(default).clone(),
        ("merge", _) => {
            let mut merged = Map::new();
            for table in arguments.iter().filter(|table| !table.is_null()) {
                merged.extend(object_of(table)?.into_iter().map(|(key, value)| (key.clone(), value.clone())));
            }
            merged.into()
        }
        ("zipmap", [keys, values]) => {
            let (keys, values) = (list_of(keys)?, list_of(values)?);
            ensure!(keys.len() == values.len(), "its lists differ in length");
            let pairs = keys.iter().zip(values).map(|(key, value)| Ok((text_of(key)?, value.clone())));
            Value::Object(pairs.collect::<Result<_>>()?)
        }
        ("jsonencode", [value]) => {
            let json = String::from_utf8(crate::oci::image::sorted_json(value)?)?;
            // As Go writes it.
            json.replace('<', "\\u003c").replace('>', "\\u003e").replace('&', "\\u0026").into()
        }
        _ => return Ok(None),
    }))
}
