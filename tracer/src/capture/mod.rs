//! Records to and from pcapng.
