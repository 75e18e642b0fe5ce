//! The report as one HTML page. It has no scripts or external resources, and maud escapes all interpolated text.

mod charts;
mod graph;
mod links;
mod page;
