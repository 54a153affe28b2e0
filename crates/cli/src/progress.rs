//! Shows moves as they run: a bar for each guest on a terminal, and plain lines anywhere else.

use std::collections::HashMap;
use std::io::IsTerminal;

use drover_api::kvm::migration::Operation;
use drover_api::kvm::{Migration, MigrationStatus};
use drover_api::units;
use indicatif::{MultiProgress, ProgressBar, ProgressDrawTarget, ProgressStyle};
use kube::ResourceExt;

use crate::output::{Format, or_dash, say};

const TEMPLATE: &str = "{prefix:28!} [{bar:24}] {wide_msg}";

pub struct Progress {
    format: Format,
    terminal: Option<MultiProgress>,
    /// By Migration.
    shown: HashMap<String, (Operation, ProgressBar)>,
    pub completed: usize,
}

impl Progress {
    pub fn new(format: Format) -> Self {
        let is_terminal = format == Format::Text && std::io::stdout().is_terminal();
        let terminal = is_terminal.then(|| MultiProgress::with_draw_target(ProgressDrawTarget::stdout()));
        Self { format, terminal, shown: HashMap::new(), completed: 0 }
    }

    pub fn note(&self, line: &str) {
        match (&self.terminal, self.format) {
            (Some(bars), _) => bars.suspend(|| say(line)),
            (None, Format::Text) => say(line),
            (None, Format::Json) => {}
        }
    }

    pub fn update(&mut self, migration: &Migration) {
        let (Some(status), operation) = (&migration.status, migration.operation()) else { return };
        let Some(guest) = &status.instance_name else { return };
        let label = format!("{guest} -> {}", or_dash(migration.destination()));
        let new = || {
            (Operation::Pending, self.terminal.as_ref().map_or_else(ProgressBar::hidden, |bars| bars.add(bar(&label))))
        };
        let (shown, bar) = self.shown.entry(migration.name_any()).or_insert_with(new);
        let (before, bar) = (std::mem::replace(shown, operation), bar.clone());

        if operation.is_final() && !before.is_final() {
            self.completed += usize::from(operation == Operation::Completed);
            // Finished moves become ordinary lines, so that a large host does not outgrow the screen.
            bar.finish_and_clear();
            self.note(&format!("{label:28} {}", result(operation, status)));
        } else if self.terminal.is_some() {
            let bytes = |quantity: &Option<String>| quantity.as_deref().and_then(units::bytes).unwrap_or(0);
            let total = bytes(&status.statistics.data_total);
            bar.set_length(total.max(1));
            bar.set_position(total.saturating_sub(bytes(&status.statistics.data_remaining)));
            bar.set_message(activity(status));
        } else if before == Operation::Pending && operation != before {
            self.note(&format!("{label:28} started"));
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        _ = self.terminal.as_ref().map(MultiProgress::clear);
    }
}

fn bar(label: &str) -> ProgressBar {
    let style =
        ProgressStyle::with_template(TEMPLATE).unwrap_or_else(|_| ProgressStyle::default_bar()).progress_chars("=> ");
    ProgressBar::new(1).with_style(style).with_prefix(label.to_owned())
}

fn mib(quantity: Option<&String>) -> u64 {
    quantity.and_then(|quantity| units::bytes(quantity)).unwrap_or(0) / units::MIB
}

pub fn activity(status: &MigrationStatus) -> String {
    let stats = &status.statistics;
    let rate = mib(stats.mem_bps.as_ref()) + mib(stats.disk_bps.as_ref());
    let throttle = stats.auto_converge_throttle.as_ref().filter(|percent| *percent != "0");
    let throttle = throttle.map_or_default(|percent| format!(", throttled {percent}%"));
    match (status.operation, stats.mem_iteration.unwrap_or(0)) {
        (Some(Operation::Finishing), _) => "finishing".into(),
        (_, 0) if mib(stats.disk_total.as_ref()) > 0 => format!("copying disks, {rate} MiB/s"),
        (_, 0) => "setting up".into(),
        (_, pass) => format!("pass {pass}, {rate} MiB/s, {} MiB left{throttle}", mib(stats.data_remaining.as_ref())),
    }
}

fn result(operation: Operation, status: &MigrationStatus) -> String {
    let stats = &status.statistics;
    match (operation, &stats.time_elapsed, &stats.downtime) {
        (Operation::Completed, Some(elapsed), Some(pause)) => {
            format!("moved in {elapsed}, {} MiB sent, paused {pause}", mib(stats.data_processed.as_ref()))
        }
        (Operation::Completed, ..) => "moved".into(),
        (Operation::Cancelled, ..) => format!("cancelled: {}", or_dash(status.err_msg.as_ref())),
        _ => format!("failed: {}", or_dash(status.err_msg.as_ref())),
    }
}
