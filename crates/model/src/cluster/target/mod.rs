//! What to trace, as people type or paste it.

mod address;
mod definition;
mod error;
mod group;
mod labels;
mod name;

pub use definition::{Query, Target};
pub use error::TargetError;
use error::TargetProblem;
pub use group::{Group, Members, Workload};
pub use labels::{LabelSelector, Requirement};
pub(crate) use name::dashed_address;

impl Target {
    /// Parses one or more targets, parted by commas or spaces. `namespace` is that of `-n`, and
    /// applies to the names that do not carry their own.
    pub fn parse_list(text: &str, namespace: Option<&str>) -> Result<Vec<Self>, TargetError> {
        let namespace = namespace.map(Self::namespace).transpose()?;
        let mut targets = Vec::new();
        for word in words(text) {
            let target = parse(&word.to_ascii_lowercase(), namespace.as_deref())
                .map_err(|problem| TargetError::new(&word, problem))?;
            if !targets.contains(&target) {
                targets.push(target);
            }
        }
        if targets.is_empty() {
            Err(TargetError::new(text, TargetProblem::Empty))
        } else {
            Ok(targets)
        }
    }

    /// The value of `-n`, checked.
    pub fn namespace(given: &str) -> Result<String, TargetError> {
        name::label(&given.trim().to_ascii_lowercase())
            .map_err(|_| TargetError::new(given, TargetProblem::Namespace))
    }
}

/// Splits a list, and closes stray gaps as in `svc / web`, `svc web` and `web : 80`.
fn words(text: &str) -> Vec<String> {
    let mut all = Vec::new();
    for item in items(text) {
        let mut words: Vec<String> = Vec::new();
        let parts = item.split_whitespace().map(|part| part.trim_matches(['"', '\'', '`']));
        for part in parts.filter(|part| !part.is_empty()) {
            let continues = part.starts_with(['/', ':']) && !part.starts_with("::");
            match words.last_mut() {
                Some(last) if continues || (last.ends_with(['/', ':']) && is_open(last)) => {
                    last.push_str(part);
                }
                Some(last) if name::ResourceKind::parse(&last.to_ascii_lowercase()).is_some() => {
                    last.push('/');
                    last.push_str(part);
                }
                _ => words.push(part.to_owned()),
            }
        }
        all.append(&mut words);
    }
    all
}

/// Splits at the commas that are no part of a URL's path or query.
fn items(text: &str) -> Vec<String> {
    let mut items: Vec<String> = Vec::new();
    for piece in text.split(',') {
        match items.last_mut() {
            Some(last) if goes_on(last, piece) => last.extend([",", piece]),
            _ => items.push(piece.to_owned()),
        }
    }
    items
}

/// Whether a URL that has got beyond its host goes on with what follows a comma.
fn goes_on(before: &str, after: &str) -> bool {
    let word = before.rsplit(char::is_whitespace).next().unwrap_or(before);
    let Some((_, rest)) = word.split_once("://") else { return false };
    let first = after.split(['/', ' ']).next().unwrap_or(after);
    if after.starts_with(char::is_whitespace) || after[first.len()..].starts_with("//") {
        return false;
    }
    let begins_a_target = name::ResourceKind::parse(first).is_some() || first.contains('.');
    rest.contains(['?', '#']) || (rest.contains('/') && !rest.ends_with('/') && !begins_a_target)
}

/// A URL may end in a slash, and an IPv6 address in colons.
fn is_open(word: &str) -> bool {
    !word.contains("://") && !word.ends_with("::")
}

fn parse(word: &str, namespace: Option<&str>) -> Result<Target, TargetProblem> {
    let word = match word.split_once("://") {
        Some((_scheme, rest)) => {
            let authority = rest.split(['/', '?', '#']).next().unwrap_or(rest);
            authority.rsplit('@').next().unwrap_or(authority)
        }
        None => word,
    };
    if address::is_meant(word) { address::parse(word) } else { name::parse(word, namespace) }
}
