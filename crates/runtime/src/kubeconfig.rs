//! A client for another cluster, from a kubeconfig that a user wrote. It gives them nothing of the controller's.

use std::io;
use std::time::Duration;

use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::dns::Name;
use hyper_util::rt::TokioExecutor;
use kube::client::ConfigExt;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};
use tower::{BoxError, ServiceBuilder, service_fn};

use crate::{Egress, Runtime};

const MAX_FILE_BYTES: usize = 256 << 10;
/// A watch is otherwise silent, and firewalls between sites forget silent connections.
const KEEPALIVE: Duration = Duration::from_secs(30);

/// Never quotes a credential.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct InvalidKubeconfig(String);

fn invalid(cause: impl std::fmt::Display) -> InvalidKubeconfig {
    InvalidKubeconfig(cause.to_string())
}

/// The first thing in the current context that would run a command, read a file, or get around [`Egress`] or TLS.
fn forbidden_field(file: &Kubeconfig) -> Option<&'static str> {
    let current = file.contexts.iter().find(|named| Some(&named.name) == file.current_context.as_ref())?;
    let context = current.context.as_ref()?;
    let cluster = file.clusters.iter().find(|named| named.name == context.cluster);
    let cluster = cluster.and_then(|named| named.cluster.clone()).unwrap_or_default();
    let user = file.auth_infos.iter().find(|named| Some(&named.name) == context.user.as_ref());
    let user = user.and_then(|named| named.auth_info.clone()).unwrap_or_default();
    let fields = [
        ("exec", user.exec.is_some()),
        ("auth-provider", user.auth_provider.is_some()),
        ("tokenFile", user.token_file.is_some()),
        ("client-certificate", user.client_certificate.is_some()),
        ("client-key", user.client_key.is_some()),
        ("certificate-authority", cluster.certificate_authority.is_some()),
        ("proxy-url", cluster.proxy_url.is_some()),
        ("insecure-skip-tls-verify", cluster.insecure_skip_tls_verify == Some(true)),
    ];
    fields.into_iter().find_map(|(name, is_set)| is_set.then_some(name))
}

async fn read(yaml: &[u8], egress: Egress) -> Result<Config, InvalidKubeconfig> {
    if yaml.len() > MAX_FILE_BYTES {
        return Err(invalid(format!("it is over {} KiB", MAX_FILE_BYTES >> 10)));
    }
    let options = serde_saphyr::options! { coerce_quoted_scalars: true };
    // The parser's own message quotes the text around a mistake, which may be a token.
    let file: Kubeconfig = serde_saphyr::from_slice_with_options(yaml, options).map_err(|error| {
        let place = error.location().map(|at| format!(" (line {}, column {})", at.line(), at.column()));
        invalid(format!("it is not a kubeconfig in UTF-8 YAML{}", place.unwrap_or_default()))
    })?;
    if let Some(field) = forbidden_field(&file) {
        return Err(invalid(format!(
            "it uses {field}; only a token or embedded certificates are allowed, with no proxy"
        )));
    }
    let config = Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await.map_err(invalid)?;
    if config.cluster_url.scheme_str() != Some("https") {
        return Err(invalid("its server is not an https URL"));
    }
    let literal = config.cluster_url.host().and_then(|host| host.trim_matches(['[', ']']).parse().ok());
    literal.and_then(|address| egress.objection(address)).map_or(Ok(config), |objection| Err(invalid(objection)))
}

impl Runtime {
    pub async fn remote_client(&self, kubeconfig: &[u8], egress: Egress) -> Result<Client, InvalidKubeconfig> {
        let config = read(kubeconfig, egress).await?;
        // The addresses that are checked are the ones that are then used, so DNS cannot change its answer in between.
        let resolve = move |name: Name| async move {
            let addresses: Vec<_> = tokio::net::lookup_host((name.as_str(), 0)).await?.collect();
            let objection = addresses.iter().find_map(|address| egress.objection(address.ip()));
            objection.map_or(Ok(addresses.into_iter()), |objection| Err(io::Error::other(objection)))
        };
        let mut tcp = HttpConnector::new_with_resolver(service_fn(resolve));
        tcp.enforce_http(false);
        tcp.set_keepalive(Some(KEEPALIVE));
        let tls = config.rustls_https_connector_with_connector(tcp).map_err(invalid)?;
        let service = ServiceBuilder::new()
            .layer(self.metrics.kubernetes_layer("remote-kubernetes"))
            .layer(config.base_uri_layer())
            .option_layer(config.auth_layer().map_err(invalid)?)
            .layer(config.extra_headers_layer().map_err(invalid)?)
            .map_err(BoxError::from)
            .service(hyper_util::client::legacy::Client::builder(TokioExecutor::new()).build(tls));
        Ok(Client::new(service, config.default_namespace))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn refusal(cluster: &str, user: &str) -> String {
        let yaml = format!(
            "\u{feff}current-context: c\r\ncontexts: [{{name: c, context: {{cluster: k, user: u}}}}]\r\n\
             clusters: [{{name: k, cluster: {{{cluster}}}}}]\r\n\
             users: [{{name: unused, user: {{tokenFile: /a}}}}, {{name: u, user: {{{user}}}}}]\r\n"
        );
        read(yaml.as_bytes(), Egress::default()).await.err().map_or_default(|error| error.0)
    }

    #[tokio::test]
    async fn only_a_self_contained_kubeconfig_is_read() {
        let server = "server: 'https://192.0.2.1'";
        assert_eq!(refusal(server, "token: t").await, "");
        assert_eq!(refusal(&format!("{server}, insecure-skip-tls-verify: 'false'"), "token: t").await, "");
        for field in
            ["exec: {command: a}", "auth-provider: {name: a}", "tokenFile: a", "client-key: a", "client-certificate: a"]
        {
            assert!(refusal(server, field).await.contains(field.split(':').next().unwrap()), "{field}");
        }
        for (cluster, cause) in [
            (&*format!("{server}, certificate-authority: a"), "certificate-authority"),
            (&format!("{server}, proxy-url: 'http://a'"), "proxy-url"),
            (&format!("{server}, insecure-skip-tls-verify: true"), "insecure-skip-tls-verify"),
            ("server: 'http://192.0.2.1'", "https"),
            ("server: 'https://[::1]:6443'", "loopback"),
        ] {
            assert!(refusal(cluster, "token: t").await.contains(cause), "{cluster}");
        }
    }

    #[tokio::test]
    async fn a_mistake_is_placed_but_not_quoted() {
        let refusal = refusal("", "token: [hunter2").await;
        assert!(refusal.contains("line 4") && !refusal.contains("hunter2"), "{refusal}");
    }
}
