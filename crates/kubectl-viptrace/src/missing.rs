//! The nodes that the trace lacks, wholly or in part.

use std::{cell::RefCell, collections::BTreeMap};

use tracer_model::record::{MissingProbe, ProbeScope};
use tracer_terminal::console;

/// Each node's reason.
#[derive(Default)]
pub(crate) struct MissingNodes(RefCell<BTreeMap<String, String>>);

impl MissingNodes {
    /// Tells the user at once. A reason that was given for another node is not repeated.
    pub(crate) fn add(&self, node: &str, error: &anyhow::Error) {
        let reason = format!("{error:#}");
        let mut all = self.0.borrow_mut();
        let text = match all.iter().find(|(_, earlier)| **earlier == reason) {
            Some((other, _)) => format!("{node}: as for {other}"),
            None => format!("{node}: {reason}"),
        };
        text.lines().for_each(console::tell);
        all.insert(node.to_owned(), reason);
    }

    /// In the form that puts them in the results and the capture. The reasons stay out, since they
    /// hold names that `anonymize` could not find.
    pub(crate) fn as_probes(&self) -> Vec<MissingProbe> {
        let probe = |node: &String| {
            MissingProbe::at(ProbeScope::Node(node.clone()), "its pod did not start".to_owned())
        };
        self.0.borrow().keys().map(probe).collect()
    }

    /// `None` if none of the `planned` nodes is missing.
    pub(crate) fn verdict(&self, planned: usize) -> Option<String> {
        let all = self.0.borrow();
        let names = all.keys().map(String::as_str).collect::<Vec<_>>().join(", ");
        match all.len() {
            0 => None,
            count if count == planned => Some(format!("every node failed: {names}")),
            count => Some(format!("the result lacks {count} of {planned} nodes: {names}")),
        }
    }
}
