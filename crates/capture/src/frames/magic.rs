//! Tells a file's format by its first bytes.

use super::frame::FileByteOrder;
use crate::{Error, block::SECTION};

/// Each of pcap's magic numbers, and the parts of a second that its files count in.
const MAGICS: [(u32, u64); 2] = [(0xa1b2_c3d4, 1_000_000), (0xa1b2_3c4d, 1_000_000_000)];

pub(super) fn form(start: &[u8]) -> Option<(FileByteOrder, u64)> {
    [FileByteOrder::Little, FileByteOrder::Big].into_iter().find_map(|order| {
        let (_, per_second) =
            MAGICS.into_iter().find(|(magic, _)| order.u32(start, 0) == Some(*magic))?;
        Some((order, per_second))
    })
}

pub(crate) fn is_pcap(start: &[u8]) -> bool {
    form(start).is_some()
}

/// What to say of a file that starts with these bytes rather than with a section.
pub(super) fn foreign(start: &[u8]) -> Error {
    Error::Foreign(match start {
        [] => return Error::Empty,
        _ if SECTION.to_le_bytes().starts_with(start) => return Error::NoStart,
        _ if is_pcap(start) => return Error::NoPackets,
        [0x1f, 0x8b, ..] => "it is compressed twice; unpack it with gunzip first",
        [b'P', b'K', 3, 4, ..] => "it is a zip archive; unpack it first",
        [0x28, 0xb5, 0x2f, 0xfd, ..] => "it is compressed with zstd; unpack it first",
        [0xfd, b'7', b'z', b'X', b'Z', ..] => "it is compressed with xz; unpack it first",
        [b'B', b'Z', b'h', ..] => "it is compressed with bzip2; unpack it first",
        [0x04, 0x22, 0x4d, 0x18, ..] => "it is compressed with lz4; unpack it first",
        _ if start.get(257..262) == Some(b"ustar") => "it is a tar archive; unpack it first",
        [b'\r', b'\n', b'\r', ..]
        | [b'\n', b'\r', b'\n', ..]
        | [b'\n', b'\n', ..]
        | [0xff, 0xfe, ..] => {
            "it was passed on as text, which changes its bytes; copy it in binary, and give ssh or \
             kubectl no -t"
        }
        [b'{', ..] => "it is JSON, not a capture; record one with `viptrace -w FILE`",
        _ => "it is neither pcapng nor pcap; record one with `viptrace -w FILE`",
    })
}
