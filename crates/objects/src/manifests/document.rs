//! A YAML or JSON file as trees in which every value knows its line.
//!
//! An object's kind decides the shape of its `spec`, and may come after it. So a document is parsed whole, and only then into
//! its type. The lines are kept for the errors of that second step.

use std::fmt;

use serde::{
    Deserialize, Deserializer,
    de::{self, MapAccess, SeqAccess},
};
use serde_json::{Map, Value};
use serde_path_to_error::{Path, Segment};
use serde_saphyr::{Budget, Options, Spanned};

pub(super) enum Yaml {
    Scalar(Value),
    List(Vec<Located>),
    /// Each value with its key, and that key's line.
    Map(Vec<(Spanned<String>, Located)>),
}

pub(super) type Located = Spanned<Yaml>;

/// The error is a line and what is wrong there.
pub(super) fn parse(text: &str) -> Result<Vec<Located>, (u64, String)> {
    // The size of a file is limited already, and the default budget would refuse a large cluster's objects.
    let mut budget = Budget::default();
    (budget.max_events, budget.max_nodes, budget.max_documents) =
        (usize::MAX, usize::MAX, usize::MAX);
    (budget.max_total_scalar_bytes, budget.enforce_alias_anchor_ratio) = (usize::MAX, false);
    let mut options = Options::default();
    // `no` and `y` are then words, as in a label.
    (options.budget, options.strict_booleans, options.with_snippet) = (Some(budget), true, false);
    serde_saphyr::from_multiple_with_options(text, options).map_err(|error| {
        let text = error.to_string();
        let cause = text.lines().next().unwrap_or_default();
        let cause = cause.rsplit_once(" at line ").map_or(cause, |(cause, _)| cause);
        // The parser advises its own caller.
        let cause = cause.split(", set DuplicateKeyPolicy").next().unwrap_or(cause);
        (error.location().map_or(1, |it| it.line()), cause.to_owned())
    })
}

impl Yaml {
    pub(super) fn field(&self, name: &str) -> Option<&Located> {
        self.entry(name).map(|(_, value)| value)
    }

    fn entry(&self, name: &str) -> Option<&(Spanned<String>, Located)> {
        let Self::Map(entries) = self else { return None };
        entries.iter().find(|(key, _)| key.value == name)
    }

    pub(super) fn text(&self, name: &str) -> Option<&str> {
        let Self::Scalar(value) = &self.field(name)?.value else { return None };
        value.as_str()
    }

    /// As Go's decoder has it: a field that is null is absent, and an item that is null is empty.
    pub(super) fn to_json(&self) -> Value {
        match self {
            Self::Scalar(value) => value.clone(),
            Self::List(items) => {
                let or_empty = |it: Value| if it.is_null() { Map::new().into() } else { it };
                items.iter().map(|it| or_empty(it.value.to_json())).collect()
            }
            Self::Map(entries) => {
                let all = entries.iter().map(|(key, it)| (key.value.clone(), it.value.to_json()));
                Value::Object(all.filter(|(_, it)| !it.is_null()).collect())
            }
        }
    }
}

/// The line of as much of a path as the object has.
pub(super) fn line_of(object: &Located, path: &Path) -> u64 {
    let (mut line, mut at) = (object.referenced.line(), object);
    for segment in path {
        (line, at) = match (segment, &at.value) {
            (Segment::Map { key }, map) if let Some((key, value)) = map.entry(key) => {
                (key.referenced.line(), value)
            }
            (Segment::Seq { index }, Yaml::List(items)) if let Some(item) = items.get(*index) => {
                (item.referenced.line(), item)
            }
            _ => break,
        };
    }
    line
}

impl<'de> Deserialize<'de> for Yaml {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_any(YamlVisitor)
    }
}

struct YamlVisitor;

macro_rules! scalars {
    ($($method:ident: $type:ty),*) => {$(
        fn $method<E: de::Error>(self, value: $type) -> Result<Yaml, E> {
            Ok(Yaml::Scalar(value.into()))
        }
    )*};
}

impl<'de> de::Visitor<'de> for YamlVisitor {
    type Value = Yaml;

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("any YAML value")
    }

    scalars!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_f64: f64, visit_str: &str, visit_bytes: &[u8]);

    fn visit_unit<E: de::Error>(self) -> Result<Yaml, E> {
        Ok(Yaml::Scalar(Value::Null))
    }

    fn visit_none<E: de::Error>(self) -> Result<Yaml, E> {
        self.visit_unit()
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Yaml, A::Error> {
        std::iter::from_fn(|| items.next_element().transpose())
            .collect::<Result<_, _>>()
            .map(Yaml::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Yaml, A::Error> {
        std::iter::from_fn(|| entries.next_entry().transpose())
            .collect::<Result<_, _>>()
            .map(Yaml::Map)
    }
}
