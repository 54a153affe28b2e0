//! Runs virtual machines that are declared as objects.
//!
//! ```text
//! Application or XKvm -> Machine -> blueprint (class, provider, networks) -> backend -> agent, Proxmox or KubeVirt
//!                                                                              \-> Pool, Volume, Domain
//! ```

mod application;
mod backend;
mod blueprint;
mod class;
mod context;
mod machine;
mod network;
mod provider;
mod restore;
mod seed;
mod xkvm;

use clap::Parser;
use drover_rpc::credentials::CredentialFlags;
use drover_runtime::{Egress, NamespaceFlags, Namespaces, Runtime, RuntimeFlags};

use crate::backend::Backends;
use crate::context::Context;

/// Runs Machines on the fleet, on Proxmox and on KubeVirt.
#[derive(Parser)]
#[command(version)]
struct Flags {
    /// A namespace whose libvirt providers count, besides the controller's own. Can be repeated.
    #[arg(long, value_name = "NAMESPACE")]
    provider_namespace: Vec<String>,
    /// How long a deleted Machine's VM is kept on Proxmox and KubeVirt. Agents have a flag of their own.
    #[arg(long, default_value = "24h", value_name = "TIME")]
    keep_set_aside: jiff::SignedDuration,
    #[command(flatten)]
    egress: Egress,
    #[command(flatten)]
    runtime: RuntimeFlags,
    #[command(flatten)]
    credentials: CredentialFlags,
}

#[tokio::main(worker_threads = 2)]
async fn main() -> anyhow::Result<()> {
    let flags = Flags::parse();
    let mut runtime = Runtime::start("machine", flags.runtime).await?;
    let credentials = flags.credentials.start(None).await?;
    // Addresses and room are shared, so one controller must see every namespace.
    let namespaces = Namespaces::watch(&mut runtime, NamespaceFlags::default()).await;
    let context = &Box::pin(Context::fill(runtime.clone(), &namespaces, flags.provider_namespace)).await;
    let watches = Box::pin(backend::libvirt::Watches::fill(&runtime, &namespaces)).await;
    let (proxmox_configs, kubevirt_configs) = tokio::join!(namespaces.cache(), namespaces.cache());

    let work = async |term| {
        context.addresses.load(&context.machines.all());
        let backends = &Backends {
            libvirt: backend::libvirt::Libvirt::new(context, watches, credentials, term),
            proxmox: backend::proxmox::Proxmox::new(context, proxmox_configs, flags.egress),
            kubevirt: backend::kubevirt::KubeVirt::new(context, kubevirt_configs, flags.egress),
        };
        tokio::join!(
            backends.run(context),
            machine::run(context, backends),
            provider::run(context, backends, flags.keep_set_aside.unsigned_abs()),
            application::run(context, backends),
            class::run(context),
            network::run(context),
            xkvm::run(context),
        );
    };
    Box::pin(runtime.lead(work)).await
}
