fn main() -> std::process::ExitCode {
    dlqd::cli::main()
}
