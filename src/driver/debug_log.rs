//! Debug records of events and effects. They have the kind and the ids, never the payload, which can contain a prompt
//! or a credential.

use std::fmt::{self, Debug, Write};

use tracing::{Span, debug, debug_span, field::display};

use crate::model::{Effect, Event, Operation};

pub(super) fn log_event(event: &Event) {
    let (job, operation) = match event {
        Event::JobLaunched { job, .. }
        | Event::JobProgressed { job, .. }
        | Event::JobSilent { job, .. }
        | Event::JobNotStarted { job, .. }
        | Event::JobEnded { job, .. }
        | Event::ProviderOverridden { job, .. } => (Some(job.0), None),
        Event::OperationCompleted(id, _) => (None, Some(id)),
        _ => (None, None),
    };
    let (key, operation) = operation.map(|id| (display(&id.item), id.sequence)).unzip();
    debug!(kind = %get_variant_name(event), key, job, operation, "event");
}

/// Logs the start of `effect`, and returns the span to run it in.
pub(super) fn create_effect_span(effect: &Effect) -> Span {
    let (item, job) = match effect {
        Effect::StartJob(request) => (Some(&request.item.id), Some(request.job.0)),
        Effect::AdoptJob(open_job) => (Some(&open_job.item), Some(open_job.job.0)),
        Effect::StopJob { job, .. } => (None, Some(job.0)),
        Effect::ReleaseItem { item, .. }
        | Effect::StartOperation(
            _,
            Operation::MergeWithTip { item, .. }
            | Operation::SelectCandidate { item, .. }
            | Operation::Check { item, .. }
            | Operation::Publish { item, .. },
        ) => (Some(&item.id), None),
        _ => (None, None),
    };
    let (kind, operation): (&dyn Debug, _) = match effect {
        Effect::StartOperation(id, operation) => (operation, Some(id)),
        Effect::CancelOperation(id) => (effect, Some(id)),
        _ => (effect, None),
    };
    let (key, operation) = operation.map(|id| (display(&id.item), id.sequence)).unzip();
    let item = item.map(display);
    let span = debug_span!("effect", kind = %get_variant_name(kind), item, key, job, operation);
    span.in_scope(|| debug!("effect started"));
    span
}

/// The identifier at the start of the `Debug` output of `value`. Formatting stops before the first field.
fn get_variant_name(value: &dyn Debug) -> String {
    struct NameWriter(String);
    impl Write for NameWriter {
        fn write_str(&mut self, text: &str) -> fmt::Result {
            text.chars().all(char::is_alphanumeric).then(|| self.0 += text).ok_or(fmt::Error)
        }
    }
    let mut writer = NameWriter(String::new());
    let _ = write!(writer, "{value:?}");
    writer.0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn variant_name_omits_the_payload() {
        assert_eq!(get_variant_name(&Event::Notice("secret".into())), "Notice");
        assert_eq!(get_variant_name(&Event::ResourceWait { reason: "secret".into() }), "ResourceWait");
    }
}
