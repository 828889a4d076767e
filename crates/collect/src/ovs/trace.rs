//! Parses the output of `ofproto/trace`, which `ovs-vswitchd(8)` offers only as text.
//!
//! ```text
//! bridge("br0")
//! -------------
//!  0. ip,in_port=3, priority 100, cookie 0x5e1
//!     output:9
//!      >> Nonexistent output port
//!
//! Datapath actions: drop
//! ```
//!
//! A flow's actions and warnings are indented further than the flow. So are the flows that it resubmits to,
//! unless that is its last action.

use tracer_model::record::{OpenFlow, OvsEnd, OvsVerdict};

/// The datapath actions that output the packet to no port. Any other action might.
const NO_OUTPUT: [&str; 10] = [
    "drop",
    "set",
    "ct",
    "ct_clear",
    "hash",
    "meter",
    "push_vlan",
    "pop_vlan",
    "userspace",
    "sample",
];
const INDENT: usize = 4;
/// A flow's actions are cut after this many bytes.
const MAX_ACTIONS: usize = 400;

pub(super) struct ParsedTrace {
    pub verdict: OvsVerdict,
    /// The cookies of the matched flows, from the deciding one backwards.
    pub cookies: Vec<u64>,
}

/// One lookup in an OpenFlow table. `flow` is `None` for a table miss.
struct TableLookup {
    bridge: String,
    table: u8,
    depth: usize,
    flow: Option<OpenFlow>,
}

/// The flow at which the packet ended. `None` if it is output or recirculated, since the daemon can
/// only guess the conntrack state of the next lookup.
pub(super) fn parse(text: &str) -> Option<ParsedTrace> {
    let mut all_actions = text.lines().filter_map(|line| line.strip_prefix("Datapath actions:"));
    let actions = all_actions.next()?.trim();
    if !top_level(actions)
        .all(|action| NO_OUTPUT.contains(&action.split('(').next().unwrap_or(action)))
    {
        return None;
    }
    // With a continuation, the controller resumes the packet's processing, so this is no drop.
    if actions.contains("continuation=1") {
        return None;
    }
    let (lookups, warning) = lookups(text);
    let (at, end) = match warning {
        Some((at, words)) => (at, OvsEnd::Failed(words)),
        None if actions.contains("controller(") => {
            (lookups.len().checked_sub(1)?, OvsEnd::Controller)
        }
        None if lookups.last()?.flow.is_none() => (lookups.len() - 1, OvsEnd::TableMiss),
        None => (lookups.len() - 1, OvsEnd::Drop),
    };
    let flows = lookups[..=at].iter().rev().filter_map(|lookup| lookup.flow.as_ref());
    let cookies = flows.map(|flow| flow.cookie).collect();
    let TableLookup { bridge, table, flow, .. } = lookups.into_iter().nth(at)?;
    let verdict = OvsVerdict { bridge, table, flow, end, logical_flow: None, author: None };
    Some(ParsedTrace { verdict, cookies })
}

/// Splits at the commas outside parentheses.
fn top_level(actions: &str) -> impl Iterator<Item = &str> {
    let mut depth = 0;
    actions.split(move |letter| {
        depth += i32::from(letter == '(') - i32::from(letter == ')');
        letter == ',' && depth == 0
    })
}

/// The table lookups in order. If a `>>` warning follows the last one, it is returned too, with the
/// index of the lookup whose action caused it.
fn lookups(text: &str) -> (Vec<TableLookup>, Option<(usize, String)>) {
    let (mut lookups, mut warning, mut bridge) = (Vec::<TableLookup>::new(), None, "");
    for line in text.lines().take_while(|line| !line.starts_with("Final flow:")) {
        let words = line.trim();
        let depth = (line.len() - line.trim_start().len()) / INDENT;
        if let Some(name) =
            words.strip_prefix("bridge(\"").and_then(|rest| rest.strip_suffix("\")"))
        {
            bridge = name;
        } else if let Some((table, flow)) = table_line(words) {
            lookups.push(TableLookup { bridge: bridge.to_owned(), table, depth, flow });
            warning = None;
        } else if let Some(at) = lookups.iter().rposition(|lookup| lookup.depth < depth) {
            if words.starts_with(">>") {
                warning = Some((at, words.trim_matches(['>', '<', ' ']).to_owned()));
            } else if words == "no live bucket" || words == "-> no live bucket" {
                warning = Some((at, "no live bucket".to_owned()));
            } else if let Some(flow) = &mut lookups[at].flow
                && !words.starts_with('-')
                && flow.actions.len() < MAX_ACTIONS
            {
                // This action's arguments are opaque data for the controller.
                let words = if words.starts_with("controller(") { "controller" } else { words };
                flow.actions.extend([if flow.actions.is_empty() { "" } else { "," }, words]);
            }
        }
    }
    (lookups, warning)
}

