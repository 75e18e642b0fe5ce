//! Converts a job's raw output into readable lines: the agent's messages and tool calls, with secrets masked.

use jiff::Timestamp;

use super::{
    format::format_local_time,
    item_history::get_outcome_message,
    log::format_exit,
    styled_line::{LineStyle, StyledLine},
};
use crate::model::{
    JobExit, JobOutcome, JobProgress, OutputParser, PastJob, SecretFingerprints, encodings::ends_with_base64,
};

/// Bounds the text that is buffered until line-wrapped base64 ends.
const MAX_PENDING_BYTES: usize = 1 << 20;

#[derive(Clone, Copy)]
enum TranscriptStream {
    Stdout,
    Stderr,
}

/// Passes each line to the vendor's parser, and records the activity that the parser reports.
pub struct Transcript {
    parser: Box<dyn OutputParser>,
    fingerprints: SecretFingerprints,
    is_raw: bool,
    activity: Option<String>,
    lines: Vec<StyledLine>,
    /// Indexed by `TranscriptStream`: lines that end in base64, since an encoded secret may continue on the next line.
    pending: [String; 2],
}

impl Transcript {
    pub fn new(parser: Box<dyn OutputParser>, fingerprints: SecretFingerprints, is_raw: bool) -> Self {
        Self { parser, fingerprints, is_raw, activity: None, lines: Vec::new(), pending: Default::default() }
    }

    pub fn render_heading(job: &PastJob) -> StyledLine {
        let (step, at) = (job.step.as_str(), format_local_time(job.started_at, "%a %-d %b %H:%M:%S"));
        StyledLine::heading(format!("── {step}, attempt {}, by {}, {at}", job.attempt, job.selection))
    }

    /// The lines since the last call.
    pub fn take_lines(&mut self) -> Vec<StyledLine> {
        std::mem::take(&mut self.lines)
    }

    pub fn record_exit(&mut self, exit: &JobExit) {
        for stream in [TranscriptStream::Stdout, TranscriptStream::Stderr] {
            self.flush_pending(stream, Timestamp::now());
        }
        // Plain output was shown in full, but a vendor's final message was shown only as truncated activity.
        let outcome = self.parser.get_progress().outcome.filter(|_| !self.is_raw);
        let message =
            outcome.as_ref().and_then(get_outcome_message).filter(|message| self.activity.as_deref() != Some(message));
        let message = self.fingerprints.mask_text(message.unwrap_or_default());
        self.lines.extend(StyledLine::split_block(LineStyle::Plain, "", &message));
        let style = if matches!(exit.outcome, JobOutcome::Completed(_)) { LineStyle::Faint } else { LineStyle::Alert };
        self.lines
            .push(StyledLine::new(style, self.fingerprints.mask_text(&format!("── {}", format_exit(exit, None)))));
    }

    fn push_line(&mut self, stream: TranscriptStream, line: &str, now: Timestamp) {
        // JSON can escape any character of a secret, so its strings are masked after parsing.
        let mut record = line.starts_with('{').then(|| serde_json::from_str(line).ok()).flatten();
        let masked = record.take_if(|record| self.fingerprints.mask_json(record)).map(|record| record.to_string());
        let pending = &mut self.pending[stream as usize];
        pending.extend([masked.as_deref().unwrap_or(line), "\n"]);
        if !ends_with_base64(line) || pending.len() > MAX_PENDING_BYTES {
            self.flush_pending(stream, now);
        }
    }

    fn flush_pending(&mut self, stream: TranscriptStream, now: Timestamp) {
        // Masked before parsing, because the parser may truncate a secret.
        let text = self.fingerprints.mask_text(&std::mem::take(&mut self.pending[stream as usize]));
        for line in text.lines() {
            match stream {
                TranscriptStream::Stdout => self.show_output_line(line, now),
                TranscriptStream::Stderr => {
                    self.parser.parse_error_line(line, now);
                    self.lines.push(StyledLine::faint(format!("stderr: {line}")));
                }
            }
        }
    }

    fn show_output_line(&mut self, line: &str, now: Timestamp) {
        self.parser.parse_line(line, now);
        let activity = self.parser.get_progress().activity;
        let has_changed = std::mem::replace(&mut self.activity, activity) != self.activity;
        let is_record = line.starts_with('{') && serde_json::from_str::<serde::de::IgnoredAny>(line).is_ok();
        let text = match self.activity.as_deref().filter(|_| has_changed) {
            _ if self.is_raw || !is_record => Some(line),
            // The plain-text parser treats JSON as text, so the untruncated line is shown.
            Some(activity) if activity.starts_with('{') => Some(line),
            activity => activity,
        };
        self.lines.extend(text.map(StyledLine::plain));
    }
}

impl OutputParser for Transcript {
    fn parse_line(&mut self, line: &str, now: Timestamp) {
        self.push_line(TranscriptStream::Stdout, line, now);
    }

    fn parse_error_line(&mut self, line: &str, now: Timestamp) {
        self.push_line(TranscriptStream::Stderr, line, now);
    }

    fn poll_transcript(&mut self) -> bool {
        self.parser.poll_transcript()
    }

    fn get_progress(&self) -> JobProgress {
        self.parser.get_progress()
    }
}
