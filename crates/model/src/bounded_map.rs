//! The one way that state keyed by traffic is bounded: a map that evicts its least recently used entry.

use std::{hash::Hash, num::NonZeroUsize};

use lru::LruCache;
use rustc_hash::FxBuildHasher;

/// Holds the `N` entries that were inserted or used last. It allocates as it fills, since most stay nearly empty.
pub struct BoundedMap<K, V, const N: usize>(LruCache<K, V, FxBuildHasher>);

impl<K: Clone + Hash + Eq, V: Clone, const N: usize> Clone for BoundedMap<K, V, N> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<K: Eq + Hash, V, const N: usize> Default for BoundedMap<K, V, N> {
    fn default() -> Self {
        // Given its capacity at once, the cache would allocate its whole hash table.
        let mut cache = LruCache::unbounded_with_hasher(FxBuildHasher);
        cache.resize(const { NonZeroUsize::new(N).expect("a map holds at least one entry") });
        Self(cache)
    }
}

impl<K: Eq + Hash, V, const N: usize> BoundedMap<K, V, N> {
    pub fn insert(&mut self, key: K, value: V) {
        self.0.put(key, value);
    }

    /// Inserts the key if it is absent, and says whether it was. A key that is there does not count as used, so that
    /// even one in constant use is evicted in its turn, and is new again.
    pub fn insert_if_new(&mut self, key: K, value: V) -> bool {
        !self.0.contains(&key) && self.0.put(key, value).is_none()
    }

    /// Counts as a use.
    pub fn get(&mut self, key: &K) -> Option<&mut V> {
        self.0.get_mut(key)
    }

    /// Does not count as a use.
    pub fn peek(&self, key: &K) -> Option<&V> {
        self.0.peek(key)
    }

    pub fn remove(&mut self, key: &K) -> Option<V> {
        self.0.pop(key)
    }
}

/// The rest of [`LruCache`] applies as it is, such as `iter`, `pop_lru`, and `push`, which returns what it evicts.
impl<K, V, const N: usize> std::ops::Deref for BoundedMap<K, V, N> {
    type Target = LruCache<K, V, FxBuildHasher>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<K, V, const N: usize> std::ops::DerefMut for BoundedMap<K, V, N> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}

#[cfg(test)]
mod tests {
    use super::BoundedMap;

    #[test]
    fn a_key_in_constant_use_is_new_again_once_others_have_filled_the_map() {
        let mut map = BoundedMap::<u32, (), 4>::default();
        let is_new = [0, 1, 0, 2, 0, 3, 0, 4, 0].map(|key| map.insert_if_new(key, ()));
        assert_eq!(is_new, [true, true, false, true, false, true, false, true, true]);
    }

    #[test]
    fn what_is_in_use_outlasts_what_is_not() {
        let mut map = BoundedMap::<u32, u32, 4>::default();
        for key in 0..100 {
            map.insert(key, key);
            assert_eq!(map.get(&0), Some(&mut 0));
        }
        assert_eq!(map.iter().map(|(key, _)| *key).collect::<Vec<_>>(), [0, 99, 98, 97]);
    }
}
