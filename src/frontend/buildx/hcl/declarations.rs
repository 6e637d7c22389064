//! The blocks and the top-level attributes of all the files, not yet evaluated.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use hcl::expr::{Expression, Heredoc, ObjectKey, TemplateExpr};
use hcl::{Body, Identifier};
use serde_json::Value;

/// The parser calls itself for each open bracket.
const DEEPEST: usize = 100;

#[derive(Default)]
pub struct Block {
    pub name: String,
    file: String,
    pub attributes: BTreeMap<String, Expression>,
    /// The `validation` blocks of a variable.
    pub inner: Vec<Block>,
}

/// Of two variables, functions or attributes with one name, the later counts.
#[derive(Default)]
pub struct Declarations {
    pub attributes: BTreeMap<String, Expression>,
    pub variables: BTreeMap<String, Block>,
    pub functions: BTreeMap<String, Block>,
    pub groups: Vec<Block>,
    pub targets: Vec<Block>,
}

impl Block {
    /// Starts a message.
    pub fn title(&self, kind: &str) -> String {
        format!("{}: the {kind} {}", self.file, self.name)
    }

    fn of_body(name: &str, file: &str, body: &Body) -> Self {
        let attributes = body.attributes().map(|attribute| (attribute.key.to_string(), attribute.expr.clone()));
        let inner = body.blocks().map(|block| Self::of_body(block.identifier(), file, block.body())).collect();
        Self { name: name.to_owned(), file: file.to_owned(), attributes: attributes.collect(), inner }
    }

    fn of_json(name: &str, file: &str, body: &Value) -> Result<Self> {
        let mut block = Self { name: name.to_owned(), file: file.to_owned(), ..Self::default() };
        for (key, value) in body.as_object().with_context(|| format!("{name} must be an object"))? {
            match (key.as_str(), value) {
                ("//", _) => {}
                ("validation", _) => {
                    block.inner = each_of(value).map(|one| Self::of_json(key, file, one)).collect::<Result<_>>()?;
                }
                // This text is an expression, and no template.
                ("type", Value::String(kind)) => {
                    block.attributes.insert(key.clone(), expression_of(&format!("${{{kind}}}").into())?);
                }
                _ => drop(block.attributes.insert(key.clone(), expression_of(value)?)),
            }
        }
        Ok(block)
    }
}

/// JSON has a block as an object, and several as a list of those.
fn each_of(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice).iter()
}

/// In JSON each text is a template.
fn expression_of(value: &Value) -> Result<Expression> {
    let template = |text: &str| -> Expression {
        if !text.contains("${") && !text.contains("%{") {
            return Expression::String(text.to_owned());
        }
        TemplateExpr::Heredoc(Heredoc::new(Identifier::unchecked("END"), text)).into()
    };
    Ok(match value {
        Value::String(text) => require_shallow(text).map(|()| template(text))?,
        Value::Array(items) => Expression::Array(items.iter().map(expression_of).collect::<Result<_>>()?),
        Value::Object(table) => {
            let pair = |(key, value): (&String, _)| Ok((ObjectKey::Expression(template(key)), expression_of(value)?));
            Expression::Object(table.iter().map(pair).collect::<Result<_>>()?)
        }
        other => hcl::to_expression(other)?,
    })
}

fn require_shallow(text: &str) -> Result<()> {
    let mut depth = 0usize;
    for character in text.chars() {
        match character {
            '(' | '[' | '{' => depth += 1,
            ')' | ']' | '}' => depth = depth.saturating_sub(1),
            _ => {}
        }
        ensure!(depth <= DEEPEST, "it has more than {DEEPEST} open brackets");
    }
    Ok(())
}

impl Declarations {
    pub fn add(&mut self, file: &str, text: &str) -> Result<()> {
        if file.to_lowercase().ends_with(".json") || text.trim_start().starts_with('{') {
            return self.add_json(file, &serde_json::from_str(text)?);
        }
        require_shallow(text)?;
        let body = hcl::parse(text)?;
        self.attributes.extend(body.attributes().map(|attribute| (attribute.key.to_string(), attribute.expr.clone())));
        for block in body.blocks() {
            let [name] = block.labels() else { bail!("a `{}` block needs one name", block.identifier()) };
            self.add_block(block.identifier(), Block::of_body(name.as_str(), file, block.body()))?;
        }
        Ok(())
    }

    fn add_json(&mut self, file: &str, document: &Value) -> Result<()> {
        for (key, value) in document.as_object().context("it must be an object")? {
            if !["function", "group", "target", "variable"].contains(&key.as_str()) {
                self.attributes.insert(key.clone(), expression_of(value)?);
                continue;
            }
            for (name, bodies) in each_of(value).filter_map(Value::as_object).flatten() {
                each_of(bodies).try_for_each(|body| self.add_block(key, Block::of_json(name, file, body)?))?;
            }
        }
        Ok(())
    }

    fn add_block(&mut self, kind: &str, block: Block) -> Result<()> {
        if let Some(inner) = block.inner.iter().find(|inner| kind != "variable" || inner.name != "validation") {
            bail!("the {kind} {} has a block `{1}`; write `{1} = {{`", block.name, inner.name);
        }
        match kind {
            "function" => drop(self.functions.insert(block.name.clone(), block)),
            "variable" => drop(self.variables.insert(block.name.clone(), block)),
            "group" => self.groups.push(block),
            "target" => self.targets.push(block),
            other => bail!("there is no kind of block `{other}`"),
        }
        Ok(())
    }
}
