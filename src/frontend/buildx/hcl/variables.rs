//! What the environment's text means for a variable of a given type.

use anyhow::{Context, Result, bail};
use hcl::expr::Expression;
use hcl::template::{Element, Template};
use serde_json::Value;

use super::values::{elements_of, list_of, number, number_of, truth_of};
use crate::frontend::buildx::entry::{boolean, fields_of, text_of};

pub enum Type {
    Any,
    Text,
    Number,
    Truth,
    List(Box<Type>),
    Table(Box<Type>),
}

impl Type {
    pub fn stated(expression: &Expression) -> Result<Self> {
        Ok(match expression {
            Expression::Variable(name) => match name.as_str() {
                "any" => Self::Any,
                "string" => Self::Text,
                "number" => Self::Number,
                "bool" => Self::Truth,
                other => bail!("there is no type `{other}`"),
            },
            Expression::FuncCall(call) => match (call.name.name.as_str(), call.args.as_slice()) {
                ("list", [inner]) => Self::List(Self::stated(inner)?.into()),
                ("map", [inner]) => Self::Table(Self::stated(inner)?.into()),
                ("object" | "tuple", [_]) => Self::Any,
                (other, _) => bail!("mlimg lacks the type `{other}`"),
            },
            Expression::TemplateExpr(template) => match Template::from_expr(template)?.elements() {
                [Element::Interpolation(only)] => Self::stated(&only.expr)?,
                _ => bail!("`type` is no type"),
            },
            _ => bail!("`type` is no type"),
        })
    }

    /// That of a variable which has only a default.
    pub fn like(default: &Value) -> Self {
        match default {
            Value::Bool(_) => Self::Truth,
            Value::Number(_) => Self::Number,
            Value::Null | Value::String(_) => Self::Text,
            Value::Array(_) | Value::Object(_) => Self::Any,
        }
    }

    pub fn converted(&self, value: Value) -> Result<Value> {
        Ok(match self {
            _ if value.is_null() => value,
            Self::Any => value,
            Self::Text => text_of(&value)?.into(),
            Self::Number => number(number_of(&value)?)?,
            Self::Truth => truth_of(&value)?.into(),
            Self::List(inner) => {
                list_of(&value)?.iter().map(|item| inner.converted(item.clone())).collect::<Result<_>>()?
            }
            Self::Table(inner) => {
                let pair = |(key, item)| Ok((text_of(&key)?, inner.converted(item)?));
                Value::Object(elements_of(&value)?.into_iter().map(pair).collect::<Result<_>>()?)
            }
        })
    }

    /// A list is `a,b`, and a table is `a:1,b:2`.
    pub fn parsed(&self, text: &str) -> Result<Value> {
        Ok(match self {
            Self::Any => bail!("give it a `type`, and its value in a variable whose name ends in _JSON"),
            Self::Truth => boolean(text)?.into(),
            Self::Text | Self::Number => self.converted(text.into())?,
            Self::List(inner) => fields_of(text)?.iter().map(|field| inner.parsed(field)).collect::<Result<_>>()?,
            Self::Table(inner) => {
                let pair = |field: &String| {
                    let (key, value) = field.split_once(':').context("write KEY:VALUE,KEY:VALUE")?;
                    Ok((key.to_owned(), inner.parsed(value)?))
                };
                Value::Object(fields_of(text)?.iter().map(pair).collect::<Result<_>>()?)
            }
        })
    }
}
