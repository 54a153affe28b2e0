//! `kubectl drover`. It talks to the Kubernetes API only, so it can do nothing that kubectl could not.

mod application;
mod cluster;
mod drain;
mod manifest;
mod migrate;
mod output;
mod plan;
mod progress;
mod status;
mod unfence;
mod upgrade;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use crate::cluster::{Cluster, ClusterFlags};
use crate::output::Format;

/// Drain, update and inspect KVM hosts, and run Kraken applications on them.
#[derive(Parser)]
#[command(name = "kubectl-drover", bin_name = "kubectl drover", version)]
struct Flags {
    #[command(subcommand)]
    command: Command,
    /// How to print the result.
    #[arg(short, long, global = true, value_enum, default_value_t)]
    output: Format,
    #[command(flatten)]
    cluster: ClusterFlags,
}

#[derive(Subcommand)]
enum Command {
    /// Empty a host by live migration, and keep it closed to new guests.
    ///
    /// Exits with 1, and lists the blockers, if some guest cannot move. The drain goes on without this command.
    Drain(drain::DrainFlags),
    /// Reopen a host, and abort its drain if that is still running. No guest moves back.
    Undrain { host: String },
    /// Move one guest.
    Migrate(migrate::MigrateFlags),
    /// Show the hosts, drains and moves.
    Status {
        /// Show only this host, and its guests.
        host: Option<String>,
    },
    /// Say whether each host could be drained now, and if not, why. Exits with 1 if any could not.
    Check {
        /// The hosts to check. [default: all]
        hosts: Vec<String>,
    },
    /// Roll an OS version, or a reboot, through the hosts. With no flags, follow the roll.
    ///
    /// Exits with 1 if a host failed or was skipped. The roll goes on without this command.
    Upgrade(upgrade::UpgradeFlags),
    /// Reopen a fenced host that has returned.
    Unfence { host: String },
    /// Check a Kraken manifest, and list every fault in it. It needs no cluster.
    Validate(application::ManifestFlags),
    /// Create or update the Machines of a Kraken manifest. Those that it no longer has are deleted.
    Apply(application::ApplyFlags),
    /// Delete the Machines of a Kraken manifest.
    Delete(application::ChangeFlags),
    /// Print a completion script for the command kubectl-drover.
    Completions { shell: clap_complete::Shell },
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    match Box::pin(run(Flags::parse())).await {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("error: {}", cluster::explain(&error));
            ExitCode::from(2)
        }
    }
}

/// Returns whether the answer is yes.
async fn run(Flags { command, output, cluster }: Flags) -> anyhow::Result<bool> {
    let connect = Cluster::connect(cluster);
    match command {
        Command::Drain(flags) => drain::drain(&connect.await?, flags, output).await,
        Command::Undrain { host } => drain::undrain(&connect.await?, &host, output).await,
        Command::Migrate(flags) => migrate::migrate(&connect.await?, flags, output).await,
        Command::Status { host } => status::show(&connect.await?, host.as_deref(), output).await.map(|()| true),
        Command::Check { hosts } => {
            let cluster = connect.await?;
            plan::check(&cluster, &cluster.select(&hosts, None).await?, output).await
        }
        Command::Upgrade(flags) => upgrade::upgrade(&connect.await?, flags, output).await,
        Command::Unfence { host } => unfence::unfence(&connect.await?, &host, output).await,
        Command::Validate(flags) => application::validate(&flags, output).await,
        Command::Apply(flags) => application::apply(&connect.await?, flags, output).await,
        Command::Delete(flags) => application::delete(&connect.await?, flags, output).await,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Flags::command(), "kubectl-drover", &mut script);
            output::say(String::from_utf8_lossy(&script));
            Ok(true)
        }
    }
}
