//! Links to items within the page.

use crate::model::ItemId;

pub(super) fn format_anchor(id: &ItemId) -> String {
    format!("item-{id}")
}

pub(super) fn format_link(id: &ItemId) -> String {
    format!("#{}", format_anchor(id))
}
