//! A point with its value, as the journal holds it in a schedule or a result.

use prost::Message;
use rust_decimal::Decimal;

use crate::model::{Assignment, PointValue, parse_decimal};
use crate::profile::Setting;

/// It has either a number or a label. Fields are only ever added.
#[derive(Clone, PartialEq, Eq, Message)]
pub struct StoredValue {
    #[prost(string, tag = "1")]
    pub point: String,
    /// A decimal.
    #[prost(string, tag = "2")]
    pub number: String,
    #[prost(string, tag = "3")]
    pub label: String,
}

impl StoredValue {
    /// Prefers the label, which keeps its meaning if a profile numbers its modes anew.
    pub fn new(setting: &Setting, value: Decimal) -> Self {
        let point = setting.point.name.clone();
        match setting.named(value) {
            PointValue::Number(it) => Self { point, number: it.to_string(), label: String::new() },
            PointValue::Label(label) => Self { point, number: String::new(), label },
        }
    }

    pub fn to_assignment(&self) -> Assignment {
        let number = parse_decimal(&self.number).map(PointValue::Number);
        let value = number.unwrap_or_else(|| PointValue::Label(self.label.clone()));
        Assignment { point: self.point.clone(), value }
    }
}
