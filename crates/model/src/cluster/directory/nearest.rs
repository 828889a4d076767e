//! The known names nearest to one that is not known.

use crate::cluster::{Directory, ObjectName, Query, Target};

const SUGGESTIONS: usize = 3;

/// Keeps the best few of the candidates that it is shown.
pub struct Nearest<'a> {
    wanted: &'a Target,
    best: Vec<(usize, String)>,
}

impl<'a> Nearest<'a> {
    pub fn to(wanted: &'a Target) -> Self {
        Self { wanted, best: Vec::new() }
    }

    pub fn consider_all(&mut self, directory: &Directory) {
        directory.pods().for_each(|pod| self.consider_pod(&pod.name));
        directory.services().for_each(|service| self.consider_service(&service.name));
    }

    pub fn consider_pod(&mut self, name: &ObjectName) {
        self.consider("pod", name, matches!(self.wanted, Target::Pod(_) | Target::Either(_)));
    }

    pub fn consider_service(&mut self, name: &ObjectName) {
        self.consider("svc", name, !matches!(self.wanted, Target::Pod(_)));
    }

    fn consider(&mut self, kind: &str, name: &ObjectName, same_kind: bool) {
        let Some(distance) = self.wanted.query().and_then(|query| distance(query, name)) else {
            return;
        };
        self.best.push((distance + if same_kind { 0 } else { 3 }, format!("{kind}/{name}")));
        self.best.sort();
        self.best.dedup();
        self.best.truncate(SUGGESTIONS);
    }

    pub fn finish(self) -> Vec<String> {
        self.best.into_iter().map(|(_, name)| name).collect()
    }
}

/// `None` when `candidate` is too unlike the query to be what was meant.
fn distance(query: &Query, candidate: &ObjectName) -> Option<usize> {
    let (wanted, name) = (query.name.as_str(), candidate.name.as_str());
    let edits = strsim::osa_distance(wanted, name);
    // A replaced pod keeps all of its name but the last part.
    let stem = |name| str::rsplit_once(name, '-').map(|(stem, _)| stem);
    let related = name.starts_with(wanted)
        || (wanted.len() >= 3 && name.contains(wanted))
        || stem(wanted).is_some_and(|own| stem(name) == Some(own) || own == name);
    let edits = if edits <= (wanted.len() / 3).clamp(1, 3) {
        edits
    } else if related {
        3
    } else {
        return None;
    };
    let elsewhere = query.namespace.as_ref().is_some_and(|own| *own != candidate.namespace);
    Some(2 * edits + usize::from(elsewhere))
}
