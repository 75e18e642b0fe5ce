//! `gbfleet surface`: lists the skills and MCP servers of each installed CLI, and posts them to `--server`.

use super::output::{print_line, print_notice};
use crate::{
    config::options::WaveLocation,
    model::{Error, Result},
    startup,
    vendor::surface,
};

pub(super) async fn run_surface(location: WaveLocation) -> Result<i32> {
    let surfaces = surface::scan_surfaces(startup::discover_repo(&location)?.root(), &location.variables);
    for surface in &surfaces {
        let sections =
            [("skills", &surface.skills), ("MCP servers", &surface.mcp_servers), ("unreadable", &surface.unreadable)];
        let lines = sections.map(|(label, names)| {
            format!("\n  {label}: {}", if names.is_empty() { "none".into() } else { names.join(", ") })
        });
        print_line(&format!("{}{}", surface.harness, lines.concat()));
    }
    if surfaces.is_empty() {
        print_line("no agent CLI is installed");
    }
    if let Some(server) = startup::connect_server(&location).await? {
        let host = nix::unistd::gethostname().unwrap_or_default();
        if !server.post_surface(&host.to_string_lossy(), serde_json::json!(surfaces)).await? {
            let error = Error::internal("the server does not support surface reports");
            return Err(error.with_hint("Upgrade the server, or omit --server"));
        }
        print_notice(&format!("posted to the project {}", server.project()));
    }
    Ok(0)
}
