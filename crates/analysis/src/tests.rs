//! The driver on scripted records, for what is hard to time on a real node.

use std::{io, time::Duration};

use tracer_model::{
    cluster::{ClusterFact, ObjectName, Origin, Pod},
    facts::Facts,
    finding::{Code, Finding, Severity},
    net::{Endpoint, IfIndex, Proto},
    record::{
        Address, Context, Dropped, Fact, Link, LinkKind, LossCause, LostEvents, Observation, Point,
        Record, Route, RouteKind, ServiceDifference, ServiceTable, SkbId, StaleService,
        StaleServices, Start,
    },
    time::Time,
};

use crate::{BackendStats, Counts, Driver, NodeId, OneNode, Output, Summary, TracedPacket};

const CLIENT: [u8; 4] = [192, 0, 2, 1];
const OTHER_CLIENT: [u8; 4] = [192, 0, 2, 9];
const SERVER: [u8; 4] = [198, 51, 100, 2];
const TICK: Duration = Duration::from_millis(50);

/// All that the analysis has said, with the time of each finding.
#[derive(Default)]
pub(crate) struct Collected {
    now: Time,
    pub findings: Vec<(Time, Finding)>,
    resolved: Vec<Finding>,
    counts: Counts,
    backends: Vec<BackendStats>,
    /// For each packet that was shown, the name of its flow's server.
    servers: Vec<Option<ObjectName>>,
}

impl Output for Collected {
    fn ready(&mut self, _: &Start, _: &Facts) -> io::Result<()> {
        Ok(())
    }

    fn packet(&mut self, packet: &TracedPacket, facts: &Facts) -> io::Result<()> {
        self.servers.push(facts.name(packet.flow.ends.original.destination()).cloned());
        Ok(())
    }

    fn finding(&mut self, finding: &Finding) -> io::Result<()> {
        self.findings.push((self.now, finding.clone()));
        Ok(())
    }

    fn resolved(&mut self, finding: &Finding, _: Time) -> io::Result<()> {
        self.resolved.push(finding.clone());
        Ok(())
    }

    fn lost(&mut self, _: &LostEvents) -> io::Result<()> {
        Ok(())
    }

    fn tick(&mut self, _: Time) -> io::Result<()> {
        Ok(())
    }

    fn summary(&mut self, summary: &Summary, _: &Facts) -> io::Result<()> {
        self.counts = summary.counts;
        self.backends.clone_from(&summary.backends);
        Ok(())
    }
}

impl Collected {
    fn outline(&self) -> Vec<(u64, Code, Severity)> {
        self.findings.iter().map(|(_, it)| (it.id.0, it.code(), it.severity)).collect()
    }
}

#[derive(Default)]
pub(crate) struct Trace {
    driver: Driver,
    collected: Collected,
    packets: u16,
    /// The next segments are those of [`OTHER_CLIENT`].
    is_other_client: bool,
}

impl Trace {
    pub(crate) fn feed(&mut self, record: Record) {
        self.driver.record(NodeId(0), &record, &OneNode::default(), &mut self.collected).unwrap();
    }

    pub(crate) fn finish(mut self) -> Collected {
        self.driver.finish(&OneNode::default(), &mut self.collected).unwrap();
        self.collected
    }

    /// A node that has the client behind interface 1 and the server behind interface 2.
    fn new() -> Self {
        let mut trace = Self::default();
        trace.collected.now = Time(1 << 60);
        for index in [1, 2] {
            trace.fact(Fact::Link(Link {
                index: IfIndex::new(index).unwrap(),
                name: format!("link{index}"),
                kind: LinkKind::Pair,
                ethernet: true,
                up: true,
                mtu: 1500,
                mac: None,
                promiscuous: false,
                master: None,
                hairpin: None,
                is_netkit: false,
            }));
        }
        trace.route("192.0.2.1/32", RouteKind::Unicast, 1);
        trace.route("198.51.100.0/24", RouteKind::Unicast, 2);
        trace.feed(Record::Start(Start { time: trace.collected.now, ..Start::default() }));
        trace
    }

    fn fact(&mut self, fact: Fact) {
        self.feed(Record::Fact(self.collected.now, fact));
    }

