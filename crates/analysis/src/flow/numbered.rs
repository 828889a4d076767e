//! A map for things that are numbered in turn, of which the newest are wanted most.

use std::hash::Hash;

use rustc_hash::FxHashMap;

/// So many of the last numbers are found with no hashing, and lie side by side in memory.
const NEWEST: usize = 4096;

pub(super) struct Numbered<K, V> {
    /// By the remainder of their numbers.
    newest: Vec<Option<(K, V)>>,
    older: FxHashMap<K, V>,
    length: usize,
}

impl<K, V> Default for Numbered<K, V> {
    fn default() -> Self {
        Self { newest: Vec::new(), older: FxHashMap::default(), length: 0 }
    }
}

fn place(key: impl Into<u64>) -> usize {
    (key.into() % NEWEST as u64) as usize
}

impl<K: Copy + Eq + Hash + Into<u64>, V> Numbered<K, V> {
    pub(super) fn len(&self) -> usize {
        self.length
    }

    pub(super) fn get(&self, key: K) -> Option<&V> {
        match self.newest.get(place(key)) {
            Some(Some((owner, value))) if *owner == key => Some(value),
            _ => self.older.get(&key),
        }
    }

    pub(super) fn get_mut(&mut self, key: K) -> Option<&mut V> {
        match self.newest.get_mut(place(key)) {
            Some(Some((owner, value))) if *owner == key => Some(value),
            _ => self.older.get_mut(&key),
        }
    }

    /// The key is not in the map.
    pub(super) fn insert(&mut self, key: K, value: V) {
        debug_assert!(self.get(key).is_none());
        if place(key) >= self.newest.len() {
            self.newest.resize_with(place(key) + 1, || None);
        }
        if let Some((key, value)) = self.newest[place(key)].replace((key, value)) {
            self.older.insert(key, value);
        }
        self.length += 1;
    }

    pub(super) fn remove(&mut self, key: K) -> Option<V> {
        let slot = self.newest.get_mut(place(key))?;
        let value = match slot.take_if(|(owner, _)| *owner == key) {
            Some((_, value)) => value,
            None => self.older.remove(&key)?,
        };
        self.length -= 1;
        Some(value)
    }

    pub(super) fn retain(&mut self, keep: impl Fn(&V) -> bool) {
        for slot in &mut self.newest {
            slot.take_if(|(_, value)| !keep(value));
        }
        self.older.retain(|_, value| keep(value));
        self.length = self.values().count();
    }

    pub(super) fn values_mut(&mut self) -> impl Iterator<Item = &mut V> {
        self.older.values_mut().chain(self.newest.iter_mut().flatten().map(|(_, value)| value))
    }

    pub(super) fn values(&self) -> impl Iterator<Item = &V> {
        self.older.values().chain(self.newest.iter().flatten().map(|(_, value)| value))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        /// The keys share four places, so most are pushed out of theirs.
        #[test]
        fn it_holds_what_a_set_would(turns in prop::collection::vec((0..4u64, 0..4u64), 0..64)) {
            let (mut map, mut set) = (Numbered::default(), BTreeSet::new());
            for (round, remainder) in turns {
                let key = round * NEWEST as u64 + remainder;
                prop_assert_eq!(map.get(key), set.get(&key));
                prop_assert_eq!(map.get_mut(key).copied(), set.get(&key).copied());
                prop_assert_eq!(map.remove(key), set.get(&key).copied());
                if !set.remove(&key) {
                    set.insert(key);
                    map.insert(key, key);
                }
                prop_assert_eq!(map.len(), set.len());
            }
            map.retain(|value| value % 2 == 0);
            set.retain(|value| value % 2 == 0);
            prop_assert_eq!(map.len(), set.len());
            prop_assert_eq!(map.values().copied().collect::<BTreeSet<_>>(), set);
        }
    }
}
