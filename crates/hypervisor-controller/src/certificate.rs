//! libvirt's certificate for each host: asked of cert-manager, and carried to the host's own agent.

use std::collections::BTreeSet;
use std::net::IpAddr;

use drover_api::condition::Finding;
use drover_api::kvm::hypervisor::{CERTIFICATE_REQUESTED, TLS_CERTIFICATE_INSTALLED};
use drover_api::kvm::{Hypervisor, HypervisorStatus};
use drover_api::naming::MANAGED_BY;
use drover_fleet::HostView;
use drover_rpc::v1::InstallCertificateRequest;
use drover_runtime::{Next, Reconciler, is_owned_by, secret_value};
use futures::StreamExt;
use futures::stream::select_all;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::api::{ApiResource, DeleteParams, DynamicObject, GroupVersionKind, ObjectMeta, Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde_json::{Value, json};

use crate::Context;
use crate::memo::{KEEP_A_NO, Memo};

const SECRET_PREFIX: &str = "tls-libvirt-";

pub async fn run(context: &Context) {
    let issued =
        context.secrets.changes().filter_map(async |it| it.name_any().strip_prefix(SECRET_PREFIX).map(str::to_owned));
    let kind = ApiResource::from_gvk(&GroupVersionKind::gvk("cert-manager.io", "v1", "Certificate"));
    let api = Api::namespaced_with(context.runtime.client.clone(), &context.runtime.namespace, &kind);
    let certificates = Certificates { context, api, requested: Memo::default(), installed: Memo::default() };
    let wake = select_all([issued.boxed(), context.news(), context.reconfigured()]);
    context.runtime.reconcile(&certificates, &context.hypervisors, wake).await;
}

struct Certificates<'a> {
    context: &'a Context,
    api: Api<DynamicObject>,
    requested: Memo<(), String>,
    installed: Memo<i64, String>,
}

impl Reconciler for Certificates<'_> {
    type Object = Hypervisor;
    type Error = kube::Error;

    const HEADLINE: &'static str = TLS_CERTIFICATE_INSTALLED;
    const ROUTINE: &'static [&'static str] = &["Ready", "NotIssued"];
    const CONCURRENCY: u16 = 16;

    async fn reconcile(&self, hypervisor: &Hypervisor, status: &mut HypervisorStatus) -> kube::Result<Next> {
        let (name, spec) = (hypervisor.name_any(), &hypervisor.spec);
        let (certificate, secret_name) = (format!("libvirt-{name}"), format!("{SECRET_PREFIX}{name}"));
        let view = self.context.fleet.live_view(&name).ok();
        if !spec.create_cert_manager_certificate && status.conditions.get(CERTIFICATE_REQUESTED).is_some() {
            // One of that name that is not ours is why a request may have failed.
            if self.api.get_opt(&certificate).await?.is_some_and(|found| is_owned_by(&found, hypervisor)) {
                self.api.delete_opt(&certificate, &DeleteParams::default()).await?;
            }
            status.conditions.remove(CERTIFICATE_REQUESTED);
        } else if let Some(view) = view.as_ref().filter(|_| spec.create_cert_manager_certificate) {
            let finding = match self.request(hypervisor, view, &certificate, &secret_name).await {
                Ok(()) => Finding::yes("Requested", format!("See the Certificate {certificate}")),
                Err(error) => Finding::no("Failed", error),
            };
            status.conditions.set(CERTIFICATE_REQUESTED, finding);
        }

        match (self.context.secrets.get(&secret_name).filter(|_| spec.install_certificate), view) {
            (Some(secret), Some(view)) => self.install(hypervisor, &view, &secret, status).await,
            (Some(_), None) => {}
            (None, _) if spec.install_certificate && spec.create_cert_manager_certificate => {
                let waiting = Finding::no("NotIssued", format!("cert-manager has not made the Secret {secret_name}"));
                status.conditions.set(TLS_CERTIFICATE_INSTALLED, waiting);
            }
            (None, _) => {
                status.conditions.remove(TLS_CERTIFICATE_INSTALLED);
                status.certificate_expiry = None;
            }
        }
        let is_in_use =
            [CERTIFICATE_REQUESTED, TLS_CERTIFICATE_INSTALLED].iter().any(|it| status.conditions.get(it).is_some());
        Ok(if is_in_use { Next::After(KEEP_A_NO) } else { Next::OnChange })
    }
}

