//! The trait that start-up uses for every issue tracker.

use std::sync::Arc;

use secrecy::SecretString;

use super::item_source::ItemSource;
use crate::model::{Item, Secrets};

/// An item source that lists a tracker's issues when it is constructed. The constructor must make no write request,
/// because `doctor` and the dry run call it too.
///
/// An item's text goes into agents' prompts. An implementation must withhold every title, body and comment that an
/// untrusted user wrote or edited, unless a trusted user approved it afterwards, and must hold an item whose own text
/// is withheld. This applies to `items`, `list_items` and `get_item_details`; no caller checks it.
pub trait IssueSource: ItemSource {
    /// The items of the open issues, in backlog order.
    fn items(&self) -> &[Arc<Item>];

    /// The source's credentials, each with a description for messages. The wave adds them to its `Secrets`.
    fn list_credentials(&self) -> Vec<(&SecretString, &'static str)>;

    /// Sets the `secrets` to mask in text that is posted to the tracker. Called before the wave starts.
    fn set_secrets(&mut self, secrets: Secrets);
}
