//! Secret scanning: which changes are rejected, and which land.

use crate::{
    assert_contains,
    support::{Fixture, Reason, add_empty_origin, create_repo_with_token},
};

const ORDINARY_ENV: &str = "PORT=3000\nDEBUG=true\nDB_PASSWORD=postgres\nMAX_TOKENS=4096\nTOKEN_TYPE=Bearer\n\
    REDIS_PASSWORD=test\nAPP_NAME=My Shop\nDATABASE_URL=postgres://user:pass@localhost/shop\n";

/// Runs one item for each build script and one ordinary item. Asserts that only the ordinary item lands, and that each
/// other is refused with its expected message.
#[track_caller]
fn assert_refused(repo: &Fixture, flags: &str, cases: &[(&str, &str)]) {
    let backlog = (0..=cases.len()).map(|index| format!("- [ ] A{index} Item {index}\n")).collect::<String>();
    repo.write_file("BACKLOG.md", backlog);
    repo.run_git("commit -qm backlog BACKLOG.md");
    for (index, (script, _)) in (1..).zip(cases) {
        repo.set_script(&format!("A{index}.build"), script);
    }
    let run = repo.run_wave(&format!("--no-review --unordered {flags}")).assert_exit(Reason::Stuck, 1);
    assert_eq!(repo.list_landed_items(), ["A0"], "{}", run.stderr);
    for (index, (_, expected)) in (1..).zip(cases) {
        assert_contains!(repo.read_output_file(&format!("A{index}.build.2.prompt")), expected);
    }
}

#[track_caller]
fn assert_token_refused(repo: &Fixture, scripts: &[&str]) {
    let cases = Vec::from_iter(scripts.iter().map(|script| (*script, "holds the value of SERVICE_TOKEN")));
    assert_refused(repo, "--pass-env SERVICE_TOKEN", &cases);
}

fn generate_random_bytes(length: usize, seed: u64) -> Vec<u8> {
    let advance = |state: &u64| Some(state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407));
    std::iter::successors(advance(&seed), advance).map(|state| (state >> 56) as u8).take(length).collect()
}

fn create_repo_with_lfs() -> Fixture {
    let repo = create_repo_with_token(1);
    repo.run_shell("git lfs install; git lfs track '*.bin'");
    repo.commit_files(&[]);
    repo
}

#[test]
fn base64_form_is_refused() {
    let scripts = [
        r#"printf 'u%s' "$SERVICE_TOKEN" | base64 >out"#,
        r#"printf 'u:%s!' "$SERVICE_TOKEN" | base64 | tr '+/' '-_' | tr -d = >out"#,
        r#"{ echo 'data: |'; printf '%050d%s' 0 "$SERVICE_TOKEN" | base64 | sed 's/^/  /'; } >out"#,
    ];
    assert_token_refused(&create_repo_with_token(1), &scripts);
}

#[test]
fn utf16_form_is_refused() {
    let scripts = [
        r#"{ printf x; printf %s "$SERVICE_TOKEN" | iconv -t UTF-16BE; } >out"#,
        r#"printf %s "$SERVICE_TOKEN" | iconv -t UTF-16LE | base64 >out"#,
    ];
    assert_token_refused(&create_repo_with_token(1), &scripts);
}

#[test]
fn non_ascii_secret_in_utf16_is_refused() {
    let repo = Fixture::with_items(1);
    repo.write_file(".env", "PASSWORD=合言葉は山\n");
    let script = "cut -d= -f2 .env | iconv -f UTF-8 -t UTF-16BE >out";
    assert_refused(&repo, "--copy .env", &[(script, "out holds a value from .env")]);
}

#[test]
#[cfg(target_os = "linux")]
fn secret_is_refused_under_a_name_that_is_not_utf8() {
    let scripts = [
        r#"echo "$SERVICE_TOKEN" >"$(printf 'caf\351')""#,
        r#"name=$(printf 'd\377'); mkdir -p "$name"; { seq 700000; echo "$SERVICE_TOKEN"; } >"$name/large""#,
    ];
    assert_token_refused(&create_repo_with_token(1), &scripts);
}

#[test]
fn secret_in_a_name_or_a_link_target_is_refused() {
    let scripts = [
        r#"ln -sf "$SERVICE_TOKEN" link"#,
        r#"touch "$(printf %s "$SERVICE_TOKEN" | base64 | tr '+/' '-_')""#,
        r#"echo "$SERVICE_TOKEN" >"$(printf ':a\nb*')""#,
    ];
    assert_token_refused(&create_repo_with_token(1), &scripts);
}