impl Certificates<'_> {
    async fn request(&self, hypervisor: &Hypervisor, view: &HostView, name: &str, secret: &str) -> Result<(), String> {
        let (settings, named) =
            (self.context.settings.current(), ObjectMeta { name: Some(name.into()), ..Default::default() });
        // From the operator's own objects, but for the name that libvirt's peers will ask for.
        let status = hypervisor.status.as_ref();
        let addresses = [status.and_then(|it| it.agent_address.as_deref()), Some(&view.host.libvirt_address)];
        let names = addresses.into_iter().flatten().map(drover_rpc::host_of).chain([&*view.name]);
        let names: BTreeSet<_> = names.chain(status.and_then(|it| it.migration_address.as_deref())).collect();
        let (ips, dns_names): (Vec<_>, Vec<_>) = names.into_iter().partition(|name| name.parse::<IpAddr>().is_ok());
        let manifest: Value = json!({
            "apiVersion": "cert-manager.io/v1",
            "kind": "Certificate",
            "metadata": self.context.runtime.scope.child_of(hypervisor, named),
            "spec": {
                "secretName": secret,
                "issuerRef": {"name": settings.certificate_issuer, "kind": settings.certificate_issuer_kind},
                "subject": {"organizations": ["drover"]},
                "dnsNames": dns_names,
                "ipAddresses": ips,
                // libvirt insists on key encipherment, which needs RSA.
                "privateKey": {"algorithm": "RSA", "size": 3072, "rotationPolicy": "Always"},
                "usages": ["digital signature", "key encipherment", "server auth", "client auth"],
            },
        });
        let apply = async {
            let found = self.api.get_opt(name).await.map_err(|error| error.to_string())?;
            if found.is_some_and(|found| !is_owned_by(&found, hypervisor)) {
                return Err(format!("the Certificate {name} is someone else's; delete it, or go on using it"));
            }
            match self.api.patch(name, &PatchParams::apply(MANAGED_BY), &Patch::Apply(&manifest)).await {
                Err(kube::Error::Api(status)) if status.code == 404 => Err("cert-manager is not installed".into()),
                Err(kube::Error::Api(status)) => Err(status.message),
                applied => applied.map(drop).map_err(|error| error.to_string()),
            }
        };
        self.requested.get(&view.name, (hypervisor.metadata.generation, manifest.to_string()), apply).await
    }

    async fn install(&self, hypervisor: &Hypervisor, view: &HostView, secret: &Secret, status: &mut HypervisorStatus) {
        let replace_foreign = hypervisor.spec.replace_certificate;
        let send = async {
            let text = |key| {
                let bytes = secret_value(secret, key).ok_or(format!("it has no {key}"))?;
                String::from_utf8(bytes.into()).map_err(|_| format!("its {key} is not PEM"))
            };
            let (ca, certificate, key) = (text("ca.crt")?, text("tls.crt")?, text("tls.key")?);
            let request = InstallCertificateRequest { ca, certificate, key, replace_foreign };
            let call = async { self.context.fleet.agent(&view.name)?.install_certificate(request).await };
            call.await.map_err(|error| error.to_string())
        };
        let question = (secret.resource_version(), replace_foreign, &view.system.boot_id);
        let finding = match self.installed.get(&view.name, question, send).await.map(Timestamp::from_second) {
            Ok(expiry) => {
                status.certificate_expiry = expiry.ok().map(Time);
                Finding::yes("Ready", format!("libvirt and QEMU use the Secret {}", secret.name_any()))
            }
            Err(error) => {
                Finding::no("NotInstalled", format!("The Secret {} cannot be installed: {error}", secret.name_any()))
            }
        };
        status.conditions.set(TLS_CERTIFICATE_INSTALLED, finding);
    }
}
