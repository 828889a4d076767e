//! Whatever a file holds, replaying it ends, and without a panic.

use std::{io::Cursor, sync::LazyLock};

use proptest::{prelude::*, sample::Index};
use tracer_analysis::DriverOptions;
use tracer_capture::Reader;
use tracer_model::text::printable;
use tracer_output::Text;
use tracer_replay::RecordSource;

use crate::{blocks, seeded, unpacked};

static FILES: LazyLock<[Vec<u8>; 2]> = LazyLock::new(|| ["near", "far"].map(unpacked));

fn check(damaged: Vec<u8>) -> Result<(), TestCaseError> {
    let sources = [damaged, FILES[1].clone()]
        .map(|bytes| RecordSource::file("x", Reader::new(Cursor::new(bytes))));
    let mut screen = Vec::new();
    let mut out = Text::new(&mut screen, false, true, jiff::tz::TimeZone::UTC);
    let replayed =
        tracer_replay::run(sources.into(), DriverOptions::default(), &mut out, &mut |_| ());
    prop_assert!(
        replayed.is_ok_and(|replayed| replayed.status.nodes > 0),
        "the other file's trace was lost"
    );
    prop_assert!(String::from_utf8_lossy(&screen).lines().all(|line| printable(line) == line));
    Ok(())
}

proptest! {
    #![proptest_config(seeded(48))]

    #[test]
    fn changed_bytes_are_survived(changes in prop::collection::vec(any::<(Index, u8)>(), 1..4)) {
        let mut file = FILES[0].clone();
        changes.into_iter().for_each(|(at, byte)| *at.get_mut(&mut file) = byte);
        check(file)?;
    }

    #[test]
    fn moved_blocks_are_survived(moves in prop::collection::vec(any::<(Index, Index)>(), 1..20)) {
        let mut blocks = blocks(&FILES[0]);
        moves.into_iter().for_each(|(from, to)| *to.get_mut(&mut blocks) = *from.get(&blocks));
        check(blocks.concat())?;
    }
}
