//! Switches the terminal to full-screen raw mode for the dashboard, and restores it.

use std::{
    io::{self, IsTerminal, Stdout, stdin, stdout},
    mem::ManuallyDrop,
};

use ratatui::{
    Frame, Terminal,
    backend::CrosstermBackend,
    crossterm::{
        cursor::Show,
        event::{self, Event},
        execute,
        terminal::{self, DisableLineWrap, EnableLineWrap, EnterAlternateScreen, LeaveAlternateScreen},
    },
};
use tokio::sync::mpsc;

use crate::model::{Error, Result};

pub(super) struct DashboardTerminal {
    /// `Terminal::drop` panics if both the terminal and stderr are closed, so [`Drop`] below replaces it.
    terminal: ManuallyDrop<Terminal<CrosstermBackend<Stdout>>>,
    events: mpsc::UnboundedReceiver<Event>,
}

impl DashboardTerminal {
    pub fn enter_full_screen() -> Result<Self> {
        if !stdin().is_terminal() || !stdout().is_terminal() {
            return Err(Error::config("--watch requires a terminal", "Omit --watch, or pass --json"));
        }
        let terminal = ManuallyDrop::new(Terminal::new(CrosstermBackend::new(stdout())).map_err(Error::internal)?);
        let (sender, events) = mpsc::unbounded_channel();
        // Constructed first, so that an error below restores the terminal.
        let dashboard_terminal = Self { terminal, events };
        terminal::enable_raw_mode().map_err(Error::internal)?;
        execute!(stdout(), EnterAlternateScreen, DisableLineWrap).map_err(Error::internal)?;
        std::thread::spawn(move || while event::read().is_ok_and(|event| sender.send(event).is_ok()) {});
        Ok(dashboard_terminal)
    }

    /// The next key press or resize. `None` if input has failed.
    pub async fn receive_event(&mut self) -> Option<Event> {
        self.events.recv().await
    }

    pub fn draw_frame(&mut self, render: impl FnOnce(&mut Frame<'_>)) -> io::Result<()> {
        self.terminal.draw(render).map(drop)
    }
}

impl Drop for DashboardTerminal {
    fn drop(&mut self) {
        let screen_result = execute!(stdout(), EnableLineWrap, Show, LeaveAlternateScreen);
        if let Err(error) = terminal::disable_raw_mode().and(screen_result) {
            tracing::debug!(%error, "cannot restore the terminal");
        }
    }
}
