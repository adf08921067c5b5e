//! A point's `value` and `factor`, which are resolved once all messages are known.

use std::collections::BTreeMap;

use rust_decimal::Decimal;

use super::draft::Draft;
use super::formula::{self, Names};
use super::keys::unless_inherited;
use crate::model::{Point, PointType};
use crate::profile::{
    Aggregate, Factor, Formula, Function, MessageSpec, PointIndex, PointSpec, Variant,
};
use crate::source::scalar::Exact;
use crate::source::{ConfigError, Source, choices};

const MAX_DERIVED: usize = 1024;
/// The most digits after the decimal point that leave an `i64` room for those before it.
const MAX_DECIMALS: u32 = 9;

fn spec_at(messages: &[MessageSpec], index: PointIndex) -> &PointSpec {
    &messages[index.message].points[index.point]
}

/// Gives each point its factors and its formula, in the file's order.
pub fn resolve(
    drafts: &[Draft<'_>],
    messages: &mut [MessageSpec],
    variants: &[Variant],
    top: &Source,
) -> Result<(), ConfigError> {
    let mut derived = Vec::new();
    for (message, draft) in drafts.iter().enumerate() {
        let alternatives = draft.points.chunk_by(|left, right| left.0.name() == right.0.name());
        for (point, tables) in alternatives.enumerate() {
            let specs = &mut messages[message].points;
            for (table, source) in tables {
                let Some(written) = &table.factor else { continue };
                let factors = factors(written.get_ref(), &specs[point], variants);
                specs[point].factors = factors.map_err(|why| source.error(written, why))?;
            }
            // A decoder would add up the terms before their factors are applied.
            let is_late = |spec: &PointSpec| spec.is_derived || !spec.factors.is_empty();
            if specs[point].sum.iter().any(|&(term, _)| is_late(&specs[term])) {
                specs[point].is_derived = true;
            }
            if specs[point].is_derived {
                derived.push((PointIndex { message, point }, tables[0]));
            }
        }
    }
    if derived.len() > MAX_DERIVED {
        return Err(top.file_error(format!("a profile has at most {MAX_DERIVED} derived points")));
    }
    for (index, (table, source)) in derived {
        let names = Names { messages, own: Some(index.message), variants };
        let formula = match &table.value {
            Some(text) => formula::parse(text.get_ref(), names),
            None => Ok(sum_formula(index, messages)),
        };
        let has_scale = table.scale.is_some();
        let installed = formula.and_then(|formula| install(formula, index, has_scale, messages));
        let key = table.value.as_ref().unwrap_or(&table.name);
        if unless_inherited(installed, key, source, top)?.is_none() {
            messages[index.message].points[index.point].hidden = true;
        }
    }
    for (message, draft) in drafts.iter().enumerate() {
        let mut tables = draft.tables.iter().rev();
        if let Some((text, source)) =
            tables.find_map(|(it, source)| Some((it.present.as_ref()?, source)))
        {
            let present = presence(text.get_ref(), message, messages);
            messages[message].present = Some(present.map_err(|why| source.error(text, why))?);
        }
    }
    Ok(())
}

/// The `present` of the message with the index `message`.
fn presence(text: &str, message: usize, messages: &mut [MessageSpec]) -> Result<Formula, String> {
    let formula = formula::parse(text, Names { messages, own: Some(message), variants: &[] })?;
    let (mut count, mut are_own) = (0, true);
    formula.visit_inputs(&mut |input| {
        count += 1;
        are_own &= input.message == message && !spec_at(messages, input).fields.is_empty();
    });
    if count == 0 || !are_own {
        return Err("present reads points of its own message that have registers".into());
    }
    check(&formula, messages, Place { at: None, is_stack: false, is_aggregated: false })?;
    mark_inputs(&formula, messages);
    Ok(formula)
}

/// The formula that says what the point's `sum` says.
fn sum_formula(index: PointIndex, messages: &[MessageSpec]) -> Formula {
    let term = |&(point, sign): &(usize, i64)| {
        let function = if sign < 0 { Function::Subtract } else { Function::Add };
        let input = Formula::Point(PointIndex { point, ..index });
        Formula::Call(function, vec![Formula::Number(Decimal::ZERO), input])
    };
    Formula::Aggregate(Aggregate::Sum, spec_at(messages, index).sum.iter().map(term).collect())
}

/// Gives the point at `index` its formula, and the step and the unit that follow from it.
fn install(
    formula: Formula,
    index: PointIndex,
    has_scale: bool,
    messages: &mut [MessageSpec],
) -> Result<(), String> {
    let is_stack = messages[index.message].is_stack;
    check(&formula, messages, Place { at: Some(index), is_stack, is_aggregated: false })?;
    let mut point = spec_at(messages, index).point.clone();
    if point.unit.is_empty() && point.kind != PointType::Boolean {
        unit(&formula, messages).unwrap_or_default().clone_into(&mut point.unit);
    }
    if !has_scale && point.kind != PointType::Boolean {
        match decimals(&formula, messages)? {
            Some(decimals) if decimals <= MAX_DECIMALS => point.scale = Decimal::new(1, decimals),
            _ => (point.scale, point.has_exponent) = (Decimal::ONE, true),
        }
    }
    mark_inputs(&formula, messages);
    let spec = &mut messages[index.message].points[index.point];
    (spec.point, spec.formula) = (point, Some(formula));
    Ok(())
}

/// A variant's `when` or `evidence`.
pub fn condition(text: &str, messages: &mut [MessageSpec]) -> Result<Formula, String> {
    let formula = formula::parse(text, Names { messages, own: None, variants: &[] })?;
    check(&formula, messages, Place { at: None, is_stack: false, is_aggregated: false })?;
    mark_inputs(&formula, messages);
    Ok(formula)
}

fn mark_inputs(formula: &Formula, messages: &mut [MessageSpec]) {
    formula.visit_inputs(&mut |input| messages[input.message].points[input.point].is_input = true);
}

/// Where a part of a formula stands.
#[derive(Clone, Copy)]
struct Place {
    /// The derived point, or `None` in a variant's condition.
    at: Option<PointIndex>,
    is_stack: bool,
    is_aggregated: bool,
}

fn check(formula: &Formula, messages: &[MessageSpec], place: Place) -> Result<(), String> {
    match formula {
        Formula::Point(input) | Formula::Matches(input, _) => {
            let name = &spec_at(messages, *input).point.name;
            if name.contains("{}") && !place.is_aggregated {
                return Err(format!("{name:?} is a list, which only sum, min, max and mean take"));
            }
            check_input(formula, *input, messages, place)
        }
        Formula::Call(_, arguments) => {
            arguments.iter().try_for_each(|argument| check(argument, messages, place))
        }
        Formula::Aggregate(..) if place.is_aggregated && place.is_stack => {
            Err("in a stack's message, sum, min, max and mean cannot stand in each other".into())
        }
        Formula::Aggregate(_, arguments) => {
            let place = Place { is_aggregated: true, ..place };
            arguments.iter().try_for_each(|argument| check(argument, messages, place))
        }
        Formula::ModulesOnline | Formula::ModulesOffline if !place.is_stack => {
            Err("modules are counted only in a message with stack = true".into())
        }
        _ => Ok(()),
    }
}

fn check_input(
    formula: &Formula,
    input: PointIndex,
    messages: &[MessageSpec],
    place: Place,
) -> Result<(), String> {
    let spec = spec_at(messages, input);
    let of_stack = messages[input.message].is_stack;
    let why = if spec.point.kind == PointType::Text && matches!(formula, Formula::Point(_)) {
        "is a text, which can only be compared, as in model == 'SPH*'"
    } else if spec.is_derived && place.at.is_none() {
        "is derived, but a variant is told from what the device itself says"
    } else if spec.is_derived && place.at <= Some(input) {
        "is derived too, so it must stand before this point"
    } else if place.is_stack && !place.is_aggregated && !of_stack {
        "has a value for each module, so it needs sum, min, max or mean"
    } else if of_stack && (place.is_aggregated || !place.is_stack) {
        "is a point of the whole stack, not of a module"
    } else {
        return Ok(());
    };
    Err(format!("{:?} {why}", spec.point.name))
}

/// The unit of the first input, if the formula keeps units.
fn unit<'a>(formula: &Formula, messages: &'a [MessageSpec]) -> Option<&'a str> {
    let arguments = match formula {
        Formula::Point(input) => return Some(&spec_at(messages, *input).point.unit),
        Formula::Call(Function::If, arguments) => &arguments[1..],
        Formula::Call(Function::Add | Function::Subtract | Function::Abs, arguments)
        | Formula::Aggregate(_, arguments) => arguments,
        _ => return None,
    };
    arguments.iter().find_map(|argument| unit(argument, messages))
}

