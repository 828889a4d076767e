//! pcap expressions, compiled by libpcap so that they mean just what they do to tcpdump.

#[cfg(libpcap)]
mod classic;
#[cfg(libpcap)]
mod libpcap;
#[cfg(libpcap)]
mod mistake;

use tracer_model::filter::{Expression, UsageError};

/// Finding a mistake compiles a part of the text for each of its words.
const MAX_LENGTH: usize = 4096;

pub fn compile(text: &str) -> Result<Expression, UsageError> {
    let text =
        text.trim().trim_matches(['\'', '"']).split_whitespace().collect::<Vec<_>>().join(" ");
    if text.is_empty() || text.len() > MAX_LENGTH {
        return Err(UsageError(format!(
            "an expression has 1 to {MAX_LENGTH} characters, such as 'tcp port 80'"
        )));
    }
    with_libpcap(text)
}

#[cfg(libpcap)]
fn with_libpcap(text: String) -> Result<Expression, UsageError> {
    let compiled = libpcap::compile(&text).map_err(|complaint| {
        let place = mistake::find(&text, &complaint, |it| libpcap::compile(it).map(drop));
        let (before, width) = (text[..place.start].chars().count(), text[place.clone()].chars().count());
        let what = match complaint.as_str() {
            it if it.contains("syntax error") && place.is_empty() => "it ends too early",
            it if it.contains("syntax error") => "a syntax error",
            it if it.contains("rejects all packets") => "no IP packet can match it",
            it => it,
        };
        let mark = format!("{:before$}{}", "", "^".repeat(width.max(1)));
        UsageError(format!("cannot use the expression: {what}\n  {text}\n  {mark}\nviptrace sees packets from their IP header on; `man pcap-filter` has the words"))
    })?;
    let program = compiled.into_iter().map(classic::Classic::decode).collect::<Option<_>>();
    let program = program
        .ok_or_else(|| UsageError("the probes cannot run protochain; use proto".to_owned()))?;
    Ok(Expression { text, program })
}

#[cfg(not(libpcap))]
fn with_libpcap(_: String) -> Result<Expression, UsageError> {
    Err(UsageError(
        "this viptrace was built without libpcap, and so takes no expression; use a package, or install \
         libpcap-dev and build it again"
            .to_owned(),
    ))
}
