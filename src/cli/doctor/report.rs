//! Prints one line per check, and records whether any check failed.

use crate::{
    cli::output::print_line,
    model::{Error, Result},
};

#[derive(Debug, Default)]
pub(crate) struct DoctorReport {
    has_failure: bool,
}

impl DoctorReport {
    /// Prints PASS if `is_confirmed`, otherwise UNKNOWN. Neither is a failure.
    pub fn print_status(&self, is_confirmed: bool, subject: &str, text: &str) {
        print_check(if is_confirmed { "PASS" } else { "UNKNOWN" }, subject, text);
    }

    pub fn print_pass(&self, subject: &str, text: &str) {
        self.print_status(true, subject, text);
    }

    pub fn print_unknown(&self, subject: &str, text: &str) {
        self.print_status(false, subject, text);
    }

    pub fn record_failure(&mut self, subject: &str, error: &Error) {
        self.has_failure = true;
        let hint = error.hint.as_ref().map_or_default(|hint| format!("\n{:<19} {hint}", ""));
        print_check("FAIL", subject, &format!("{}{hint}", error.message));
    }

    /// Prints PASS with `describe` of the value, or FAIL with the error. Returns the value.
    pub fn record_result<T>(
        &mut self,
        subject: &str,
        result: Result<T>,
        describe: impl FnOnce(&T) -> String,
    ) -> Option<T> {
        match &result {
            Ok(value) => self.print_pass(subject, &describe(value)),
            Err(error) => self.record_failure(subject, error),
        }
        result.ok()
    }

    pub fn to_exit_code(&self) -> i32 {
        i32::from(self.has_failure)
    }
}

fn print_check(status: &str, subject: &str, text: &str) {
    print_line(&format!("{status:<7} {subject:<11} {text}"));
}
