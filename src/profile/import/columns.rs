//! What each column of a table holds, by its heading and its cells.

use std::collections::BTreeSet;

use clap::ValueEnum;

use super::{Options, address_cell, is_blank, mentions, quote, type_cell, words};

/// What a column holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Role {
    Name,
    /// It names the rows that have no name.
    Description,
    Address,
    /// The address of a value's last register.
    End,
    /// How many registers or bytes a value has.
    Count,
    Type,
    Signed,
    WordOrder,
    /// The function code, or the kind of register.
    Table,
    Access,
    Scale,
    Offset,
    Unit,
    Ignore,
}

impl Role {
    pub const ALL: [Self; 14] = [
        Self::Name,
        Self::Description,
        Self::Address,
        Self::End,
        Self::Count,
        Self::Type,
        Self::Signed,
        Self::WordOrder,
        Self::Table,
        Self::Access,
        Self::Scale,
        Self::Offset,
        Self::Unit,
        Self::Ignore,
    ];

    fn name(self) -> String {
        self.to_possible_value().map(|it| it.get_name().to_owned()).unwrap_or_default()
    }
}

/// The first entry that a heading mentions gives its role, so `register name` stands before `register`.
const HEADINGS: [(Role, &str); 15] = [
    (Role::WordOrder, "word order|wordorder|byte order|endian*"),
    (Role::End, "end|last|endadresse|结束地址"),
    (
        Role::Count,
        "quantity|qty|count|length|len|size|words|bytes|number of|no of|num of|anzahl|länge|数量|个数|长度",
    ),
    (Role::Access, "access|r w|rw|read write|zugriff|读写"),
    (Role::Signed, "signed"),
    (
        Role::Scale,
        "gain|scal*|factor|sf|multipl*|divis*|divider|resolution|coefficient|ratio|precision|accuracy|exponent|decimals|decimal places|faktor|skalierung|auflösung|增益|系数|倍率|精度",
    ),
    (Role::Table, "function|func|fc|table|funktion*|功能码"),
    (Role::Type, "type|datatype|format|typ|datentyp|类型"),
    (Role::Unit, "unit|units|uom|einheit|单位"),
    (Role::Name, "name|bezeichnung|名称"),
    (Role::Description, "descr*|meaning|definition|beschreibung|描述|说明"),
    (Role::Address, "addr*|adr*|register|registers|reg|start|hex|地址|寄存器"),
    (Role::Offset, "offset|偏移"),
    (Role::Name, "signal|parameter|variable|label|point|item|field|measurement|content"),
    (Role::Description, "comment|comments|remark*|note|notes"),
];

fn role_of(heading: &str) -> Option<Role> {
    // A sentence is a title, whatever words it has.
    if words(heading).len() > 8 {
        return None;
    }
    HEADINGS.iter().find(|(_, phrases)| mentions(heading, phrases)).map(|(role, _)| *role)
}

/// The value of `--column`.
pub fn parse_option(text: &str) -> Result<(Role, String), String> {
    let found = text
        .split_once('=')
        .and_then(|(role, it)| Some((Role::from_str(role, true).ok()?, it.to_owned())));
    found.ok_or_else(|| {
        format!(
            "expected ROLE=HEADING or ROLE=NUMBER, with one of {}",
            Role::ALL.map(Role::name).join(", ")
        )
    })
}

/// The column that the user means by a heading or by a number from 1.
fn position(header: &[String], wanted: &str) -> Option<usize> {
    let by_number = || wanted.parse::<usize>().ok()?.checked_sub(1).filter(|&it| it < header.len());
    header
        .iter()
        .position(|heading| !heading.is_empty() && words(heading) == words(wanted))
        .or_else(by_number)
}

/// The headings of a table, each with its role if it has one.
pub struct Columns(Vec<(String, Option<Role>)>);

