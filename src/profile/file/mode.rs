//! The settings that take several writes: each `[[mode]]`, and a point's `write.with`.

use std::collections::BTreeMap;

use rust_decimal::Decimal;

use super::keys::{Written, unless_inherited};
use super::schema::{File, ModeTable, PointTable};
use super::write::{Writes, WrittenValue};
use crate::model::{Point, PointType};
use crate::profile::{
    ByteOrder, Coding, Field, Operand, PartWrite, Setting, WriteLimits, WriteMethod,
};
use crate::source::{ConfigError, Source, choices};

const NORMAL: &str = "normal";
const MAX_MODES: usize = 64;
/// A bus queues 64 requests, and each part can have one.
const MAX_WRITES: usize = 24;

/// Gives the settings their parts, and adds a setting for each point that has modes. `points` are
/// the tables of all points, the later files' last.
pub fn resolve(
    layers: &[Written<'_, File>],
    points: &[Written<'_, PointTable>],
    settings: &mut Vec<Setting>,
    top: &Source,
) -> Result<(), ConfigError> {
    let tables = layers.iter().filter_map(|(file, _)| file.settings.as_ref());
    let parameters: BTreeMap<&str, Decimal> =
        tables.flat_map(|it| &it.parameters).map(|(name, value)| (&**name, value.0)).collect();
    for at in 0..settings.len() {
        let name = &settings[at].point.name;
        let table = points.iter().rfind(|(it, _)| it.name() == name && it.write.is_some());
        let Some(&(PointTable { write: Some(write), .. }, source)) = table else { continue };
        let Some(writes) = &write.get_ref().with else { continue };
        let whole = with_parts(settings[at].clone(), None, writes.get_ref(), &parameters, settings);
        if let Some(whole) = unless_inherited(whole, writes, source, top)? {
            settings[at] = whole;
        }
    }
    for (table, source) in modes(layers)? {
        let (point, name) = (&table.point.get_ref().0, &table.name.get_ref().0);
        let at = settings.iter().position(|setting| setting.point.name == *point);
        let whole = match at.map_or_else(|| normal_only(point), |at| settings[at].clone()) {
            whole if !whole.is_mode() => Err(format!("{point:?} is the name of another setting")),
            mut whole => {
                let mode = add_label(&mut whole, name);
                with_parts(whole, Some(mode), table.writes.get_ref(), &parameters, settings)
            }
        };
        match (unless_inherited(whole, &table.writes, source, top)?, at) {
            (Some(whole), Some(at)) => settings[at] = whole,
            (whole, _) => settings.extend(whole),
        }
    }
    Ok(())
}

/// A mode takes the place of an earlier file's of the same point and name.
fn modes<'a>(layers: &[Written<'a, File>]) -> Result<Vec<Written<'a, ModeTable>>, ConfigError> {
    let mut modes: Vec<Written<'a, ModeTable>> = Vec::new();
    for &(file, source) in layers {
        for table in &file.mode {
            let is_it = |(old, _): &Written<'_, ModeTable>| {
                old.point == table.point && old.name == table.name
            };
            let why = match modes.iter().position(is_it) {
                _ if table.name.get_ref().0 == NORMAL => {
                    "normal is always there, and puts back what the device held before".to_owned()
                }
                Some(at) if std::ptr::eq(modes[at].1, source) => {
                    "a second mode has this name".to_owned()
                }
                Some(at) => {
                    modes[at] = (table, source);
                    continue;
                }
                None if modes.len() == MAX_MODES => {
                    format!("a profile has at most {MAX_MODES} modes")
                }
                None => {
                    modes.push((table, source));
                    continue;
                }
            };
            return Err(source.error(&table.name, why));
        }
    }
    Ok(modes)
}

/// A point whose only mode is `normal`. Its kind is text, because people know it by its labels.
fn normal_only(name: &str) -> Setting {
    let mut setting = Setting {
        point: Point::new(name, PointType::Text),
        field: Field::new(0, 2, ByteOrder::Big, Coding::Unsigned),
        limits: WriteLimits {
            min: Setting::NORMAL,
            safe: Some(Setting::NORMAL),
            ..WriteLimits::default()
        },
        full_range: Setting::NORMAL..=Setting::NORMAL,
        method: WriteMethod::Mode,
        parts: Vec::new(),
        parameters: BTreeMap::new(),
    };
    add_label(&mut setting, NORMAL);
    setting
}