    fn route(&mut self, to: &str, kind: RouteKind, link: u32) {
        self.fact(Fact::Route(Route {
            kind,
            link: IfIndex::new(link),
            ..Route::unicast(to.parse().unwrap(), IfIndex::new(1).unwrap(), None)
        }));
    }

    fn wait(&mut self, millis: u64) {
        let end = self.collected.now + Duration::from_millis(millis);
        while self.collected.now < end {
            self.collected.now = self.collected.now + TICK;
            self.feed(Record::Tick(self.collected.now));
        }
    }

    /// A segment of the handshake on the client's port `port`, which crosses the node unless it has a drop reason.
    fn segment(&mut self, port: u16, flags: u8, drop_reason: Option<&str>) {
        let numbers = [u32::from(flags == ACK), u32::from(flags != SYN)];
        let segment = Segment { is_reply: flags == SYN_ACK, flags, numbers, payload: 0 };
        self.cross(port, segment, drop_reason);
    }

    /// The client's first data, in one full-size segment.
    fn send_full_size(&mut self, port: u16) {
        let segment = Segment { is_reply: false, flags: ACK, numbers: [1, 1], payload: MSS };
        self.cross(port, segment, None);
    }

    fn acknowledge_full_size(&mut self, port: u16) {
        let numbers = [1, 1 + u32::from(MSS)];
        self.cross(port, Segment { is_reply: true, flags: ACK, numbers, payload: 0 }, None);
    }

    /// The same segment is sent again at each of TCP's time-outs, and is never acknowledged.
    fn lose_full_size(&mut self, port: u16) {
        for millis in [200, 400, 800, 1600, 3200, 6400, 12_800] {
            self.send_full_size(port);
            self.wait(millis);
        }
    }

    fn cross(&mut self, port: u16, segment: Segment, drop_reason: Option<&str>) {
        self.packets += 1;
        let Segment { is_reply, flags, numbers, payload } = segment;
        let client = if self.is_other_client { OTHER_CLIENT } else { CLIENT };
        let (addresses, ports, links) = match is_reply {
            true => ([SERVER, client], [80, port], [2, 1]),
            false => ([client, SERVER], [port, 80], [1, 2]),
        };
        let bytes = [
            &[0x45, 0][..],
            &(40 + payload).to_be_bytes(),
            &self.packets.to_be_bytes(),
            &[0, 0, 64, 6, 0, 0],
            addresses.as_flattened(),
            ports.map(u16::to_be_bytes).as_flattened(),
            numbers.map(u32::to_be_bytes).as_flattened(),
            &[0x50, flags, 1, 0, 0, 0, 0, 0],
            &vec![0; payload.into()],
        ]
        .concat();
        let end = match drop_reason {
            Some(reason) => {
                let dropped = Dropped { reason: Some(reason.to_owned()), ..Dropped::default() };
                (Point::Drop(dropped.into()), links[0])
            }
            None => (Point::Egress, links[1]),
        };
        for (point, link) in [(Point::Ingress, links[0]), end] {
            self.collected.now = self.collected.now + Duration::from_micros(10);
            let context = Context {
                link: IfIndex::new(link),
                in_link: IfIndex::new(links[0]),
                ..Context::bare(self.collected.now, point, SkbId(self.packets.into()))
            };
            let observation = Observation::new(context, bytes.clone().into()).unwrap();
            self.feed(Record::Observation(observation));
        }
    }

    fn connect(&mut self, port: u16) {
        for flags in [SYN, SYN_ACK, ACK] {
            self.segment(port, flags, None);
        }
    }

    /// Another client is answered once a second.
    fn serve_another(&mut self, seconds: u16) {
        self.is_other_client = true;
        for _ in 0..seconds {
            self.connect(2000 + self.packets);
            self.wait(1000);
        }
        self.is_other_client = false;
    }

    fn lose_events(&mut self) {
        let (time, within) = (self.collected.now, Some(TICK));
        self.feed(Record::Lost(LostEvents {
            time,
            within,
            count: 9,
            cause: LossCause::RingBuffer,
        }));
    }
}

