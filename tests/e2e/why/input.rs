//! FROM and TO, in every form and with every mistake.

use anyhow::Result;
use serde_json::json;
use viptrace_tests::lab::Lab;

use super::{run, why};
use crate::{Test, case, lab};

pub(super) fn tests() -> Vec<Test> {
    vec![case!(every_form_means_the_same_call), case!(a_mistake_gets_the_next_step)]
}

fn every_form_means_the_same_call() -> Result<()> {
    let lab = lab(Lab::kubenet)?;
    for (question, proto, called) in [
        ("{client} shop:443", "tcp", "{shop}:443"),
        ("{client}:43210 Service/Shop:https -n Retail", "tcp", "{shop}:443"),
        ("{client}/32 https://shop.retail.svc.cluster.local/cart?a=1,2", "tcp", "{shop}:443"),
        ("{client} retail/shop --proto TCP", "tcp", "{shop}:443"),
        ("{client} {shop}:7", "udp", "{shop}:7"),
        ("{client} svc/infra/resolver", "udp", "{resolver}:53"),
        ("{client} {api}:7007/udp", "udp", "{api}:7007"),
        ("{client} svc/retail/shop:31443", "tcp", "{node}:31443"),
        ("{client} {api} --proto icmp", "icmp", "{api}"),
    ] {
        let trace = why(&lab, question)?;
        trace.has_only(json!({"proto": proto}))?;
        trace.has(json!({"verdict": "reachable", "client": {"address": "{client}"}, "predicted": [{"service": {"address": called}}]}))?;
    }
    Ok(())
}

fn a_mistake_gets_the_next_step() -> Result<()> {
    let lab = lab(Lab::flannel)?;
    for (question, advice) in [
        ("{client} {shop}", "needs a port, as in {shop}:7; it has 7, 443, 514"),
        ("{client} {outsider}", "needs a port, as in {outsider}:80"),
        ("{client} svc/retail/shop:80", "has no port 80: it has"),
        ("{client} svc/retail/shop:443 --proto udp", "has no udp port"),
        ("{client} svc/retail/shp:443", "did you mean svc/retail/shop"),
        ("{client} https://pay.example.com", "Add --call, or give its address"),
        ("{client} [fd00::1]:80", "no IP family in common"),
        ("{far} {api}:8443", "Run `kubectl viptrace why {far} {api}:8443`"),
        ("node/elsewhere {api}:8443", "is on node elsewhere"),
        ("{departed} {api}:8443", "see if it still runs"),
        ("pod/absent {api}:8443", "is not known"),
        ("svc/retail/shop {api}:8443", "makes no calls"),
        ("{outsider} {node}:31443 --call", "leave --call out"),
        ("{client} {shop}:7 --call", "sends no application data"),
        ("{client} {shop}:443 --proto sctp", "only tcp, udp and icmp"),
        ("{client}", "<TO>"),
    ] {
        let trace = run(&lab, question)?;
        trace.has_exit_code(2)?;
        trace.check(
            trace.status_text().contains(&lab.family.expand(advice)),
            format_args!("wanted `{advice}`"),
        )?;
    }
    Ok(())
}