/// Gives the point one more mode, and returns its number.
fn add_label(setting: &mut Setting, name: &str) -> Decimal {
    let number = setting.point.labels.len() as i64 + 1;
    setting.point.labels.insert(number, name.to_owned());
    setting.limits.max = number.into();
    setting.full_range = Setting::NORMAL..=number.into();
    number.into()
}

/// Adds `writes` to the parts of `whole`, or says why they cannot be written.
fn with_parts(
    mut whole: Setting,
    mode: Option<Decimal>,
    writes: &Writes,
    parameters: &BTreeMap<&str, Decimal>,
    settings: &[Setting],
) -> Result<Setting, String> {
    if !(1..=MAX_WRITES).contains(&writes.len()) {
        return Err(format!("this needs 1 to {MAX_WRITES} settings, each with its value"));
    } else if settings.iter().any(|other| other.has_part(&whole.point.name)) {
        return Err(format!(
            "{:?} is written for another, so it cannot have with",
            whole.point.name
        ));
    }
    let mut writes: Vec<_> = writes.iter().collect();
    writes.sort_by_key(|(_, value)| value.span().start);
    for (point, value) in writes {
        let usable = || settings.iter().filter(|it| it.parts.is_empty() && it.point != whole.point);
        let Some(part) = usable().find(|it| it.point.name == *point) else {
            let known = choices(point, usable().map(|it| it.point.name.as_str()));
            return Err(format!("{point:?} is no setting that is written alone; {known}"));
        };
        let (value, number) = match value.get_ref() {
            WrittenValue::Number(number) => (Operand::Number(number.0), number.0),
            WrittenValue::Parameter(name) => {
                let Some(&number) = parameters.get(name.as_str()) else {
                    let known = choices(name, parameters.keys().copied());
                    return Err(format!("[settings] has no parameter {name:?}; {known}"));
                };
                whole.parameters.insert(name.clone(), number);
                (Operand::Parameter(name.clone()), number)
            }
        };
        if let Some(why) = part.objection(number) {
            return Err(format!("{point}: {why}"));
        } else if part.limits.safe.is_none() && matches!(part.method, WriteMethod::Frame { .. }) {
            return Err(format!("{point:?} cannot be read, so it needs a safe value"));
        }
        whole.parts.push(PartWrite { mode, point: point.clone(), value });
    }
    Ok(whole)
}

#[cfg(test)]
mod tests {
    use crate::profile::Profile;
    use crate::source::Source;

    fn parse(base: &str, text: &str) -> Result<Profile, String> {
        let source = Source::new("", "", format!("extends = '{base}'\n{text}"));
        Profile::parse(&source).map_err(|error| error.to_string())
    }

    #[test]
    fn a_mistake_in_a_mode_is_named() {
        for (point, name, writes, words) in [
            ("battery_mode", "normal", "_ems_mode = 0", "normal is always there"),
            ("battery_mode", "x", "", "this needs 1 to 24 settings"),
            ("battery_mode", "x", "_ems = 0", "\"_ems\" is no setting that is written alone"),
            ("battery_mode", "x", "power_limit = 0", "is no setting that is written alone"),
            ("battery_mode", "x", "_ems_mode = 9", "_ems_mode: 9 is outside 0 to 8"),
            ("battery_mode", "x", "_forced_power = 'power'", "has no parameter \"power\""),
            ("power_limit", "x", "_ems_mode = 0", "is the name of another setting"),
        ] {
            let text =
                format!("[[mode]]\npoint = '{point}'\nname = '{name}'\nwrites = {{ {writes} }}");
            let error = parse("sungrow-sh", &text).unwrap_err();
            assert!(error.contains(words), "{error}");
        }
    }

    #[test]
    fn a_profile_that_extends_a_built_in_one_keeps_its_own_points_and_may_drop_a_modes() {
        let own = "[[message]]\nid = 9\nname = 'own'\npoints = [{ name = 'power_limit', \
                   registers = [1], type = 'u16', write = { min = 0, max = 7 } }]";
        let settings = parse("sungrow-sh", own).unwrap().settings;
        let limits: Vec<_> = settings.iter().filter(|it| it.point.name == "power_limit").collect();
        assert!(matches!(limits[..], [it] if it.limits.max == 7.into() && it.parts.is_empty()));
        let settings = parse("sunspec", "without = ['124']").unwrap().settings;
        assert!(settings.iter().all(|setting| !setting.is_mode()));
    }
}
