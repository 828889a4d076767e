//! What a probe knew of a packet.

use std::sync::Arc;

use tracer_model::record::{Context, Dropped, Entry, Macs, Observation, Point, Tracking};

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
            buffer: context.buffer,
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
        }
    }

    fn point(&self, point: Point) -> Point {
        match point {
            Point::Drop(dropped) => {
                let Dropped { reason, function, in_pod, table_full, rule, ports_taken } =
                    Arc::unwrap_or_clone(dropped);
                let rule = rule.map(|rule| self.explanation(&rule));
                let dropped = Dropped { reason, function, in_pod, table_full, rule, ports_taken };
                Point::Drop(Arc::new(dropped))
            }
            Point::Rule(rule) => Point::Rule(Arc::new(self.explanation(&rule))),
            // An objection is the kernel's format string, without its values.
            Point::Objection(_)
            | Point::Ingress
            | Point::Egress
            | Point::Clash
            | Point::Flood
            | Point::Ipvs
            | Point::Unsent => point,
        }
    }

    fn tracking(&self, tracking: Tracking) -> Tracking {
        match tracking {
            Tracking::Entry(Entry { state, is_reply, confirmed, original, reply }) => {
                let (original, reply) = (self.tuple(original), self.tuple(reply));
                Tracking::Entry(Entry { state, is_reply, confirmed, original, reply })
            }
            Tracking::None | Tracking::Untracked => tracking,
        }
    }
}
