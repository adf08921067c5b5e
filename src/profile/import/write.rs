//! The points of a table as a profile's text.

use std::collections::HashSet;

use rust_decimal::Decimal;

use super::point::Point;
use crate::observe::printable;
use crate::profile::Table;

const HEAD: &str =
    "# Made from a register table. Compare its values with the device's display, and keep only the
# points that you need. Addresses are zero-based, and a value is raw * scale + offset.
";

pub fn profile(mut points: Vec<Point>, notes: &[String]) -> String {
    make_names_unique(&mut points);
    let mut lines = vec![HEAD.trim_end().to_owned()];
    lines.extend(notes.iter().map(|note| format!("# {}", printable(note))));
    lines.push("protocol = \"modbus\"\npoll = \"5s\"".into());
    for (id, table) in [(1, Table::Holding), (2, Table::Input)] {
        let own: Vec<String> = points.iter().filter(|it| it.table == table).map(line).collect();
        if !own.is_empty() {
            lines.push(format!(
                "\n[[message]]\nid = {id}\nname = \"{table}\"\ntable = \"{table}\"\npoints = ["
            ));
            lines.extend(own);
            lines.push("]".into());
        }
    }
    lines.join("\n") + "\n"
}

/// A name that was used before gets its address.
fn make_names_unique(points: &mut [Point]) {
    let mut used = HashSet::new();
    for (index, point) in points.iter_mut().enumerate() {
        let address = point.registers.iter().min().copied().unwrap_or(0);
        let name = &point.name;
        let choices =
            [name.clone(), format!("{name}_{address}"), format!("{name}_{address}-{index}")];
        point.name = choices.into_iter().find(|it| used.insert(it.clone())).unwrap_or_default();
    }
}

fn line(Point { name, kind, registers, scaling, is_code, .. }: &Point) -> String {
    let mut keys = vec![format!("name = \"{name}\"")];
    if kind.registers.is_none() {
        keys.push(format!(
            "registers = [{}], type = \"text\", length = {}",
            registers[0],
            2 * registers.len()
        ));
        return format!("  {{ {} }},", keys.join(", "));
    }
    keys.push(format!("registers = {registers:?}, type = \"{}\"", kind.name));
    if scaling.scale != Decimal::ONE {
        keys.push(format!("scale = {}", scaling.scale.normalize()));
    }
    if !scaling.offset.is_zero() {
        keys.push(format!("offset = {}", scaling.offset.normalize()));
    }
    if !scaling.unit.is_empty() {
        // TOML reads a JSON string.
        keys.push(format!("unit = {}", serde_json::Value::from(printable(&scaling.unit))));
    }
    if *is_code {
        keys.push("measurement = false".into());
    }
    format!("  {{ {} }},", keys.join(", "))
}
