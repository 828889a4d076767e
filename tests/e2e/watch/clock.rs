//! A watch follows a step of the wall clock.

use std::ops::RangeInclusive;

use anyhow::{Context, Result, ensure};
use jiff::{SignedDuration, Timestamp};
use nix::sys::time::TimeSpec;
use nix::time::{ClockId, clock_gettime, clock_settime};
use serde_json::{Value, json};
use viptrace_tests::capture::Folder;
use viptrace_tests::environment::{Environment, Need};
use viptrace_tests::lab::{DEADLINE, Lab};
use viptrace_tests::tracer::Tracer;

use crate::{Test, case, lab};

const DAY: i64 = 86_400;

pub(super) fn tests() -> Vec<Test> {
    vec![case!(its_times_follow_steps_both_ways).needs(&[Need::WholeMachine])]
}

fn step(seconds: i64) -> Result<()> {
    ensure!(Environment::current().offers(Need::WholeMachine), "only a guest may do this");
    let clock = ClockId::CLOCK_REALTIME;
    Ok(clock_settime(clock, clock_gettime(clock)? + TimeSpec::new(seconds, 0))?)
}

fn is_within(time: &Value, times: &RangeInclusive<Timestamp>) -> Result<()> {
    let time: Timestamp = time.as_str().context("no time")?.parse()?;
    ensure!(times.contains(&time), "{time} is not within {times:?}");
    Ok(())
}

fn its_times_follow_steps_both_ways() -> Result<()> {
    let lab = lab(Lab::routed)?;
    let folder = Folder::new(&lab)?;
    let mut watch = super::start(&lab, &folder, "")?;
    // A capture holds a little from before its packets. What counts is the day.
    let hour = SignedDuration::from_hours(1);
    let around_now = || Timestamp::now() - hour..=Timestamp::now() + hour;
    for (id, seconds) in [(1, DAY), (2, -2 * DAY), (3, DAY)] {
        step(seconds)?;
        let notices = |text: String| text.matches("clock has stepped").count();
        ensure!(
            watch.read_until(DEADLINE, |it| notices(it.status_text()) == id),
            "step {id} went unnoticed"
        );
        ensure!(lab.client().fetch(&format!("{{api}}:{}", 7100 + id)).is_err(), "the port is open");
        let wanted = json!({"type": "finding", "id": id, "code": "port-closed"});
        watch.wait_for(&wanted)?;
        let finding = watch.so_far().has(wanted)?;
        is_within(&finding["first_seen"], &around_now())?;
        let replay = super::replay(&folder, watch.so_far(), finding)?;
        is_within(&replay.alarms()[0]["first_seen"], &around_now())?;
        let name = finding["capture"].as_str().and_then(|path| path.rsplit('-').nth(1));
        is_within(&json!(name), &around_now())?;
    }
    let trace = watch.stop()?;
    let summed =
        trace.has(json!({"type": "summary"}))?["findings"].as_array().context("no findings")?;
    let listed = folder.run(&format!("{} findings kept -o json", Tracer::binary()?.display()))?;
    let listed = listed.lines().map(serde_json::from_str).collect::<Result<Vec<Value>, _>>()?;
    trace.check(summed.len() == 3 && listed.len() == 3, "wanted three findings")?;
    summed.iter().chain(&listed).try_for_each(|it| is_within(&it["last_seen"], &around_now()))
}
