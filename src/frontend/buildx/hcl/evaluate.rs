//! Gives expressions their values. The library's own evaluator cannot call a function that a file defines, and does
//! not convert between texts, numbers and truth values as HCL does.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use hcl::Identifier;
use hcl::expr::{BinaryOp, BinaryOperator, Expression, ForExpr, FuncCall, ObjectKey, Operation, Traversal};
use hcl::expr::{TraversalOperator, UnaryOperator};
use hcl::template::{Directive, Element, Template};
use serde_json::Value;

use super::declarations::{Block, Declarations};
use super::functions;
use super::values::{elements_of, list_of, number, number_of, position_of, truth_of};
use super::variables::Type;
use crate::frontend::buildx::entry::text_of;
use crate::frontend::buildx::target::Table;
use crate::oci::image::Platform;

const DEEPEST: usize = 200;
/// Counts expressions, and the bytes of the texts that they give.
const MOST_WORK: usize = 64 << 20;

/// The parameters of a function, the names of a `for`, and the choices of a matrix.
pub type Locals = BTreeMap<String, Value>;

pub struct Evaluator<'a> {
    declarations: &'a Declarations,
    given: &'a Table,
    /// `None` while that variable is being evaluated.
    known: RefCell<BTreeMap<String, Option<Value>>>,
    depth: Cell<usize>,
    work: Cell<usize>,
}

fn size_of(value: &Value) -> usize {
    1 + match value {
        Value::String(text) => text.len(),
        Value::Array(items) => items.iter().map(size_of).sum(),
        Value::Object(table) => table.values().map(size_of).sum(),
        _ => 0,
    }
}

fn with_element(locals: &Locals, names: (&Option<Identifier>, &Identifier), (key, value): (Value, Value)) -> Locals {
    let mut inner = locals.clone();
    inner.extend(names.0.as_ref().map(|name| (name.to_string(), key)));
    inner.insert(names.1.to_string(), value);
    inner
}

/// HCL has a parameter as a bare name, and JSON as a text.
fn name_of(expression: &Expression) -> Result<String> {
    match expression {
        Expression::Variable(name) => Ok(name.to_string()),
        Expression::String(name) => Ok(name.clone()),
        _ => bail!("a parameter must be a name"),
    }
}

impl<'a> Evaluator<'a> {
    pub fn new(declarations: &'a Declarations, given: &'a Table) -> Self {
        Self { declarations, given, known: RefCell::default(), depth: 0.into(), work: 0.into() }
    }

    pub fn attribute(&self, block: &Block, key: &str, locals: &Locals) -> Result<Option<Value>> {
        let value = block.attributes.get(key).map(|expression| self.value(expression, locals));
        value.transpose().with_context(|| format!("`{key}`"))
    }

    /// Fails if a variable has no value of its type, or fails a `validation`.
    pub fn validate(&self) -> Result<()> {
        for (name, block) in &self.declarations.variables {
            self.variable(name)?;
            for rule in &block.inner {
                let stated =
                    |key| self.attribute(rule, key, &Locals::new())?.with_context(|| format!("it has no `{key}`"));
                let check = || {
                    ensure!(truth_of(&stated("condition")?)?, text_of(&stated("error_message")?)?);
                    Ok(())
                };
                check().with_context(|| block.title("variable"))?;
            }
        }
        Ok(())
    }

    fn variable(&self, name: &str) -> Result<Value> {
        if let Some(known) = self.known.borrow().get(name) {
            return known.clone().with_context(|| format!("the variable {name} depends on itself"));
        }
        self.known.borrow_mut().insert(name.to_owned(), None);
        let value = match (name, self.declarations.variables.get(name), self.declarations.attributes.get(name)) {
            ("BAKE_CMD_CONTEXT", ..) => Ok("cwd://".into()),
            ("BAKE_LOCAL_PLATFORM", ..) => Ok(Platform::HOST.to_string().into()),
            (_, Some(block), attribute) => self.declared(block, attribute).with_context(|| block.title("variable")),
            (_, None, Some(attribute)) => self.value(attribute, &Locals::new()),
            (_, None, None) => Err(anyhow::anyhow!("there is no variable {name}")),
        };
        // `try` goes on after a failure.
        self.known.borrow_mut().remove(name);
        let value = value?;
        self.known.borrow_mut().insert(name.to_owned(), Some(value.clone()));
        Ok(value)
    }

