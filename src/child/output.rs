//! Bounded handling of a child's output: a log on disk, and one line at a time in memory.

use std::{
    fs::{self, File},
    io::{self, Read, Seek, SeekFrom, Write},
    path::{Path, PathBuf},
};

use jiff::Timestamp;

use super::job_files::LOG_FILES;
use crate::model::{JobProgress, OutputParser, PathContext, Result};

/// A log keeps its first `HEAD_BYTES`, and between `HEAD_BYTES / 2` and `HEAD_BYTES` of its end.
const HEAD_BYTES: u64 = (128 << 20) - 1024;
const MAX_LINE_BYTES: usize = 16 << 20;
const TAIL_BYTES: u64 = 64 << 10;

/// Write errors are ignored, so that a full disk does not stop the supervision of a child.
#[derive(Debug)]
pub(super) struct BoundedLog {
    path: PathBuf,
    file: File,
    remaining_bytes: u64,
    /// After the head, output alternates between two tail files. This counts the tail files that have been started.
    rotation_count: u64,
}

impl BoundedLog {
    pub(super) fn create_file(path: &Path) -> Result<Self> {
        Ok(Self {
            path: path.to_owned(),
            file: File::create(path).with_path(path)?,
            remaining_bytes: HEAD_BYTES,
            rotation_count: 0,
        })
    }

    pub(super) fn append_chunk(&mut self, mut chunk: &[u8]) {
        while !chunk.is_empty() {
            if self.remaining_bytes == 0 {
                let Ok(file) = File::create(self.get_tail_path(self.rotation_count)) else { return };
                (self.file, self.remaining_bytes, self.rotation_count) =
                    (file, HEAD_BYTES / 2, self.rotation_count + 1);
            }
            let (fitting, rest) = chunk.split_at(chunk.len().min(self.remaining_bytes as usize));
            let _ = self.file.write_all(fitting);
            (self.remaining_bytes, chunk) = (self.remaining_bytes - fitting.len() as u64, rest);
        }
    }

    fn get_tail_path(&self, rotation_index: u64) -> PathBuf {
        self.path.with_extension(format!("tail{}", rotation_index % 2))
    }

    /// Appends the tail files to the log, and deletes them.
    pub(super) fn join_tail_files(&mut self) {
        let dropped_file_count = self.rotation_count.saturating_sub(2);
        let join = || -> io::Result<()> {
            let mut log = File::options().append(true).open(&self.path)?;
            if dropped_file_count > 0 {
                writeln!(log, "\n[gbfleet left out {} bytes here]", dropped_file_count * (HEAD_BYTES / 2))?;
            }
            for part in
                (dropped_file_count..self.rotation_count).map(|rotation_index| self.get_tail_path(rotation_index))
            {
                io::copy(&mut File::open(&part)?, &mut log)?;
                fs::remove_file(part)?;
            }
            Ok(())
        };
        let _ = join();
    }
}

/// Splits a stream into lines. A line longer than `MAX_LINE_BYTES` is skipped.
#[derive(Debug, Default)]
pub(crate) struct LineBuffer {
    line: Vec<u8>,
    is_skipping: bool,
    is_stderr: bool,
}

impl LineBuffer {
    /// The buffers of stdout and stderr.
    pub fn new_pair() -> [Self; 2] {
        [false, true].map(|is_stderr| Self { is_stderr, ..Self::default() })
    }

    pub fn feed_chunk(&mut self, chunk: &[u8], parser: &mut dyn OutputParser) {
        let now = Timestamp::now();
        for piece in chunk.split_inclusive(|&byte| byte == b'\n') {
            self.is_skipping |= self.line.len() + piece.len() > MAX_LINE_BYTES;
            if self.is_skipping {
                self.line = Vec::new();
            } else {
                self.line.extend_from_slice(piece);
            }
            if piece.ends_with(b"\n") && !std::mem::take(&mut self.is_skipping) {
                let line = String::from_utf8_lossy(&self.line);
                let line = line.trim_end_matches(['\n', '\r']);
                if self.is_stderr {
                    parser.parse_error_line(line, now)
                } else {
                    parser.parse_line(line, now)
                }
                self.line.clear();
            }
        }
    }

    pub fn flush_last_line(&mut self, parser: &mut dyn OutputParser) {
        if !self.line.is_empty() {
            self.feed_chunk(b"\n", parser);
        }
    }
}

