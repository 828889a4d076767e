//! What is written is read.

use std::{
    io::{self, Read},
    net::IpAddr,
    sync::{Arc, LazyLock},
};

use proptest::{option, prelude::*};
use tracer_capture::{Reader, Rotating, Rotation, TraceId, Writer};
use tracer_model::{facts::Facts, record::*};
use tracer_model::{
    net::{IfIndex, Mac, Proto, Tuple},
    time::Time,
};

use crate::{decode, encode, records, seeded};

static REAL: LazyLock<Vec<Record>> = LazyLock::new(|| records("version1"));

fn real_observations() -> impl Iterator<Item = &'static Observation> {
    REAL.iter()
        .filter_map(|record| if let Record::Observation(it) = record { Some(it) } else { None })
}

fn whole(middle: impl IntoIterator<Item = Record>) -> Vec<Record> {
    let start = Record::Start(Start::default());
    [start].into_iter().chain(middle).chain([Record::End(End::default())]).collect()
}

fn tuple() -> impl Strategy<Value = Tuple> {
    any::<(u8, IpAddr, u16, IpAddr, u16)>().prop_map(|(proto, src, sport, dst, dport)| Tuple {
        proto: Proto(proto),
        src,
        sport,
        dst,
        dport,
    })
}

fn tracking() -> impl Strategy<Value = Tracking> {
    let state = prop::sample::select(&[
        CtEntryState::New,
        CtEntryState::Established,
        CtEntryState::Related,
    ]);
    let entry = (state, any::<[bool; 2]>(), tuple(), tuple()).prop_map(
        |(state, [is_reply, confirmed], original, reply)| {
            Tracking::Entry(CtEntry { state, is_reply, confirmed, original, reply })
        },
    );
    prop_oneof![1 => Just(Tracking::None), 1 => Just(Tracking::Untracked), 4 => entry]
}

prop_compose! {
    /// A real packet, in any context.
    fn observation()(
        [packet, point, nat] in [(); 3].map(|()| prop::sample::select(real_observations().collect::<Vec<_>>())),
        ct_invalid in option::weighted(0.1, any::<String>()),
        [time, skb] in any::<[u64; 2]>(),
        [link, in_link, route_link] in [(); 3].map(|()| prop_oneof![0..4u32, any::<u32>()].prop_map(IfIndex::new)),
        (mark, gso_size, length_kib) in any::<(u32, u16, u16)>(),
        macs in option::of(any::<[[u8; 6]; 2]>().prop_map(|[dst, src]| Macs { dst: Mac(dst), src: Mac(src) })),
        (tracking, message) in (tracking(), prop_oneof![Just(0), 0x1000..0xe000u16].prop_map(tracer_model::packet::MessageStart::from_bits)),
    ) -> Record {
        let point = ct_invalid.map_or(point.context.point.clone(), |words| Point::CtInvalid(words.into()));
        let (time, skb, inner_at, nat) = (Time(time), SkbId(skb), packet.context.inner_at, nat.context.nat.clone());
        let context = Context {
            esp: None, message,
            time, point, skb, link, in_link, route_link, mark, macs, gso_size, length_kib, inner_at, tracking, nat,
        };
        Record::Observation(Observation::new(context, packet.bytes.clone()).expect("it was read before"))
    }
}

fn record() -> impl Strategy<Value = Record> {
    let mut notes = REAL.clone();
    notes.retain(|record| {
        !matches!(record, Record::Start(_) | Record::Observation(_) | Record::End(_))
    });
    let sysctl = any::<(u64, String, String)>()
        .prop_map(|(time, name, value)| Record::Fact(Time(time), Fact::Sysctl { name, value }));
    prop_oneof![3 => observation(), 1 => prop::sample::select(notes), 1 => sysctl]
}

/// Gives a few bytes at a time, and fails the test if asked for more than there are.
struct Pipe(io::Cursor<Vec<u8>>, usize);

impl Read for Pipe {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.by_ref().take(self.1 as u64).read(buffer)?;
        assert!(count > 0, "a live pipe would have kept the reader waiting");
        Ok(count)
    }
}

