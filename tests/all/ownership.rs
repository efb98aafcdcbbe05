//! Nothing is removed or replaced but what undrift wrote, and no failed write passes for a good one.

use std::fs;

use crate::support::*;

const RUN: &str = "run --input field.parquet --model model --out out";

fn folder() -> Folder {
    let folder = Folder::with_model();
    write_parquet(&folder.path("field.parquet"), &Log::healthy(2, 2, 900).batch());
    folder
}

#[test]
fn the_users_files_in_an_output_folder_outlast_every_run() {
    let folder = folder();
    let own = [
        "checkpoints/best.checkpoint",
        "checkpoints/7.checkpoint",
        "checkpoints/optimizer.state",
        "checkpoints/model-final.state",
        "checkpoints/notes.tmp",
        "checkpoints/meal.prepared",
        "alarms/.git/HEAD",
        "corrected/.gitignore",
        "corrected/2027-01-15/.notes",
        ".staging/upload.tmp",
        "report.html",
    ];
    own.iter().for_each(|name| folder.write(&format!("out/{name}"), name));
    for flags in ["--set output.by_date=true", "--set output.by_date=true", "--overwrite --devices unit-000"] {
        folder.undrift(&format!("{RUN} {flags}")).ok();
        for name in own {
            assert_eq!(fs::read_to_string(folder.path("out").join(name)).unwrap(), name);
        }
    }
    assert_eq!(Table::read(&folder.path("out/corrected/part-00000000.parquet")).len(), 2 * ROWS);
    assert_eq!(files_in(&folder.path("out/corrected/2027-01-15")).len(), 1);
}

#[test]
fn a_file_that_only_has_one_of_our_names_is_not_replaced() {
    let rows = fs::read(folder().path("field.parquet")).unwrap();
    for (name, bytes) in [
        ("corrected/part-00000000.parquet", &rows[..]),
        ("corrected/part-00000000.csv", b"a,b\n1,2\n"),
        ("checkpoints/00000001.checkpoint", b"the weights of a network"),
        ("run.json", br#"{"version": 1, "learning_rate": 0.1}"#),
        (".lock", b"held by the nightly job"),
    ] {
        let folder = folder();
        folder.write(&format!("out/{name}"), bytes);
        assert_eq!(folder.undrift(RUN).code, 1);
        folder.undrift(&format!("{RUN} --overwrite")).refused(1, &[name, "not undrift's"]);
        assert_eq!(fs::read(folder.path("out").join(name)).unwrap(), bytes);
    }
    let folder = folder();
    folder.undrift(RUN).ok();
    folder.write(
        "out/corrected/kept/part-00000000.parquet",
        fs::read(folder.path("out/corrected/part-00000000.parquet")).unwrap(),
    );
    folder.undrift(&format!("{RUN} --overwrite")).refused(1, &["kept/part-00000000.parquet", "not undrift's"]);
}

#[test]
fn a_model_or_a_report_replaces_only_another() {
    let folder = folder();
    folder.undrift(RUN).ok();
    for (name, command) in [
        ("notes.csv", "train field.parquet --model notes.csv"),
        ("notes.csv", "run --input field.parquet --model model --out other --save-model notes.csv"),
        ("out/report.html", "report out"),
        ("README.md", "evaluate --experiments ."),
    ] {
        folder.write(name, "mine");
        folder.undrift(command).refused(2, &[name, "would be overwritten"]);
        assert_eq!(fs::read_to_string(folder.path(name)).unwrap(), "mine");
    }
    for _ in 0..2 {
        folder.undrift("report out --out page.html").ok();
    }
}

/// As a network file system does when its server is full: the write succeeds, and `close` fails.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
#[test]
fn an_error_on_closing_a_file_fails_the_run_and_commits_nothing() {
    const LIBRARY: &str = r#"
        #include <errno.h>
        #include <fcntl.h>
        #include <stdio.h>
        #include <stdlib.h>
        #include <string.h>
        #include <sys/syscall.h>
        #include <unistd.h>
        int close(int file) {
            char link[64], path[4096] = {0};
            snprintf(link, sizeof link, "/proc/self/fd/%d", file);
            int fails = readlink(link, path, sizeof path - 1) > 0 && strstr(path, getenv("FAILING"))
                && (fcntl(file, F_GETFL) & (O_ACCMODE | O_APPEND)) == O_WRONLY;
            int outcome = syscall(SYS_close, file);
            return fails ? (errno = ENOSPC, -1) : outcome;
        }"#;
    let folder = folder();
    folder.write("full.c", LIBRARY);
    let mut compiler = std::process::Command::new("cc");
    finish(compiler.current_dir(folder.path("")).args(["-shared", "-fPIC", "-o", "full.so", "full.c"])).ok();
    for (failing, format) in [
        ("/devices-", "parquet"),
        ("/fleet-", "parquet"),
        (".checkpoint", "parquet"),
        ("-0-1.tmp", "parquet"),
        ("-0-1.tmp", "arrow"),
        ("-0-1.tmp", "csv"),
    ] {
        let mut command = folder.command(&format!("{RUN} --workers 1 --set output.files={format}"));
        finish(command.env("LD_PRELOAD", folder.path("full.so")).env("FAILING", failing))
            .refused(1, &["cannot write", failing, "No space left"]);
        assert!(!folder.path("out/checkpoints/00000001.checkpoint").exists());
    }
    assert_eq!(folder.undrift(&format!("{RUN} --json")).ok().json()["rows_out"], 4 * ROWS);
}
