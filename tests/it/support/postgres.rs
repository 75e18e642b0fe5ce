//! A private Postgres server for one test, on a loopback port.

use std::{
    fs,
    net::TcpListener,
    os::unix::process::CommandExt,
    path::PathBuf,
    process::{Child, Command, Stdio},
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::{Pid, User, geteuid},
};

use crate::support::wait_until;

pub const PASSWORD: &str = "ledger-pw-7f3a9c";

pub struct Postgres {
    directory: tempfile::TempDir,
    port: u16,
    server: Option<Child>,
}

/// Debian keeps the server's programs off PATH.
fn find_program_directory() -> PathBuf {
    let debian =
        fs::read_dir("/usr/lib/postgresql").into_iter().flatten().map(|entry| entry.unwrap().path().join("bin"));
    let on_path = which::which("initdb").ok().map(|entry| entry.canonicalize().unwrap().with_file_name(""));
    debian.chain(on_path).find(|entry| entry.join("initdb").exists()).expect("Postgres is not installed")
}

/// Postgres refuses to run as root.
fn find_unprivileged_user() -> Option<User> {
    geteuid().is_root().then(|| User::from_name("nobody").unwrap().unwrap())
}

impl Postgres {
    pub fn new() -> Self {
        let directory = tempfile::tempdir().unwrap();
        std::os::unix::fs::chown(directory.path(), find_unprivileged_user().map(|user| user.uid.as_raw()), None)
            .unwrap();
        fs::write(directory.path().join("password"), PASSWORD).unwrap();
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let mut postgres = Self { directory, port, server: None };
        let arguments = ["-D", "data", "-U", "team", "-A", "scram-sha-256", "--pwfile=password", "-E", "UTF8", "-N"];
        let output = postgres.create_command("initdb").args(arguments).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        postgres.start_server();
        postgres
    }

    fn create_command(&self, program: &str) -> Command {
        let mut command = Command::new(find_program_directory().join(program));
        command.env_clear().current_dir(self.directory.path()).stdin(Stdio::null());
        find_unprivileged_user().into_iter().for_each(|user| _ = command.uid(user.uid.as_raw()).gid(user.gid.as_raw()));
        command
    }

    pub fn format_url(&self) -> String {
        format!("postgres://team:{PASSWORD}@127.0.0.1:{}/postgres", self.port)
    }

    pub fn start_server(&mut self) {
        let address = ["-h", "127.0.0.1", "-p", &self.port.to_string()];
        let mut server = self.create_command("postgres");
        self.server = Some(server.args(["-D", "data", "-k", ""]).args(address).stderr(Stdio::null()).spawn().unwrap());
        wait_until("Postgres", || {
            self.create_command("pg_isready").arg("-q").args(address).args(["-U", "team"]).status().unwrap().success()
        });
    }

    /// Stops the server with SIGQUIT, which skips the shutdown checkpoint.
    pub fn crash_server(&mut self) {
        if let Some(mut server) = self.server.take() {
            kill(Pid::from_raw(server.id() as i32), Signal::SIGQUIT).unwrap();
            server.wait().unwrap();
        }
    }

    pub fn run_query(&self, query: &str) -> String {
        let output = self
            .create_command("psql")
            .args(["-XAt", "-v", "ON_ERROR_STOP=1", "-c", query, &self.format_url()])
            .output()
            .unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        self.crash_server();
    }
}