    /// The environment wins over a top-level `attribute` of the same name, and that over the default.
    fn declared(&self, block: &Block, attribute: Option<&Expression>) -> Result<Value> {
        let stated = block.attributes.get("type").map(Type::stated).transpose()?;
        let default = attribute.or(block.attributes.get("default"));
        let default = default.map(|expression| self.value(expression, &Locals::new())).transpose()?;
        let as_json = format!("{}_JSON", block.name);
        let json = self.given.get(&as_json).filter(|_| !self.declarations.variables.contains_key(&as_json));
        match (stated, json, self.given.get(&block.name)) {
            (Some(kind), Some(json), _) => kind.converted(serde_json::from_str(json)?),
            (Some(kind), None, Some(text)) => kind.parsed(text),
            (Some(kind), None, None) => kind.converted(default.unwrap_or_default()),
            (None, _, Some(text)) => Type::like(&default.unwrap_or_default()).parsed(text),
            (None, _, None) => Ok(default.unwrap_or("".into())),
        }
    }

    fn value(&self, expression: &Expression, locals: &Locals) -> Result<Value> {
        ensure!(self.depth.get() < DEEPEST, "it is nested more than {DEEPEST} deep, or a function calls itself");
        ensure!(self.work.get() < MOST_WORK, "its values come to more than {} MiB", MOST_WORK >> 20);
        self.depth.set(self.depth.get() + 1);
        let value = self.unguarded(expression, locals);
        self.depth.set(self.depth.get() - 1);
        self.work.set(self.work.get() + 16 + value.as_ref().map_or(0, size_of));
        value
    }

    fn unguarded(&self, expression: &Expression, locals: &Locals) -> Result<Value> {
        let value = |inner: &Expression| self.value(inner, locals);
        Ok(match expression {
            Expression::Null => Value::Null,
            Expression::Bool(truth) => (*truth).into(),
            Expression::Number(stated) => match stated.as_i64() {
                Some(whole) => whole.into(),
                None => number(stated.as_f64().unwrap_or(f64::NAN))?,
            },
            Expression::String(text) => text.as_str().into(),
            Expression::Array(items) => items.iter().map(value).collect::<Result<_>>()?,
            Expression::Object(table) => {
                let key_of = |key: &ObjectKey| match key {
                    ObjectKey::Expression(key) => text_of(&value(key)?),
                    name => Ok(name.to_string()),
                };
                Value::Object(table.iter().map(|(key, item)| Ok((key_of(key)?, value(item)?))).collect::<Result<_>>()?)
            }
            Expression::TemplateExpr(template) => {
                let template = Template::from_expr(template)?;
                match template.elements() {
                    [Element::Interpolation(only)] => value(&only.expr)?,
                    _ => self.text(&template, locals)?.into(),
                }
            }
            Expression::Variable(name) => locals.get(name.as_str()).cloned().map_or_else(|| self.variable(name), Ok)?,
            Expression::Traversal(traversal) => self.traversal(traversal, locals)?,
            Expression::FuncCall(call) => self.call(call, locals)?,
            Expression::Parenthesis(inner) => value(inner)?,
            Expression::Conditional(choice) => {
                value(if truth_of(&value(&choice.cond_expr)?)? { &choice.true_expr } else { &choice.false_expr })?
            }
            Expression::Operation(operation) => match &**operation {
                Operation::Unary(unary) => match unary.operator {
                    UnaryOperator::Neg => number(-number_of(&value(&unary.expr)?)?)?,
                    UnaryOperator::Not => (!truth_of(&value(&unary.expr)?)?).into(),
                },
                Operation::Binary(binary) => self.binary(binary, locals)?,
            },
            Expression::ForExpr(each) => self.for_each(each, locals)?,
            _ => bail!("mlimg lacks this kind of expression"),
        })
    }

