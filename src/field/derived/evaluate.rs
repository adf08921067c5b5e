//! Computes formulas in exact decimal arithmetic.

use std::time::Duration;

use rust_decimal::Decimal;

use super::inputs::{Arrival, Input, Inputs, Key, NoValue};
use super::modules::Modules;
use super::variants::Variants;
use crate::config::Device;
use crate::model::{Raw, Value};
use crate::profile::{Aggregate, Formula, Function, MessageSpec, PointIndex, PointSpec};

/// An input from another message is stale after this many of its periods, but not before this time.
const FRESH_PERIODS: u32 = 3;
const LEAST_FRESH_TIME: Duration = Duration::from_secs(10);
/// Another Modbus master may read one of our messages in several requests, within this time.
const SAME_ROUND: Duration = Duration::from_secs(1);

type Outcome = Result<Decimal, NoValue>;

/// What a formula is computed from.
#[derive(Clone, Copy)]
pub struct Scope<'a> {
    pub device: &'a Device,
    pub inputs: &'a Inputs,
    pub modules: &'a Modules,
    /// `None` while the variant is being detected, which takes values without their factors.
    pub variants: Option<&'a Variants>,
    /// The message that the result goes into, and when it came.
    pub message: usize,
    pub arrival: Arrival,
    /// `None` for the whole stack.
    pub module: Option<usize>,
    /// The item that a list stands for, from 1. An aggregate goes through them all.
    pub item: usize,
}

impl<'a> Scope<'a> {
    pub fn evaluate(&self, formula: &Formula) -> Outcome {
        match formula {
            Formula::Number(number) => Ok(*number),
            Formula::Unavailable => Err(NoValue::Unavailable),
            Formula::Point(index) => self.number(*index, self.input(*index)?),
            Formula::Matches(index, pattern) => {
                let text = match self.raw(*index, self.input(*index)?)? {
                    Raw::Unavailable => return Err(NoValue::Unavailable),
                    Raw::Text(text) => Some(text),
                    raw => self.spec(*index).point.label(raw),
                };
                Ok(truth(text.is_some_and(|text| pattern.matches(text))))
            }
            Formula::Variant(variant) => {
                let group = self.device.profile.variants[*variant].group;
                let known = self.variants.and_then(|variants| variants.known(group));
                Ok(truth(known.ok_or(NoValue::Withheld(group))? == *variant))
            }
            Formula::ModulesOnline => Ok(self.modules.online().count().into()),
            Formula::ModulesOffline => Ok(self.modules.offline_count().into()),
            Formula::Call(function, arguments) => self.call(*function, arguments),
            Formula::Aggregate(aggregate, arguments) => self.aggregate(*aggregate, arguments),
        }
    }

    pub fn holds(&self, formula: &Formula) -> Result<bool, NoValue> {
        Ok(!self.evaluate(formula)?.is_zero())
    }

