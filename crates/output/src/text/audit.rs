//! What `check` proved and what it found, of one node or of many.

use std::io::{self, Write};

use tracer_model::finding::Severity;
use tracer_reach::{Audit, ClusterAudit, Concern, Proof};

use super::{
    finding,
    page::{BOLD, DIM, GREEN, PLAIN, RED, TextPage, YELLOW},
};
use crate::wording::{concern, counted, list, verdicts};

pub fn write_audit(out: impl Write, audit: &Audit, colour: bool) -> io::Result<()> {
    let mut page = TextPage::new(out, colour);
    let width = audit.proofs.iter().map(|it| verdicts::requirement(it).len()).max().unwrap_or(0);
    for proof in &audit.proofs {
        let (result, detail) = verdicts::proof(proof);
        let style = match result {
            "fails" => RED,
            "unknown" => YELLOW,
            "untested" => DIM,
            _ => PLAIN,
        };
        page.line(
            &format!("{result:<11}{:<width$}  ", verdicts::requirement(proof)),
            &detail,
            style,
        )?;
    }
    audit.concerns.iter().try_for_each(|it| write_concern(&mut page, it))?;
    page.gap()?;
    let [fail, unknown, untested] =
        ["fails", "unknown", "untested"].map(|word| count(&audit.proofs, word));
    let (text, style) = match (audit.has_warning() || fail > 0, unknown + untested) {
        (true, _) => (
            "This rests on the model. To see a call fail: viptrace why FROM TO --call".to_owned(),
            PLAIN,
        ),
        (false, 0) => {
            ("Every call that was simulated works, as far as this node goes.".to_owned(), GREEN)
        }
        (false, open) if open == audit.proofs.len() => (
            "Nothing was proved. To make a call and trace it: viptrace why FROM TO --call"
                .to_owned(),
            YELLOW,
        ),
        (false, open) => (
            format!(
                "No simulated call fails. {open} of the {} kinds above could not be proved.",
                audit.proofs.len()
            ),
            PLAIN,
        ),
    };
    page.line("", &text, style)?;
    page.out.flush()
}

fn count(proofs: &[Proof], word: &str) -> usize {
    proofs.iter().filter(|it| verdicts::proof(it).0 == word).count()
}

fn write_concern(page: &mut TextPage<impl Write>, it: &Concern) -> io::Result<()> {
    let finding = if let Concern::Failure(finding) = it { Some(&**finding) } else { None };
    finding::write_timeless(page, it.severity(), it.code(), &concern(it), finding)
}

/// Concerns of one code and severity are told once, by the first node that has one, so that a large cluster's fit a screen.
pub fn write_cluster_audit(
    out: impl Write,
    cluster: &ClusterAudit,
    colour: bool,
) -> io::Result<()> {
    let mut page = TextPage::new(out, colour);
    let mut by_counts = Vec::<([usize; 4], Vec<&str>)>::new();
    let mut groups = Vec::<(&Concern, Vec<&str>)>::new();
    for (node, audit) in &cluster.nodes {
        let [works, leaves, fails, unknown, untested] =
            ["works", "leaves", "fails", "unknown", "untested"].map(|it| count(&audit.proofs, it));
        let counts = [works + leaves, fails, unknown, untested];
        match by_counts.iter_mut().find(|(known, _)| *known == counts) {
            Some((_, nodes)) => nodes.push(node),
            None => by_counts.push((counts, vec![node])),
        }
        for own in &audit.concerns {
            let is_alike = |(known, nodes): &&mut (&Concern, Vec<&str>)| {
                (known.code(), known.severity()) == (own.code(), own.severity())
                    && !nodes.contains(&&**node)
            };
            match groups.iter_mut().find(is_alike) {
                Some((_, nodes)) => nodes.push(node),
                None => groups.push((own, vec![node])),
            }
        }
    }
    for ([work, fail, unknown, untested], nodes) in by_counts {
        let parts =
            [(work, "work"), (fail, "fail"), (unknown, "are unknown"), (untested, "are untested")];
        let parts = parts
            .iter()
            .filter(|(count, _)| *count > 0)
            .map(|(count, verb)| format!("{count} {verb}"));
        page.line(
            "nodes      ",
            &format!("{}: of the kinds of call, {}", list(nodes), list(parts)),
            if fail > 0 { RED } else { PLAIN },
        )?;
    }
    let unknown = if cluster.unknown_pairs > 0 {
        format!("; the model cannot tell for {}", cluster.unknown_pairs)
    } else {
        String::new()
    };
    page.line(
        "compared   ",
        &format!("{} from one node to another{unknown}", counted(cluster.pairs as u64, "path")),
        PLAIN,
    )?;
    if cluster.called > 0 {
        let text = format!(
            "{} of nodes, of which {} answered small and full-size packets",
            counted(cluster.called as u64, "pair"),
            cluster.answered
        );
        page.line("called     ", &text, PLAIN)?;
    }
    for is_warning in [true, false] {
        let is_due = |it: &Concern| (it.severity() > Severity::Info) == is_warning;
        cluster
            .concerns
            .iter()
            .filter(|it| is_due(it))
            .try_for_each(|it| write_concern(&mut page, it))?;
        for (own, nodes) in groups.iter().filter(|(it, _)| is_due(it)) {
            write_concern(&mut page, own)?;
            let others = if nodes.len() > 1 {
                format!("; the like on {}", list(&nodes[1..]))
            } else {
                String::new()
            };
            page.line("    on: ", &format!("{}{others}", nodes[0]), BOLD)?;
        }
    }
    page.gap()?;
    let fails =
        cluster.has_warning() || cluster.nodes.iter().any(|(_, it)| count(&it.proofs, "fails") > 0);
    let text = match (fails, cluster.called) {
        (true, _) => "To see a call fail: kubectl viptrace why FROM TO --call",
        (false, 0) => {
            "No simulated call fails. The network between the nodes was not tested; --call does that."
        }
        (false, called) if cluster.answered == called => {
            "No simulated call fails, and the nodes that were called answer."
        }
        (false, _) => "No simulated call fails, but not every node that was called answers.",
    };
    page.line("", text, PLAIN)?;
    page.out.flush()
}
