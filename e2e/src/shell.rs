//! Shell commands, and waiting for their answers to change.

use std::fmt::Debug;
use std::io::Write;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

/// Only a failure ever waits this long. The longest good wait is for three emulated Linux guests, which take three
/// minutes to boot on two busy cores. The variable PATIENCE overrides it.
const PATIENCE_SECONDS: u64 = 480;
/// A long wait looks less often, because each run of kubectl takes 0.1 s of CPU from what is awaited.
const SHORTEST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

/// Runs a formatted command that must succeed, and returns what it printed.
#[macro_export]
macro_rules! sh {
    ($($format:tt)*) => { $crate::attempt!($($format)*).success() };
}

/// Runs a formatted command that may fail.
#[macro_export]
macro_rules! attempt {
    ($($format:tt)*) => { $crate::shell::run(&format!($($format)*), "") };
}

#[derive(Debug)]
pub struct Outcome {
    pub command: String,
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

/// `hack/` is on its path, so `lab kill hv1` works.
pub fn command(script: &str) -> Command {
    let mut command = Command::new("bash");
    command.args(["-eo", "pipefail", "-c", script]).current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/.."));
    command.env("PATH", format!("{}/../hack:{}", env!("CARGO_MANIFEST_DIR"), std::env::var("PATH").unwrap()));
    command
}

pub fn run(script: &str, input: &str) -> Outcome {
    let mut child =
        command(script).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    // A command that fails early has not read it, and its own error says more.
    _ = child.stdin.take().unwrap().write_all(input.as_bytes());
    let output = child.wait_with_output().unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).trim().into());
    Outcome { command: script.into(), code: output.status.code().unwrap_or(-1), stdout, stderr }
}

impl Outcome {
    #[track_caller]
    pub fn success(self) -> String {
        assert!(self.code == 0, "`{}` exited with {}:\n{}\n{}", self.command, self.code, self.stdout, self.stderr);
        self.stdout
    }

    /// Asserts that it failed, and that what it printed has `words` in it.
    #[track_caller]
    pub fn fails_with(&self, words: &str) {
        assert!(self.code != 0 && (self.stdout.contains(words) || self.stderr.contains(words)), "{words}: {self:#?}");
    }
}

#[track_caller]
pub fn until(what: &str, mut holds: impl FnMut() -> bool) {
    becomes(&what, || if holds() { what } else { "not yet" });
}

#[track_caller]
pub fn becomes<Wanted: Debug + ?Sized, Seen: PartialEq<Wanted> + Debug>(
    wanted: &Wanted,
    mut look: impl FnMut() -> Seen,
) {
    let patience = std::env::var("PATIENCE").map_or(PATIENCE_SECONDS, |seconds| seconds.parse().unwrap());
    let start = Instant::now();
    loop {
        let seen = look();
        if seen == *wanted {
            return;
        }
        assert!(start.elapsed().as_secs() < patience, "waited in vain for {wanted:?}; the last look gave {seen:?}");
        std::thread::sleep((start.elapsed() / 20).clamp(SHORTEST_PAUSE, LONGEST_PAUSE));
    }
}
