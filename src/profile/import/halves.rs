//! Numbers whose high word and low word each have a row.

use rust_decimal::Decimal;

use super::point::Point;
use super::type_cell;

const HIGH: [&str; 6] = ["_h", "_hi", "_high", "_high_word", "_high_16_bits", "_msw"];
const LOW: [&str; 6] = ["_l", "_lo", "_low", "_low_word", "_low_16_bits", "_lsw"];

/// What two neighbours are whose names differ only in "high" and "low".
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Halves {
    /// The two words of one number
    Join,
    /// Two values, such as an upper and a lower limit
    Apart,
}

/// The name that `high` and `low` share, if they could be the words of one number.
fn common_name<'a>(high: &'a Point, low: &Point) -> Option<&'a str> {
    let are_words =
        [high, low].iter().all(|it| it.kind.registers == Some(1)) && high.table == low.table;
    HIGH.iter().zip(LOW).filter(|_| are_words).find_map(|(of_high, of_low)| {
        high.name.strip_suffix(of_high).filter(|&name| low.name.strip_suffix(of_low) == Some(name))
    })
}

fn join(high: &Point, low: &Point) -> Option<Point> {
    let is_signed = [high, low].iter().any(|it| it.kind.name == "i16");
    // Some tables give the scale and the unit only once.
    let is_bare = low.scaling.scale == Decimal::ONE && low.scaling.unit.is_empty();
    Some(Point {
        name: common_name(high, low)?.to_owned(),
        kind: type_cell::parse(if is_signed { "i32" } else { "u32" })?,
        registers: vec![high.registers[0], low.registers[0]],
        scaling: if is_bare { &high.scaling } else { &low.scaling }.clone(),
        ..*low
    })
}

/// The error is the question for the user.
pub fn settle(points: Vec<Point>, answer: Option<Halves>) -> Result<Vec<Point>, String> {
    let mut settled: Vec<Point> = Vec::new();
    for point in points {
        let joined =
            settled.last().and_then(|last| join(last, &point).or_else(|| join(&point, last)));
        match (joined, answer) {
            (Some(Point { name, .. }), None) => {
                return Err(format!(
                    "--halves join or apart: are the high and the low row of {name} one number?"
                ));
            }
            (Some(joined), Some(Halves::Join)) => {
                settled.pop();
                settled.push(joined);
            }
            _ => settled.push(point),
        }
    }
    Ok(settled)
}