#[derive(Clone, Copy)]
struct Segment {
    is_reply: bool,
    flags: u8,
    /// The sequence and the acknowledgement number.
    numbers: [u32; 2],
    payload: u16,
}

const MSS: u16 = 1460;
const SYN: u8 = 0x02;
const ACK: u8 = 0x10;
const SYN_ACK: u8 = SYN | ACK;
const FILTERED: Option<&str> = Some("NETFILTER_DROP");

#[test]
fn a_drop_is_a_warning_at_once_and_an_error_when_nothing_follows() {
    let mut trace = Trace::new();
    let start = trace.collected.now;
    trace.segment(1000, SYN, FILTERED);
    trace.wait(2000);
    let collected = trace.finish();
    assert_eq!(
        collected.outline(),
        [(1, Code::RuleDrop, Severity::Warning), (1, Code::RuleDrop, Severity::Error)]
    );
    assert!(collected.findings[0].0.since(start) <= Duration::from_millis(350));
}

#[test]
fn silence_is_a_warning_only_after_a_retransmission_has_had_its_chance() {
    let mut trace = Trace::new();
    trace.segment(1000, SYN, None);
    trace.wait(1050);
    assert_eq!(trace.collected.outline(), []);
    trace.wait(150);
    assert_eq!(trace.collected.outline(), [(1, Code::NoReply, Severity::Warning)]);
}

#[test]
fn a_retransmission_that_gets_through_leaves_a_warning() {
    let mut trace = Trace::new();
    trace.segment(1000, SYN, FILTERED);
    trace.wait(1000);
    trace.connect(1000);
    trace.wait(3000);
    let collected = trace.finish();
    assert_eq!(collected.outline(), [(1, Code::RuleDrop, Severity::Warning); 2]);
    let row = &collected.backends[0];
    assert_eq!((row.attempts(), row.answered, row.failed), (1, 1, 0));
}

#[test]
fn lost_full_size_data_is_blamed_on_the_mtu_only_right_after_an_answer() {
    let cases =
        [(0, false, Code::MtuExceeded), (50, false, Code::NoReply), (0, true, Code::NoReply)];
    for (millis, has_carried_full_size, code) in cases {
        let mut trace = Trace::new();
        if has_carried_full_size {
            trace.connect(999);
            trace.send_full_size(999);
            trace.acknowledge_full_size(999);
        }
        trace.connect(1000);
        trace.wait(millis);
        trace.lose_full_size(1000);
        let collected = trace.finish().outline();
        assert_eq!(collected.last(), Some(&(1, code, Severity::Error)));
        assert!(collected.iter().all(|(id, ..)| *id == 1), "{collected:?}");
    }
}

#[test]
fn a_routing_drop_is_blamed_on_a_route_only_if_there_is_one_to_blame() {
    for (kind, code) in
        [(RouteKind::Blackhole, Code::NoRoute), (RouteKind::Unicast, Code::KernelDrop)]
    {
        let mut trace = Trace::new();
        let (link, net) = (IfIndex::new(2).unwrap(), "198.51.100.1/24".parse().unwrap());
        trace.fact(Fact::Address(Address { link, net }));
        trace.route("198.51.100.2/32", kind, 2);
        trace.segment(1000, SYN, Some("IP_INNOROUTES"));
        trace.wait(2000);
        assert_eq!(trace.finish().outline().last(), Some(&(1, code, Severity::Error)));
    }
}

#[test]
fn an_incident_is_resolved_by_five_good_seconds_and_not_by_quiet() {
    let mut trace = Trace::new();
    trace.segment(1000, SYN, FILTERED);
    trace.wait(20_000);
    trace.connect(1001);
    trace.wait(4900);
    assert_eq!(trace.collected.resolved, []);
    trace.wait(300);
    assert_eq!(trace.collected.resolved.len(), 1);
    trace.segment(1002, SYN, FILTERED);
    trace.wait(2000);
    assert_eq!(trace.finish().outline().last(), Some(&(2, Code::RuleDrop, Severity::Error)));
}

