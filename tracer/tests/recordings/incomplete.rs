//! Each recording as it would be had the kernel skipped the probe on `kfree_skb` once, or had a rule been deleted
//! before it was read.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    process::Command,
    sync::Arc,
};

use libtest_mimic::{Failed, Trial};
use serde_json::Value;
use tracer_capture::{Reader, Writer};
use tracer_model::{
    packet::Transport,
    record::{LossCause, LostEvents, Observation, Point, Record},
};

use crate::data;

pub(crate) fn missed_drop(name: String) -> Trial {
    Trial::test(format!("missed_drops::{name}"), move || {
        let records = read(&name)?;
        let repeats = repeated_drops(&records);
        // The first retransmission and the last are the ones that a finding is most likely to rest on.
        for &at in BTreeSet::from_iter([repeats.first(), repeats.last()].into_iter().flatten()) {
            let mut rest = records.clone();
            rest.remove(at);
            let (whole, without) = (codes(&replay(&records)?), codes(&replay(&rest)?));
            if whole != without {
                return Err(
                    format!("{without:?} without record {at}, in place of {whole:?}").into()
                );
            }
        }
        Ok(())
    })
}

/// The drop is then all that is known, and nothing else may take the blame.
pub(crate) fn deleted_rule(name: String) -> Trial {
    Trial::test(format!("deleted_rule::{name}"), move || {
        let whole = read(&name)?;
        let mut rest = whole.clone();
        for record in &mut rest {
            if let Record::Observation(Observation { context, .. }) = record
                && let Point::Drop(dropped) = &mut context.point
            {
                Arc::make_mut(dropped).rule = None;
            }
        }
        if rest == whole {
            return Ok(());
        }
        let known = codes(&replay(&whole)?);
        let mut new = codes(&replay(&rest)?);
        new.retain(|code| {
            !known.contains(code)
                && !code.starts_with("rule-drop")
                && !code.starts_with("kernel-drop")
        });
        if new.is_empty() { Ok(()) } else { Err(format!("{new:?} in place of {known:?}").into()) }
    })
}

/// With every drop gone there is no cause to name, but the kernel's count of missed runs says why.
pub(crate) fn counted_miss() -> Trial {
    Trial::test("missed_drops::a_counted_miss_casts_doubt", || {
        let evidence = |is_counted: bool| -> Result<String, Failed> {
            let mut records = read("tc_program_drops@host")?;
            records.retain_mut(|record| {
                if is_drop(record) && is_counted {
                    let (time, cause) = (record.time(), LossCause::MissedProbe);
                    *record = Record::Lost(LostEvents { time, within: None, count: 1, cause });
                }
                !is_drop(record)
            });
            let findings = replay(&records)?;
            assert_eq!(codes(&findings), BTreeSet::from(["no-reply error".to_owned()]));
            Ok(findings[0]["evidence"].to_string())
        };
        assert!(evidence(true)?.contains("may have been dropped unseen"));
        assert!(!evidence(false)?.contains("may have been dropped unseen"));
        Ok(())
    })
}

fn read(name: &str) -> Result<Vec<Record>, Failed> {
    let file = File::open(data().join(format!("{name}.pcapng.gz")))?;
    Ok(Reader::new(file).collect::<Result<_, _>>()?)
}

fn is_drop(record: &Record) -> bool {
    matches!(record, Record::Observation(it) if matches!(it.context.point, Point::Drop(_)))
}

/// The places of the drops of TCP segments that had been dropped before, and so were sent by a timer.
fn repeated_drops(records: &[Record]) -> Vec<usize> {
    let mut seen = BTreeSet::new();
    let mut is_repeat = |record: &Record| match record {
        Record::Observation(it) if is_drop(record) => match it.headers.transport {
            Transport::Tcp { seq, flags, .. } => !seen.insert((seq, flags.syn())),
            _ => false,
        },
        _ => false,
    };
    (0..records.len()).filter(|&at| is_repeat(&records[at])).collect()
}

/// Each finding as it was last written, less those that turned out to be another.
fn replay(records: &[Record]) -> Result<Vec<Value>, Failed> {
    let file = tempfile::NamedTempFile::new()?;
    let mut writer = Writer::new(file.as_file());
    records.iter().try_for_each(|record| writer.write(record))?;
    writer.flush()?;
    let mut command = Command::new(env!("CARGO_BIN_EXE_viptrace"));
    let output = command.args(["read", "-q", "-o", "json"]).arg(file.path()).output()?;
    let text = String::from_utf8(output.stdout)?;
    assert!(output.status.success(), "{text}");
    let lines = text.lines().map(serde_json::from_str).collect::<Result<Vec<Value>, _>>()?;
    let findings = lines.into_iter().filter(|it| it["type"] == "finding");
    let latest: BTreeMap<_, _> = findings.map(|it| (it["id"].as_u64(), it)).collect();
    Ok(latest.into_values().filter(|it| it["same_as"].is_null()).collect())
}

fn codes(findings: &[Value]) -> BTreeSet<String> {
    let word = |finding: &Value, field| finding[field].as_str().unwrap_or_default().to_owned();
    findings.iter().map(|it| format!("{} {}", word(it, "code"), word(it, "severity"))).collect()
}
