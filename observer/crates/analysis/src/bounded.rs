//! What keeps the state bounded.

use std::collections::{BTreeMap, BTreeSet};

/// The names of those lists that lost entries.
pub(crate) fn names_of_cut<const N: usize>(
    lists: [(&'static str, bool); N],
) -> impl Iterator<Item = &'static str> {
    lists.into_iter().filter(|&(_, cut)| cut).map(|(name, _)| name)
}

/// A map that keeps its `LIMIT` heaviest entries. Counters are cumulative, so an entry that was
/// pushed out comes back whole once it outweighs another.
#[derive(Debug)]
pub(crate) struct TopMap<K, V, const LIMIT: usize> {
    entries: BTreeMap<K, (u64, V)>,
    by_weight: BTreeSet<(u64, K)>,
    cut: bool,
}

impl<K, V, const LIMIT: usize> Default for TopMap<K, V, LIMIT> {
    fn default() -> Self {
        Self { entries: BTreeMap::new(), by_weight: BTreeSet::new(), cut: false }
    }
}

impl<K: Ord + Clone, V, const LIMIT: usize> TopMap<K, V, LIMIT> {
    pub fn put(&mut self, key: K, weight: u64, value: V) {
        self.take(&key);
        self.by_weight.insert((weight, key.clone()));
        self.entries.insert(key, (weight, value));
        if self.entries.len() > LIMIT
            && let Some((_, lightest)) = self.by_weight.pop_first()
        {
            self.entries.remove(&lightest);
            self.cut = true;
        }
    }

    pub fn take(&mut self, key: &K) -> Option<V> {
        let (key, (weight, value)) = self.entries.remove_entry(key)?;
        self.by_weight.remove(&(weight, key));
        Some(value)
    }

    /// In the order of their keys.
    pub fn values(&self) -> impl Iterator<Item = &V> {
        self.entries.values().map(|(_, value)| value)
    }

    pub fn heaviest_first(&self) -> impl Iterator<Item = &V> {
        self.by_weight.iter().rev().map(|(_, key)| &self.entries[key].1)
    }

    /// Whether an entry was ever pushed out.
    pub fn is_cut(&self) -> bool {
        self.cut
    }
}

#[cfg(test)]
mod tests {

    use super::*;

    #[test]
    fn an_entry_that_was_pushed_out_returns_when_heavier() {
        let mut map = TopMap::<char, char, 2>::default();
        for (key, weight) in [('a', 1), ('b', 5), ('a', 2)] {
            map.put(key, weight, key);
        }
        assert!(!map.is_cut());
        map.put('c', 3, 'c');
        assert_eq!(map.heaviest_first().collect::<String>(), "bc");
        map.put('a', 9, 'a');
        assert_eq!(map.heaviest_first().collect::<String>(), "ab");
        assert!(map.is_cut());
    }
}
