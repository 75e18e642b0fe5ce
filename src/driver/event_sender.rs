//! The channel on which a running effect sends events before its result.

use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};

use crate::model::Event;

#[derive(Clone)]
pub(super) struct EventSender(UnboundedSender<Event>);

impl EventSender {
    pub fn create_channel() -> (Self, UnboundedReceiver<Event>) {
        let (sender, receiver) = mpsc::unbounded_channel();
        (Self(sender), receiver)
    }

    /// Drops `event` if the wave has ended.
    pub fn send_event(&self, event: Event) {
        let _ = self.0.send(event);
    }

    pub fn send_notice(&self, text: String) {
        self.send_event(Event::Notice(text));
    }
}
