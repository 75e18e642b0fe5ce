//! The result of classifying one changed path.

/// What the baseline commit has at the path.
#[derive(Debug)]
pub(super) enum BaselineReplacement {
    BaseVersion,
    /// The change's version, with the base's tests or test settings.
    Merged(String),
}

#[derive(Debug)]
pub(super) struct CheckFinding {
    pub(super) replacement: BaselineReplacement,
    /// Whether this path alone requires a baseline run.
    pub(super) is_suspect: bool,
    /// Each completes a sentence that starts with the path.
    pub(super) warnings: Vec<&'static str>,
}
