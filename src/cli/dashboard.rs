//! `gbfleet status --watch`: polls the wave, draws the dashboard and handles keys.

use std::{process::Stdio, time::Duration};

use ratatui::crossterm::event::Event;
use tokio::task::JoinSet;

use super::{output::is_color_enabled, terminal::DashboardTerminal};
use crate::{
    config::options::WaveLocation,
    driver::SignalListener,
    model::{ItemId, Result},
    query::{ItemLogs, WaveWatcher},
    startup::build_query_target,
    util::text::truncate_to_line,
    view::{Dashboard, DashboardAction, DashboardScreen, StyledLine},
};

const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// A log keeps between this many lines and twice as many.
const MIN_SCROLLBACK_LINES: usize = 5000;

/// The content of the history or log screen.
#[derive(Default)]
struct DetailPane {
    screen: DashboardScreen,
    logs: Option<ItemLogs>,
    lines: Vec<StyledLine>,
}

impl DetailPane {
    async fn refresh_lines(&mut self, screen: &DashboardScreen, watcher: &mut WaveWatcher) -> Result<()> {
        if self.screen != *screen {
            *self = Self { screen: screen.clone(), ..Self::default() };
        }
        match screen {
            DashboardScreen::Wave => {}
            DashboardScreen::History(item) => self.lines = watcher.read_item(item).await?.render_lines(),
            DashboardScreen::Log(item) => {
                let mut append_line = |line| {
                    self.lines.push(line);
                    if self.lines.len() >= 2 * MIN_SCROLLBACK_LINES {
                        self.lines.drain(..MIN_SCROLLBACK_LINES);
                    }
                };
                self.logs
                    .get_or_insert_with(|| ItemLogs::new(item, false))
                    .read_new_lines(watcher, &mut append_line)
                    .await?;
            }
        }
        Ok(())
    }
}

pub(super) async fn run_dashboard(location: &WaveLocation) -> Result<i32> {
    let mut watcher = WaveWatcher::new(&build_query_target(location)?);
    let mut status = watcher.read_status().await?;
    let mut signals = SignalListener::install_handlers()?;
    let mut terminal = DashboardTerminal::enter_full_screen()?;
    let mut dashboard = Dashboard::new(is_color_enabled(&location.variables));
    let (mut pane, mut commands) = (DetailPane::default(), JoinSet::new());
    loop {
        if let Err(error) = terminal.draw_frame(|frame| dashboard.draw_frame(frame, &status, &pane.lines)) {
            tracing::debug!(%error, "cannot draw the dashboard; the terminal is closed");
            return Ok(0);
        }
        tokio::select! {
            signal = signals.wait_for_signal() => return Ok(128 + signal),
            event = terminal.receive_event() => match event {
                None => return Ok(0),
                Some(Event::Key(key)) => match dashboard.handle_key(key) {
                    Some(DashboardAction::Quit) => return Ok(0),
                    Some(DashboardAction::Run(subcommand, item)) => {
                        commands.spawn(run_item_command(subcommand, item, location.to_flags()));
                    }
                    None if *dashboard.screen() == pane.screen => continue,
                    None => {}
                },
                // A resize needs only a redraw.
                Some(_) => continue,
            },
            Some(Ok(output)) = commands.join_next() => dashboard.show_message(output),
            () = tokio::time::sleep(POLL_INTERVAL) => {}
        }
        // A refresh can fail while a wave starts or ends, so an error is shown and the loop continues.
        let status_result = watcher.read_status().await.map(|new_status| status = new_status);
        let pane_result = pane.refresh_lines(dashboard.screen(), &mut watcher).await;
        dashboard.set_refresh_error(status_result.and(pane_result).err().map(|error| error.message));
    }
}

/// Runs `gbfleet SUBCOMMAND FLAGS -- ITEM`, and returns its output as one line.
async fn run_item_command(subcommand: &str, item: ItemId, flags: Vec<(&str, String)>) -> String {
    tracing::debug!(subcommand, %item, "running a dashboard command");
    let result = async {
        let mut command = tokio::process::Command::new(std::env::current_exe()?);
        command.arg(subcommand).args(flags.iter().flat_map(|(name, value)| [*name, value])).args(["--", &item]);
        command.env_remove(crate::view::LOG_VARIABLE).stdin(Stdio::null()).output().await
    };
    match result.await {
        Ok(output) => truncate_to_line(&String::from_utf8_lossy(&[output.stdout, output.stderr].concat()), 400),
        Err(error) => format!("cannot run gbfleet {subcommand}: {error}"),
    }
}
