//! The keys that say where a message's values stand in a JSON document, and what they are there.

use super::draft::Draft;
use super::keys::check_key;
use super::schema::{PointTable, Type};
use crate::model::{Point, PointType};
use crate::profile::{JsonPath, MessageSpec, Protocol};
use crate::source::{ConfigError, Source};

const PATH_FORMS: &str = "a path is like \"ENERGY.Power\" or \"emeters[0].power\"; \"\" is the whole payload, and \"/a.b/c\" is for keys with dots";

/// A message's `match` and `time`.
pub fn resolve_message(
    draft: &Draft<'_>,
    protocol: &Protocol,
    spec: &mut MessageSpec,
) -> Result<(), ConfigError> {
    for &(table, source) in &draft.tables {
        check_key("match", table.r#match.as_ref(), protocol, source)?;
        check_key("time", table.time.as_ref(), protocol, source)?;
        if let Some(path) = &table.time {
            spec.time =
                Some(pointer(path.get_ref()).ok_or_else(|| source.error(path, PATH_FORMS))?);
        }
        let Some(selectors) = &table.r#match else { continue };
        spec.selectors.clear();
        for (path, value) in selectors.get_ref() {
            if value.is_object() || value.is_array() {
                let why = "match has texts, numbers and flags, and a path with dots stands in quotes, as in { \"sensor.id\" = 7 }";
                return Err(source.error(selectors, why));
            }
            let pointer = pointer(path).ok_or_else(|| source.error(selectors, PATH_FORMS))?;
            spec.selectors.push((pointer, value.clone()));
        }
    }
    Ok(())
}

pub fn resolve(table: &PointTable, source: &Source) -> Result<(Point, JsonPath), ConfigError> {
    let path = table
        .path
        .as_ref()
        .ok_or_else(|| source.error(&table.name, "missing key `path`, such as \"ENERGY.Power\""))?;
    let pointer = pointer(path.get_ref()).ok_or_else(|| source.error(path, PATH_FORMS))?;
    let kind = match table.r#type {
        Some(Type::Bool) => PointType::Boolean,
        Some(Type::Text) => PointType::Text,
        Some(Type::F32 | Type::F64) => PointType::Double,
        _ => PointType::Integer,
    };
    // Without a type, a number travels as its digits and a power of ten: exact, and small.
    let point = Point { has_exponent: table.r#type.is_none(), ..Point::new(table.name(), kind) };
    let unavailable = table.unavailable.iter().flatten().map(|it| *it.get_ref() as f64).collect();
    Ok((point, JsonPath { pointer, unavailable }))
}

fn pointer(path: &str) -> Option<String> {
    // Tools that speak JSONPath start with a `$`.
    let path = path.strip_prefix("$.").or((path == "$").then_some("")).unwrap_or(path);
    if path.is_empty() || path.starts_with('/') {
        return Some(path.to_owned());
    }
    let mut pointer = String::new();
    for step in path.split('.') {
        let mut parts = step.split('[');
        let key = parts.next().filter(|key| !step.is_empty() && !key.contains(']'))?;
        if !key.is_empty() {
            pointer.extend(["/", &key.replace('~', "~0").replace('/', "~1")]);
        }
        for index in parts {
            pointer.extend(["/", &index.strip_suffix(']')?.parse::<u32>().ok()?.to_string()]);
        }
    }
    Some(pointer)
}

#[cfg(test)]
mod tests {
    #[test]
    fn paths_become_pointers() {
        for (path, expected) in [
            ("ENERGY.Power", Some("/ENERGY/Power")),
            ("$.params.em:0.total_act_power", Some("/params/em:0/total_act_power")),
            ("emeters[1].power", Some("/emeters/1/power")),
            ("[0][2]", Some("/0/2")),
            ("PM2/5", Some("/PM2~15")),
            ("/SDS/PM2.5", Some("/SDS/PM2.5")),
            ("$", Some("")),
            ("a..b", None),
            ("a[x]", None),
            ("a[1", None),
        ] {
            assert_eq!(super::pointer(path).as_deref(), expected, "{path}");
        }
    }
}
