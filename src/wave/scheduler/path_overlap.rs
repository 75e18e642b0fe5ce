//! Decides whether two `touches` patterns can match the same file.
//!
//! It prefers false positives, which only delay an item. So letter case is ignored,
//! as on macOS, and a class such as `[a-c]` is read as `*`.

/// A pattern whose braces expand to more alternatives matches everything.
const MAX_ALTERNATIVES: usize = 64;
/// A pattern whose alternatives total more bytes matches everything. Comparison costs the product of the lengths.
const MAX_PATTERN_BYTES: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum GlobToken {
    Char(char),
    AnyChar,
    AnyString,
}

#[derive(Debug, PartialEq, Eq)]
enum GlobSegment {
    Name(Vec<GlobToken>),
    /// `**`: any number of directories.
    AnyDepth,
}

#[derive(Debug)]
struct GlobPath {
    segments: Vec<GlobSegment>,
    /// It ends in an extension, so a wildcard is not taken to name it as a directory.
    looks_like_file: bool,
}

#[derive(Debug)]
pub struct PathPattern(Vec<GlobPath>);

impl PathPattern {
    pub fn new(text: &str) -> Self {
        Self(expand_braces(&text.to_lowercase()).iter().map(|text| GlobPath::new(text)).collect())
    }

    /// Whether it names this file, or a directory above it.
    pub fn covers_file(&self, file: &str) -> bool {
        let name = |name: &str| GlobSegment::Name(name.to_lowercase().chars().map(GlobToken::Char).collect());
        let file = GlobPath { segments: file.split('/').map(name).collect(), looks_like_file: true };
        self.0.iter().any(|path| path.overlaps_path(&file))
    }

    pub fn overlaps_pattern(&self, other: &Self) -> bool {
        self.0.iter().any(|a| other.0.iter().any(|b| a.overlaps_path(b)))
    }
}

impl GlobPath {
    fn new(text: &str) -> Self {
        let names = text.split('/').filter(|name| !matches!(*name, "" | "."));
        let segment = |name| if name == "**" { GlobSegment::AnyDepth } else { GlobSegment::Name(tokenize_name(name)) };
        let last = text.rsplit('/').next().unwrap_or_default();
        Self { segments: names.map(segment).collect(), looks_like_file: last.rfind('.').is_some_and(|dot| dot > 0) }
    }

    fn overlaps_path(&self, other: &Self) -> bool {
        let (a, b) = (&self.segments, &other.segments);
        // Most pairs differ in their leading names, which is decided without the search.
        let mut leading = a.iter().zip(b).map_while(|pair| match pair {
            (GlobSegment::Name(x), GlobSegment::Name(y)) => Some((x, y)),
            _ => None,
        });
        if leading.any(|(x, y)| !can_match_same_name(x, y)) {
            return false;
        }
        let is_any_depth = |segment: &GlobSegment| *segment == GlobSegment::AnyDepth;
        let can_match = |x: &GlobSegment, y: &GlobSegment| match (x, y) {
            (GlobSegment::Name(x), GlobSegment::Name(y)) => can_match_same_name(x, y),
            _ => false,
        };
        let is_accepted = |i: usize, j: usize| {
            (i == a.len() && (j == b.len() || self.can_be_directory(&b[..j])))
                || (j == b.len() && other.can_be_directory(&a[..i]))
        };
        can_align_sequences(a, b, is_any_depth, can_match, is_accepted)
    }

    /// Whether this path can be the directory that the other's `matched` segments name.
    fn can_be_directory(&self, matched: &[GlobSegment]) -> bool {
        !self.looks_like_file || matches!(matched.last(), Some(GlobSegment::Name(name)) if is_literal_name(name))
    }
}

fn is_literal_name(name: &[GlobToken]) -> bool {
    name.iter().all(|token| matches!(token, GlobToken::Char(_)))
}

fn can_match_same_name(a: &[GlobToken], b: &[GlobToken]) -> bool {
    if is_literal_name(a) && is_literal_name(b) {
        return a == b;
    }
    let can_match = |x: &GlobToken, y: &GlobToken| x == y || *x == GlobToken::AnyChar || *y == GlobToken::AnyChar;
    can_align_sequences(a, b, |token| *token == GlobToken::AnyString, can_match, |i, j| i == a.len() && j == b.len())
}