    fn binary(&self, operation: &BinaryOp, locals: &Locals) -> Result<Value> {
        let left = self.value(&operation.lhs_expr, locals)?;
        let function = match operation.operator {
            BinaryOperator::And if !truth_of(&left)? => return Ok(false.into()),
            BinaryOperator::Or if truth_of(&left)? => return Ok(true.into()),
            BinaryOperator::And => "and",
            BinaryOperator::Or => "or",
            BinaryOperator::Eq => "equal",
            BinaryOperator::NotEq => "notequal",
            BinaryOperator::Less => "lessthan",
            BinaryOperator::LessEq => "lessthanorequalto",
            BinaryOperator::Greater => "greaterthan",
            BinaryOperator::GreaterEq => "greaterthanorequalto",
            BinaryOperator::Plus => "add",
            BinaryOperator::Minus => "subtract",
            BinaryOperator::Mul => "multiply",
            BinaryOperator::Div => "divide",
            BinaryOperator::Mod => "modulo",
        };
        functions::call(function, &[left, self.value(&operation.rhs_expr, locals)?])
    }

    fn text(&self, template: &Template, locals: &Locals) -> Result<String> {
        let mut text = String::new();
        for element in template.elements() {
            ensure!(!strips_spaces(element), "mlimg lacks the `~` of templates");
            match element {
                Element::Literal(literal) => text += literal,
                Element::Interpolation(inner) => text += &text_of(&self.value(&inner.expr, locals)?)?,
                Element::Directive(directive) => match &**directive {
                    Directive::If(choice) if truth_of(&self.value(&choice.cond_expr, locals)?)? => {
                        text += &self.text(&choice.true_template, locals)?;
                    }
                    Directive::If(choice) => {
                        text.extend(choice.false_template.as_ref().map(|other| self.text(other, locals)).transpose()?);
                    }
                    Directive::For(each) => {
                        for element in elements_of(&self.value(&each.collection_expr, locals)?)? {
                            let inner = with_element(locals, (&each.key_var, &each.value_var), element);
                            text += &self.text(&each.template, &inner)?;
                        }
                    }
                },
            }
        }
        Ok(text)
    }

    fn for_each(&self, each: &ForExpr, locals: &Locals) -> Result<Value> {
        let mut items = Vec::new();
        let mut table = BTreeMap::<String, Vec<Value>>::new();
        for element in elements_of(&self.value(&each.collection_expr, locals)?)? {
            let inner = with_element(locals, (&each.key_var, &each.value_var), element);
            if let Some(condition) = &each.cond_expr
                && !truth_of(&self.value(condition, &inner)?)?
            {
                continue;
            }
            let list = match &each.key_expr {
                Some(key) => table.entry(text_of(&self.value(key, &inner)?)?).or_default(),
                None => &mut items,
            };
            list.push(self.value(&each.value_expr, &inner)?);
        }
        if each.key_expr.is_none() {
            return Ok(items.into());
        }
        let entry = |(key, mut values): (String, Vec<Value>)| {
            ensure!(each.grouping || values.len() == 1, "a `for` gives the key `{key}` twice");
            Ok((key, if each.grouping { values.into() } else { values.remove(0) }))
        };
        Ok(Value::Object(table.into_iter().map(entry).collect::<Result<_>>()?))
    }

