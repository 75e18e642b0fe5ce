//! Reads items from backlog files and marks them done. It does not use git.

mod add;
mod checkbox;
mod descriptor;
mod dialect;
mod discovery;
mod error;
mod fields;
mod files;
mod formats;
mod generated_plan;
mod hierarchy;
mod ids;
mod input;
mod json;
mod keys;
mod limits;
mod mark_done;
mod markdown;
mod markdown_lines;
mod parsed_item;
mod paths;
mod predict_touches;
mod read;
mod task_record;
mod text_edit;
mod validate_order;
mod yaml;

pub use self::{add::NewItem, descriptor::Backlog, generated_plan::PlanRequest};
