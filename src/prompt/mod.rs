//! Renders the prompts of agent jobs from the files in `templates/`. It does no I/O.

mod advice;
mod build;
mod plan;
mod review;
mod sections;

pub(crate) use advice::AdvicePrompt;
pub(crate) use build::BuildPrompt;
pub(crate) use plan::render_plan_prompt;
pub(crate) use review::{MAX_PATCH_BYTES, PresentedChange, ReviewPrompt, render_comparison_prompt};
pub(crate) use sections::{RelatedItem, fence_text, format_messages};
