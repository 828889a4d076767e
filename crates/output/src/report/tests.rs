use std::net::IpAddr;

use proptest::{
    prelude::*,
    test_runner::{Config, RngSeed},
};
use tracer_analysis::{Driver, NodeId, OneNode};
use tracer_model::{
    cluster::{ClusterFact, ObjectName, Origin, Pod},
    net::IfIndex,
    record::{
        Context, Dropped, End, Ending, Fact, Link, LinkKind, LossCause, Observation, Point, Record,
        SkbId,
    },
};

use super::{element::Icon, path::ElementState, *};

const SERVER: [u8; 4] = [192, 0, 2, 2];

/// A node with two pods, on which everything that has a name is called `name`.
struct Node {
    driver: Driver,
    report: Report,
    now: Time,
    packets: u16,
}

impl Node {
    fn new(name: &str) -> Self {
        let (driver, report) = Default::default();
        let mut node = Self { driver, report, now: Time(1 << 60), packets: 0 };
        let link = |index| Link {
            index: IfIndex::new(index).unwrap(),
            name: format!("{name}{index}"),
            kind: LinkKind::Pair,
            ethernet: true,
            up: true,
            mtu: 1500,
            mac: None,
            promiscuous: false,
            master: None,
            hairpin: None,
            is_netkit: false,
        };
        let pod = Pod {
            addresses: vec![IpAddr::from(SERVER)],
            ..Pod::new(ObjectName::new(name, name), Origin::Api)
        };
        let others = [
            Fact::Cluster(ClusterFact::Pod(pod)),
            Fact::Sysctl { name: name.to_owned(), value: name.to_owned() },
        ];
        for fact in (1..100).map(|index| Fact::Link(link(index))).chain(others) {
            node.feed(Record::Fact(node.now, fact));
        }
        let [host, kernel, subject] = [name; 3].map(str::to_owned);
        let start = Start { time: node.now, node: host, kernel, subject, ..Start::default() };
        node.feed(Record::Start(start));
        node.report.note(name);
        node
    }

    fn feed(&mut self, record: Record) {
        self.driver.record(NodeId(0), &record, &OneNode::default(), &mut self.report).unwrap();
    }

    /// A datagram to the server, which is dropped if there is a reason.
    fn send(&mut self, sport: u16, dport: u16, reason: Option<String>) {
        self.packets += 1;
        let ip = [&[0x45, 0, 0, 28][..], &self.packets.to_be_bytes(), &[0, 0, 64, 17, 0, 0]];
        let udp = [sport, dport, 8, 0].map(u16::to_be_bytes);
        let bytes = [&ip.concat()[..], &[192, 0, 2, 1], &SERVER, udp.as_flattened()].concat();
        let end = match reason {
            Some(_) => (Point::Drop(Dropped { reason, ..Dropped::default() }.into()), 1),
            None => (Point::Egress, 2),
        };
        for (point, link) in [(Point::Ingress, 1), end] {
            let context = Context {
                link: IfIndex::new(link),
                in_link: IfIndex::new(1),
                ..Context::bare(self.now, point, SkbId(self.packets.into()))
            };
            self.feed(Record::Observation(
                Observation::new(context, bytes.clone().into()).unwrap(),
            ));
        }
        self.now = Time(self.now.0 + 100_000);
        self.feed(Record::Tick(self.now));
    }

    fn finish(mut self) -> Document {
        self.feed(Record::End(End::early(self.now, Ending::Finished)));
        self.driver.finish(&OneNode::default(), &mut self.report).unwrap();
        self.report.finish()
    }
}

fn broken(flow: &FlowCard) -> Vec<Icon> {
    let elements = flow.paths.iter().flat_map(|path| &path.segments).flat_map(|it| &it.elements);
    elements
        .filter(|drawn| drawn.state == ElementState::Broken)
        .map(|drawn| drawn.element.icon)
        .collect()
}

