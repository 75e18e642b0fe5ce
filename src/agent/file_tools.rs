//! The tools that read, search and edit files. They reject any path outside the worktree.

use std::{
    fs,
    path::{Component, Path, PathBuf},
};

use regex::bytes::RegexBuilder;

use crate::util::files::{FileMode, write_atomically};

const MAX_FILE_BYTES: u64 = 16 << 20;
const MAX_MATCH_BYTES: usize = 300;

/// The text that the model receives, on success or on failure.
pub(super) type ToolResult<T = String> = Result<T, String>;

pub(super) struct FileTools {
    /// Canonical.
    root: PathBuf,
}

impl FileTools {
    /// Returns `None` if `worktree` is not a directory.
    pub fn new(worktree: &Path) -> Option<Self> {
        worktree.canonicalize().ok().filter(|root| root.is_dir()).map(|root| Self { root })
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Returns the canonical form of `path`, which need not exist yet.
    fn resolve_path(&self, path: &str) -> ToolResult<PathBuf> {
        let joined = self.root.join(path);
        let resolve = || {
            // A dangling symlink exists according to `symlink_metadata`, and then fails to canonicalize.
            let existing = joined.ancestors().find(|part| part.symlink_metadata().is_ok())?;
            let missing = joined.strip_prefix(existing).ok()?.components();
            let is_normal = missing.clone().all(|part| matches!(part, Component::Normal(_)));
            Some(existing.canonicalize().ok().filter(|_| is_normal)?.components().chain(missing).collect::<PathBuf>())
        };
        resolve()
            .filter(|resolved| resolved.starts_with(&self.root))
            .ok_or_else(|| format!("{path} is outside the worktree"))
    }

    pub fn read_text(&self, path: &str) -> ToolResult {
        read_regular_file(&self.resolve_path(path)?).map_err(|reason| format!("{path}: {reason}"))
    }

    /// Returns as many whole lines as fit in `max_bytes`, from `first_line` (1-based).
    pub fn read_lines(&self, path: &str, first_line: usize, max_bytes: usize) -> ToolResult {
        let (text, mut output) = (self.read_text(path)?, String::new());
        let line_count = text.lines().count();
        for (number, line) in (1..).zip(text.split_inclusive('\n')).skip(first_line.saturating_sub(1)) {
            if !output.is_empty() && output.len() + line.len() > max_bytes {
                return Ok(format!("{output}[it has {line_count} lines; read on with from_line {number}]"));
            }
            output.push_str(line);
        }
        Ok(if output.is_empty() { format!("[it has {line_count} lines]") } else { output })
    }

    /// Replaces the file atomically, so a kill leaves no partial file and other hard links keep their content.
    pub fn write_file(&self, path: &str, content: &str) -> ToolResult {
        let resolved = self.resolve_path(path)?;
        let relative = resolved.strip_prefix(&self.root).unwrap_or(&resolved);
        if resolved.is_dir() || relative.iter().any(|name| name.eq_ignore_ascii_case(".git")) {
            return Err(format!("{path} is a directory, or is git's own"));
        }
        let write = || -> std::io::Result<()> {
            fs::create_dir_all(resolved.parent().unwrap_or(&self.root))?;
            write_atomically(&resolved, content.as_bytes(), FileMode::ExistingOr(0o666))
        };
        write().map(|()| format!("wrote {path}")).map_err(|error| format!("{path}: {error}"))
    }

    pub fn edit_file(&self, path: &str, old: &str, new: &str) -> ToolResult {
        let text = self.read_text(path)?;
        // Models write LF even if the file uses CRLF.
        let has_crlf = text.contains("\r\n") && !old.contains('\r') && !(old.contains('\n') && text.contains(old));
        let [old, new] = [old, new].map(|part| if has_crlf { part.replace('\n', "\r\n") } else { part.to_owned() });
        match text.matches(&old).count() {
            1 => self.write_file(path, &text.replacen(&old, &new, 1)),
            0 => Err(format!("`old` is not in {path}. Read the file, and copy the text exactly")),
            count => Err(format!("`old` is in {path} {count} times. Include the lines around it")),
        }
    }

    pub fn list_files(&self, path: &str, max_bytes: usize) -> ToolResult {
        Ok(join_lines_within(self.walk_files(path)?.map(|file| self.format_relative_path(&file)), max_bytes))
    }

    /// A `pattern` that is not a valid regular expression is matched literally.
    pub fn search_files(&self, pattern: &str, path: &str, max_bytes: usize) -> ToolResult {
        let compile = |pattern: &str| RegexBuilder::new(pattern).unicode(false).build();
        let pattern =
            compile(pattern).or_else(|_| compile(&regex::escape(pattern))).map_err(|error| error.to_string())?;
        let matches = self.walk_files(path)?.flat_map(|file| {
            let (text, name) = (read_regular_file(&file).unwrap_or_default(), self.format_relative_path(&file));
            let matches = (1..).zip(text.lines()).filter(|(_, line)| pattern.is_match(line.as_bytes()));
            let format_match = |(number, line): (usize, &str)| {
                format!("{name}:{number}:{}", &line[..line.floor_char_boundary(MAX_MATCH_BYTES)])
            };
            matches.map(format_match).collect::<Vec<_>>()
        });
        Ok(join_lines_within(matches, max_bytes))
    }

    /// Returns the regular files that git does not ignore, sorted by name. Symlinks are not followed.
    pub fn walk_files(&self, path: &str) -> ToolResult<impl Iterator<Item = PathBuf>> {
        let (directory, repo) = (self.resolve_path(path)?, git2::Repository::open(&self.root).ok());
        directory.metadata().map_err(|error| format!("{path}: {error}"))?;
        let is_included = move |entry: &walkdir::DirEntry| {
            let is_ignored = |repo: &git2::Repository| {
                repo.is_path_ignored(self.format_relative_path(entry.path())).unwrap_or(false)
            };
            entry.depth() == 0 || (entry.file_name() != ".git" && !repo.as_ref().is_some_and(is_ignored))
        };
        let entries =
            walkdir::WalkDir::new(directory).sort_by_file_name().into_iter().filter_entry(is_included).flatten();
        Ok(entries.filter(|entry| entry.file_type().is_file()).map(walkdir::DirEntry::into_path))
    }

    pub fn format_relative_path(&self, file: &Path) -> String {
        file.strip_prefix(&self.root).unwrap_or(file).display().to_string()
    }
}

fn read_regular_file(file: &Path) -> ToolResult {
    match file.metadata().map_err(|error| error.to_string())? {
        // Reading a FIFO could block forever.
        metadata if !metadata.is_file() => Err("this is not a plain file; list_files shows a directory".into()),
        metadata if metadata.len() > MAX_FILE_BYTES => Err("this is over 16 MiB".into()),
        _ => fs::read_to_string(file).map_err(|error| error.to_string()),
    }
}

fn join_lines_within(lines: impl Iterator<Item = String>, max_bytes: usize) -> String {
    let mut output = String::new();
    for line in lines {
        if output.len() + line.len() > max_bytes {
            return output + "[there are more; ask for less]";
        }
        output.extend([&line, "\n"]);
    }
    if output.is_empty() { "[none]".into() } else { output }
}
