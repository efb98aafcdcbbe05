//! The `undrift` command.

// The estimator makes many small, short-lived matrices, which this allocator is quick at.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    undrift::command_line()
}