/// Whether two sequences with stars can be matched up to a pair of positions for which `is_accepted` holds.
fn can_align_sequences<T>(
    a: &[T],
    b: &[T],
    is_star: impl Fn(&T) -> bool,
    can_match: impl Fn(&T, &T) -> bool,
    is_accepted: impl Fn(usize, usize) -> bool,
) -> bool {
    let mut visited = vec![false; (a.len() + 1) * (b.len() + 1)];
    let mut pending = vec![(0, 0)];
    while let Some((i, j)) = pending.pop() {
        if i > a.len() || j > b.len() || std::mem::replace(&mut visited[i * (b.len() + 1) + j], true) {
            continue;
        }
        if is_accepted(i, j) {
            return true;
        }
        let (x, y) = (a.get(i), b.get(j));
        if x.is_some_and(&is_star) || y.is_some_and(&is_star) {
            pending.extend([(i + 1, j), (i, j + 1)]);
        } else if x.zip(y).is_some_and(|(x, y)| can_match(x, y)) {
            pending.push((i + 1, j + 1));
        }
    }
    false
}

fn tokenize_name(mut name: &str) -> Vec<GlobToken> {
    let mut tokens = Vec::new();
    while let Some(c) = name.chars().next() {
        name = &name[c.len_utf8()..];
        tokens.push(match (c, name.split_once(']').filter(|_| c == '[')) {
            // A class is one character, but `[id]` is also a common literal name.
            (_, Some((_, rest))) => {
                name = rest;
                GlobToken::AnyString
            }
            ('*', _) => GlobToken::AnyString,
            ('?', _) => GlobToken::AnyChar,
            _ => GlobToken::Char(c),
        });
    }
    tokens
}

fn expand_braces(text: &str) -> Vec<String> {
    let (mut pending, mut expanded) = (vec![text.to_owned()], Vec::new());
    while let Some(text) = pending.pop() {
        if (pending.len() + expanded.len() + 1) * text.len() > MAX_PATTERN_BYTES {
            return vec!["**".to_owned()];
        }
        let innermost = text.find('}').and_then(|close| Some((text[..close].rfind('{')?, close)));
        let Some((open, close)) = innermost else {
            expanded.push(text);
            continue;
        };
        let (head, tail) = (&text[..open], &text[close + 1..]);
        pending.extend(text[open + 1..close].split(',').map(|part| format!("{head}{part}{tail}")));
        if pending.len() + expanded.len() > MAX_ALTERNATIVES {
            return vec!["**".to_owned()];
        }
    }
    expanded
}

#[cfg(test)]
mod tests {
    use proptest::{
        collection::vec,
        prelude::*,
        sample::select,
        test_runner::{Config, RngSeed},
    };

    use super::PathPattern;

    #[test]
    fn patterns_overlap_when_one_file_could_match_both() {
        for (a, b, expected) in [
            ("src/a.rs", "src/a.rs", true),
            ("src/a.rs", "src/b.rs", false),
            ("src/a.rs", "./SRC/a.rs", true),
            ("src", "src/deep/a.rs", true),
            ("src/", "src2/a.rs", false),
            ("migrations/*", "migrations/2027/up.sql", true),
            ("src/*.rs", "src/a*", true),
            ("src/*.rs", "src/*.md", false),
            ("src/*.rs", "src/*/notes.md", false),
            ("**/*.md", "src/a.rs", false),
            ("**/*.md", "docs", true),
            ("**/*.md", "README.md", true),
            ("conf.d", "conf.d/site", true),
            ("src/{a,b}.rs", "src/b.rs", true),
            ("src/{a,b}.rs", "src/c.rs", false),
            ("app/[id]/page.tsx", "app/[id]/page.tsx", true),
            ("app/[id]/page.tsx", "app/[id]/route.ts", false),
            ("src/[a-c].rs", "src/b.rs", true),
            (".", "anything/at/all.txt", true),
        ] {
            let (x, y) = (PathPattern::new(a), PathPattern::new(b));
            assert_eq!((x.overlaps_pattern(&y), y.overlaps_pattern(&x)), (expected, expected), "{a} and {b}");
        }
    }

