//! A cluster's certificate authorities, and what they sign for us. kubeadm signs the rest on each node.

use std::collections::BTreeMap;

use drover_runtime::Problem;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use sha2::{Digest, Sha256};
use time::{Duration, OffsetDateTime};

use crate::context::{Result, Values, invalid};

const CA_LIFETIME: Duration = Duration::days(3650);
const CLIENT_LIFETIME: Duration = Duration::days(365);
/// For nodes whose clocks are behind.
const BACKDATING: Duration = Duration::hours(1);
/// Each one's key in the Secret, and its path under /etc/kubernetes/pki.
pub const FILES: [(&str, &str); 8] = [
    ("ca.crt", "ca.crt"),
    ("ca.key", "ca.key"),
    ("etcd-ca.crt", "etcd/ca.crt"),
    ("etcd-ca.key", "etcd/ca.key"),
    ("front-proxy-ca.crt", "front-proxy-ca.crt"),
    ("front-proxy-ca.key", "front-proxy-ca.key"),
    ("sa.key", "sa.key"),
    ("sa.pub", "sa.pub"),
];

pub type Data = BTreeMap<String, String>;

#[allow(clippy::needless_pass_by_value, reason = "for map_err")]
fn unusable(error: rcgen::Error) -> Problem {
    invalid(format!("The cluster's keys are unusable: {error}"))
}

fn params(name: &str, lifetime: Duration) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    (params.not_before, params.not_after) =
        (OffsetDateTime::now_utc() - BACKDATING, OffsetDateTime::now_utc() + lifetime);
    params
}

pub fn generate() -> Result<Data> {
    let accounts = KeyPair::generate().map_err(unusable)?;
    let mut data =
        Data::from([("sa.key".into(), accounts.serialize_pem()), ("sa.pub".into(), accounts.public_key_pem())]);
    for name in ["ca", "etcd-ca", "front-proxy-ca"] {
        let (key, mut params) = (KeyPair::generate().map_err(unusable)?, params(name, CA_LIFETIME));
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::DigitalSignature];
        data.insert(format!("{name}.crt"), params.self_signed(&key).map_err(unusable)?.pem());
        data.insert(format!("{name}.key"), key.serialize_pem());
    }
    Ok(data)
}

/// An administrator's `ca.crt`, `tls.crt` and `tls.key` under the CA `name`. The `earlier` ones do for half their life.
pub fn client(pki: &Values, name: &str, earlier: Option<&Values>) -> Result<Data> {
    let ca = pki.get(&format!("{name}.crt"))?;
    let kept = || {
        let (earlier, half_life) = (
            earlier.filter(|it| it.optional("ca.crt").as_ref() == Some(&ca))?,
            OffsetDateTime::now_utc() + CLIENT_LIFETIME / 2,
        );
        let certificate = earlier.optional("tls.crt")?;
        let (_, pem) = x509_parser::pem::parse_x509_pem(certificate.as_bytes()).ok()?;
        (pem.parse_x509().ok()?.validity.not_after.to_datetime() > half_life)
            .then_some(certificate)
            .zip(earlier.optional("tls.key"))
    };
    let (certificate, key) = if let Some(kept) = kept() {
        kept
    } else {
        let issuer =
            Issuer::from_ca_cert_pem(&ca, KeyPair::from_pem(&pki.get(&format!("{name}.key"))?).map_err(unusable)?)
                .map_err(unusable)?;
        let (key, mut params) = (KeyPair::generate().map_err(unusable)?, params("drover", CLIENT_LIFETIME));
        params.distinguished_name.push(DnType::OrganizationName, "system:masters");
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        (params.signed_by(&key, &issuer).map_err(unusable)?.pem(), key.serialize_pem())
    };
    Ok([("ca.crt", ca), ("tls.crt", certificate), ("tls.key", key)]
        .map(|(key, text)| (key.into(), text.trim().to_owned() + "\n"))
        .into())
}

/// How a joining node knows the cluster.
pub fn fingerprint(pki: &Values) -> Result<String> {
    let (ca, wrong) = (pki.get("ca.crt")?, || invalid("The cluster's ca.crt is not a certificate"));
    let (_, pem) = x509_parser::pem::parse_x509_pem(ca.as_bytes()).map_err(|_| wrong())?;
    Ok(format!("sha256:{}", hex::encode(Sha256::digest(pem.parse_x509().map_err(|_| wrong())?.public_key().raw))))
}

/// A Machine's join token, as its ID and its secret. It follows from the CA's key, so it needs no storing.
pub fn token(pki: &Values, machine: &str) -> Result<(String, String)> {
    let digest = hex::encode(Sha256::digest(format!("{machine}\0{}", pki.get("ca.key")?)));
    Ok((digest[..6].into(), digest[6..22].into()))
}