/// Parses `TABLE. MATCH, priority NUMBER, cookie NUMBER`, in which the match and the cookie are
/// optional, or `TABLE. No match.`
fn table_line(line: &str) -> Option<(u8, Option<OpenFlow>)> {
    let (table, rest) = line.split_once(". ")?;
    let table = table.parse().ok()?;
    if rest.starts_with("No match") {
        return Some((table, None));
    }
    let (rest, cookie) = rest.rsplit_once(", cookie 0x").unwrap_or((rest, "0"));
    let (matches, priority) = rest.rsplit_once("priority ")?;
    let flow = OpenFlow {
        priority: priority.parse().ok()?,
        matches: matches.trim_end_matches([',', ' ']).to_owned(),
        cookie: u64::from_str_radix(cookie, 16).ok()?,
        actions: String::new(),
    };
    Some((table, Some(flow)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(flows: &str, actions: &str) -> Option<(String, OvsEnd)> {
        let text = format!(
            "Flow: tcp\n\nbridge(\"br0\")\n-------------\n{flows}\n\nFinal flow: unchanged\nDatapath actions: {actions}\n"
        );
        parse(&text).map(|traced| (traced.verdict.to_string(), traced.verdict.end))
    }

    const DROP: &str = " 0. in_port=1, priority 200\n    goto_table:10\n10. tcp,tp_dst=80, priority 7, cookie 0xab\n    drop";

    #[test]
    fn the_last_flow_decides() {
        let flow = "cookie=0xab, table=10, priority=7,tcp,tp_dst=80 actions=drop".to_owned();
        assert_eq!(verdict(DROP, "drop"), Some((flow.clone(), OvsEnd::Drop)));
        assert_eq!(
            verdict(DROP, "ct(commit,zone=1,nat(src)),set(ipv4(ttl=63))"),
            Some((flow, OvsEnd::Drop))
        );
    }

    #[test]
    fn a_packet_that_goes_on_has_no_verdict() {
        for actions in [
            "3",
            "set(ipv4(ttl=63)),3",
            "ct(zone=1),recirc(0x1)",
            "check_pkt_len(size=9,gt(drop),le(2))",
            "new(1)",
        ] {
            assert_eq!(verdict(DROP, actions), None, "{actions}");
        }
    }

    #[test]
    fn a_warning_belongs_to_its_own_flow_and_not_to_one_that_was_called() {
        let flows = " 0. priority 5\n    resubmit(,1)\n     1. No match.\n            drop\n    output:9\n     >> Nonexistent output port";
        let flow = "cookie=0x0, table=0, priority=5 actions=resubmit(,1),output:9".to_owned();
        assert_eq!(
            verdict(flows, "drop"),
            Some((flow, OvsEnd::Failed("Nonexistent output port".to_owned())))
        );
    }

    #[test]
    fn a_warning_is_void_once_another_flow_has_had_the_packet() {
        let flows = " 0. priority 5\n    output:1\n     >> skipping output to input port\n    goto_table:7\n 7. No match.\n    drop";
        assert_eq!(
            verdict(flows, "drop"),
            Some(("table=7, no match".to_owned(), OvsEnd::TableMiss))
        );
    }

    #[test]
    fn any_text_gives_a_verdict_or_none() {
        for text in [
            "",
            "Datapath actions: drop",
            ">> x\nDatapath actions: drop",
            "999. priority x\nDatapath actions: ",
        ] {
            assert!(parse(text).is_none(), "{text}");
        }
    }
}
