fn main() -> std::process::ExitCode {
    kubectl_viptrace::main()
}
