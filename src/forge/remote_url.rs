//! Parses a git remote's URL. Credentials in the URL are discarded here, so no other code can print them.

use reqwest::Url;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RemoteUrl {
    /// In lower case.
    pub(super) host: String,
    /// The HTTPS port, if the URL has one. An SSH port does not identify the web server.
    pub(super) port: Option<u16>,
    /// If true, `host` may be an alias from the user's SSH configuration.
    pub(super) is_ssh: bool,
    /// `owner/repo`, or more segments on a forge that nests groups.
    pub path: String,
}

impl RemoteUrl {
    /// Returns `None` for a local path, and for any URL that does not name a repository on a host.
    pub fn parse_url(url: &str) -> Option<Self> {
        let url = url.trim();
        let url = if url.contains("://") {
            Url::parse(url).ok()?
        } else {
            // As in git, a slash before the first colon makes it a local path.
            let (host, path) = url.split_once(':').filter(|(host, _)| !host.contains('/'))?;
            Url::parse(&format!("ssh://{host}/{path}")).ok()?
        };
        let is_ssh = match url.scheme() {
            "ssh" | "git+ssh" | "ssh+git" => true,
            "https" | "http" | "git" => false,
            _ => return None,
        };
        let host = url.host_str()?.trim_end_matches('.').to_lowercase();
        let path = url.path().trim_matches('/');
        let path = path.strip_suffix(".git").unwrap_or(path);
        let port = url.port().filter(|_| url.scheme() == "https");
        let is_valid = is_valid_segment(&host)
            && !host.starts_with('-')
            && path.contains('/')
            && path.split('/').all(is_valid_segment);
        is_valid.then(|| Self { host, port, is_ssh, path: path.to_owned() })
    }
}

fn is_valid_segment(segment: &str) -> bool {
    !segment.is_empty() && segment.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_url_forms_parse_to_the_same_repo() {
        for url in [
            "https://github.com/acme/widgets",
            "https://GitHub.com/acme/widgets.git/\n",
            "https://user:hunter2@github.com:443/acme/widgets.git",
            "git://github.com/acme/widgets.git",
            "ssh://git@github.com:22/acme/widgets.git",
            "git@github.com:acme/widgets.git",
            "org-123@GITHUB.COM:/acme/widgets",
            "github.com:acme/widgets",
        ] {
            let remote = RemoteUrl::parse_url(url).unwrap();
            assert_eq!((&*remote.host, remote.port, &*remote.path), ("github.com", None, "acme/widgets"), "{url}");
        }
        assert_eq!(RemoteUrl::parse_url("https://git.example:8443/a/b").unwrap().port, Some(8443));
    }

    #[test]
    fn local_paths_and_malformed_urls_are_rejected() {
        for url in [
            "",
            "/srv/git/widgets.git",
            "../a:b/c",
            "file:///srv/acme/widgets",
            "https://github.com/acme",
            "user:hunter2@github.com/acme/widgets",
            "-oOption:acme/widgets",
        ] {
            assert_eq!(RemoteUrl::parse_url(url), None, "{url}");
        }
    }
}
