//! Which objects belong to this installation of a controller.

use std::collections::BTreeMap;

use drover_api::naming::{MANAGED_BY, MANAGED_BY_LABEL};
use kube::Resource;
use kube::api::ObjectMeta;
use kube::runtime::watcher;

#[derive(Clone, Debug, clap::Args)]
pub struct Scope {
    /// Handle only objects whose label `controller-instance` has this value. If unset, only those without the label.
    #[arg(long, env = "CONTROLLER_INSTANCE")]
    controller_instance: Option<String>,
    /// The prefix of the keys `controller-instance`, `exclude` and `config-enabled`.
    #[arg(long, default_value = "c5c3.io")]
    label_domain: String,
}

impl Scope {
    pub fn instance(&self) -> Option<&str> {
        self.controller_instance.as_deref().filter(|instance| !instance.is_empty())
    }

    pub(crate) fn qualified(&self, key: &str) -> String {
        format!("{}/{key}", self.label_domain)
    }

    fn label(&self) -> String {
        self.qualified("controller-instance")
    }

    /// A label selector for our objects.
    pub fn selector(&self) -> String {
        self.instance().map_or_else(|| format!("!{}", self.label()), |instance| format!("{}={instance}", self.label()))
    }

    pub fn watch(&self) -> watcher::Config {
        watcher::Config::default().labels(&self.selector())
    }

    /// Completes the metadata of an object that we create, and that should go when `owner` does.
    pub fn child_of(&self, owner: &impl Resource<DynamicType = ()>, metadata: ObjectMeta) -> ObjectMeta {
        let owner_references = Some(owner.owner_ref(&()).into_iter().collect());
        ObjectMeta { labels: Some(self.child_labels()), owner_references, ..metadata }
    }

    /// The labels of an object that we create.
    pub fn child_labels(&self) -> BTreeMap<String, String> {
        let instance = self.instance().map(|instance| (self.label(), instance.to_owned()));
        instance.into_iter().chain([(MANAGED_BY_LABEL.into(), MANAGED_BY.into())]).collect()
    }
}