/// The digits after the decimal point that hold every result exactly. `None` if they vary.
fn decimals(formula: &Formula, messages: &[MessageSpec]) -> Result<Option<u32>, String> {
    type Combine = fn(u32, u32) -> u32;
    let (arguments, combine): (&[Formula], Combine) = match formula {
        Formula::Number(number) => return Ok(Some(number.scale())),
        Formula::Point(input) => return Ok(decimals_of_point(&spec_at(messages, *input).point)),
        Formula::Call(Function::Divide, _) | Formula::Aggregate(Aggregate::Mean, _) => {
            return Err("a ratio or a mean needs the step to round to, as in scale = 0.1".into());
        }
        Formula::Call(Function::Multiply, arguments) => (arguments, u32::saturating_add),
        Formula::Call(Function::If, arguments) => (&arguments[1..], u32::max),
        Formula::Call(Function::Add | Function::Subtract | Function::Abs, arguments)
        | Formula::Aggregate(_, arguments) => (arguments, u32::max),
        _ => return Ok(Some(0)),
    };
    let mut total = Some(0);
    for argument in arguments {
        total = total.zip(decimals(argument, messages)?).map(|(total, more)| combine(total, more));
    }
    Ok(total)
}

fn decimals_of_point(point: &Point) -> Option<u32> {
    let varies = point.has_exponent || matches!(point.kind, PointType::Float | PointType::Double);
    (!varies).then(|| point.scale.normalize().scale().max(point.offset.normalize().scale()))
}

