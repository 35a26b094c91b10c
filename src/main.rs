//! The `dlqd` binary.

fn main() -> std::process::ExitCode {
    dlqd::main()
}
