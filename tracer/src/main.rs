fn main() -> std::process::ExitCode {
    viptrace::cli::main()
}
