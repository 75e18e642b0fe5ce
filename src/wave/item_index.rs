//! The key by which the components refer to an item.

/// A row of the `ItemTable`. Rows are never removed, so an index stays valid for the whole wave.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ItemIndex(usize);

impl ItemIndex {
    pub const fn new(row: usize) -> Self {
        Self(row)
    }

    pub const fn to_usize(self) -> usize {
        self.0
    }
}
