//! What goes wrong after the handshake: resets, silence, loss and limits.

use std::time::Duration;

use tracer_model::{
    finding::ResetSender,
    named::{NamedLink, NamedNode},
    record::Limiter,
};

use super::draft::{Draft, EvidenceLabel::*, counted, duration, link_or_node};

const KEEP_ALIVE: &str = "have the client send TCP keepalives or close idle connections sooner than that, or raise the idle time-out";

fn rate(bytes_per_second: u64) -> String {
    match bytes_per_second.saturating_mul(8) {
        bits @ ..1_000 => format!("{bits} bit/s"),
        bits @ ..1_000_000 => format!("{} kbit/s", bits as f64 / 1e3),
        bits @ ..1_000_000_000 => format!("{} Mbit/s", (bits / 1_000) as f64 / 1e3),
        bits => format!("{} Gbit/s", (bits / 1_000_000) as f64 / 1e3),
    }
}

impl Draft<'_> {
    /// Says where a reset came from, and returns who sent it.
    fn reset_origin(self, resetter: &ResetSender) -> (Self, String) {
        let (backend, source) = (self.witness.backend.to_string(), self.source());
        let came = if self.witness.in_link.is_some() {
            format!("came in by {source}")
        } else {
            "came".to_owned()
        };
        let (origin, who) = match resetter {
            ResetSender::Pod(pod) => (format!("came out of {pod}"), backend),
            ResetSender::Node => ("came from the node itself".to_owned(), backend),
            ResetSender::Server => (
                format!("{came}, with the same time to live as the server's other packets"),
                backend,
            ),
            ResetSender::Between { ttl, usual_ttl } => (
                format!("{came} with TTL {ttl}, where the server's own packets have {usual_ttl}"),
                format!("something on the path to {backend}"),
            ),
        };
        (self.outcome_told().translation().packet(origin), who)
    }

    pub(super) fn connection_reset(self, resetter: &ResetSender) -> Self {
        let (draft, who) = self.reset_origin(resetter);
        draft.message(format!("{who} reset the connection with a request unanswered")).listener().fix(match resetter {
            ResetSender::Between { .. } => "look for a firewall, proxy or load balancer on the path that refuses this request",
            ResetSender::Pod(_) | ResetSender::Node => "read the server's log: it may crash or restart, or expect another protocol, such as TLS",
            ResetSender::Server => "read the server's log, or that of a load balancer in front of it: it may crash, or expect another protocol, such as TLS",
        })
    }

    pub(super) fn idle_timeout(self, pause: Duration, resetter: Option<&ResetSender>) -> Self {
        let pause = duration(pause);
        let Some(resetter) = resetter else {
            let backend = &self.witness.backend;
            return self
                .message(format!("a connection to {backend} went dead after being idle for {pause}"))
                .left(" right after the pause")
                .also("a server that went away in that time would look the same; then new connections fail too".to_owned())
                .fix(format!("{KEEP_ALIVE} of the NAT gateway, firewall or load balancer on the path"));
        };
        let (draft, who) = self.reset_origin(resetter);
        let holder = if matches!(resetter, ResetSender::Between { .. }) {
            "NAT gateway, firewall or load balancer on the path"
        } else {
            "server"
        };
        draft
            .message(format!("{who} reset the connection after it had been idle for {pause}"))
            .seen("the reset answered the first request after the pause".to_owned())
            .fix(format!("{KEEP_ALIVE} of the {holder}"))
    }

    pub(super) fn packet_loss(self, peer: &NamedNode, lost: u32, sent: u32) -> Self {
        let (link, percent) =
            (link_or_node(&self.witness.out_link), u64::from(lost) * 100 / u64::from(sent.max(1)));
        let tunnel = self
            .witness
            .tunnel
            .map_or(String::new(), |it| format!(" in {}", it.kind.name().to_uppercase()));
        self.message(format!("packets to {peer} are lost beyond this node: {lost} of {sent} requests ({percent}%) had to be sent again"))
            .translation()
            .packet(format!("left by {link}{tunnel} each time, and only its repeat was answered"))
            .fix(format!("run viptrace on {} too, to see whether requests or replies are lost, and look at the network between", peer.address))
    }

    pub(super) fn rate_limited(
        self,
        limiter: &Limiter,
        link: &NamedLink,
        queue_link: &str,
    ) -> Self {
        let (kind, side) =
            (limiter.kind, if limiter.is_ingress { "comes in by" } else { "leaves by" });
        let disposition = if self.dropped().is_some() {
            "was dropped for being over that rate"
        } else {
            "was held up by that limit"
        };
        let queue = format!(
            "its queue on {queue_link} held {}, which take {} to send",
            counted(limiter.backlog.into(), "byte"),
            duration(limiter.delay())
        );
        let annotation = if limiter.is_ingress { "egress" } else { "ingress" };
        self.message(format!("{kind} limits what {side} {link} to {}", rate(limiter.bytes_per_second)))
            .packet(disposition)
            .add_if(limiter.backlog > 0, Node, &queue)
            .fix(format!(
                "raise the limit or send less; for a pod it comes from the annotation kubernetes.io/{annotation}-bandwidth, and `tc -s qdisc show dev {queue_link}` shows it"
            ))
    }
}
