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
            macs: context.macs.map(|it| Macs { dst: self.mac(it.dst), src: self.mac(it.src) }),
            gso_size: context.gso_size,
            length_kib: context.length_kib,
            inner_at: context.inner_at,
            tracking: self.tracking(context.tracking),
            message: context.message,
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
        let dropped = Arc::unwrap_or_clone(dropped);
        Arc::new(Dropped {
            reason: dropped.reason,
            function: dropped.function,
            in_pod: dropped.in_pod,
            table_full: dropped.table_full,
            rule: dropped.rule.map(|rule| self.explanation(&rule)),
            ports_taken: dropped.ports_taken,
            ovs: dropped.ovs.map(|it| Arc::new(self.ovs_verdict(Arc::unwrap_or_clone(it)))),
            ipsec: dropped.ipsec.map(|fault| Box::new(self.ipsec_fault(*fault))),
            program: dropped
                .program
                .map(|it| Arc::new(self.program_drop(Arc::unwrap_or_clone(it)))),
            stack: dropped.stack,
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
        let (original, reply) = (self.tuple(original), self.tuple(reply));
        CtEntry { state, is_reply, confirmed, original, reply }
    }
}
