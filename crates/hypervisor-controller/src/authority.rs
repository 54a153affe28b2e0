//! The CA for gRPC: kept in a Secret, made if there is none, and published in a ConfigMap of the same name.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use drover_rpc::credentials::{self, Source};
use drover_rpc::tls::{CLIENT_NAME, ENROLMENT_NAME, Identity};
use drover_runtime::{Failure, Runtime};
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::Api;
use kube::api::{Patch, PatchParams, PostParams};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose,
    PublicKeyData,
};
use serde_json::json;
use time::OffsetDateTime;

const CA_LIFETIME: Duration = Duration::from_hours(24 * 3650);
/// A new certificate starts this much of its life early, for hosts whose clocks are behind.
const BACKDATING: f64 = 0.05;

pub enum Role<'a> {
    /// May only serve, under the host's name.
    Agent(&'a str),
    /// May only call agents.
    Controller,
    /// Calls agents, and serves enrolment.
    Registrar,
}

pub struct Authority {
    issuer: Issuer<'static, KeyPair>,
    /// What everyone trusts, in PEM.
    bundle: String,
    /// Goes after each certificate, if the CA is an intermediate one.
    chain: String,
    lifetime: Duration,
}

fn valid_for(names: Vec<String>, lifetime: Duration) -> Result<CertificateParams, rcgen::Error> {
    let common_name = names.first().cloned().unwrap_or_else(|| "Drover CA".into());
    let mut params = CertificateParams::new(names)?;
    params.distinguished_name.push(DnType::CommonName, common_name);
    params.not_before = OffsetDateTime::now_utc() - lifetime.mul_f64(BACKDATING);
    params.not_after = OffsetDateTime::now_utc() + lifetime;
    Ok(params)
}

fn new_secret(name: &str) -> anyhow::Result<Secret> {
    let (key, mut params) = (KeyPair::generate()?, valid_for(Vec::new(), CA_LIFETIME)?);
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    let data = json!({"tls.crt": params.self_signed(&key)?.pem(), "tls.key": key.serialize_pem()});
    Ok(serde_json::from_value(json!({"metadata": {"name": name}, "type": "kubernetes.io/tls", "stringData": data}))?)
}

impl Authority {
    pub async fn load(runtime: &Runtime, name: &str, lifetime: Duration) -> anyhow::Result<Self> {
        let secrets = Api::<Secret>::namespaced(runtime.client.clone(), &runtime.namespace);
        if secrets.get_opt(name).await?.is_none()
            && let Err(error) = secrets.create(&PostParams::default(), &new_secret(name)?).await
            // Another replica may have been quicker.
            && error.reason().is_some()
        {
            return Err(error.into());
        }
        let data = secrets.get(name).await?.data.unwrap_or_default();
        let text = |key: &str| data.get(key).map(|bytes| String::from_utf8_lossy(&bytes.0).into_owned());
        let (certificate, key) = text("tls.crt").zip(text("tls.key")).context("tls.crt or tls.key is missing")?;
        let authority = Self::new(&certificate, &key, text("ca.crt"), lifetime)?;

        let published = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": {"ca.crt": authority.bundle}});
        let config_maps = Api::<ConfigMap>::namespaced(runtime.client.clone(), &runtime.namespace);
        config_maps.patch(name, &PatchParams::apply("drover").force(), &Patch::Apply(published)).await?;
        Ok(authority)
    }

    fn new(certificate: &str, key: &str, roots: Option<String>, lifetime: Duration) -> Result<Self, rcgen::Error> {
        let issuer = Issuer::from_ca_cert_pem(certificate, KeyPair::from_pem(key)?)?;
        let (bundle, chain) =
            roots.map_or_else(|| (certificate.into(), String::new()), |roots| (roots, certificate.into()));
        Ok(Self { issuer, bundle, chain, lifetime })
    }

    pub fn issue(&self, key: &impl PublicKeyData, role: &Role) -> Result<String, rcgen::Error> {
        use ExtendedKeyUsagePurpose::{ClientAuth, ServerAuth};
        let (names, usages) = match role {
            Role::Agent(host) => (vec![*host], vec![ServerAuth]),
            Role::Controller => (vec![CLIENT_NAME], vec![ClientAuth]),
            Role::Registrar => (vec![CLIENT_NAME, ENROLMENT_NAME], vec![ClientAuth, ServerAuth]),
        };
        let mut params = valid_for(names.into_iter().map(str::to_owned).collect(), self.lifetime)?;
        params.extended_key_usages = usages;
        params.use_authority_key_identifier_extension = true;
        Ok(params.signed_by(key, &self.issuer)?.pem() + &self.chain)
    }
}

/// This controller's own certificate.
pub struct SelfIssued(pub Arc<Authority>);

impl Source for SelfIssued {
    async fn refresh(&self, current: Option<&Identity>) -> Result<Identity, credentials::Error> {
        if let Some(current) = current.filter(|current| !current.is_due_for_renewal()) {
            return Ok(current.clone());
        }
        let key = KeyPair::generate()?;
        Ok(Identity {
            ca: self.0.bundle.clone(),
            certificate: self.0.issue(&key, &Role::Registrar)?,
            key: key.serialize_pem(),
        })
    }
}