impl Columns {
    pub fn is_header(cells: &[String], options: &Options) -> bool {
        let has = |role| {
            let given = options.columns.iter().find(|(it, _)| *it == role);
            match given.filter(|(_, wanted)| wanted.parse::<usize>().is_err()) {
                Some((_, wanted)) => position(cells, wanted).is_some(),
                None => given.is_some() || cells.iter().any(|cell| role_of(cell) == Some(role)),
            }
        };
        // A register may be named "Device address", but its row has a number too.
        let is_number = |cell: &String| address_cell::is_number(cell);
        cells.iter().filter(|cell| !cell.is_empty()).count() >= 2
            && !cells.iter().any(is_number)
            && (has(Role::Address) || has(Role::Offset))
            && [Role::Name, Role::Description, Role::Type].into_iter().any(has)
    }

    pub fn find(header: &[String], rows: &[&[String]], options: &Options) -> Result<Self, String> {
        let cells = |index: usize| -> Vec<&str> {
            rows.iter()
                .filter_map(|row| row.get(index))
                .map(String::as_str)
                .filter(|it| !is_blank(it))
                .collect()
        };
        let role = |(index, heading): (usize, &String)| {
            (heading.clone(), refine(role_of(heading), &cells(index)))
        };
        let mut columns = Self(header.iter().enumerate().map(role).collect());
        for (role, wanted) in &options.columns {
            let index = position(header, wanted).ok_or_else(|| {
                format!("no column is {}; the headings are {}", quote(wanted), header.join(", "))
            })?;
            if *role != Role::Ignore {
                columns.keep_only(*role, index);
            }
            columns.0[index].1 = Some(*role);
        }
        if columns.index(Role::Address).is_none()
            && let Some(offset) = columns.index(Role::Offset)
        {
            columns.0[offset].1 = Some(Role::Address);
        }
        columns.choose_among_equals(&cells)?;
        if let Some((address, offset)) =
            columns.index(Role::Address).zip(columns.index(Role::Offset))
            && counts_along(&cells(address), &cells(offset))
        {
            columns.0[offset].1 = None;
        }
        let is_unclaimed_scale =
            |&index: &usize| columns.0[index].1.is_none() && look_like_scales(&cells(index));
        match (0..header.len()).find(is_unclaimed_scale) {
            Some(index) if columns.index(Role::Scale).is_none() => Err(format!(
                "the column {} may hold scales; give --column scale={number} or --column ignore={number}",
                quote(&header[index]),
                number = index + 1
            )),
            _ if columns.index(Role::Address).is_none() => {
                Err("no column holds addresses; give --column address=HEADING".into())
            }
            _ => Ok(columns),
        }
    }

    /// Leaves one column to each role.
    fn choose_among_equals<'a>(
        &mut self,
        cells: &dyn Fn(usize) -> Vec<&'a str>,
    ) -> Result<(), String> {
        for role in Role::ALL.into_iter().filter(|&role| role != Role::Ignore) {
            let mut rivals: Vec<usize> =
                (0..self.0.len()).filter(|&it| self.0[it].1 == Some(role)).collect();
            // An address in hex is the one on the wire.
            let is_hex = |index: &usize| {
                mentions(&self.0[*index].0, "hex*")
                    || cells(*index).iter().any(|it| address_cell::is_marked_hex(it))
            };
            if role == Role::Address && rivals.iter().any(is_hex) {
                rivals.retain(is_hex);
            }
            match rivals[..] {
                [first, second, ..]
                    if ![Role::Name, Role::Description].contains(&role)
                        && cells(first) != cells(second) =>
                {
                    return Err(format!(
                        "both {} and {} may hold the {role}; give --column {role}={} or --column {role}={}",
                        quote(&self.0[first].0),
                        quote(&self.0[second].0),
                        first + 1,
                        second + 1,
                        role = role.name()
                    ));
                }
                [first, ..] => self.keep_only(role, first),
                [] => {}
            }
        }
        Ok(())
    }

    fn keep_only(&mut self, role: Role, index: usize) {
        for (at, (_, its_role)) in self.0.iter_mut().enumerate() {
            its_role.take_if(|it| *it == role && at != index);
        }
    }

    pub fn index(&self, role: Role) -> Option<usize> {
        self.0.iter().position(|(_, it)| *it == Some(role))
    }

    /// It is empty if the table has no such column.
    pub fn heading(&self, role: Role) -> &str {
        self.index(role).map_or("", |index| &self.0[index].0)
    }

    /// Up to the last column that is used.
    pub fn width(&self) -> usize {
        self.0.iter().rposition(|(_, role)| role.is_some()).map_or(0, |last| last + 1)
    }

    /// Whether the column with this index is free text that the user has not dismissed.
    pub fn has_remarks(&self, index: usize) -> bool {
        matches!(self.0.get(index), Some((_, None | Some(Role::Description))))
    }

    pub fn unused_note(&self) -> Option<String> {
        let spare = self.index(Role::Name).map(|_| Role::Description);
        let unused = self
            .0
            .iter()
            .filter(|(heading, role)| [None, spare].contains(role) && !heading.is_empty());
        let headings: Vec<String> = unused.map(|(heading, _)| quote(heading)).collect();
        (!headings.is_empty())
            .then(|| format!("These columns are not used: {}.", headings.join(", ")))
    }
}

