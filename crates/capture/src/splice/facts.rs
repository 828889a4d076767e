//! How a node has changed between two captures.

use tracer_model::{
    facts::Facts,
    record::{Fact, Neighbour, NeighbourState, Record},
};

pub(super) fn of(opening: &[Record]) -> Facts {
    let mut facts = Facts::default();
    for record in opening {
        if let Record::Fact(_, fact) = record {
            facts.apply(fact);
        }
    }
    facts
}

/// The fact that takes an earlier one back, if a later capture shows it to be over.
///
/// Each capture has all of the node's own state. Of pods and services it has only what its flows need, so there an
/// absence says nothing.
pub(super) fn removal(earlier: &Fact, later: &Facts) -> Option<Fact> {
    Some(match earlier {
        _ if later.knows(earlier) => return None,
        Fact::Link(link) if later.link(link.index).is_none() => Fact::LinkGone(link.index),
        Fact::Address(address) => Fact::AddressGone(*address),
        Fact::Route(route) => Fact::RouteGone(route.clone()),
        Fact::FdbEntry(entry) => Fact::FdbEntryGone(*entry),
        Fact::Neighbour(it) if later.neighbour_entry(it.link, it.address).is_none() => {
            Fact::Neighbour(Neighbour { state: NeighbourState::Gone, ..*it })
        }
        Fact::Limiters(link, _) if later.limiters(*link).is_empty() => {
            Fact::Limiters(*link, Vec::new())
        }
        Fact::Programs(link, _) if later.programs(*link).is_empty() => {
            Fact::Programs(*link, Vec::new())
        }
        _ => return None,
    })
}
