//! Edits keys of a TOML document case-insensitively, keeping its comments.

use toml_edit::{DocumentMut, Item, Table, TableLike, Value};

/// The spelling of `key` in `table`, or `key` if it is absent.
fn find_key_spelling(table: &dyn TableLike, key: &str) -> String {
    table.iter().map(|(name, _)| name).find(|name| name.eq_ignore_ascii_case(key)).unwrap_or(key).to_owned()
}

pub fn has_key(document: &DocumentMut, path: &[&str]) -> bool {
    let get_child = |item: Option<_>, key: &&str| {
        Item::as_table_like(item?).and_then(|table| table.get(&find_key_spelling(table, key)))
    };
    path.iter().fold(Some(document.as_item()), get_child).is_some()
}

/// The table at `path`, created if it is missing. `None` if another kind of value is there.
fn ensure_table<'a>(document: &'a mut DocumentMut, path: &[&str]) -> Option<&'a mut dyn TableLike> {
    let mut item = document.as_item_mut();
    for (depth, key) in path.iter().enumerate() {
        let (is_inline, table) = (item.is_inline_table(), item.as_table_like_mut()?);
        let mut new_table = Table::new();
        new_table.set_implicit(depth + 1 < path.len());
        let new_table =
            if is_inline { toml_edit::value(new_table.into_inline_table()) } else { Item::Table(new_table) };
        item = table.entry(&find_key_spelling(table, key)).or_insert(new_table);
    }
    item.as_table_like_mut()
}

/// Sets `key` in the table at `path`, keeping any comment next to the old value.
pub fn set_value(document: &mut DocumentMut, path: &[&str], key: &str, value: impl Into<Value>) {
    let (Some(table), mut value) = (ensure_table(document, path), value.into()) else { return };
    let item = table.entry(&find_key_spelling(table, key)).or_insert(Item::None);
    item.as_value().into_iter().for_each(|old| value.decor_mut().clone_from(old.decor()));
    *item = Item::Value(value);
}

pub fn remove_key(document: &mut DocumentMut, path: &[&str], key: &str) -> bool {
    has_key(document, path)
        && ensure_table(document, path).is_some_and(|table| table.remove(&find_key_spelling(table, key)).is_some())
}