/// What Markdown has outside its code blocks and spans.
fn prose(markdown: &str) -> String {
    let mut in_block = false;
    let outside = markdown.lines().filter(|line| {
        let is_fence = line.trim_start().starts_with("```");
        in_block ^= is_fence;
        !in_block && !is_fence
    });
    outside.flat_map(|line| line.split('`').step_by(2)).collect()
}

#[test]
fn the_one_flow_that_fails_among_thousands_comes_first() {
    let mut node = Node::new("node");
    for port in 1..=6000 {
        node.send(port, 9, (port == 2500).then(|| "NOMEM".to_owned()));
        assert!(node.report.flows.held() <= flows::MAX_HELD);
    }
    let flows = node.finish().flows;
    assert!(flows.shown[0].text.contains("192.0.2.1:2500"), "{}", flows.shown[0].text);
    assert_eq!(broken(&flows.shown[0]), [Icon::Drop]);
    assert_eq!(broken(&flows.shown[1]), []);
    assert_eq!(flows.shown.len() as u64 + flows.more, 6000);
}

#[test]
fn a_long_flow_keeps_the_packet_that_was_dropped_and_counts_the_rest() {
    let mut node = Node::new("node");
    for number in 0..500 {
        node.send(1000, 9, (number == 250).then(|| "NOMEM".to_owned()));
    }
    let flow = &node.finish().flows.shown[0];
    assert_eq!(broken(flow), [Icon::Drop]);
    let rows = &flow.sequence.rows;
    assert!(rows.len() < 8);
    assert_eq!(rows.iter().map(|row| row.count + row.skipped).sum::<u64>(), 500);
}

#[test]
fn markdown_fits_an_issue_and_says_what_it_leaves_out() {
    for name in ["n".to_owned(), "é".repeat(90), "`| ".repeat(2000)] {
        let mut node = Node::new(&name);
        for port in 1..=120 {
            node.report.note(&name);
            node.send(port, 9, Some(format!("{port}{name}")));
        }
        let markdown = node.finish().markdown();
        assert!(markdown.replace('\n', "\r\n").len() <= 65_536, "{}", markdown.len());
        let parts = ["### Findings", "Findings left out", "### Environment", "### Trace", "#1 udp"];
        let places = parts.map(|part| markdown.find(part).expect(part));
        assert!(places.is_sorted());
    }
}

#[test]
fn an_empty_trace_with_losses_says_so() {
    let mut node = Node::new("node");
    node.feed(Record::Lost(tracer_model::record::LostEvents {
        time: node.now,
        within: None,
        count: 7,
        cause: LossCause::RingBuffer,
    }));
    let document = node.finish();
    for text in [document.markdown(), document.html().unwrap()] {
        assert!(text.contains("Events lost: 7") && text.contains("No packet matched"), "{text}");
    }
}

proptest! {
    #![proptest_config(Config {
        cases: 24,
        rng_seed: RngSeed::Fixed(5),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn text_from_a_capture_stays_text(
        pieces in prop::collection::vec(prop::sample::select(vec![
            "`", "```", "\n```\n", "|", "\\", "\n", "\r", " ", "\x1b[2J", "\u{202e}", "\"", "'", "</pre>",
            "</details>", "</title>", "{{ 7 * 7 }}", "<evil>", "@evil", "[evil](//evil)", "&evil;",
        ]), 1..30),
    ) {
        let name = pieces.concat() + "<evil>";
        let mut node = Node::new(&name);
        node.send(1000, 9, Some(name));
        let document = node.finish();
        let (markdown, html) = (document.markdown(), document.html().unwrap());
        prop_assert!(markdown.contains("<evil>") && html.contains("&lt;evil&gt;"));
        prop_assert!(!prose(&markdown).contains("evil"), "{}", markdown);
        prop_assert!(prose(&markdown).contains("### Trace"));
        let mut rows = markdown.lines().filter(|line| line.starts_with("| `"));
        prop_assert_eq!(rows.next().map(|row| row.matches('|').count()), Some(13));
        prop_assert!(!html.contains("<evil") && !html.contains("&evil"));
        prop_assert!(!(markdown + &html).contains(['\x1b', '\r', '\u{202e}']), "a control is left");
    }
}
