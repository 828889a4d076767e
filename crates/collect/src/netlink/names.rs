//! Interface names that are not UTF-8. The kernel allows them, and netlink-packet-route rejects the whole message.

use libc::{IFA_LABEL, IFLA_ALT_IFNAME, IFLA_IFALIAS, IFLA_IFNAME, IFLA_PROP_LIST, NLA_TYPE_MASK};

use super::fields::field;

const MESSAGE_HEADER: usize = 16;
const ATTRIBUTE_HEADER: usize = 4;

/// A copy of a message about an interface or an address, with `?` for each byte of a name that is not UTF-8.
pub(super) fn with_utf8_names(message: &[u8]) -> Option<Vec<u8>> {
    let word = |bytes: &[u8], at| field(bytes, at).map(u16::from_ne_bytes);
    let (own_header, names): (_, &[u16]) = match word(message, 4)? {
        libc::RTM_NEWLINK | libc::RTM_DELLINK => {
            (16, &[IFLA_IFNAME, IFLA_IFALIAS, IFLA_ALT_IFNAME])
        }
        libc::RTM_NEWADDR | libc::RTM_DELADDR => (8, &[IFA_LABEL]),
        _ => return None,
    };
    let mut copy = message.to_vec();
    let mut at = MESSAGE_HEADER + own_header;
    while let (Some(length), Some(kind)) = (word(&copy, at), word(&copy, at + 2)) {
        let (length, kind) =
            (usize::from(length).max(ATTRIBUTE_HEADER), kind & NLA_TYPE_MASK as u16);
        if names.contains(&kind) {
            let name = copy.get_mut(at + ATTRIBUTE_HEADER..at + length)?;
            while let Err(error) = str::from_utf8(name) {
                name[error.valid_up_to()] = b'?';
            }
        }
        // `IFLA_ALT_IFNAME` is nested in `IFLA_PROP_LIST`, so step into that and not over it.
        at += if kind == IFLA_PROP_LIST { ATTRIBUTE_HEADER } else { length.next_multiple_of(4) };
    }
    Some(copy)
}