/// Headings such as "Type", "Function" and "Quantity" stand over many things, so the cells decide.
fn refine(role: Option<Role>, cells: &[&str]) -> Option<Role> {
    let most =
        |is: &dyn Fn(&str) -> bool| 2 * cells.iter().filter(|cell| is(cell)).count() > cells.len();
    let is_number = |cell: &str| cell.starts_with(|it: char| it.is_ascii_digit());
    match role {
        _ if cells.is_empty() => role.filter(|it| *it == Role::Address),
        Some(Role::Type | Role::Table) | None
            if most(&|it| mentions(it, "holding*|input|inputs|3x|4x") && words(it).len() <= 3)
                && !most(&|it| mentions(it, "voltage|current|power")) =>
        {
            Some(Role::Table)
        }
        Some(Role::Type | Role::Table) | None
            if most(&|it| {
                !it.eq_ignore_ascii_case("w") && mentions(it, "r|ro|rw|wo|read only|read write")
            }) =>
        {
            Some(Role::Access)
        }
        Some(Role::Count | Role::Table | Role::Signed) | None
            if most(&|it| type_cell::parse(it).is_some()) =>
        {
            Some(Role::Type)
        }
        Some(Role::Type)
            if cells.iter().any(|it| it.strip_prefix("FIX").is_some_and(is_number)) =>
        {
            Some(Role::Scale)
        }
        // A running number is no name, and neither is what most rows share.
        Some(Role::Name) if most(&|it| it.parse::<u32>().is_ok()) => None,
        Some(Role::Name)
            if cells.len() > 2
                && 2 * cells.iter().collect::<BTreeSet<_>>().len() <= cells.len() =>
        {
            None
        }
        Some(Role::Count | Role::Table) if !most(&is_number) => Some(Role::Description),
        Some(Role::Address)
            if !cells.iter().any(|it| it.contains(|it: char| it.is_ascii_digit())) =>
        {
            Some(Role::Name)
        }
        role => role,
    }
}

/// Whether `offsets` only repeat `addresses` from another start.
fn counts_along(addresses: &[&str], offsets: &[&str]) -> bool {
    let first = |cell: &&str| address_cell::first_number(cell).map(i64::from);
    let pairs = addresses.iter().map(first).zip(offsets.iter().map(first));
    let mut distances = pairs.map(|(address, offset)| Some(address? - offset?));
    let distance = distances.next().flatten();
    offsets.len() > 1 && distance.is_some() && distances.all(|it| it == distance)
}

/// Whether a column under an unknown heading has only powers of ten, as scales do.
fn look_like_scales(cells: &[&str]) -> bool {
    let is_power = |cell: &&str| cell.trim_matches(['0', '.', ',']) == "1";
    cells.iter().all(is_power) && cells.iter().any(|cell| *cell != "1")
}
