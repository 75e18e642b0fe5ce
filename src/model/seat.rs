//! A line of `--seats-file`: a Graphban seat that another client minted.

use std::fmt;

use super::ItemId;

#[derive(Clone)]
pub struct SeatLine {
    pub line: usize,
    pub code: String,
    pub item: Option<ItemId>,
    pub role: Option<SeatRole>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SeatRole {
    Worker,
    Reviewer,
}

impl fmt::Debug for SeatLine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("SeatLine");
        fields.field("line", &self.line).field("item", &self.item).field("role", &self.role).finish_non_exhaustive()
    }
}
