//! All entries of a wave, by index and by key.

use std::{
    collections::BTreeMap,
    ops::{Index, IndexMut},
    sync::Arc,
};

use super::entry::{ItemEntry, Origin, SavedItem};
use crate::{
    model::{Hold, InitialState, Item, ItemKey, ItemRecord, Landing, Prerequisite},
    wave::{
        config::WaveConfig,
        invariant::{InvariantViolation, ensure_invariant},
        item_index::ItemIndex,
    },
};

/// Invariant: each key resolves to an entry with that key, and a candidate and its parent refer to each other.
#[derive(Debug, Default)]
pub struct ItemTable {
    entries: Vec<ItemEntry>,
    index_by_key: BTreeMap<ItemKey, ItemIndex>,
    /// Saved state for keys that have no entry yet.
    unmatched: BTreeMap<ItemKey, SavedItem>,
    /// The entries that have landed during this wave, in order.
    landing_order: Vec<ItemIndex>,
    /// The entry of the newest base merge.
    base_merge_index: Option<ItemIndex>,
}

impl ItemTable {
    /// Takes the items and their saved state out of `state`.
    pub fn from_initial_state(state: &mut InitialState, config: &WaveConfig) -> Self {
        use std::mem::take;
        let mut table = Self::default();
        take(&mut state.records)
            .into_iter()
            .for_each(|(key, record)| table.get_unmatched_mut(key).record = Some(record));
        take(&mut state.branches).into_iter().for_each(|(key, it)| table.get_unmatched_mut(key).branch = Some(it));
        take(&mut state.landings).into_iter().for_each(|(key, it)| table.get_unmatched_mut(key).landing = Some(it));
        take(&mut state.unsaved)
            .into_iter()
            .for_each(|(key, it)| table.get_unmatched_mut(key).salvage_error = Some(it));
        take(&mut state.items).into_iter().for_each(|item| _ = table.add_item(item, Origin::BACKLOG, config));
        table
    }

    pub fn base_merge_index(&self) -> Option<ItemIndex> {
        self.base_merge_index
    }

    pub fn iter(&self) -> impl Iterator<Item = (ItemIndex, &ItemEntry)> {
        self.iter_indices().zip(&self.entries)
    }

    pub fn iter_indices(&self) -> impl Iterator<Item = ItemIndex> + use<> {
        (0..self.entries.len()).map(ItemIndex::new)
    }

    pub fn iter_entries(&self) -> impl Iterator<Item = &ItemEntry> {
        self.entries.iter()
    }

    pub fn find_index(&self, key: &ItemKey) -> Option<ItemIndex> {
        self.index_by_key.get(key).copied()
    }

    /// The parent of a candidate, or else `index`.
    pub fn get_owner_index(&self, index: ItemIndex) -> ItemIndex {
        match self[index].origin() {
            Origin::Candidate { parent, .. } => *parent,
            Origin::Backlog { .. } | Origin::BaseMerge(_) => index,
        }
    }

    /// Adds an entry for `item` that takes the saved state of its key.
    pub fn add_item(&mut self, item: Arc<Item>, origin: Origin, config: &WaveConfig) -> ItemIndex {
        let saved = self.unmatched.remove(&item.key).unwrap_or_default();
        self.add_entry(ItemEntry::new(item, origin, saved, config))
    }

    pub fn add_entry(&mut self, entry: ItemEntry) -> ItemIndex {
        let index = ItemIndex::new(self.entries.len());
        match *entry.origin() {
            Origin::Backlog { .. } => {}
            Origin::Candidate { parent, .. } => self[parent].add_candidate(index),
            Origin::BaseMerge(_) => self.base_merge_index = Some(index),
        }
        self.index_by_key.insert(entry.item().key.clone(), index);
        self.entries.push(entry);
        index
    }

    /// The saved state of a `key` that has no entry.
    pub fn get_unmatched_mut(&mut self, key: ItemKey) -> &mut SavedItem {
        self.unmatched.entry(key).or_default()
    }

    pub fn iter_unmatched_records(&self) -> impl Iterator<Item = (&ItemKey, &ItemRecord)> {
        self.unmatched.iter().filter_map(|(key, saved)| Some((key, saved.record.as_ref()?)))
    }

    pub fn find_unmatched_record(&self, key: &ItemKey) -> Option<&ItemRecord> {
        self.unmatched.get(key)?.record.as_ref()
    }

    pub fn clear_holds(&mut self, is_expired: impl Fn(&Hold) -> bool) {
        self.entries.iter_mut().for_each(|entry| entry.clear_hold_if(&is_expired));
    }