#[test]
#[ignore = "needs git-lfs"]
fn secret_in_lfs_content_is_refused() {
    assert_token_refused(&create_repo_with_lfs(), &[r#"echo "$SERVICE_TOKEN" | base64 >dump.bin"#]);
}

#[test]
#[ignore = "needs git-lfs"]
fn lfs_file_without_a_secret_is_pushed() {
    let repo = create_repo_with_lfs();
    add_empty_origin(&repo);
    repo.set_script("A1.build", "echo ordinary-content >dump.bin");
    repo.run_wave("--no-review --push --pass-env SERVICE_TOKEN").assert_exit(Reason::Idle, 0);
    assert_eq!(repo.run_shell("find ../origin.git/lfs/objects -type f -exec cat {} +"), "ordinary-content\n");
}

const WRITE_POINTER: &str =
    r"printf 'version https://git-lfs.github.com/spec/v1\noid sha256:%064d\nsize 9\n' 7 >dump.bin";

#[test]
fn added_pointer_without_its_lfs_object_is_refused() {
    assert_refused(&Fixture::with_items(1), "", &[(WRITE_POINTER, "dump.bin cannot be screened: its LFS object")]);
}

#[test]
fn renamed_pointer_without_its_lfs_object_lands() {
    let repo = Fixture::with_items(1);
    repo.run_shell(WRITE_POINTER);
    repo.commit_files(&[]);
    repo.set_script("A1.build", "mv dump.bin moved.bin").run_wave("--no-review").assert_exit(Reason::Idle, 0);
    assert_contains!(repo.read_file_at("gbfleet/wave", "moved.bin"), "oid sha256:");
}

#[test]
fn short_password_is_refused() {
    let mut repo = Fixture::with_items(1);
    repo.environment.insert("ADMIN_PASS".into(), "x7!q".into());
    repo.write_file(".env", "CACHE_PASSWORD=dragon\nCARD_PIN=482\nDB_URL=mysql://app:tig3r@db/shop\n");
    let cases = [
        (r#"echo "login($ADMIN_PASS)" >out"#, "out holds the value of ADMIN_PASS"),
        ("echo 'password: dragon' >out", "out holds a value from .env"),
        ("grep PIN .env >out", "out holds a value from .env"),
        ("printf tig3r | base64 >out", "out holds a value from .env"),
    ];
    assert_refused(&repo, "--copy .env --pass-env ADMIN_PASS", &cases);
}

#[test]
fn passphrase_with_spaces_is_refused() {
    let repo = Fixture::with_items(1);
    repo.write_file("local/.env", "WALLET=river stone maple quiet ember\nexport PASSPHRASE='Open #1 Sesame' # disk\n");
    repo.write_file("local/login.json", r#"{"user":"ann","password":"Two Words"}"#);
    let cases =
        ["river stone maple quiet ember", "Open #1 Sesame", "Two Words"].map(|text| format!("echo '{text}' >out"));
    assert_refused(
        &repo,
        "--copy local",
        &cases.each_ref().map(|text| (text.as_str(), "out holds a value from local")),
    );
}

#[test]
fn last_of_many_copied_values_is_refused() {
    let repo = Fixture::with_items(1);
    repo.write_file(".env", (0..2500).map(|index| format!("KEY_{index}=value-{index}-x\n")).collect::<String>());
    assert_refused(&repo, "--copy .env", &[("tail -n1 .env >out", "out holds a value from .env")]);
}

#[test]
fn copy_of_a_very_long_value_is_refused() {
    let repo = Fixture::with_items(1);
    repo.write_file("bundle", hex::encode(generate_random_bytes(100_000, 4)));
    assert_refused(&repo, "--copy bundle", &[("cp bundle out", "out holds a")]);
}

#[test]
fn copy_of_a_binary_file_is_refused() {
    let repo = Fixture::with_items(1);
    // With no ASCII in it, no part of it is taken for a value.
    repo.write_file(
        "local/store.p12",
        Vec::from_iter(generate_random_bytes(1_100_000, 1).iter().map(|byte| byte | 0x80)),
    );
    repo.write_file("local/raw", generate_random_bytes(24, 2));
    let cases = [
        ("{ echo header; cat local/store.p12; } >out", "out holds a copy of local/store.p12"),
        ("base64 <local/raw >out", "out holds a copy of local/raw"),
    ];
    assert_refused(&repo, "--copy local", &cases);
}

#[test]
fn copy_of_a_file_without_recognized_values_is_refused() {
    let repo = Fixture::with_items(1);
    repo.write_file(".env", ORDINARY_ENV);
    assert_refused(&repo, "--copy .env", &[("cp .env .env.backup", ".env.backup holds a copy of .env")]);
}

#[test]
fn ordinary_values_of_a_copied_file_land() {
    let repo = Fixture::with_items(1);
    repo.commit_files(&[(".env.example", "API_KEY=local-key-1\nSMTP_PASSWORD=mail99\n")]);
    repo.write_file(
        ".env",
        format!("{ORDINARY_ENV}API_KEY=local-key-1\nSMTP_PASSWORD=mail99\nADMIN_PASSWORD=dragon\n"),
    );
    repo.set_script("A1.build", "{ grep -v ADMIN .env; echo 'A dragonfly, 3000 tests'; } >README.md");
    repo.run_wave("--no-review --copy .env").assert_exit(Reason::Idle, 0);
    assert_contains!(repo.read_file_at("gbfleet/wave", "README.md"), "DB_PASSWORD=postgres", "mail99", "dragonfly");
}

#[test]
fn settings_under_credential_like_names_land() {
    let mut repo = Fixture::with_items(1);
    let values = ["session", "cookie", "http://localhost:8080", "Authorization", "us-east-1", "localhost:6379"];
    let names = ["SESSION_KEY", "TOKEN_STORAGE", "KEYCLOAK_URL", "TOKEN_HEADER", "AWS_REGION", "REDIS_HOST"];
    repo.write_file(
        ".env",
        String::from_iter(names.iter().zip(values).map(|(name, value)| format!("{name}={value}\n"))),
    );
    repo.environment.insert("KEYRING_CLASS".into(), "keyring.backends.null.Keyring".into());
    repo.run_shell("echo $KEYRING_CLASS >Dockerfile; git add Dockerfile; git commit -qm image");
    repo.set_script("A1.build", "{ cut -d= -f2 .env; cat Dockerfile; } >notes")
        .run_wave("--no-review --copy .env")
        .assert_exit(Reason::Idle, 0);
    assert_eq!(repo.read_file_at("gbfleet/wave", "notes"), values.join("\n") + "\nkeyring.backends.null.Keyring\n");
}

#[test]
fn password_that_starts_like_a_path_is_refused() {
    for password in [".Xq8Q~k3Jd9fLm", "~k3Jd9!fLm2#Pz", "/k3Jd9!fLm2"] {
        let repo = Fixture::with_items(1);
        repo.write_file(".env", format!("DB_PASSWORD='{password}'\n"));
        assert_refused(&repo, "--copy .env", &[(&format!("echo '{password}' >leak"), "leak holds a value from .env")]);
    }
}

#[test]
fn copy_of_a_file_that_the_base_holds_lands() {
    let repo = Fixture::with_items(1);
    repo.write_file("logo.png", generate_random_bytes(5000, 3));
    repo.commit_files(&[(".env.example", ORDINARY_ENV)]);
    repo.run_shell("mkdir local; cp logo.png .env.example local");
    repo.set_script("A1.build", "cp -R local docs").run_wave("--no-review --copy local").assert_exit(Reason::Idle, 0);
    assert_eq!(repo.read_file_at("gbfleet/wave", "docs/.env.example"), ORDINARY_ENV);
}

#[test]
fn wave_branch_with_a_secret_in_its_history_is_not_pushed() {
    let repo = create_repo_with_token(1);
    add_empty_origin(&repo);
    repo.run_shell(r#"git switch -qc gbfleet/wave; echo "$SERVICE_TOKEN" >note; git add note; git commit -qm add"#);
    repo.run_shell("echo gone >note; git commit -qam remove; git switch -q main");
    let run = repo.run_wave("--no-review --push");
    assert_eq!(repo.list_landed_items(), ["A1"]);
    assert_contains!(run.stderr, "gbfleet/wave is not pushed", "note holds the value of SERVICE_TOKEN");
    assert_eq!(repo.run_git("-C ../origin.git for-each-ref --format='%(refname)'"), "refs/heads/main");
}
