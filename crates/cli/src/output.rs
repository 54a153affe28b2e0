//! Tables and JSON.

use std::fmt::Display;
use std::io::Write;

use comfy_table::{Table, presets};
use drover_api::kvm::eviction::Blocker;
use serde::Serialize;

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
pub enum Format {
    #[default]
    Text,
    Json,
}

impl Format {
    /// Prints `value` as JSON, or calls `text`.
    pub fn print(self, value: &impl Serialize, text: impl FnOnce()) -> anyhow::Result<()> {
        match self {
            Self::Json => say(serde_json::to_string_pretty(value)?),
            Self::Text => text(),
        }
        Ok(())
    }
}

/// Prints a line. A reader that has gone, such as `head`, must not end a drain's report in a panic.
pub fn say(line: impl Display) {
    _ = writeln!(std::io::stdout(), "{line}");
}

/// Prints a table in kubectl's style, unless it has no rows.
pub fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header).add_rows(rows);
    for column in table.column_iter_mut() {
        column.set_padding((0, 3));
    }
    if !table.is_empty() {
        say(table.trim_fmt());
    }
}

pub fn blockers<'a>(blockers: impl IntoIterator<Item = &'a Blocker>) {
    let mut blockers = blockers.into_iter().peekable();
    if blockers.peek().is_some() {
        say("");
    }
    table(
        ["BLOCKED", "REASON", "DETAIL"],
        blockers.map(|blocker| [&blocker.instance, &blocker.reason, &blocker.message].map(String::clone)),
    );
}

pub fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or_else(|| "-".into(), |value| value.to_string())
}