proptest! {
    #![proptest_config(seeded(96))]

    #[test]
    fn any_records_come_back_as_soon_as_they_are_there(middle in prop::collection::vec(record(), 0..20), step in 50..5000usize) {
        let records = whole(middle);
        let reader = Reader::new(Pipe(io::Cursor::new(encode(&records)), step));
        prop_assert_eq!(reader.take(records.len()).collect::<Result<Vec<_>, _>>().unwrap(), records);
    }
}

#[test]
fn a_long_note_is_split_and_joined() {
    let records = whole([Record::Fact(
        Time(1),
        Fact::Sysctl { name: "x".into(), value: "é".repeat(400_000) },
    )]);
    assert!(decode(&encode(&records)).unwrap() == records);
}

#[test]
fn slots_are_reused_when_there_are_no_more() {
    let packet = real_observations().find(|it| it.context.nat.is_some()).unwrap();
    let records = whole((0..9000).map(|number| {
        let point = Point::CtInvalid(Arc::from((number % 5000).to_string()));
        Record::Observation(Observation {
            context: Context { point, ..packet.context.clone() },
            ..packet.clone()
        })
    }));
    assert!(decode(&encode(&records)).unwrap() == records);
}

#[test]
fn several_traces_share_a_file() {
    let traces = ["near", "far"].map(records);
    let mut bytes = Vec::new();
    let mut writer = Writer::new(&mut bytes);
    for index in 0..traces[0].len().max(traces[1].len()) {
        for (trace, records) in (0..).map(TraceId).zip(&traces) {
            records
                .get(index)
                .into_iter()
                .for_each(|record| writer.write_from(trace, record).unwrap());
        }
    }
    drop(writer);
    assert!(decode(&bytes).unwrap_err().to_string().contains("more than one trace"));
    let mut reader = Reader::new(io::Cursor::new(bytes));
    let all: Vec<_> = std::iter::from_fn(|| reader.next_traced()).map(Result::unwrap).collect();
    let (first, second): (Vec<_>, Vec<_>) = all.iter().partition(|it| it.trace == all[0].trace);
    let got = [first, second]
        .map(|part| part.into_iter().map(|it| it.record.clone()).collect::<Vec<_>>());
    assert!(got.contains(&traces[0]) && got.contains(&traces[1]));
}

#[test]
fn each_file_of_a_rotation_repeats_what_is_known() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("t.pcapng");
    let rotation = Rotation { path: path.clone(), force: false, max_size: 16_000, max_files: 1000 };
    let mut writer = Rotating::create(rotation.clone()).unwrap();
    REAL.iter().for_each(|record| writer.write(TraceId(0), record).unwrap());
    let older = (1..).map(|number| folder.path().join(format!("t.{number}.pcapng")));
    let paths: Vec<_> = older.take_while(|path| path.exists()).chain([path.clone()]).collect();
    let open = |path: &std::path::PathBuf| Reader::open(path).unwrap();
    let all = Reader::rotation(paths.clone());
    assert!(paths.len() > 5 && all.map(Result::unwrap).collect::<Vec<_>>() == *REAL);

    let facts_of = |records: &[Record]| {
        let mut facts = Facts::default();
        records.iter().for_each(|record| {
            if let Record::Fact(_, fact) = record {
                facts.apply(fact)
            }
        });
        let links: Vec<_> = facts.links().into_iter().cloned().collect();
        (links, facts.routes().cloned().collect::<Vec<_>>(), facts.neighbours().collect::<Vec<_>>())
    };
    assert_eq!(facts_of(&open(&path).map(Result::unwrap).collect::<Vec<_>>()), facts_of(&REAL));

    let flow = |observation: &Observation| {
        observation.context.tracking.entry().map(|entry| entry.original)
    };
    let first = real_observations()
        .find(|it| it.context.nat.as_ref().is_some_and(|nat| nat.dnat.is_some()))
        .unwrap();
    let openers = paths.iter().filter_map(|path| {
        open(path).find_map(|record| match record.unwrap() {
            Record::Observation(observation) if flow(&observation) == flow(first) => {
                Some(observation.context.nat)
            }
            _ => None,
        })
    });
    let nats: Vec<_> = openers.collect();
    assert!(nats.len() > 1 && nats[1..].iter().all(Option::is_some));

    std::fs::remove_file(path).unwrap();
    assert!(rotation.check().unwrap_err().to_string().contains("--force"));
}
