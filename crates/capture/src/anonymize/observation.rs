//! What a probe knew of a packet.

use std::sync::Arc;

use tracer_model::record::{Context, CtEntry, Dropped, Macs, Observation, Point, Tracking};

use super::Anonymizer;

impl Anonymizer {
    pub(super) fn observation(&self, observation: Observation) -> Option<Observation> {
        let Observation { context, bytes, headers: _ } = observation;
        let bytes = self.packet(&bytes, context.inner_at);
        Observation::new(self.context(context), bytes.into())
    }

    fn context(&self, context: Context) -> Context {
        Context {
            time: context.time,
            point: self.point(context.point),
            skb: context.skb,
            link: context.link,
            in_link: context.in_link,
            route_link: context.route_link,
            mark: context.mark,
            macs: context
                .macs
                .map(|Macs { dst, src }| Macs { dst: self.mac(dst), src: self.mac(src) }),
            gso_size: context.gso_size,
            length_kib: context.length_kib,
            inner_at: context.inner_at,
            tracking: self.tracking(context.tracking),
            nat: context.nat.map(|nat| Arc::new(self.nat(&nat))),
            esp: context.esp.map(|esp| self.esp(esp)),
        }
    }

    fn point(&self, point: Point) -> Point {
        match point {
            Point::Drop(dropped) => Point::Drop(self.dropped(dropped)),
            Point::Rule(rule) => Point::Rule(Arc::new(self.explanation(&rule))),
            // Conntrack's reason is the kernel's format string, without its values.
            Point::CtInvalid(_)
            | Point::Ingress
            | Point::Egress
            | Point::Clash
            | Point::Flood
            | Point::Ipvs
            | Point::Upcall { is_miss: _ }
            | Point::Recirculation
            | Point::Rewritten
            | Point::Function(_)
            | Point::BeforePrograms
            | Point::Unsent => point,
        }
    }

    pub(super) fn dropped(&self, dropped: Arc<Dropped>) -> Arc<Dropped> {
        let Dropped {
            reason,
            function,
            in_pod,
            table_full,
            rule,
            ports_taken,
            ovs,
            ipsec,
            program,
            stack,
        } = Arc::unwrap_or_clone(dropped);
        let rule = rule.map(|rule| self.explanation(&rule));
        let ovs = ovs.map(|it| Arc::new(self.ovs_verdict(Arc::unwrap_or_clone(it))));
        let ipsec = ipsec.map(|fault| Box::new(self.ipsec_fault(*fault)));
        let program = program.map(|it| Arc::new(self.program_drop(Arc::unwrap_or_clone(it))));
        Arc::new(Dropped {
            reason,
            function,
            in_pod,
            table_full,
            rule,
            ports_taken,
            ovs,
            ipsec,
            program,
            stack,
        })
    }

    fn tracking(&self, tracking: Tracking) -> Tracking {
        match tracking {
            Tracking::Entry(entry) => Tracking::Entry(self.entry(entry)),
            Tracking::Ovs { zone, entry } => Tracking::Ovs { zone, entry: self.entry(entry) },
            Tracking::None | Tracking::Untracked => tracking,
        }
    }

    fn entry(&self, CtEntry { state, is_reply, confirmed, original, reply }: CtEntry) -> CtEntry {
        CtEntry {
            state,
            is_reply,
            confirmed,
            original: self.tuple(original),
            reply: self.tuple(reply),
        }
    }
}