/// Parses the logs of a job whose keeper left no exit record.
pub(super) fn replay_logs(job_directory: &Path, mut parser: Box<dyn OutputParser>) -> JobProgress {
    let mut buffer = vec![0; 64 << 10];
    for (mut lines, log) in LineBuffer::new_pair().into_iter().zip(LOG_FILES) {
        if let Ok(mut file) = File::open(job_directory.join(log)) {
            while let Ok(length @ 1..) = file.read(&mut buffer) {
                lines.feed_chunk(&buffer[..length], parser.as_mut());
            }
        }
        lines.flush_last_line(parser.as_mut());
    }
    parser.poll_transcript();
    parser.get_progress()
}

/// The end of the stdout and the stderr of the job in `job_directory`.
pub(crate) fn read_output_tail(job_directory: &Path) -> String {
    LOG_FILES.map(|name| read_file_tail(&job_directory.join(name))).join("\n").trim().to_owned()
}

/// The last `TAIL_BYTES` of `path`. Empty unless it is a readable regular file.
pub(super) fn read_file_tail(path: &Path) -> String {
    let read = |length: u64| -> io::Result<Vec<u8>> {
        let (mut file, mut bytes) = (File::open(path)?, Vec::new());
        file.seek(SeekFrom::Start(length.saturating_sub(TAIL_BYTES)))?;
        file.take(TAIL_BYTES).read_to_end(&mut bytes)?;
        Ok(bytes)
    };
    let metadata = path.symlink_metadata().ok().filter(fs::Metadata::is_file);
    String::from_utf8_lossy_owned(metadata.and_then(|it| read(it.len()).ok()).unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use proptest::{
        collection::vec,
        prelude::*,
        sample::{Index, select},
        test_runner::{Config, RngSeed},
    };

    use super::*;
    use crate::vendor;

    /// A reset time may be read relative to the clock, which must be the same in both parses.
    struct FixedClockParser(Box<dyn OutputParser>);

    impl OutputParser for FixedClockParser {
        fn parse_line(&mut self, line: &str, _: Timestamp) {
            self.0.parse_line(line, Timestamp::constant(1_798_984_800, 0));
        }

        fn get_progress(&self) -> JobProgress {
            self.0.get_progress()
        }
    }

    fn create_parser(vendor: &str) -> FixedClockParser {
        FixedClockParser(vendor::create_parser(vendor, &Default::default()).unwrap())
    }

    /// Each recorded stream, with its vendor.
    fn load_recordings() -> Vec<(String, String)> {
        let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/recordings");
        let read = |name: &str| fs::read_to_string(directory.join(name)).unwrap();
        let cases: Vec<serde_json::Value> = serde_json::from_str(&read("cases.json")).unwrap();
        let stream = |case: &serde_json::Value| read(case["stdout"].as_str().unwrap());
        cases.iter().map(|case| (case["vendor"].as_str().unwrap().to_owned(), stream(case))).collect()
    }

    fn parse_by_line(vendor: &str, stream: &str) -> JobProgress {
        let mut parser = create_parser(vendor);
        stream.lines().for_each(|line| parser.parse_line(line, Timestamp::UNIX_EPOCH));
        parser.get_progress()
    }

    fn parse_by_chunk<'a>(vendor: &str, chunks: impl IntoIterator<Item = &'a [u8]>) -> JobProgress {
        let (mut lines, mut parser) = (LineBuffer::default(), create_parser(vendor));
        chunks.into_iter().for_each(|chunk| lines.feed_chunk(chunk, &mut parser));
        lines.flush_last_line(&mut parser);
        parser.get_progress()
    }

    /// The recordings have few multi-byte characters for a chunk boundary to split.
    fn insert_multibyte_characters(stream: &str) -> String {
        stream.replace("Done", "Done ✓ 完了 🎉")
    }

    #[test]
    fn single_byte_chunks_parse_like_whole_lines() {
        for (vendor, stream) in load_recordings() {
            let stream = insert_multibyte_characters(&stream);
            assert_eq!(parse_by_chunk(&vendor, stream.as_bytes().chunks(1)), parse_by_line(&vendor, &stream));
        }
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn arbitrary_chunks_parse_like_whole_lines(
            (vendor, stream) in select(load_recordings()),
            newline in select(&["\n", "\r\n"][..]),
            ends_in_newline: bool,
            boundaries in vec(any::<Index>(), 0..12),
        ) {
            let stream = insert_multibyte_characters(&stream);
            let sent = if ends_in_newline { &stream } else { stream.trim_end() }.replace('\n', newline);
            let mut boundaries: Vec<usize> = boundaries.iter().map(|boundary| boundary.index(sent.len() + 1)).chain([0, sent.len()]).collect();
            boundaries.sort_unstable();
            let chunks = boundaries.windows(2).map(|ends| &sent.as_bytes()[ends[0]..ends[1]]);
            prop_assert_eq!(parse_by_chunk(&vendor, chunks), parse_by_line(&vendor, &stream));
        }
    }
}
