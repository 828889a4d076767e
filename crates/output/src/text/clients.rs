//! The summary's tables of clients, and of the slowest requests.

use std::io::{self, Write};

use tracer_analysis::{ClientStats, SlowRequest};
use tracer_model::{facts::Facts, net::Endpoint, request::RequestOutcome};

use super::{
    clock::DisplayClock,
    page::{PLAIN, RED, TextPage},
};
use crate::wording::{client_name, duration, outcome_words};

const MAX_ROWS: usize = 20;

/// One client with nothing open adds nothing to the table of backends.
pub(super) fn clients(page: &mut TextPage<impl Write>, clients: &[ClientStats]) -> io::Result<()> {
    if clients.len() < 2 && clients.iter().all(|it| it.idle == 0) {
        return Ok(());
    }
    let shown = &clients[..clients.len().min(MAX_ROWS)];
    let names: Vec<_> = shown.iter().map(client_name).collect();
    let width = names.iter().map(|it| it.chars().count()).fold("client".len(), usize::max);
    page.line(
        &format!("{:<width$}  requests  failed  open connections  idle", "client"),
        "",
        PLAIN,
    )?;
    for (name, ClientStats { requests, failed_requests, open, idle, .. }) in names.iter().zip(shown)
    {
        let line = format!("{name:<width$}{requests:>10}{failed_requests:>8}{open:>18}{idle:>6}");
        page.line(&line, "", if *failed_requests > 0 { RED } else { PLAIN })?;
    }
    match clients.len() - shown.len() {
        0 => Ok(()),
        more => page.line("", &format!("… and {more} more; -o json lists them all"), PLAIN),
    }
}

pub(super) fn slowest(
    page: &mut TextPage<impl Write>,
    requests: &[SlowRequest],
    facts: &Facts,
    clock: &DisplayClock,
) -> io::Result<()> {
    if !requests.is_empty() {
        page.line("", "slowest requests", PLAIN)?;
    }
    let named =
        |at: Endpoint| facts.last_name(at).map_or(at.to_string(), |name| format!("{name} ({at})"));
    for &SlowRequest { took, sent, client, service, backend, outcome, status } in requests {
        let translation =
            if service == backend { String::new() } else { format!(" → {}", named(backend)) };
        let end = status.map_or(outcome_words(outcome).to_owned(), |it| format!("HTTP {it}"));
        let prefix = format!("{:>9}  {}  ", duration(took).to_string(), clock.show(sent));
        let text = format!("{} → {}{translation}: {end}", named(client), named(service));
        page.line(&prefix, &text, if outcome == RequestOutcome::Answered { PLAIN } else { RED })?;
    }
    Ok(())
}