#[test]
fn a_failure_among_successes_keeps_an_incident_open() {
    let mut trace = Trace::new();
    for port in 1000..1020 {
        match port % 4 {
            0 => trace.segment(port, SYN, FILTERED),
            _ => trace.connect(port),
        }
        trace.wait(1000);
    }
    let collected = trace.finish();
    assert_eq!(collected.resolved, []);
    assert!(collected.outline().iter().all(|(id, ..)| *id == 1), "{:?}", collected.outline());
}

#[test]
fn two_failures_in_a_hundred_stay_one_incident_until_they_stop() {
    for (seed, millis) in [(1_u32, 50), (2, 100), (3, 250)] {
        let (mut trace, mut random) = (Trace::new(), seed);
        for port in 1000..4000 {
            random = random.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            match random < u32::MAX / 50 {
                true => trace.segment(port, SYN, FILTERED),
                false => trace.connect(port),
            }
            trace.wait(millis);
        }
        assert_eq!(trace.collected.resolved, [], "a call every {millis} ms");
        for port in 4000..5000 {
            trace.connect(port);
            trace.wait(millis);
        }
        let flows: Vec<_> = trace.collected.resolved.iter().map(|it| it.flow_count).collect();
        assert!(matches!(flows[..], [40..80]), "a call every {millis} ms: {flows:?}");
    }
}

#[test]
fn others_resolve_the_incident_of_a_client_that_has_stopped_calling() {
    let mut trace = Trace::new();
    trace.segment(1000, SYN, FILTERED);
    trace.serve_another(44);
    assert_eq!(trace.collected.resolved, []);
    trace.serve_another(2);
    assert_eq!(trace.collected.resolved.len(), 1);
}

#[test]
fn others_do_not_resolve_the_incident_of_a_client_that_backs_off() {
    let mut trace = Trace::new();
    for step in 0..9 {
        trace.segment(1000 + step, SYN, FILTERED);
        trace.serve_another(1 << step);
    }
    assert_eq!(trace.collected.resolved, []);
}

#[test]
fn lost_events_cast_doubt_on_their_own_moment_only() {
    let mut trace = Trace::new();
    trace.segment(1000, SYN, None);
    trace.wait(100);
    trace.lose_events();
    trace.wait(5000);
    assert_eq!(trace.collected.outline(), []);
    trace.segment(1001, SYN, None);
    trace.wait(5000);
    let collected = trace.finish();
    assert_eq!(collected.outline().last(), Some(&(1, Code::NoReply, Severity::Error)));
    assert_eq!(collected.findings[0].1.flow_count, 1);
    assert_eq!(collected.counts.unjudged_flows, 1);
}

#[test]
fn a_pods_last_packets_keep_its_name() {
    let name = ObjectName::new("batch", "report");
    let ended = Pod::new(name.clone(), Origin::Api);
    let running = Pod { addresses: vec![SERVER.into()], ..ended.clone() };
    for end in [ClusterFact::PodGone(name.clone(), Origin::Api), ClusterFact::Pod(ended)] {
        let mut trace = Trace::new();
        trace.fact(Fact::Cluster(ClusterFact::Pod(running.clone())));
        trace.connect(1000);
        trace.wait(50);
        trace.fact(Fact::Cluster(end));
        assert_eq!(trace.finish().servers, vec![Some(name.clone()); 3]);
    }
}

#[test]
fn a_stale_proxy_explains_calls_until_its_sync_can_have_ended() {
    for (millis_later, code) in [(500, Code::StaleProxyRules), (3000, Code::RuleDrop)] {
        let mut trace = Trace::new();
        let missing = StaleService {
            service: None,
            frontend: Endpoint::new(SERVER.into(), 80, Proto::TCP),
            difference: ServiceDifference::Missing,
            since: trace.collected.now,
        };
        for entries in [vec![missing], vec![]] {
            trace.wait(1000);
            let (table, count) = (ServiceTable::Ipvs, entries.len());
            trace.fact(Fact::StaleServices(StaleServices { table, entries, count }));
        }
        trace.wait(millis_later);
        trace.segment(1000, SYN, FILTERED);
        trace.wait(5000);
        assert_eq!(trace.finish().outline().last().map(|it| it.1), Some(code));
    }
}
