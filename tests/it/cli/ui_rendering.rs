//! The HTML report in a real browser, and the dashboard in a real terminal.

use std::{fs, sync::mpsc};

use axum::{Router, http::Uri, response::Html};

use crate::{
    assert_contains,
    support::{CLAUDE_WAVE, Fixture, GBFLEET, LoopbackServer, Reason, run_mixed_wave, wait_until},
};

/// Loads `page` in Chromium. Returns the final DOM, the console messages and the requested paths.
fn load_in_browser(repo: &Fixture, page: String) -> (String, Vec<String>, Vec<String>) {
    let (sender, requests) = mpsc::channel();
    let server = LoopbackServer::start(Router::new().fallback(move |uri: Uri| async move {
        let _ = sender.send(uri.to_string());
        Html(page)
    }));
    let url = format!("http://{}/", server.address());
    let flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking \
                 --disable-component-update --disable-sync --no-proxy-server --enable-logging=stderr --dump-dom";
    let profile = tempfile::tempdir_in(&repo.root).unwrap();
    let mut chromium = repo.create_command(which::which("chromium").unwrap());
    chromium.args(flags.split(' ')).args(nix::unistd::geteuid().is_root().then_some("--no-sandbox"));
    chromium.arg("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1");
    let output = chromium.arg(format!("--user-data-dir={}", profile.path().display())).arg(url).output().unwrap();
    let log = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{log}");
    let console = log.lines().filter(|line| line.contains(":CONSOLE")).map(Into::into).collect();
    (String::from_utf8_lossy(&output.stdout).into(), console, requests.try_iter().collect())
}

#[test]
#[ignore = "needs chromium"]
fn html_report_is_self_contained_with_markup_escaped() {
    let (repo, _) = run_mixed_wave();
    assert_eq!(repo.run_gbfleet("report --html ../page.html").exit_code, 0);
    let page = fs::read_to_string(repo.root.join("page.html")).unwrap();
    let (document, console, requests) = load_in_browser(&repo, page.clone());
    assert_eq!(console, [""; 0]);
    assert_eq!(requests, ["/"]);
    assert_contains!(
        document,
        "&lt;script&gt;document.write(",
        "&lt;img src=/planted&gt;",
        "Which port?",
        "Critical path"
    );
    assert!(["<script", "<blink", "<img"].iter().all(|tag| !document.contains(tag)));
    assert!(document.find("<h2>Needs you").unwrap() < document.find("<h2>Timeline").unwrap());

    // Positive control: the content security policy blocks injected markup, and the console reports it.
    let (_, console, requests) = load_in_browser(&repo, page.replace("</body>", "<img src=/planted></body>"));
    assert_contains!(console, "Content Security Policy");
    assert_eq!(requests, ["/"]);
}

/// A private tmux server with one shell window.
struct Tmux<'a>(&'a Fixture);

impl Tmux<'_> {
    fn run_command(&self, arguments: &str) -> String {
        self.0.run_shell(&format!("tmux -u -f /dev/null -S ../tmux {arguments}"))
    }

    fn type_command(&self, command: &str) {
        self.run_command(&format!("send-keys {} Enter", shlex::try_quote(command).unwrap()));
    }

    #[track_caller]
    fn wait_for_screen(&self, parts: &[&str]) -> String {
        let mut screen = String::new();
        wait_until(&format!("{parts:?}"), || {
            screen = self.run_command("capture-pane -p");
            parts.iter().all(|part| screen.contains(part))
        });
        screen
    }
}

impl Drop for Tmux<'_> {
    fn drop(&mut self) {
        let _ = self.0.create_command("tmux").args(["-S", "../tmux", "kill-server"]).status();
    }
}

#[test]
#[ignore = "needs tmux"]
fn dashboard_handles_keys_and_resizes_then_restores_the_terminal() {
    let repo = Fixture::with_items(40);
    let long_line = format!("Reading 完了 {} THE-END", "long ".repeat(18));
    repo.set_script("any.build", &format!("emit_text '{long_line}'; await go; emit_text Woken; hang"));
    repo.set_script("A1.build", r#"[ -e "$OUT/go" ] && hang; emit_result 5 '{\"blocked\": \"Which port?\"}'"#);
    let wave = repo.start_gbfleet(&format!("{CLAUDE_WAVE} --max-workers 2 --budget 9M"));
    let tmux = Tmux(&repo);
    tmux.run_command("new-session -d -x 80 -y 24 sh \\; set status off \\; resize-window -x 80 -y 24");
    tmux.type_command(&format!(
        "echo mine; stty -g >../before; '{GBFLEET}' status --watch; stty -g >../after; echo back-$?"
    ));
    let small_screen =
        tmux.wait_for_screen(&["> A1", "Which port?", "Working (2)", "Reading 完了", "Queued (37)", "of 9M", "q quit"]);
    assert!(!small_screen.contains("THE-END"), "{small_screen}");
    assert!(small_screen.lines().nth(23).unwrap().contains("q quit"), "{small_screen}");
    assert_contains!(tmux.run_command("capture-pane -ep"), "\x1b[38;5;3m");

    tmux.run_command("resize-window -x 200 -y 50");
    wait_until("the keys on the last row", || {
        tmux.wait_for_screen(&["THE-END"]).lines().nth(49).unwrap().contains("q quit")
    });
    tmux.run_command("resize-window -x 80 -y 24 \\; send-keys Enter");
    tmux.wait_for_screen(&["A1's thread", "Not running [parked]"]);
    tmux.run_command("send-keys Left Down l");
    tmux.wait_for_screen(&["A2's log", "Reading 完了"]);
    repo.create_marker("go");
    tmux.wait_for_screen(&["Woken"]);
    tmux.run_command("send-keys s");
    tmux.wait_for_screen(&["Stop A2?"]);
    tmux.run_command("send-keys y Left");
    tmux.wait_for_screen(&["Needs you (2)", "stopped"]);
    tmux.run_command("send-keys Up r");
    tmux.wait_for_screen(&["Needs you (1)"]);
    assert_ne!(repo.run_gbfleet("show A1 --json").json["position"]["state"], "parked");
    tmux.run_command("send-keys -N 40 Down");
    tmux.wait_for_screen(&["> A40"]);

    tmux.run_command("send-keys q");
    assert!(!tmux.wait_for_screen(&["mine", "back-0"]).contains("q quit"));
    assert_eq!(repo.read_file("../before"), repo.read_file("../after"));
    let modes = "display -p '#{alternate_on} #{cursor_flag} #{wrap_flag}'";
    assert_eq!(tmux.run_command(modes), "0 1 1\n");

    tmux.type_command(&format!("NO_COLOR=1 sh -c 'echo $$ >../pid; exec \"{GBFLEET}\" status --watch'; echo ended-$?"));
    tmux.wait_for_screen(&["q quit"]);
    assert!(!tmux.run_command("capture-pane -ep").contains('\x1b'));
    repo.run_shell("kill $(cat ../pid)");
    tmux.wait_for_screen(&["ended-143"]);
    assert_eq!(tmux.run_command(modes), "0 1 1\n");
    wave.send_signal(nix::sys::signal::Signal::SIGTERM);
    wave.wait_for_exit().assert_exit(Reason::Interrupted, 143);
}