    pub fn push_landed(&mut self, index: ItemIndex) {
        self.landing_order.push(index);
    }

    pub fn list_landings(&self) -> Vec<(Arc<Item>, Landing)> {
        self.entries.iter().filter_map(|entry| Some((Arc::clone(entry.item()), entry.landing()?.clone()))).collect()
    }

    /// Adds to the record of `index` the items that this wave has landed since its branch began.
    pub fn record_conflicting_items(&mut self, index: ItemIndex) {
        let base_commit = self[index].branch().map(|branch| &branch.base_commit);
        let is_base = |&landed: &ItemIndex| self[landed].landing().map(|landing| &landing.commit) == base_commit;
        let first_unseen = self.landing_order.iter().rposition(is_base).map_or(0, |position| position + 1);
        let keys: Vec<ItemKey> =
            self.landing_order[first_unseen..].iter().map(|&landed| self[landed].item().key.clone()).collect();
        let conflicting_items = &mut self[index].record_mut().conflicting_items;
        conflicting_items.retain(|key| !keys.contains(key));
        conflicting_items.extend(keys);
    }

    pub fn list_conflicting_items(&self, index: ItemIndex) -> Vec<Prerequisite> {
        let indices = self[index].record().conflicting_items.iter().filter_map(|key| self.find_index(key));
        indices.map(|other| self[other].to_prerequisite()).collect()
    }

    pub fn check_invariants(&self) -> Result<(), InvariantViolation> {
        for (key, &index) in &self.index_by_key {
            ensure_invariant!(self[index].item().key == *key, "key {key} resolves to item {}", self[index].id());
        }
        for (index, entry) in self.iter() {
            let (id, owner) = (entry.id(), self.get_owner_index(index));
            let is_linked = (owner == index || self[owner].candidates().contains(&index))
                && entry.candidates().iter().all(|&candidate| self.get_owner_index(candidate) == index);
            ensure_invariant!(is_linked, "item {id} and its candidates do not refer to each other");
            let is_member = entry.get_chosen_candidate().is_none_or(|chosen| entry.candidates().contains(&chosen));
            ensure_invariant!(is_member, "the chosen candidate of item {id} is not one of its candidates");
        }
        Ok(())
    }
}

impl Index<ItemIndex> for ItemTable {
    type Output = ItemEntry;

    fn index(&self, index: ItemIndex) -> &ItemEntry {
        &self.entries[index.to_usize()]
    }
}

impl IndexMut<ItemIndex> for ItemTable {
    fn index_mut(&mut self, index: ItemIndex) -> &mut ItemEntry {
        &mut self.entries[index.to_usize()]
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        model::ItemBranch,
        wave::test_support::{FIRST, SECOND, THIRD, build_branch, build_commit, build_config, build_item},
    };

    fn build_table(names: &[&str], records: BTreeMap<ItemKey, ItemRecord>) -> ItemTable {
        let items = names.iter().map(|name| build_item(name)).collect();
        ItemTable::from_initial_state(&mut InitialState { items, records, ..Default::default() }, &build_config())
    }

    #[test]
    fn item_added_later_takes_its_saved_record() {
        let mut table = build_table(&["A"], [("B".into(), ItemRecord { attempts: 2, ..Default::default() })].into());
        let index = table.add_item(build_item("B"), Origin::BACKLOG, &build_config());
        assert_eq!((table.find_index(&"B".into()), table[index].record().attempts), (Some(SECOND), 2));
        assert_eq!(table.iter_unmatched_records().count(), 0);
    }

    #[test]
    fn conflicting_items_are_those_landed_after_branch_base() {
        let mut table = build_table(&["A", "B", "C"], BTreeMap::new());
        for (index, commit) in [(FIRST, "a"), (SECOND, "b")] {
            table[index].apply_landing(build_commit(commit).landing);
            table.push_landed(index);
        }
        table[THIRD].set_branch(Some(ItemBranch { base_commit: "a".into(), ..build_branch("c") }));
        table.record_conflicting_items(THIRD);
        assert_eq!(table[THIRD].record().conflicting_items, [ItemKey::from("B")]);
    }

    #[test]
    fn candidate_is_linked_to_parent() {
        let mut table = build_table(&["A"], BTreeMap::new());
        let origin = Origin::Candidate { parent: FIRST, number: 1, passed_commit: None };
        let candidate = table.add_item(build_item("A1"), origin, &build_config());
        assert_eq!((table.get_owner_index(candidate), table.check_invariants()), (FIRST, Ok(())));
        table[candidate].add_candidate(FIRST);
        assert!(table.check_invariants().is_err());
    }
}
