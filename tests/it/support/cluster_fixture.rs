//! Several clones of one remote, and a ledger that they share.

use std::ops::Deref;

use super::{
    fixture::{Fixture, ProcessOutput, RunningProcess},
    postgres::Postgres,
    wait_until,
};

pub enum Database {
    Sqlite,
    Postgres,
}

pub struct ClusterFixture {
    /// An additional clone, in which no wave runs.
    pub repo: Fixture,
    pub postgres: Option<Postgres>,
}

impl Deref for ClusterFixture {
    type Target = Fixture;

    fn deref(&self) -> &Fixture {
        &self.repo
    }
}

impl ClusterFixture {
    /// Creates the clones `ann`, `bob` and `cy`. A worker script prints its clone's name with `machine`.
    pub fn new(database: Database, mut repo: Fixture) -> Self {
        repo.run_shell(
            "git clone -q --bare . ../remote.git; git remote add origin ../remote.git
                 for name in ann bob cy; do git clone -q ../remote.git ../$name; done",
        );
        let worker = std::fs::read_to_string(repo.root.join("bin/worker")).unwrap();
        let machine = "machine() { name=${PWD%-*/slots/*}; echo \"${name##*/}\"; }\nmark()";
        repo.install_program("worker", &worker.replacen("mark()", machine, 1));
        let postgres = matches!(database, Database::Postgres).then(Postgres::new);
        let url = postgres.as_ref().map_or(format!("sqlite:{}/shared.db", repo.root.display()), Postgres::format_url);
        repo.environment.insert("GBFLEET_LEDGER".into(), url);
        Self { repo, postgres }
    }

    pub fn start_wave_on(&self, machine: &str, flags: &str) -> RunningProcess {
        self.start_wave(&format!("--repo ../{machine} {flags}"))
    }

    pub fn run_wave_on(&self, machine: &str, flags: &str) -> ProcessOutput {
        self.start_wave_on(machine, flags).wait_for_exit()
    }

    pub fn run_remote_git(&self, arguments: &str) -> String {
        self.run_git(&format!("-C ../remote.git {arguments}"))
    }

    /// Lists the items landed on the remote, sorted. An item that landed twice is listed twice.
    pub fn list_remote_landings(&self) -> Vec<String> {
        let trailers = self.run_remote_git("log --format='%(trailers:key=Gbfleet-Item,valueonly)' main..gbfleet/wave");
        let mut items: Vec<String> = trailers.split_whitespace().map(Into::into).collect();
        items.sort();
        items
    }

    pub fn list_remote_branches(&self) -> Vec<String> {
        self.run_remote_git("branch --format='%(refname:short)'").lines().map(Into::into).collect()
    }

    pub fn wait_for_push(&self, branch: &str, path: &str) {
        wait_until(path, || self.run_remote_git(&format!("cat-file -t {branch}:{path} 2>/dev/null || true")) == "blob");
    }
}

/// Generates a test of each function for each database.
#[macro_export]
macro_rules! on_both_databases {
    ($($name:ident),+ $(,)?) => {
        mod on_sqlite {
            $(#[test]
            fn $name() {
                super::$name($crate::support::Database::Sqlite)
            })+
        }

        mod on_postgres {
            $(#[test]
            #[ignore = "needs Postgres"]
            fn $name() {
                super::$name($crate::support::Database::Postgres)
            })+
        }
    };
}
