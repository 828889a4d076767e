//! The snapshot: all that the kernel consults on a packet's path, in the node's network namespace and in its pods'.
//!
//! Facts follow a part of the node all the time. A snapshot is of one moment. A trace takes one when a call seems to
//! fail, and `why` and `check` take a whole one.

mod interface;
mod netns;
mod sysctl;

use std::sync::Arc;

pub use interface::*;
pub use netns::*;
use serde::{Deserialize, Serialize};
pub use sysctl::*;

use crate::net::Tuple;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Snapshot {
    /// The packets that it was taken for. Of a large node, it holds only what those can meet.
    pub calls: Vec<Tuple>,
    /// It was taken for no call in particular, and holds every pod, route and rule.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_whole: bool,
    /// The node's own comes first.
    pub namespaces: Vec<Arc<Netns>>,
}

/// A part of a namespace's state. What is missing from a part that was read is known to be absent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Part<T> {
    Read(T),
    Unread(WhyUnread),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum WhyUnread {
    /// It belongs to a pod that none of the snapshot's calls involves.
    NotNeeded,
    /// The kernel refused, or the table changed while it was dumped.
    Failed,
    /// The capture has only facts, and none of them gives this.
    NotRecorded,
}

impl<T> Default for Part<T> {
    fn default() -> Self {
        Self::Unread(WhyUnread::NotNeeded)
    }
}

impl<T, E> From<Result<T, E>> for Part<T> {
    fn from(result: Result<T, E>) -> Self {
        result.map_or(Self::Unread(WhyUnread::Failed), Self::Read)
    }
}

impl<T> Part<T> {
    pub fn get(&self) -> Option<&T> {
        match self {
            Self::Read(part) => Some(part),
            Self::Unread(_) => None,
        }
    }

    pub fn get_mut(&mut self) -> Option<&mut T> {
        match self {
            Self::Read(part) => Some(part),
            Self::Unread(_) => None,
        }
    }

    pub fn map<U>(self, change: impl FnOnce(T) -> U) -> Part<U> {
        match self {
            Self::Read(part) => Part::Read(change(part)),
            Self::Unread(why) => Part::Unread(why),
        }
    }
}

impl<T> Part<Vec<T>> {
    /// Empty if it is unread, so this is only for a caller that draws no conclusion from an absence.
    pub fn known(&self) -> &[T] {
        self.get().map_or(&[], Vec::as_slice)
    }
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