    /// The last value of a point, however old it is.
    pub fn input(&self, index: PointIndex) -> Result<&'a Input, NoValue> {
        if let Some(&why) = self.inputs.absent_messages.get(&index.message)
            && index.message != self.message
        {
            return Err(why);
        }
        let get = |item| self.inputs.get(Key { index, module: self.module.unwrap_or(0), item });
        get(0).or_else(|| get(self.item)).ok_or(NoValue::Missing)
    }

    fn spec(&self, index: PointIndex) -> &'a PointSpec {
        &self.device.profile.messages[index.message].points[index.point]
    }

    fn is_fresh(&self, index: PointIndex, input: &Input) -> bool {
        let profile = &self.device.profile;
        let period = self.device.period(&profile.messages[index.message]);
        let age = self.arrival.time - input.arrival.time;
        if index.message != self.message {
            return age <= LEAST_FRESH_TIME.max(FRESH_PERIODS * period);
        }
        let comes_in_pieces = profile.protocol.modbus().is_some();
        input.arrival == self.arrival || (comes_in_pieces && age < SAME_ROUND.min(period / 2))
    }

    fn raw(&self, index: PointIndex, input: &'a Input) -> Result<Raw<'a>, NoValue> {
        if !self.is_fresh(index, input) {
            return Err(NoValue::Missing);
        }
        match self.variants {
            Some(variants) => variants.apply(self.spec(index), input.raw()?),
            None => input.raw(),
        }
    }

    fn number(&self, index: PointIndex, input: &'a Input) -> Outcome {
        match self.spec(index).point.value(self.raw(index, input)?) {
            Some(Value::Number(number)) => number.to_decimal().ok_or(NoValue::Unavailable),
            Some(Value::Boolean(flag)) => Ok(truth(flag)),
            _ => Err(NoValue::Unavailable),
        }
    }

    /// The parser has checked the number of arguments.
    fn call(&self, function: Function, arguments: &[Formula]) -> Outcome {
        let value = |at: usize| self.evaluate(&arguments[at]);
        let holds = |at: usize| self.holds(&arguments[at]);
        let result = match function {
            Function::Add => value(0)?.checked_add(value(1)?),
            Function::Subtract => value(0)?.checked_sub(value(1)?),
            Function::Multiply => value(0)?.checked_mul(value(1)?),
            Function::Divide => value(0)?.checked_div(value(1)?),
            Function::Abs => Some(value(0)?.abs()),
            Function::Less => Some(truth(value(0)? < value(1)?)),
            Function::Equal => Some(truth(value(0)? == value(1)?)),
            Function::Not => Some(truth(!holds(0)?)),
            // One side can decide these even if the other has no value.
            Function::And => match (holds(0), holds(1)) {
                (Ok(false), _) | (_, Ok(false)) => Some(truth(false)),
                (left, right) => Some(truth(left? && right?)),
            },
            Function::Or => match (holds(0), holds(1)) {
                (Ok(true), _) | (_, Ok(true)) => Some(truth(true)),
                (left, right) => Some(truth(left? || right?)),
            },
            Function::If => match holds(0) {
                Ok(holds) => Some(value(if holds { 1 } else { 2 })?),
                Err(_) if value(1) == value(2) => Some(value(1)?),
                Err(why) => return Err(why),
            },
            Function::Near => near(value(0)?, value(1)?, value(2)?).map(truth),
            Function::Bit => bit(value(0)?, value(1)?).map(truth),
            Function::Sent => Some(truth(value(0) != Err(NoValue::Missing))),
            Function::Available => match value(0) {
                Ok(_) => Some(truth(true)),
                Err(NoValue::Unavailable) => Some(truth(false)),
                Err(NoValue::Missing) if self.reads_own_registers(&arguments[0]) => {
                    Some(truth(false))
                }
                Err(why) => return Err(why),
            },
        };
        result.ok_or(NoValue::Unavailable)
    }

    /// A register or a key of this message that did not come with it is one that the device lacks.
    fn reads_own_registers(&self, formula: &Formula) -> bool {
        let protocol = &self.device.profile.protocol;
        let mut is_own = protocol.modbus().is_some() || protocol.spec().takes("key");
        formula.visit_inputs(&mut |index| is_own &= index.message == self.message);
        is_own
    }

    /// One term without a value leaves the whole without one, as a partial total would be wrong.
    fn aggregate(&self, aggregate: Aggregate, arguments: &[Formula]) -> Outcome {
        let (mut total, mut count) = (None::<Decimal>, Decimal::ZERO);
        let mut add = |term: Decimal| {
            total = Some(match (total, aggregate) {
                (None, _) => term,
                (Some(least), Aggregate::Min) => least.min(term),
                (Some(most), Aggregate::Max) => most.max(term),
                (Some(sum), _) => sum.checked_add(term).ok_or(NoValue::Unavailable)?,
            });
            count += Decimal::ONE;
            Ok(())
        };
        for argument in arguments {
            match self.module {
                Some(module) => self.terms(argument, module, &mut add)?,
                None => {
                    self.modules.online().try_for_each(|it| self.terms(argument, it, &mut add))?;
                }
            }
        }
        let total = total.ok_or(NoValue::Missing)?;
        Ok(if aggregate == Aggregate::Mean { total / count } else { total })
    }

    /// Calls `add` with the value of `argument` in one module, or for each item if it has a list.
    fn terms(
        &self,
        argument: &Formula,
        module: usize,
        add: &mut dyn FnMut(Decimal) -> Result<(), NoValue>,
    ) -> Result<(), NoValue> {
        let scope = Self { module: Some(module), ..*self };
        let Some(list) = first_list(argument, &self.device.profile.messages) else {
            return add(scope.evaluate(argument)?);
        };
        let mut items = self.inputs.items(list, module).peekable();
        items.peek().ok_or(NoValue::Missing)?;
        items.try_for_each(|item| add(Self { item, ..scope }.evaluate(argument)?))
    }
}

fn truth(holds: bool) -> Decimal {
    u8::from(holds).into()
}

/// Whether `value` differs from `target` by at most the share `tolerance` of it.
fn near(value: Decimal, target: Decimal, tolerance: Decimal) -> Option<bool> {
    Some(value.checked_sub(target)?.abs() <= target.checked_mul(tolerance)?.abs())
}

fn bit(value: Decimal, position: Decimal) -> Option<bool> {
    Some(i128::try_from(value).ok()?.checked_shr(position.try_into().ok()?)? & 1 == 1)
}

/// The first list that `formula` reads, other than through an aggregate of its own.
fn first_list(formula: &Formula, messages: &[MessageSpec]) -> Option<PointIndex> {
    match formula {
        Formula::Point(index) | Formula::Matches(index, _) => {
            let name = &messages[index.message].points[index.point].point.name;
            name.contains("{}").then_some(*index)
        }
        Formula::Call(_, arguments) => arguments.iter().find_map(|it| first_list(it, messages)),
        _ => None,
    }
}
