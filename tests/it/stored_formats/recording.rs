//! Restores a recording from `tests/stored_formats/` into a fixture, and replays its running keeper.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{Read, Write},
    path::{Path, PathBuf},
    thread::JoinHandle,
};

use base64::Engine;
use gbfleet::util::text::compute_digest;
use jiff::{SignedDuration, Timestamp};
use regex::{Captures, Regex};
use serde::Deserialize;
use sqlx::{AssertSqlSafe, Connection, SqliteConnection, sqlite::SqliteConnectOptions};

use crate::support::{Fixture, wait_until};

/// Longer than the recorded lease, and shorter than the recorded wall-clock limit and usage limit.
const RECORDING_AGE: SignedDuration = SignedDuration::from_mins(5);
const SLOT_COUNT: usize = 4;
const EPOCH_MILLISECONDS_PATTERN: &str = r"(?-u)\b\d{13}\b";
const RFC_3339_PATTERN: &str = r"(?-u)\d{4}-\d\d-\d\dT[\d:.]+Z";
/// The bytes with which a 0.19.0 keeper ends its job: stop, kill and dismiss. It answers any other with its reading.
const TERMINATING_BYTES: [u8; 3] = [1, 2, 3];
/// Sent by the test to end the replay. No supervisor sends it.
const FINISH_BYTE: u8 = u8::MAX;

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum RecordedFile {
    Text(String),
    Base64(String),
    Fifo(serde::de::IgnoredAny),
    Directory(serde::de::IgnoredAny),
}

/// One recorded wave, with its placeholders and timestamps mapped to one fixture.
pub struct Recording {
    directory: PathBuf,
    workspace: PathBuf,
    substitutions: Vec<(String, String)>,
    time_offset: SignedDuration,
}

impl Recording {
    /// `name` is relative to `tests/stored_formats/`. The last timestamp in `ledger_dump` dates the recording.
    pub fn open(fixture: &Fixture, name: &str, ledger_dump: &str) -> Self {
        let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stored_formats").join(name);
        let digest_path = |path: PathBuf| compute_digest([path.as_os_str().as_encoded_bytes()]);
        let workspace_name = format!("repo-{}", &digest_path(fixture.checkout.join(".git"))[..8]);
        let workspace = fixture.root.join("home/.local/state/gbfleet").join(workspace_name);
        let mut substitutions = vec![
            ("@ROOT@".to_owned(), fixture.root.display().to_string()),
            ("@WORKSPACE@".to_owned(), workspace.display().to_string()),
        ];
        substitutions.extend(
            (1..=SLOT_COUNT)
                .map(|slot| (format!("@SLOT_{slot}_DIGEST@"), digest_path(workspace.join(format!("slots/{slot}"))))),
        );
        let dump = fs::read_to_string(directory.join(ledger_dump)).unwrap();
        let pattern = Regex::new(EPOCH_MILLISECONDS_PATTERN).unwrap();
        let last_millisecond = pattern.find_iter(&dump).map(|found| found.as_str().parse().unwrap()).max().unwrap();
        let recorded_at = Timestamp::from_millisecond(last_millisecond).unwrap();
        let time_offset = Timestamp::now().duration_since(recorded_at) - RECORDING_AGE;
        Self { directory, workspace, substitutions, time_offset }
    }

    /// Returns the text of the file `name`, with placeholders substituted and timestamps shifted.
    pub fn read_file(&self, name: &str) -> String {
        let shift_milliseconds =
            |found: &Captures<'_>| (found[0].parse::<i128>().unwrap() + self.time_offset.as_millis()).to_string();
        let shift_timestamp =
            |found: &Captures<'_>| (found[0].parse::<Timestamp>().unwrap() + self.time_offset).to_string();
        let text = fs::read_to_string(self.directory.join(name)).unwrap();
        let text = Regex::new(EPOCH_MILLISECONDS_PATTERN).unwrap().replace_all(&text, shift_milliseconds);
        let text = Regex::new(RFC_3339_PATTERN).unwrap().replace_all(&text, shift_timestamp).into_owned();
        self.substitutions.iter().fold(text, |text, (placeholder, value)| text.replace(placeholder, value))
    }

