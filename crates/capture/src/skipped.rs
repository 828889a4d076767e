//! Counts the frames that give no record, so that none is passed over in silence.

use std::{fmt, mem};

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
pub(crate) enum SkipReason {
    /// A protocol that never carries IP, such as ARP or LLDP.
    #[strum(to_string = "with no IP packet, such as ARP")]
    NotIp,
    #[strum(to_string = "with an EtherType that is not read, such as {0:#06x}")]
    EtherType(u16),
    #[strum(to_string = "with a link type that is not read, such as {0}")]
    LinkType(u16),
    /// It ends before its IP header does, or has none where its link header says so.
    #[strum(to_string = "with an IP header that is cut off or malformed")]
    NoIpHeader,
    /// A bridge's copy of a packet that is shown, or a segment of one.
    #[strum(to_string = "with a copy or a segment of a packet that is shown")]
    Repeated,
    /// Another program's, in a file that was merged with viptrace's.
    #[strum(to_string = "from another program, to be read from its own file")]
    Unstamped,
}

/// Each kind of reason as it first came, and how many frames had one of that kind.
#[derive(Clone, Debug, Default)]
pub struct Skipped(Vec<(SkipReason, u64)>);

impl Skipped {
    pub(crate) fn count(&mut self, reason: SkipReason) {
        let kind = mem::discriminant(&reason);
        match self.0.iter_mut().find(|(known, _)| mem::discriminant(known) == kind) {
            Some((_, count)) => *count += 1,
            None => self.0.push((reason, 1)),
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn unknown_link_type(&self) -> Option<u16> {
        self.0.iter().find_map(|(reason, _)| match reason {
            SkipReason::LinkType(number) => Some(*number),
            _ => None,
        })
    }

    /// Whether the results may lack some IP packet for it.
    pub fn may_hide_packets(&self) -> bool {
        self.0.iter().any(|(reason, _)| !matches!(reason, SkipReason::NotIp | SkipReason::Repeated))
    }
}

impl fmt::Display for Skipped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.iter().map(|(_, count)| count).sum::<u64>() {
            1 => f.write_str("1 frame is not shown")?,
            total => write!(f, "{total} frames are not shown")?,
        }
        for (index, (reason, count)) in self.0.iter().enumerate() {
            write!(f, "{} {count} {reason}", if index == 0 { ":" } else { ";" })?;
        }
        Ok(())
    }
}