    #[test]
    fn overlong_pattern_overlaps_everything() {
        let stars = "*a".repeat(400);
        assert!(!PathPattern::new(&stars).overlaps_pattern(&PathPattern::new("b.rs")));
        for text in [stars.repeat(100), "{a,b}".repeat(6) + &stars] {
            assert!(PathPattern::new(&text).overlaps_pattern(&PathPattern::new("b.rs")));
        }
    }

    /// Each piece of a name, with some of the texts that it stands for.
    const PIECES: &[(&str, &[&str])] = &[
        ("a", &["a"]),
        ("b", &["b"]),
        ("?", &["a", "b"]),
        ("*", &["", "a", "b", "aa", "ab", "ba", "bb"]),
        ("[ab]", &["a", "b"]),
        ("[!a]", &["b"]),
        ("{a,bb}", &["a", "bb"]),
        ("{a,{b,ab}}", &["a", "b", "ab"]),
    ];

    /// A segment's text, and the names that it matches. `**` has none.
    type Segment = (String, Option<Vec<String>>);

    fn generate_segment(endings: &'static [&'static str]) -> impl Strategy<Value = Segment> {
        let name = (vec(select(PIECES), 1..3), select(endings)).prop_map(|(pieces, ending)| {
            let join = |heads: Vec<String>, tails: &[&str]| {
                heads.iter().flat_map(|head| tails.iter().map(move |tail| format!("{head}{tail}"))).collect()
            };
            let names = pieces.iter().map(|(_, texts)| *texts).fold(vec![String::new()], join);
            (pieces.iter().map(|(text, _)| *text).chain([ending]).collect(), Some(join(names, &[ending])))
        });
        prop_oneof![5 => name, 1 => Just(("**".to_owned(), None))]
    }

    fn generate_glob() -> impl Strategy<Value = Vec<Segment>> {
        (vec(generate_segment(&[""]), 0..3), generate_segment(&["", ".c", ".h"]))
            .prop_map(|(above, last)| [above, vec![last]].concat())
    }

    /// A pattern also names all that is under a directory that it matches.
    fn matches_glob(glob: &[Segment], path: &[String]) -> bool {
        match (glob.split_first(), path.split_first()) {
            (None, _) => true,
            (_, None) => false,
            (Some(((_, None), rest)), Some((_, below))) => matches_glob(rest, path) || matches_glob(glob, below),
            (Some(((_, Some(names)), rest)), Some((name, below))) => names.contains(name) && matches_glob(rest, below),
        }
    }

    /// Every file up to three directories deep. Only a file's name has an extension.
    fn list_files() -> Vec<Vec<String>> {
        let (mut directories, mut files) = (vec![Vec::new()], Vec::new());
        for _ in 0..4 {
            let under = |names: &[&str]| -> Vec<Vec<String>> {
                let pairs = directories.iter().flat_map(|above| names.iter().map(move |name| (above, name)));
                pairs.map(|(above, name): (&Vec<String>, _)| [&above[..], &[name.to_string()]].concat()).collect()
            };
            files.extend(under(&["a", "b", "ab", "a.c", "b.c", "ab.c", "bb.h", "a.h"]));
            directories = under(&["a", "b", "ab", "bb"]);
        }
        files
    }

    fn format_glob(glob: &[Segment]) -> String {
        glob.iter().map(|(text, _)| text.as_str()).collect::<Vec<_>>().join("/")
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn overlap_is_symmetric(a in r"[ab./*?\[\]{},]{0,12}", b in r"[ab./*?\[\]{},]{0,12}") {
            let (a, b) = (PathPattern::new(&a), PathPattern::new(&b));
            prop_assert_eq!(a.overlaps_pattern(&b), b.overlaps_pattern(&a));
        }

        #[test]
        fn patterns_that_match_one_file_overlap_and_cover_it(a in generate_glob(), b in generate_glob()) {
            let (x, y) = (PathPattern::new(&format_glob(&a)), PathPattern::new(&format_glob(&b)));
            if let Some(file) = list_files().iter().find(|file| matches_glob(&a, file) && matches_glob(&b, file)) {
                let file = file.join("/");
                prop_assert!(x.overlaps_pattern(&y) && y.overlaps_pattern(&x), "{} and {} match {file}", format_glob(&a), format_glob(&b));
                prop_assert!(x.covers_file(&file) && y.covers_file(&file), "{} and {} match {file}", format_glob(&a), format_glob(&b));
            }
        }
    }
}
