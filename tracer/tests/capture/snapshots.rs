//! A snapshot whose rules refer to what their table lacks.

use std::sync::Arc;

use tracer_model::{
    record::Record,
    rule::{Backend, Family},
    ruleset::{
        Chain, ChainId, Element, Expr, Handle, NfRule, NfTable, PacketField, RuleVerdict,
        RulesetExcerpt, Set, SetId, SetLookup, Statement,
    },
    snapshot::{Netns, Part, Snapshot},
};

use crate::{copy, decode, encode, read, records, replaced};

/// A real trace, with a snapshot in which a rule jumps, a rule searches a map, and the map's element goes to a chain.
fn capture() -> Vec<u8> {
    let lookup = SetLookup { key: vec![Expr::Field(PacketField::MARK)], set: SetId(0) };
    let statements = [
        Statement::VerdictMap(Box::new(lookup)),
        Statement::Verdict(RuleVerdict::Jump(ChainId(0))),
    ];
    let rules = vec![NfRule::new(Handle(1), statements.into(), None)];
    let verdict = Some(RuleVerdict::Goto(ChainId(0)));
    let map = Set {
        name: "marks".into(),
        identity: Default::default(),
        anonymous: false,
        intervals: false,
        volatile: false,
        key_len: 4,
        numbered: None,
        elements: vec![Element { key: [0; 4].into(), verdict, ..Element::default() }],
    };
    let chains = vec![Chain { name: "only".into(), base: None, rules }];
    let tables = vec![NfTable::new(Backend::Nftables, Family::Ip, "t".into(), chains, vec![map])];
    let netfilter = Part::Read(Arc::new(RulesetExcerpt { tables, ..RulesetExcerpt::default() }));
    let namespaces = vec![Arc::new(Netns { netfilter, ..Netns::default() })];
    let mut records = records("near");
    let tick = |(at, record): (usize, &Record)| match record {
        Record::Tick(time) => Some((at, *time)),
        _ => None,
    };
    let (at, time) = records.iter().enumerate().rev().find_map(tick).expect("a trace has ticks");
    records.insert(
        at,
        Record::Snapshot(
            time,
            Arc::new(Snapshot { calls: Vec::new(), namespaces, is_whole: false }),
        ),
    );
    encode(&records)
}

/// The numbers of snapshots and of losses.
fn counts(capture: &[u8]) -> (usize, usize) {
    let records = decode(capture).expect("the file is whole");
    let count = |is_it: fn(&Record) -> bool| records.iter().filter(|it| is_it(it)).count();
    (count(|it| matches!(it, Record::Snapshot(..))), count(|it| matches!(it, Record::Lost(_))))
}

#[test]
fn an_id_out_of_range_loses_only_the_snapshot() {
    let whole = capture();
    assert_eq!(counts(&whole), (1, 0));
    assert_eq!(counts(&copy("anonymize - -o -", &whole)), (1, 0));
    for key in ["jump", "goto", "set"] {
        let damaged = replaced(&whole, &format!("\"{key}\":0"), &format!("\"{key}\":1"));
        assert_eq!(counts(&damaged), (0, 1), "{key}");
        assert_eq!(counts(&copy("anonymize - -o -", &damaged)), (0, 1), "{key}");
        let [before, after] = [&whole, &damaged].map(|file| read("x -o json", &[("x", file)]));
        assert_eq!((after.code, after.lines("event")), (before.code, before.lines("event")));
    }
}
