//! A bottom-k sketch: a sample of fixed size that picks the same members from any set that has them.

use std::hash::{Hash, Hasher};

const SIZE: usize = 64;

/// The lowest hashes, in order.
#[derive(Clone, Default)]
pub(super) struct BottomKSketch(Vec<u64>);

/// Counts within the range of hashes that two sketches both cover.
pub(super) struct Overlap {
    pub shared: usize,
    /// The members of the sample that has fewer there.
    pub of: usize,
}

impl BottomKSketch {
    pub(super) fn add(&mut self, member: impl Hash) {
        let mut hasher = siphasher::sip::SipHasher13::new();
        member.hash(&mut hasher);
        self.insert(hasher.finish());
    }

    pub(super) fn extend(&mut self, other: &Self) {
        other.0.iter().for_each(|&hash| self.insert(hash));
    }

    pub(super) fn overlap(&self, other: &Self) -> Overlap {
        let bound = self.bound().min(other.bound());
        let [own, others] =
            [self, other].map(|it| &it.0[..it.0.partition_point(|&it| it <= bound)]);
        let shared = own.iter().filter(|hash| others.binary_search(hash).is_ok()).count();
        Overlap { shared, of: own.len().min(others.len()) }
    }

    /// It has every member of its set up to this hash.
    fn bound(&self) -> u64 {
        self.0.get(SIZE - 1).copied().unwrap_or(u64::MAX)
    }

    fn insert(&mut self, hash: u64) {
        if hash < self.bound()
            && let Err(index) = self.0.binary_search(&hash)
        {
            self.0.truncate(SIZE - 1);
            self.0.insert(index, hash);
        }
    }
}
