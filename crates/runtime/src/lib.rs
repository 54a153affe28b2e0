//! What every controller shares.
//!
//! ```text
//! API server --watch--> Cache --changes--> run() --> Reconciler::reconcile --> status, Event, metrics
//! ```
//!
//! A program starts a [`Runtime`], fills its caches, and hands its reconcilers to [`Runtime::lead`].

mod admin;
mod cache;
mod children;
mod kubeconfig;
mod lease;
pub mod metrics;
mod namespaces;
mod reconcile;
mod scope;
mod secrets;
mod settings;
mod wake;

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Context;
pub use drover_egress::{Egress, innermost};
use kube::Client;
use kube::client::ClientBuilder;
use tokio::net::TcpListener;
use tracing::info;
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::prelude::*;

pub use crate::cache::{Cache, Object, key, key_in};
pub use crate::children::{is_owned_by, owners};
pub use crate::kubeconfig::InvalidKubeconfig;
pub use crate::lease::Term;
use crate::metrics::Metrics;
pub use crate::namespaces::{NamespaceFlags, Namespaces};
pub use crate::reconcile::{Failure, Next, Problem, Reconciler, Reported};
pub use crate::scope::Scope;
pub use crate::secrets::{Secrets, secret_value};
pub use crate::settings::{Settings, time_setting};
pub use crate::wake::{edits, wake};

#[derive(Clone, Debug, clap::Args)]
pub struct RuntimeFlags {
    /// The namespace that holds this controller's lease and settings.
    #[arg(long, env = "POD_NAMESPACE", default_value = "drover-system")]
    namespace: String,
    /// Tells replicas apart. A restart under the same name takes the lease back at once. Random if unset.
    #[arg(long, env = "POD_NAME")]
    replica: Option<String>,
    /// Where to serve /metrics, /healthz and /readyz.
    #[arg(long, default_value = "0.0.0.0:8080")]
    admin_address: SocketAddr,
    #[command(flatten)]
    scope: Scope,
    /// The least severe level that is logged.
    #[arg(long, default_value = "info")]
    log_level: tracing::Level,
    /// How log lines are written.
    #[arg(long, default_value = "text", value_parser = ["text", "json"])]
    log_format: String,
}

#[derive(Clone)]
pub struct Runtime {
    pub client: Client,
    pub namespace: String,
    pub scope: Scope,
    pub metrics: Arc<Metrics>,
    /// The controller's name, such as `eviction`.
    pub controller: &'static str,
    replica: String,
    /// The only namespace that this installation looks after, if there is one.
    pub watched: Option<String>,
    ready: Arc<AtomicBool>,
}

impl Runtime {
    /// Sets up logs, the Kubernetes client and the admin port.
    pub async fn start(controller: &'static str, flags: RuntimeFlags) -> anyhow::Result<Self> {
        let logs = tracing_subscriber::fmt().with_max_level(flags.log_level).with_ansi(false).with_target(false);
        // kube's spans only repeat what each line says.
        let no_spans = filter_fn(|metadata| !metadata.is_span());
        if flags.log_format == "json" {
            logs.json().flatten_event(true).finish().with(no_spans).init();
        } else {
            logs.finish().with(no_spans).init();
        }

        let metrics = Arc::new(Metrics::new(controller, flags.scope.instance()));
        let config = kube::Config::infer().await.context("cannot find a cluster")?;
        let client = ClientBuilder::try_from(config)?.with_layer(&metrics.kubernetes_layer("kubernetes")).build();

        let ready = Arc::<AtomicBool>::default();
        let listener = TcpListener::bind(flags.admin_address).await;
        let listener = listener.with_context(|| format!("cannot listen on {}", flags.admin_address))?;
        tokio::spawn(admin::serve(listener, metrics.clone(), ready.clone()));

        let replica = flags.replica.unwrap_or_else(|| uuid::Uuid::new_v4().to_string());
        Ok(Self {
            client,
            namespace: flags.namespace,
            scope: flags.scope,
            metrics,
            controller,
            replica,
            watched: None,
            ready,
        })
    }

    /// Reports ready, waits to become the leader, and then runs `work`. Call it once the caches are full.
    ///
    /// Returns an error the moment that the lease is in doubt, and `work` is dropped wherever it is: reconcilers
    /// store their intent before they act, so the next leader carries on from there.
    pub async fn lead<F: Future<Output = ()>>(&self, work: impl FnOnce(Term) -> F) -> anyhow::Result<()> {
        self.ready.store(true, Ordering::Relaxed);
        let mut lease = lease::Claim::new(self);
        let outcome = {
            let leading = async {
                let term = lease.acquire().await;
                info!(term = term.0, "became the leader");
                self.metrics.leader.set(1);
                tokio::select! {
                    biased;
                    lost = lease.hold() => Err(lost),
                    () = work(term) => Err(anyhow::anyhow!("the reconcilers stopped")),
                }
            };
            tokio::select! {
                outcome = leading => outcome,
                signalled = terminated() => Ok(signalled?),
            }
        };
        if outcome.is_ok() {
            info!("shutting down");
            lease.release().await;
        }
        outcome
    }

    /// The name of this program as a field manager and in Events.
    fn program(&self) -> String {
        format!("drover-{}-controller", self.controller)
    }
}

async fn terminated() -> std::io::Result<()> {
    let mut terminate = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::terminate())?;
    tokio::select! {
        _ = terminate.recv() => Ok(()),
        interrupted = tokio::signal::ctrl_c() => interrupted,
    }
}
