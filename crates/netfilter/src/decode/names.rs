//! Names for the things that rules refer to by number.

/// A rule holds only the index of an ipset or an interface, so the reader of the rules has to look up its name.
pub trait IndexNames {
    fn ipset(&mut self, index: u16) -> Option<String>;
    fn interface(&mut self, index: u32) -> Option<String>;
}