/// A point's `factor` table.
fn factors(
    written: &BTreeMap<String, Exact>,
    spec: &PointSpec,
    variants: &[Variant],
) -> Result<Vec<Factor>, String> {
    let point = &spec.point;
    let is_plain = point.kind == PointType::Integer && point.labels.is_empty();
    if !is_plain || spec.is_derived || spec.write.is_some() {
        return Err("factor is for integers without labels, value or write; a value such as \
                    \"if(large, 10 * _power, _power)\" can say the rest"
            .into());
    }
    let whole = |number: Decimal| i64::try_from(number).ok().filter(|_| number.is_integer());
    let mut factors = Vec::new();
    for (name, &Exact(factor)) in written {
        let Some(variant) = variants.iter().position(|variant| variant.name == *name) else {
            let known = choices(name, variants.iter().map(|variant| variant.name.as_str()));
            return Err(format!("there is no [[variant]] {name:?}; {known}"));
        };
        let times = whole(factor).filter(|&times| times != 0).ok_or(
            "a factor is a whole number other than 0; give the point the finest of its scales",
        )?;
        let shift = point.offset.checked_mul(factor - Decimal::ONE);
        let plus = shift.and_then(|shift| whole(shift.checked_div(point.scale)?));
        let plus = plus.filter(|&plus| plus == 0 || !point.has_exponent);
        let plus = plus.ok_or("with a factor, the offset must be a multiple of a fixed scale")?;
        factors.push(Factor { variant, times, plus });
    }
    Ok(factors)
}