    fn traversal(&self, traversal: &Traversal, locals: &Locals) -> Result<Value> {
        let operators = traversal.operators.as_slice();
        let blocks = match &traversal.expr {
            Expression::Variable(name) if locals.contains_key(name.as_str()) => None,
            Expression::Variable(name) if name.as_str() == "target" => Some(&self.declarations.targets),
            Expression::Variable(name) if name.as_str() == "group" => Some(&self.declarations.groups),
            _ => None,
        };
        let Some(blocks) = blocks else { return self.follow(self.value(&traversal.expr, locals)?, operators, locals) };
        let [name, key, rest @ ..] = operators else { bail!("name a key of the target, as in `target.app.tags`") };
        let name = text_of(&self.key_of(name, locals)?)?;
        let key = text_of(&self.key_of(key, locals)?)?;
        let named = Vec::from_iter(blocks.iter().filter(|block| block.name == name));
        let [block] = named[..] else {
            bail!("mlimg can refer only to a target that has one block, which {name} has not")
        };
        ensure!(!block.attributes.contains_key("matrix"), "mlimg cannot refer to {name}, which has a matrix");
        let value = if key == "name" { Some(name.into()) } else { self.attribute(block, &key, &Locals::new())? };
        self.follow(value.unwrap_or_default(), rest, locals)
    }

    fn key_of(&self, operator: &TraversalOperator, locals: &Locals) -> Result<Value> {
        match operator {
            TraversalOperator::GetAttr(name) => Ok(name.as_str().into()),
            TraversalOperator::Index(index) => self.value(index, locals),
            TraversalOperator::LegacyIndex(index) => Ok((*index).into()),
            TraversalOperator::AttrSplat | TraversalOperator::FullSplat => bail!("mlimg lacks `.*`; write `[*]`"),
        }
    }

    fn follow(&self, value: Value, operators: &[TraversalOperator], locals: &Locals) -> Result<Value> {
        let [first, rest @ ..] = operators else { return Ok(value) };
        if let TraversalOperator::FullSplat = first {
            return list_of(&value)?.iter().map(|item| self.follow(item.clone(), rest, locals)).collect();
        }
        let key = self.key_of(first, locals)?;
        let inner = if value.is_array() { value.get(position_of(&key)?) } else { value.get(text_of(&key)?) };
        self.follow(inner.with_context(|| format!("there is no element {key}"))?.clone(), rest, locals)
    }

    fn call(&self, call: &FuncCall, locals: &Locals) -> Result<Value> {
        let name = call.name.name.as_str();
        let mut results = call.args.iter().map(|argument| self.value(argument, locals));
        match name {
            "try" => return results.find_map(Result::ok).context("no argument of `try` has a value"),
            "can" => return Ok(results.all(|result| result.is_ok()).into()),
            _ => {}
        }
        let mut arguments = results.collect::<Result<Vec<_>>>()?;
        if let Some(last) = arguments.pop_if(|_| call.expand_final) {
            arguments.extend_from_slice(list_of(&last)?);
        }
        match self.declarations.functions.get(name) {
            Some(function) => self.call_own(function, arguments),
            None => functions::call(name, &arguments),
        }
    }

    fn call_own(&self, function: &Block, mut arguments: Vec<Value>) -> Result<Value> {
        let name = &function.name;
        let Some(Expression::Array(parameters)) = function.attributes.get("params") else {
            bail!("the function {name} has no list of `params`");
        };
        let others = function.attributes.get("variadic_params");
        let count = parameters.len();
        let fits = arguments.len() == count || (others.is_some() && arguments.len() > count);
        ensure!(fits, "the function {name} takes {count} arguments");
        let rest = arguments.split_off(count);
        let mut locals = Locals::new();
        for (parameter, argument) in parameters.iter().zip(arguments).chain(others.zip(Some(rest.into()))) {
            locals.insert(name_of(parameter)?, argument);
        }
        self.value(
            function.attributes.get("result").with_context(|| format!("the function {name} has no `result`"))?,
            &locals,
        )
    }
}

fn strips_spaces(element: &Element) -> bool {
    let marks = match element {
        Element::Literal(_) => Vec::new(),
        Element::Interpolation(inner) => vec![inner.strip],
        Element::Directive(directive) => match &**directive {
            Directive::If(choice) => vec![choice.if_strip, choice.else_strip, choice.endif_strip],
            Directive::For(each) => vec![each.for_strip, each.endfor_strip],
        },
    };
    marks.into_iter().any(|mark| mark.strip_start() || mark.strip_end())
}
