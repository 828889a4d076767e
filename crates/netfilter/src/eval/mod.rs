//! Follows a packet through chains with three-valued logic: a rule matches, does not, or may.

mod ipset;
mod partial;
mod sets;
mod view;
mod walk;

pub(crate) use partial::{Partial, Truth};
pub(crate) use view::View;
pub(crate) use walk::{Fate, Hop, Outcome, Walk};

use crate::model::{Entry, Ipsets, Table, Test, Value};

/// One packet before one table.
#[derive(Clone, Copy)]
pub(crate) struct Judge<'a> {
    pub table: &'a Table,
    pub ipsets: &'a Ipsets,
    pub view: &'a View<'a>,
}

impl Judge<'_> {
    /// Whether the packet may have matched a rule, whatever its mark was there.
    pub(crate) fn may_match(&self, rule: &Entry) -> bool {
        rule.tests().all(|test| self.test(test, Partial::UNKNOWN) != Truth::No)
    }

    pub(crate) fn test(&self, test: &Test, mark: Partial) -> Truth {
        // A failed load ends the rule, whichever way it would have been compared.
        let with = |value, judge: &dyn Fn(Partial) -> Truth| {
            self.value(value, mark).map_or(Truth::No, judge)
        };
        match test {
            Test::Compare(value, op, word) => with(value, &|value| value.compare(*op, word)),
            Test::Range { value, bounds, invert } => {
                with(value, &|value| value.within(&bounds.0, &bounds.1).inverted(*invert))
            }
            Test::Member { lookup, invert } => {
                self.search(lookup, mark).map_or(Truth::No, |found| found.any.inverted(*invert))
            }
            Test::Ipset(wanted) => match self.ipsets.get(&wanted.name) {
                Some(set) => ipset::contains(set, &wanted.sides, self.view.packet),
                None => Truth::Maybe,
            },
            Test::Any(tests) => {
                tests.iter().map(|test| self.test(test, mark)).max().unwrap_or(Truth::No)
            }
            Test::Not(test) => self.test(test, mark).inverted(true),
            Test::Unknown => Truth::Maybe,
        }
    }

    /// `None` if the packet has no such field.
    pub(crate) fn value(&self, value: &Value, mark: Partial) -> Option<Partial> {
        Some(match value {
            Value::Field(field) => self.view.load(*field, self.table.family, mark)?,
            Value::Const(word) => Partial::exact(word),
            Value::Bitwise(b) => self.value(&b.value, mark)?.bitwise(&b.mask, &b.xor),
            Value::Swapped(inner) => self.value(inner, mark)?.reversed(inner.len(self.view.ipv6)),
            Value::Mapped(lookup) => {
                let found = self.search(lookup, mark)?;
                let elements = &self.table[lookup.set].elements;
                match (found.any, &found.elements[..]) {
                    (Truth::No, _) => return None,
                    (Truth::Yes, [only]) => Partial::bytes(elements[*only].data.as_deref()?),
                    _ => Partial::UNKNOWN,
                }
            }
            Value::Opaque(_) => Partial::UNKNOWN,
        })
    }
}