    /// Imports `NAME.fast-export` into `git_directory`, and asserts that every ref has its recorded commit.
    pub fn restore_repository(&self, fixture: &Fixture, name: &str, git_directory: &str) {
        fs::write(fixture.root.join("import"), self.read_file(&format!("{name}.fast-export"))).unwrap();
        fixture.run_git(&format!("--git-dir {git_directory} fast-import --quiet <../import"));
        let refs =
            fixture.run_git(&format!("--git-dir {git_directory} for-each-ref --format='%(objectname) %(refname)'"));
        let sort_lines = |text: &str| text.lines().map(str::to_owned).collect::<std::collections::BTreeSet<_>>();
        assert_eq!(sort_lines(&refs), sort_lines(&self.read_file(&format!("{name}.refs"))));
    }

    pub fn restore_database(&self, name: &str, path: &Path) {
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        query_strings(path, &self.read_file(name));
    }

    pub fn restore_files(&self, name: &str) {
        write_files(&self.read_file(name));
    }

    /// Opens the pipes of the job directory that ends with `suffix`, as its keeper had them open.
    pub fn start_keeper(&self, suffix: &str) -> ReplayedKeeper {
        let mut paths = walkdir::WalkDir::new(self.workspace.join("logs")).into_iter().flatten();
        let job_directory = paths.find(|entry| entry.file_name().to_string_lossy().ends_with(suffix)).unwrap();
        let open_pipe = |name| File::options().read(true).write(true).open(job_directory.path().join(name)).unwrap();
        let (mut control, mut message_pipe) = (open_pipe("control"), open_pipe("news"));
        let (reading, exit_files) = (self.read_file("keeper-news.txt"), self.read_file("keeper-exit-files.json"));
        let thread = std::thread::spawn(move || {
            let mut byte = [0];
            loop {
                control.read_exact(&mut byte).unwrap();
                match byte[0] {
                    byte if TERMINATING_BYTES.contains(&byte) => return Some(byte),
                    FINISH_BYTE => break,
                    _ => message_pipe.write_all(reading.as_bytes()).unwrap(),
                }
            }
            write_files(&exit_files);
            None
        });
        ReplayedKeeper { control_path: job_directory.path().join("control"), thread }
    }
}

/// A thread that speaks the pipe protocol of a 0.19.0 keeper. Its pipes close when it ends.
pub struct ReplayedKeeper {
    control_path: PathBuf,
    thread: JoinHandle<Option<u8>>,
}

impl ReplayedKeeper {
    /// Ends the job with its recorded result. Panics if the supervisor has terminated it.
    pub fn finish_job(self) {
        let mut control = File::options().read(true).write(true).open(&self.control_path).unwrap();
        control.write_all(&[FINISH_BYTE]).unwrap();
        assert_eq!(self.thread.join().unwrap(), None, "the supervisor terminated the adopted job");
    }

    /// Returns the byte with which the supervisor terminated the job.
    pub fn wait_for_termination(self) -> Option<u8> {
        wait_until("a terminating byte on the control pipe", || self.thread.is_finished());
        self.thread.join().unwrap()
    }
}

fn write_files(manifest: &str) {
    for (path, file) in serde_json::from_str::<BTreeMap<PathBuf, RecordedFile>>(manifest).unwrap() {
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        match file {
            RecordedFile::Text(text) => fs::write(path, text).unwrap(),
            RecordedFile::Base64(text) => {
                fs::write(path, base64::engine::general_purpose::STANDARD.decode(text).unwrap()).unwrap()
            }
            RecordedFile::Fifo(_) => nix::unistd::mkfifo(&path, nix::sys::stat::Mode::S_IRWXU).unwrap(),
            RecordedFile::Directory(_) => fs::create_dir(path).unwrap(),
        }
    }
}

/// Runs `sql` on the SQLite file at `path`, and returns the first column of each row.
pub fn query_strings(path: &Path, sql: &str) -> Vec<String> {
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let options = SqliteConnectOptions::new().filename(path).create_if_missing(true);
        let mut connection = SqliteConnection::connect_with(&options).await.unwrap();
        let rows = sqlx::raw_sql(AssertSqlSafe(sql)).fetch_all(&mut connection).await.unwrap();
        connection.close().await.unwrap();
        rows.iter().map(|row| sqlx::Row::get(row, 0)).collect()
    })
}
