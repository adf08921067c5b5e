//! The fewest Modbus requests that read a set of messages.

use std::collections::BTreeSet;

use super::{Field, MessageSpec, ModbusLimits, Read, Register};

/// What has been learned from the reads that a device has refused.
#[derive(Debug, Default)]
pub struct Refusals {
    /// No read may cross into one of these from below.
    cuts: BTreeSet<Register>,
    /// The device does not have these.
    pub undefined: BTreeSet<Register>,
}

impl Refusals {
    /// Cuts `read` in two, or gives up its registers if they are one value. Says whether it was cut.
    pub fn learn<'a>(
        &mut self,
        read: Read,
        messages: impl Iterator<Item = &'a MessageSpec>,
    ) -> bool {
        let inside = |span: &Read| read.index_of(span.first).is_some();
        let fields: Vec<&Field> = fields(messages).collect();
        let values: Vec<Read> = fields.iter().flat_map(|it| runs(it)).filter(inside).collect();
        let wholes: Vec<Read> =
            fields.iter().filter_map(|it| Read::around(it.all_registers())).collect();
        let places = values.iter().map(|value| value.first).filter(|&place| read.crosses(place));
        // Best between whole points, then after registers that nothing needs, then in the middle.
        let cut = places.min_by_key(|&place| {
            (
                values.iter().any(|value| value.crosses(place)),
                wholes.iter().any(|whole| whole.crosses(place)),
                values.iter().any(|value| value.end() == u32::from(place.address)),
                (place.address - read.first.address).abs_diff(read.count / 2),
            )
        });
        match cut.filter(|&cut| self.cuts.insert(cut)) {
            Some(_) => return true,
            None => self.undefined.extend(read.registers()),
        }
        false
    }

    fn allow(&self, read: Read) -> bool {
        let first_after = |set: &BTreeSet<Register>, skip_own: bool| {
            set.range(read.first..).find(|&&it| !(skip_own && it == read.first)).copied()
        };
        [first_after(&self.cuts, true), first_after(&self.undefined, false)]
            .into_iter()
            .flatten()
            .all(|obstacle| read.index_of(obstacle).is_none())
    }
}

fn fields<'a>(messages: impl Iterator<Item = &'a MessageSpec>) -> impl Iterator<Item = &'a Field> {
    let points = messages.flat_map(|message| &message.points);
    points.filter(|point| point.is_polled()).flat_map(|point| &point.fields)
}

/// The registers of `field`, as rows of neighbours. The exponent is a row of its own.
fn runs(field: &Field) -> Vec<Read> {
    let mut registers = field.registers.clone();
    registers.sort_unstable();
    let rows = registers.chunk_by(|left, right| right.address - left.address <= 1);
    let exponent = field.exponent.map(|first| Read { first, count: 1 });
    rows.filter_map(|row| Read::around(row.iter().copied())).chain(exponent).collect()
}

/// The reads for `messages`. A point's registers and its exponent are in one read wherever the
/// device allows it. Where it does not, the exponent is read first and last, to see that it held.
pub fn plan<'a>(
    messages: impl Iterator<Item = &'a MessageSpec>,
    limits: ModbusLimits,
    refusals: &Refusals,
) -> Vec<Read> {
    let fits = |read: &Read| read.count <= limits.max_registers && refusals.allow(*read);
    let (mut spans, mut exponents) = (BTreeSet::new(), BTreeSet::new());
    for field in fields(messages) {
        if let Some(whole) = Read::around(field.all_registers()).filter(fits) {
            spans.insert(whole);
        } else if field.all_registers().all(|register| !refusals.undefined.contains(&register)) {
            for run in runs(field) {
                let singles = run.registers().map(|first| Read { first, count: 1 });
                spans.extend(if fits(&run) { vec![run] } else { singles.collect() });
            }
            exponents.extend(field.exponent.map(|first| Read { first, count: 1 }));
        }
    }
    let merge = |spans: BTreeSet<Read>| {
        let mut reads: Vec<Read> = Vec::new();
        for span in spans {
            let joined =
                reads.last().filter(|last| last.first.table == span.first.table).and_then(|last| {
                    let unused = u32::from(span.first.address).saturating_sub(last.end());
                    let count = last.end().max(span.end()) - u32::from(last.first.address);
                    let joined = Read { first: last.first, count: count.try_into().ok()? };
                    (unused <= limits.max_unused.into() && fits(&joined)).then_some(joined)
                });
            if joined.is_some() {
                reads.pop();
            }
            reads.push(joined.unwrap_or(span));
        }
        reads
    };
    let (mut reads, exponents) = (merge(spans), merge(exponents));
    let has_exponent = |read: &Read| exponents.iter().any(|it| read.index_of(it.first).is_some());
    reads.sort_by_key(|read| !has_exponent(read));
    [reads, exponents].concat()
}
