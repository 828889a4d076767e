//! What the sentences of every cause have in common. The recordings' snapshots hold each cause's own.

use std::{sync::Arc, time::Duration};

use strum::IntoEnumIterator;
use tracer_model::{
    finding::{Cause, Code, DropNote, Finding, FindingId, LastSeen, Outcome, Severity, Witness},
    named::NamedEndpoint,
    net::{Direction, Endpoint, Proto, Tuple},
    packet::Transport,
    record::Dropped,
    rule::Basis,
    time::Time,
};

use super::{Wording, describe};

fn finding(cause: Cause, last_seen: LastSeen, outcome: Outcome) -> Finding {
    let (src, dst) = ([192, 0, 2, 1].into(), [192, 0, 2, 2].into());
    let tuple = Tuple { proto: Proto::UDP, src, sport: 1000, dst, dport: 53 };
    let server = NamedEndpoint { at: tuple.destination(), name: None };
    let witness = Witness {
        transport: Transport::Udp { length: 40 },
        direction: Direction::Original,
        tuple,
        tunnel: None,
        came_in: None,
        length: 68,
        ttl: 64,
        in_link: None,
        out_link: None,
        last_seen,
        client: NamedEndpoint { at: tuple.source(), name: None },
        service: server.clone(),
        backend: server,
        icmp: None,
        question: None,
        caller: None,
        listener: None,
        dnat: None,
        translators: Vec::new(),
    };
    Finding {
        severity: Severity::Error,
        basis: Basis::Inferred,
        witness: Some(witness),
        outcome: Some(outcome),
        flow_count: 1,
        ..Finding::new(FindingId(1), cause, Time(0))
    }
}

fn silence(outcome: Outcome) -> Finding {
    let at = Endpoint { proto: Proto::UDP, address: [192, 0, 2, 2].into(), port: 53 };
    let receiver = NamedEndpoint { at, name: None };
    finding(Cause::NoReply { receiver, hint: None, answers_others: false }, LastSeen::Left, outcome)
}

fn drop_with(cause: Cause, dropped: Dropped, outcome: Outcome) -> Finding {
    finding(cause, LastSeen::Dropped { dropped: Arc::new(dropped), link: None }, outcome)
}

fn evidence(wording: &Wording) -> String {
    wording.evidence.iter().map(|(_, text)| text.as_str()).collect::<Vec<_>>().join("\n")
}

const WAITING: Outcome = Outcome::Waiting(Duration::from_millis(1100));
const UNANSWERED: Outcome = Outcome::Unanswered { waited: Duration::from_secs(4), sendings: 3 };

#[test]
fn a_guess_from_silence_asks_for_patience_until_it_is_certain() {
    let [early, late] = [WAITING, UNANSWERED].map(|outcome| describe(&silence(outcome)));
    assert!(early.fix.starts_with("wait 3 s") && early.fix.ends_with(&late.fix), "{}", early.fix);
    assert!(!late.fix.starts_with("wait"), "{}", late.fix);
    assert!(evidence(&late).contains("3 times in 4.0 s"), "{}", evidence(&late));
}

#[test]
fn a_drop_that_was_seen_is_advised_on_at_once() {
    let [early, late] = [WAITING, UNANSWERED]
        .map(|outcome| describe(&drop_with(Cause::UnreadRule, Dropped::default(), outcome)));
    assert_eq!(early.fix, late.fix);
}

#[test]
fn only_a_delay_says_that_an_answer_came() {
    let delayed = Outcome::Delayed(Duration::from_secs(1));
    for (outcome, says_so) in [(delayed, true), (UNANSWERED, false)] {
        let wording = describe(&drop_with(Cause::UnreadRule, Dropped::default(), outcome));
        assert_eq!(evidence(&wording).contains("in the end"), says_so, "{}", evidence(&wording));
    }
}

#[test]
fn a_drop_without_a_reason_or_a_function_advises_no_flag() {
    let cause = Cause::KernelDrop(DropNote::Sysctls(Vec::new()));
    let wording = describe(&drop_with(cause, Dropped::default(), Outcome::Undelivered));
    assert!(!wording.fix.is_empty() && !wording.fix.contains("-v"), "{}", wording.fix);
}

#[test]
fn the_trace_of_several_nodes_says_where() {
    let finding = Finding { node: Some("worker-2".to_owned()), ..silence(UNANSWERED) };
    assert!(describe(&finding).message.contains("worker-2"));
}

#[test]
fn the_manual_explains_every_code() {
    let manual = include_str!("../../../../docs/findings.md");
    for code in Code::iter() {
        assert!(manual.contains(&format!("`{code}`")), "{code} is missing");
    }
}
