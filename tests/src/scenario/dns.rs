//! Resolvers that answer badly, or only in part.

use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Result, ensure};

use super::Expected::{Alarm, Remark};
use super::{HEALTHY, REPLACE_BACKEND, Scenario};
use crate::lab::{Lab, Role};
use crate::traffic::{Server, Symptom, dns};

fn resolver(lab: &Lab, responder: fn(&[u8]) -> Option<Vec<u8>>) -> Result<()> {
    lab.with_empty_backend()?;
    lab.keep(Server::udp(lab.host(Role::Spare), "{any}:53", responder)?);
    Ok(())
}

fn serve_over_tcp(lab: &Lab, pod: Role) -> Result<()> {
    lab.keep(Server::tcp(lab.host(pod), "{any}:53", |stream| dns::serve(stream, dns::response))?);
    Ok(())
}

const SERVFAIL: Scenario = Scenario {
    name: "resolver_answers_servfail",
    build: |lab| resolver(lab, |query| dns::empty(query, dns::SERVFAIL)),
    poke: |lab| lab.client().resolve_well("{resolver}:53"),
    symptom: Symptom::Failure,
    repair: REPLACE_BACKEND,
    target: "{resolver}",
    expected: Alarm("dns-error"),
    evidence: &["{spare}:53", "SERVFAIL to A shop.retail.svc.lab.test"],
    ..HEALTHY
};

pub(super) const ALL: &[Scenario] = &[
    SERVFAIL,
    // coredns/coredns#4125
    Scenario {
        name: "resolver_answers_refused",
        build: |lab| resolver(lab, |query| dns::empty(query, dns::REFUSED)),
        evidence: &["REFUSED"],
        advice: "forwarders",
        ..SERVFAIL
    },
    Scenario {
        name: "resolver_fails_once",
        build: |lab| {
            // Each process that runs this scenario asks twice.
            static FAILS_NEXT: AtomicBool = AtomicBool::new(true);
            resolver(lab, |query| match FAILS_NEXT.fetch_not(Ordering::Relaxed) {
                true => dns::empty(query, dns::SERVFAIL),
                false => dns::response(query),
            })
        },
        poke: |lab| {
            lab.client()
                .resolve_well("{resolver}:53")
                .or_else(|_| lab.client().resolve_well("{resolver}:53"))
        },
        symptom: Symptom::Works,
        repair: None,
        evidence: &["next try was answered"],
        ..SERVFAIL
    },
    Scenario {
        name: "resolver_answers_servfail_over_tcp",
        build: |lab| {
            lab.with_empty_backend()?;
            let fail = |stream| dns::serve(stream, |query| dns::empty(query, dns::SERVFAIL));
            lab.keep(Server::tcp(lab.host(Role::Spare), "{any}:53", fail)?);
            Ok(())
        },
        poke: |lab| lab.client().resolve_over_tcp("{spare}:53"),
        repair: None,
        target: "{spare}",
        ..SERVFAIL
    },
    Scenario {
        name: "resolver_ignores_aaaa",
        build: |lab| {
            resolver(lab, |query| dns::response(query).filter(|_| dns::asks_for(query, dns::A)))
        },
        poke: |lab| {
            lab.client()
                .look_up("{resolver}:53", &[(dns::QUESTION, dns::A), (dns::QUESTION, dns::AAAA)])
                .map(drop)
        },
        symptom: Symptom::Silence,
        evidence: &["did not answer AAAA shop", "it answered A shop"],
        ..SERVFAIL
    },
    // kubernetes/minikube#2617
    Scenario {
        name: "truncated_answer_and_no_tcp",
        build: |lab| resolver(lab, dns::truncated),
        poke: |lab| lab.client().resolve_well("{spare}:53"),
        symptom: Symptom::Refused,
        repair: Some(|lab| serve_over_tcp(lab, Role::Spare)),
        target: "{spare}",
        expected: Alarm("port-closed"),
        evidence: &["retry over TCP", "A shop.retail.svc.lab.test"],
        ..HEALTHY
    },
    Scenario {
        name: "search_path_costs_misses",
        build: |lab| {
            resolver(lab, |query| match query.windows(4).any(|bytes| bytes == b"\x03lab") {
                true => dns::empty(query, dns::NXDOMAIN),
                false => dns::response(query),
            })
        },
        poke: |lab| {
            for domain in [".retail.svc.lab.test", ".svc.lab.test", ".lab.test", ""] {
                let name = format!("example.org{domain}");
                let codes = lab.client().look_up("{resolver}:53", &[(&name, dns::A)])?;
                if codes == [dns::NOERROR] {
                    return Ok(());
                }
                ensure!(codes == [dns::NXDOMAIN], "{name} gave {codes:?}");
            }
            anyhow::bail!("no name was found")
        },
        symptom: Symptom::Works,
        expected: Remark("dns-search-path"),
        evidence: &["3 NXDOMAIN answers in 1 lookup"],
        advice: "ndots",
        ..SERVFAIL
    },
];
