//! The text of a formula, parsed by recursive descent.

use rust_decimal::Decimal;

use crate::model::PointType;
use crate::profile::{Aggregate, Formula, Function, MessageSpec, Pattern, PointIndex, Variant};
use crate::source::choices;

/// These bound the depth of a formula, and with it the stack that parsing and computing it take.
const MAX_BYTES: usize = 512;
const MAX_NESTING: usize = 16;

/// Each function's name, with the number of its arguments.
const FUNCTIONS: [(&str, Function, usize); 6] = [
    ("abs", Function::Abs, 1),
    ("if", Function::If, 3),
    ("near", Function::Near, 3),
    ("bit", Function::Bit, 2),
    ("available", Function::Available, 1),
    ("sent", Function::Sent, 1),
];
const AGGREGATES: [(&str, Aggregate); 4] = [
    ("sum", Aggregate::Sum),
    ("min", Aggregate::Min),
    ("max", Aggregate::Max),
    ("mean", Aggregate::Mean),
];

/// What the names in a formula can stand for.
#[derive(Clone, Copy)]
pub struct Names<'a> {
    pub messages: &'a [MessageSpec],
    /// The message whose points need no `message/` before them.
    pub own: Option<usize>,
    pub variants: &'a [Variant],
}

impl Names<'_> {
    /// Looks up `point` or `message/point`.
    pub fn point(&self, name: &str) -> Result<PointIndex, String> {
        let (message, name) = match (name.split_once('/'), self.own) {
            (Some((message, name)), _) => (self.message(message)?, name),
            (None, Some(own)) => (own, name),
            (None, None) => {
                return Err(format!("{name:?} needs its message, as in \"status/{name}\""));
            }
        };
        let spec = &self.messages[message];
        let names = || spec.points.iter().map(|it| it.point.name.as_str());
        let point = names().position(|known| known == name).ok_or_else(|| {
            format!("the message {:?} has no point {name:?}; {}", spec.name, choices(name, names()))
        })?;
        Ok(PointIndex { message, point })
    }

    fn message(&self, name: &str) -> Result<usize, String> {
        let names = || self.messages.iter().map(|spec| spec.name.as_str());
        let index = names().position(|known| known == name);
        index.ok_or_else(|| format!("there is no message {name:?}; {}", choices(name, names())))
    }
}

pub fn parse(text: &str, names: Names<'_>) -> Result<Formula, String> {
    if text.len() > MAX_BYTES {
        return Err(format!("a formula has at most {MAX_BYTES} bytes; give a part of it a point"));
    }
    let mut parser = Parser { rest: text, names, nesting: 0 };
    let formula = parser.either()?;
    if parser.rest.trim().is_empty() { Ok(formula) } else { Err(parser.expected("an operator")) }
}

/// Each method reads one level of precedence, from `either`, which binds least, to `operand`.
struct Parser<'a> {
    rest: &'a str,
    names: Names<'a>,
    nesting: usize,
}

fn call<const N: usize>(function: Function, arguments: [Formula; N]) -> Formula {
    Formula::Call(function, arguments.into())
}

fn not(formula: Formula) -> Formula {
    call(Function::Not, [formula])
}

/// Splits a name or a number off the start of `text`.
fn split_word(text: &str) -> (&str, &str) {
    let ends_word = |letter: char| !letter.is_alphanumeric() && !"_.{}".contains(letter);
    text.split_at(text.find(ends_word).unwrap_or(text.len()))
}

