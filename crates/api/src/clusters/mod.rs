//! Kubernetes clusters on Machines, and what goes with them.

pub mod backup;
pub mod cluster;
pub mod provider;
pub mod shared_ip;
pub mod stack;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::CustomResourceExt;

pub use self::backup::EtcdBackup;
pub use self::cluster::KubernetesCluster;
pub use self::provider::KubernetesProvider;
pub use self::shared_ip::ControlPlaneVirtualSharedIP as SharedIp;
pub use self::stack::VitiStack;

pub const VERSION: &str = r"^v?1\.[0-9]{1,3}\.[0-9]{1,3}$";

pub fn crds() -> Vec<CustomResourceDefinition> {
    vec![EtcdBackup::crd(), SharedIp::crd(), KubernetesProvider::crd(), KubernetesCluster::crd(), VitiStack::crd()]
}
