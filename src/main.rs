fn main() -> std::process::ExitCode {
    gbfleet::cli::main()
}