impl Parser<'_> {
    fn expected(&self, what: &str) -> String {
        match self.rest.trim() {
            "" => format!("expected {what} at the formula's end"),
            rest => format!("expected {what} before {rest:?}"),
        }
    }

    fn take(&mut self, symbol: &str) -> bool {
        let Some(rest) = self.rest.trim_start().strip_prefix(symbol) else { return false };
        self.rest = rest;
        true
    }

    fn take_word(&mut self, word: &str) -> bool {
        split_word(self.rest.trim_start()).0 == word && self.take(word)
    }

    fn either(&mut self) -> Result<Formula, String> {
        let mut left = self.both()?;
        while self.take_word("or") {
            left = call(Function::Or, [left, self.both()?]);
        }
        Ok(left)
    }

    fn both(&mut self) -> Result<Formula, String> {
        let mut left = self.negation()?;
        while self.take_word("and") {
            left = call(Function::And, [left, self.negation()?]);
        }
        Ok(left)
    }

    fn negation(&mut self) -> Result<Formula, String> {
        if self.take_word("not") { Ok(not(self.comparison()?)) } else { self.comparison() }
    }

    fn comparison(&mut self) -> Result<Formula, String> {
        let left = self.terms()?;
        let symbol = ["==", "!=", "<=", ">=", "<", ">"].into_iter().find(|it| self.take(it));
        Ok(match symbol {
            None => left,
            Some("==") => self.equality(left)?,
            Some("!=") => not(self.equality(left)?),
            Some("<") => call(Function::Less, [left, self.terms()?]),
            Some(">") => call(Function::Less, [self.terms()?, left]),
            Some("<=") => not(call(Function::Less, [self.terms()?, left])),
            Some(_) => not(call(Function::Less, [left, self.terms()?])),
        })
    }

    fn equality(&mut self, left: Formula) -> Result<Formula, String> {
        if !self.take("'") {
            return Ok(call(Function::Equal, [left, self.terms()?]));
        }
        let (pattern, rest) = self.rest.split_once('\'').ok_or("a text lacks its closing '")?;
        self.rest = rest;
        let pattern = Pattern(pattern.to_owned());
        let Formula::Point(index) = left else {
            return Err("only a point can be compared with a text".into());
        };
        let point = &self.names.messages[index.message].points[index.point].point;
        let labels = || point.labels.values().map(String::as_str);
        let is_text = point.kind == PointType::Text;
        if !is_text && !labels().any(|label| pattern.matches(label)) {
            let known = choices(&pattern.0, labels());
            return Err(format!("{:?} has no label {:?}; {known}", point.name, pattern.0));
        }
        Ok(Formula::Matches(index, pattern))
    }

    fn terms(&mut self) -> Result<Formula, String> {
        let mut left = self.factors()?;
        while let Some(symbol) = ["+", "-"].into_iter().find(|it| self.take(it)) {
            let function = if symbol == "+" { Function::Add } else { Function::Subtract };
            left = call(function, [left, self.factors()?]);
        }
        Ok(left)
    }

    fn factors(&mut self) -> Result<Formula, String> {
        let mut left = self.signed()?;
        while let Some(symbol) = ["*", "/"].into_iter().find(|it| self.take(it)) {
            let function = if symbol == "*" { Function::Multiply } else { Function::Divide };
            left = call(function, [left, self.signed()?]);
        }
        Ok(left)
    }

    fn signed(&mut self) -> Result<Formula, String> {
        if self.take("-") {
            return Ok(call(Function::Subtract, [Formula::Number(Decimal::ZERO), self.operand()?]));
        }
        self.operand()
    }

    fn operand(&mut self) -> Result<Formula, String> {
        if self.take("(") {
            let [inner] = self.arguments()?.try_into().map_err(|_| "expected one value in ( )")?;
            return Ok(inner);
        }
        let text = self.rest.trim_start();
        let (word, rest) = split_word(text);
        if word.is_empty() {
            return Err(self.expected("a number, a point or a function"));
        }
        // After a message's name, a slash is part of a point's name and no division.
        if let Some(after_slash) = rest.strip_prefix('/')
            && self.names.message(word).is_ok()
        {
            let after_name = split_word(after_slash).1;
            let index = self.names.point(&text[..text.len() - after_name.len()]);
            if index.is_ok() || self.names.point(word).is_err() {
                self.rest = after_name;
                return index.map(Formula::Point);
            }
        }
        self.rest = rest;
        if self.take("(") { self.function(word) } else { self.named(word) }
    }

    fn named(&self, word: &str) -> Result<Formula, String> {
        let number = match word.strip_prefix("0x") {
            Some(hex) => u64::from_str_radix(hex, 16).ok().map(Decimal::from),
            None if word.starts_with(|letter: char| letter.is_ascii_digit()) => {
                Decimal::from_str_exact(word).ok()
            }
            None => None,
        };
        if let Some(number) = number {
            return Ok(Formula::Number(number));
        }
        self.names.point(word).map(Formula::Point).or_else(|why| {
            if word == "unavailable" {
                return Ok(Formula::Unavailable);
            }
            let variant = self.names.variants.iter().position(|variant| variant.name == word);
            variant.map(Formula::Variant).ok_or(why)
        })
    }

    fn function(&mut self, name: &str) -> Result<Formula, String> {
        match name {
            "modules_online" if self.take(")") => return Ok(Formula::ModulesOnline),
            "modules_offline" if self.take(")") => return Ok(Formula::ModulesOffline),
            _ => {}
        }
        if let Some(&(_, aggregate)) = AGGREGATES.iter().find(|(known, _)| *known == name) {
            return Ok(Formula::Aggregate(aggregate, self.arguments()?));
        }
        let Some(&(_, function, count)) = FUNCTIONS.iter().find(|(known, ..)| *known == name)
        else {
            let known = FUNCTIONS.iter().map(|it| it.0).chain(AGGREGATES.iter().map(|it| it.0));
            let known = known.chain(["modules_online()", "modules_offline()"]);
            return Err(format!("there is no function {name:?}; {}", choices(name, known)));
        };
        let arguments = self.arguments()?;
        if arguments.len() != count {
            return Err(format!("{name} takes {count} value(s), but has {}", arguments.len()));
        }
        Ok(Formula::Call(function, arguments))
    }

    /// Reads from after an opening parenthesis to after the closing one.
    fn arguments(&mut self) -> Result<Vec<Formula>, String> {
        self.nesting += 1;
        if self.nesting > MAX_NESTING {
            return Err(format!("a formula has at most {MAX_NESTING} levels of parentheses"));
        }
        let mut arguments = vec![self.either()?];
        while self.take(",") {
            arguments.push(self.either()?);
        }
        self.nesting -= 1;
        if self.take(")") { Ok(arguments) } else { Err(self.expected("\")\"")) }
    }
}
