//! The formula of a derived point, or the condition of a variant.

use rust_decimal::Decimal;

/// A point of a profile, by its indexes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PointIndex {
    pub message: usize,
    pub point: usize,
}

/// It computes with values in their units, not with raw ones. False is 0 and true is 1.
#[derive(Clone, Debug, PartialEq)]
pub enum Formula {
    Number(Decimal),
    Unavailable,
    Point(PointIndex),
    /// Whether the point's text or label fits a pattern.
    Matches(PointIndex, Pattern),
    /// Whether the device is the variant with this index.
    Variant(usize),
    ModulesOnline,
    ModulesOffline,
    Call(Function, Vec<Formula>),
    /// Over its arguments, with all items of a list and all modules of a stack.
    Aggregate(Aggregate, Vec<Formula>),
}

/// An operator or a function of a formula.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Function {
    Add,
    Subtract,
    Multiply,
    Divide,
    Less,
    Equal,
    And,
    Or,
    Not,
    Abs,
    If,
    Near,
    Bit,
    Available,
    Sent,
}

/// A function over any number of values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Aggregate {
    Sum,
    Min,
    Max,
    Mean,
}

/// A text in which `*` stands for any text. Case does not count, as makers vary it between models.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pattern(pub String);

impl Pattern {
    pub fn matches(&self, text: &str) -> bool {
        super::report::matches(&self.0.to_lowercase(), &text.to_lowercase())
    }
}

impl Formula {
    /// Calls `visit` with each point that the formula reads.
    pub fn visit_inputs(&self, visit: &mut dyn FnMut(PointIndex)) {
        match self {
            Self::Point(index) | Self::Matches(index, _) => visit(*index),
            Self::Call(_, arguments) | Self::Aggregate(_, arguments) => {
                for argument in arguments {
                    argument.visit_inputs(visit);
                }
            }
            _ => {}
        }
    }

    /// Whether `test` holds for the formula or for any part of it.
    pub fn any(&self, test: &impl Fn(&Self) -> bool) -> bool {
        match self {
            Self::Call(_, arguments) | Self::Aggregate(_, arguments) => {
                test(self) || arguments.iter().any(|argument| argument.any(test))
            }
            _ => test(self),
        }
    }
}
