//! `viptrace report`.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use viptrace_tests::lab::{Family, Host, Lab, Role};

use super::{Desk, ask};
use crate::{Test, case};

/// Markup and a terminal's escape, short enough for a DNS label.
const HOSTILE: &str = "</pre><img src=x onerror=alert(1)>```|@all\x1b[2J";

/// Leaves in the page's title what the browser made of it.
const INSPECT: &str = r#"<script>
const all = selector => [...document.querySelectorAll(selector)];
const texts = selector => all(selector).map(it => it.textContent.trim());
const lefts = all(".path.original .element svg").map(it => it.getBoundingClientRect().left);
document.title = encodeURIComponent(JSON.stringify({
    foreign: all("img, iframe, link, [onerror]").length + all("script").length - 1,
    overflows: document.documentElement.scrollWidth > innerWidth,
    in_line: lefts.every((left, at) => at == 0 || left > lefts[at - 1] + 34),
    nodes: texts(".path .where"),
    elements: texts(".path .element b"),
    broken: texts(".element.broken b"),
    lifelines: texts(".sequence th small"),
    arrows: all(".arrow").map(it => it.classList[1]),
    failed: texts(".backends .failed"),
    shown: document.body.innerText,
}));
</script>"#;

pub(super) fn tests() -> Vec<Test> {
    vec![
        case!(markdown_leads_with_the_finding),
        case!(a_browser_draws_two_nodes),
        case!(hostile_names_stay_text),
    ]
}

fn markdown_leads_with_the_finding() -> Result<()> {
    let (desk, _) = Desk::with_fault("same_node_reply")?;
    let report = desk.run("report node.pcapng --format markdown")?;
    let mut rest = report.as_str();
    for part in [
        "### Findings",
        "error[reply-not-translated]",
        "cause: net.bridge.bridge-nf-call-iptables = 0",
        "sysctl -w net.bridge.bridge-nf-call-iptables=1",
        "### Environment",
        "Node `mercury`",
        "bridge-nf-call-iptables = 0",
        "| `{shop}:443 retail/shop` | `{api}:8443` | `same node` | 1 | 1 | 0 | **1** |",
        "### Trace",
        "SYN-ACK",
    ] {
        let found = rest.split_once(&Family::V4.expand(part));
        rest = found.with_context(|| format!("`{part}` is not in its place\n{report}"))?.1;
    }
    let page = desk.run("report node.pcapng --format html")?;
    for part in ["element nat broken", "arrow untranslated", "SYN again"] {
        ensure!(page.contains(part), "`{part}` is not in\n{page}");
    }
    Ok(())
}

/// Opens a report in Chromium, without the policy that would hide a failure to escape, and with no
/// network.
fn inspect(desk: &Desk, files: &str) -> Result<Value> {
    desk.run(&format!("report {files} --output report.html"))?;
    let page = String::from_utf8(desk.bytes("report.html")?)?;
    ensure!(page.contains("default-src 'none'"), "the page allows requests");
    fs::write(desk.path("open.html"), page.replace("Content-Security-Policy", "") + INSPECT)?;
    let arguments = "--headless --no-sandbox --disable-gpu --user-data-dir=profile \
                     --window-size=1280,900 --dump-dom open.html";
    let dom = Host::new(Family::V4)?.enter(|| desk.succeed(Path::new("chromium"), arguments))?;
    let title = dom.split(['<', '>']).skip_while(|part| *part != "title").nth(1);
    let mut pieces = title.context("the page has no title")?.split('%');
    let mut bytes = Vec::from(pieces.next().unwrap_or_default());
    for (hex, rest) in pieces.filter_map(|piece| piece.split_at_checked(2)) {
        bytes.extend([u8::from_str_radix(hex, 16)?].iter().chain(rest.as_bytes()));
    }
    serde_json::from_slice(&bytes).with_context(|| format!("the page was not inspected\n{dom}"))
}

fn has(page: &Value, wanted: &Value) -> Result<()> {
    let mut fields = wanted.as_object().into_iter().flatten();
    ensure!(fields.all(|(key, value)| page[key] == *value), "wanted {wanted:#}, found {page:#}");
    Ok(())
}

fn a_browser_draws_two_nodes() -> Result<()> {
    let page = inspect(&Desk::with_two_nodes()?, "peer.pcapng node.pcapng")?;
    let elements =
        "client call vethclient cbr0 DNAT cbr0 flannel.7 ens5 ens5 flannel.7 dropped backend";
    let wanted = json!({
        "overflows": false,
        "in_line": true,
        "nodes": ["mercury", "neptune"],
        "elements": elements.split(' ').collect::<Vec<_>>(),
        "broken": ["dropped"],
        "lifelines": ["client", "node", "node", "backend"],
        "arrows": ["seen", "seen", "dropped"],
        "failed": ["1"],
    });
    has(&page, &wanted)
}

fn hostile_names_stay_text() -> Result<()> {
    let (desk, lab) = (Desk::new()?, crate::lab(Lab::routed)?);
    lab.iptables("filter", &format!("-A FORWARD -m comment --comment \"{HOSTILE}\" -j DROP"))?;
    let mut tracer = desk.start(&lab, Role::Node, HOSTILE, "{resolver}", "node.pcapng")?;
    ask(&lab, HOSTILE)?;
    tracer.wait_for(&json!({"type": "finding"}))?;
    tracer.stop()?;

    let page = inspect(&desk, "node.pcapng")?;
    let spelt = HOSTILE.replace('\x1b', "\\u{1b}");
    has(&page, &json!({"foreign": 0, "overflows": false, "nodes": [spelt]}))?;
    let shown = page["shown"].as_str().unwrap_or_default();
    for text in [&format!("(\"{spelt}\") dropped"), "A </pre><img\\032src=x"] {
        ensure!(shown.contains(text), "`{text}` is not shown in\n{shown}");
    }

    let markdown = desk.run("report node.pcapng")?;
    let outside_blocks = markdown.split("```").step_by(2);
    let prose: String = outside_blocks.flat_map(|part| part.split('`').step_by(2)).collect();
    ensure!(markdown.contains("@all") && !markdown.contains('\x1b'), "{markdown}");
    ensure!(prose.contains("### Trace") && !prose.contains("@all"), "{prose}");

    desk.run("anonymize node.pcapng -o copy.pcapng")?;
    let copy = desk.bytes("copy.pcapng")?;
    ensure!(!copy.windows(7).any(|at| at == b"onerror"), "the anonymized copy keeps the text");
    Ok(())
}
