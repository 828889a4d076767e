//! Label selectors, as `kubectl -l` takes them.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use super::{TargetError, TargetProblem};
use crate::cluster::Labels;

/// A pod has to meet all of its requirements.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct LabelSelector(pub Vec<Requirement>);

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Requirement {
    pub key: String,
    /// With none, any value will do.
    pub values: Vec<String>,
    pub is_negated: bool,
}

impl LabelSelector {
    /// What `matchLabels` with these means.
    pub fn of(labels: &Labels) -> Self {
        let exactly = |(key, value): (&String, &String)| Requirement {
            key: key.clone(),
            values: vec![value.clone()],
            is_negated: false,
        };
        Self(labels.iter().map(exactly).collect())
    }

    pub fn matches(&self, labels: &Labels) -> bool {
        self.0.iter().all(|requirement| requirement.is_met_by(labels))
    }
}

impl Requirement {
    pub fn is_met_by(&self, labels: &Labels) -> bool {
        let is_wanted = |value: &String| self.values.is_empty() || self.values.contains(value);
        labels.get(&self.key).is_some_and(is_wanted) != self.is_negated
    }
}

impl FromStr for LabelSelector {
    type Err = TargetError;

    fn from_str(text: &str) -> Result<Self, TargetError> {
        let mut is_in_list = false;
        let parts = text.trim().trim_matches(['"', '\'']).split(|letter| {
            is_in_list = letter == '(' || (is_in_list && letter != ')');
            letter == ',' && !is_in_list
        });
        let requirements = parts.map(|part| {
            requirement(part.trim()).ok_or_else(|| {
                TargetError::new(text, TargetProblem::Requirement(part.trim().to_owned()))
            })
        });
        requirements.collect::<Result<_, _>>().map(Self)
    }
}

fn requirement(text: &str) -> Option<Requirement> {
    let (key, values, is_negated) = if let Some((head, list)) = text.split_once('(') {
        let (key, operator) = head.trim_end().rsplit_once(char::is_whitespace)?;
        let is_negated = match operator {
            "in" => false,
            "notin" => true,
            _ => return None,
        };
        (key, list.strip_suffix(')')?.split(',').collect(), is_negated)
    } else if let Some((key, value)) = text.split_once("!=") {
        (key, vec![value], true)
    } else if let Some((key, value)) = text.split_once("==").or(text.split_once('=')) {
        (key, vec![value], false)
    } else {
        (text.strip_prefix('!').unwrap_or(text), Vec::new(), text.starts_with('!'))
    };
    let (key, values) =
        (key.trim(), values.into_iter().map(|it| it.trim().to_owned()).collect::<Vec<_>>());
    let is_word =
        |text: &str| text.bytes().all(|it| it.is_ascii_alphanumeric() || b"-_.".contains(&it));
    let is_key = key.splitn(2, '/').all(|part| !part.is_empty() && is_word(part));
    if !is_key || !values.iter().all(|value| is_word(value)) {
        return None;
    }
    Some(Requirement { key: key.to_owned(), values, is_negated })
}

impl fmt::Display for LabelSelector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&Vec::from_iter(self.0.iter().map(ToString::to_string)).join(","))
    }
}

impl fmt::Display for Requirement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { key, values, is_negated } = self;
        match (&values[..], is_negated) {
            ([], false) => f.write_str(key),
            ([], true) => write!(f, "!{key}"),
            ([value], false) => write!(f, "{key}={value}"),
            ([value], true) => write!(f, "{key}!={value}"),
            (_, false) => write!(f, "{key} in ({})", values.join(",")),
            (_, true) => write!(f, "{key} notin ({})", values.join(",")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn selectors_mean_what_they_do_to_kubectl() {
        let labels = [("app", "web"), ("example.org/tier", "front"), ("empty", "")];
        let labels = labels.map(|(key, value)| (key.to_owned(), value.to_owned())).into();
        for (text, matches) in [
            ("app=web", true),
            (" app == web , example.org/tier ", true),
            ("app=Web", false),
            ("app!=web", false),
            ("absent!=web", true),
            ("app in (db, web),!absent", true),
            ("app notin(db,web)", false),
            ("absent notin (db)", true),
            ("empty=", true),
            ("absent=", false),
            ("!app", false),
        ] {
            let selector: LabelSelector = text.parse().expect(text);
            assert_eq!(selector.matches(&labels), matches, "{text}");
            assert_eq!(selector.to_string().parse(), Ok(selector), "{text}");
        }
        for text in
            ["", "=web", "app=web,", "app: web", "app in (web", "app is (web)", "a/b/c", "n>1"]
        {
            assert!(text.parse::<LabelSelector>().is_err(), "{text}");
        }
    }
}
