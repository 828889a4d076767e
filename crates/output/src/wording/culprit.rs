//! Adds a finding's culprit and its remedy to its wording.

use tracer_model::finding::{Cause, Culprit, Finding, Flaw, Owner, Place, QuotedRule};

use super::{
    draft::{CulpritText, EvidenceLabel, RemedyText, Wording},
    failure::who,
    flaw::{describe, kind},
    flaw_fix::fix,
    seen_culprit,
};

pub(super) fn add(wording: &mut Wording, finding: &Finding) {
    let Some(culprit) = finding.culprit.as_deref() else {
        wording.culprit = wording.culprit.take().or_else(|| seen_culprit::culprit(finding));
        let remedy = |commands: Vec<Vec<_>>| RemedyText {
            node: finding.seen_on.clone(),
            commands: commands.iter().map(|words| shell_line(words)).collect(),
        };
        wording.remedy = seen_culprit::remedy(finding).map(remedy);
        return;
    };
    let Culprit { place, flaw, also, remedy, .. } = culprit;
    let text = |place: &Place, flaw| match (&place.pod, finding.node.is_some()) {
        (None, false) => describe(flaw),
        (None, true) => format!("on {}, {}", place.node, describe(flaw)),
        (Some(_), is_named) => format!("in {}, {}", who(place, is_named), describe(flaw)),
    };
    let pod = place
        .pod
        .as_ref()
        .map(|pod| pod.name.as_ref().map_or(pod.link.clone(), ToString::to_string));
    wording.culprit = Some(CulpritText {
        kind: kind(flaw),
        node: place.node.clone(),
        pod,
        text: text(place, flaw),
    });
    // The culprit's own line says it.
    let flaw_text = describe(flaw);
    wording.evidence.retain(|(label, line)| *label != EvidenceLabel::Node || *line != flaw_text);
    if let Some((place, flaw)) = also {
        wording.add(EvidenceLabel::Also, format!("a second thing stops it: {}", text(place, flaw)));
    }
    wording.remedy = remedy.as_ref().map(|remedy| RemedyText {
        node: remedy.node.clone(),
        commands: remedy.commands.iter().map(|command| shell_line(&command.0)).collect(),
    });
    if wording.fix.is_empty() || !knows_better(&finding.cause, flaw) {
        wording.fix = fix(flaw, place.pod.is_some());
    }
    wording.is_seen = true;
}

/// Whether the detector knows the policy, the service, the annotation or the daemon that is behind the culprit.
fn knows_better(cause: &Cause, flaw: &Flaw) -> bool {
    matches!(
        flaw,
        Flaw::Rule { rule: QuotedRule { owner: Some(Owner::KubeProxy | Owner::Cni), .. }, .. }
    ) || matches!(cause, Cause::PodRedirect { .. } | Cause::Ipsec(_) | Cause::RateLimited { .. })
}

/// A word goes in single quotes, in which a POSIX shell takes nothing for syntax, unless it is plain anyway.
fn shell_line(words: &[String]) -> String {
    let is_bare = |word: &str| {
        !word.is_empty()
            && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-./:,=+@".contains(&byte))
    };
    let quoted = words.iter().map(|word| {
        if is_bare(word) { word.clone() } else { format!("'{}'", word.replace('\'', r"'\''")) }
    });
    quoted.collect::<Vec<_>>().join(" ")
}
