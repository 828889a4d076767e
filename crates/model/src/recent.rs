//! A map of bounded size.

use std::hash::Hash;

use rustc_hash::FxHashMap;

/// Keeps the `N` entries that were used last, and up to as many older ones.
pub struct Recent<K, V, const N: usize> {
    newer: FxHashMap<K, V>,
    older: FxHashMap<K, V>,
}

impl<K, V, const N: usize> Default for Recent<K, V, N> {
    fn default() -> Self {
        Self { newer: FxHashMap::default(), older: FxHashMap::default() }
    }
}

impl<K: Clone + Eq + Hash, V, const N: usize> Recent<K, V, N> {
    pub fn insert(&mut self, key: K, value: V) {
        if self.newer.len() >= N {
            std::mem::swap(&mut self.newer, &mut self.older);
            self.newer.clear();
        }
        self.older.remove(&key);
        self.newer.insert(key, value);
    }

    /// Does not count as a use.
    pub fn peek(&self, key: &K) -> Option<&V> {
        self.newer.get(key).or_else(|| self.older.get(key))
    }

    pub fn remove(&mut self, key: &K) {
        self.newer.remove(key);
        self.older.remove(key);
    }

    pub fn get(&mut self, key: &K) -> Option<&mut V> {
        if !self.newer.contains_key(key) {
            let value = self.older.remove(key)?;
            self.insert(key.clone(), value);
        }
        self.newer.get_mut(key)
    }
}

#[cfg(test)]
mod tests {
    use super::Recent;

    #[test]
    fn what_is_in_use_outlasts_what_is_not() {
        let mut map = Recent::<u32, u32, 4>::default();
        for key in 0..100 {
            map.insert(key, key);
            assert_eq!(map.get(&0), Some(&mut 0));
        }
        assert_eq!((map.peek(&1), map.peek(&99)), (None, Some(&99)));
    }
}
