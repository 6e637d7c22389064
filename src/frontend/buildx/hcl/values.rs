//! HCL's values, as JSON's, with the conversions that HCL makes by itself.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use serde_json::Value;

pub fn truth_of(value: &Value) -> Result<bool> {
    match value {
        Value::Bool(truth) => Ok(*truth),
        Value::String(text) if ["true", "1"].contains(&text.as_str()) => Ok(true),
        Value::String(text) if ["false", "0"].contains(&text.as_str()) => Ok(false),
        _ => bail!("true or false is wanted"),
    }
}

pub fn number_of(value: &Value) -> Result<f64> {
    value.as_f64().or_else(|| value.as_str()?.parse().ok()).context("a number is wanted")
}

pub fn whole_number_of(value: &Value) -> Result<i64> {
    number(number_of(value)?)?.as_i64().context("a whole number is wanted")
}

pub fn position_of(value: &Value) -> Result<usize> {
    whole_number_of(value)?.try_into().ok().context("a number from 0 on is wanted")
}

/// A whole number is written with no point.
pub fn number(value: f64) -> Result<Value> {
    // Beyond this, not every whole number can be told from the next.
    const EXACT: f64 = (1u64 << 53) as f64;
    if !value.is_finite() || value.abs() >= EXACT {
        bail!("a number is too large, or was divided by zero");
    }
    Ok(if value.fract() == 0.0 { (value as i64).into() } else { value.into() })
}

pub fn list_of(value: &Value) -> Result<&[Value]> {
    value.as_array().map(Vec::as_slice).context("a list is wanted")
}

/// In the order of the keys, as HCL goes through an object.
pub fn object_of(value: &Value) -> Result<BTreeMap<&String, &Value>> {
    Ok(value.as_object().context("an object is wanted")?.iter().collect())
}

/// The keys, or the positions, with their values.
pub fn elements_of(value: &Value) -> Result<Vec<(Value, Value)>> {
    if let Value::Array(items) = value {
        return Ok(items.iter().enumerate().map(|(position, item)| (position.into(), item.clone())).collect());
    }
    Ok(object_of(value)?.into_iter().map(|(key, item)| (key.as_str().into(), item.clone())).collect())
}
