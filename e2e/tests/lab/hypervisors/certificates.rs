//! libvirt's certificates. openssl plays cert-manager's part.

use drover_e2e::guest::assert_unharmed;
use drover_e2e::{Guest, Lab, attempt, becomes, sh, until};
use serde_json::json;

const INSTALLED: &str = "TLSCertificateInstalled";

/// Stores a new certificate for hv2 that is valid for `name`, and returns its serial number.
fn issue(name: &str, days: i32) -> String {
    sh!("cd $DROVER_LAB
         openssl req -new -noenc -newkey rsa:2048 -subj /O=drover -keyout issued.key -addext subjectAltName=DNS:{name} \
             -addext keyUsage=critical,digitalSignature,keyEncipherment -addext extendedKeyUsage=serverAuth,clientAuth \
             -addext basicConstraints=critical,CA:FALSE |
             openssl x509 -req -copy_extensions copy -days {days} -CA libvirt-ca.crt -CAkey libvirt-ca.key -out issued.crt
         kubectl --namespace drover-system create secret generic tls-libvirt-hv2 --dry-run=client -o json \
             --from-file=ca.crt=libvirt-ca.crt,tls.crt=issued.crt,tls.key=issued.key | kubectl apply -f - >&2
         openssl x509 -in issued.crt -noout -serial")
}

/// Of the certificate that hv2's libvirt shows to its peers.
fn served() -> String {
    attempt!("openssl s_client -connect hv2:16514 </dev/null | openssl x509 -noout -serial").stdout
}

#[test]
fn guests_move_before_and_after_a_rotation_and_a_bad_certificate_changes_nothing() {
    let (lab, guests) = (Lab::clean(), [Guest::new("web")]);
    guests[0].boot("hv2");
    let original = served();
    let refusal =
        |words: &str| until(words, || lab.condition("hv/hv2", INSTALLED)["message"].to_string().contains(words));
    let first = issue("hv2", 30);
    refusal("was not installed by Drover");
    assert_eq!(served(), original);

    lab.patch("hv/hv2", &json!({"spec": {"replaceCertificate": true, "installCertificate": false}}));
    until("the Secret is ignored", || lab.condition("hv/hv2", INSTALLED).is_null());
    assert_eq!(served(), original);
    lab.patch("hv/hv2", &json!({"spec": {"installCertificate": true}}));
    becomes(&first, served);
    sh!("kubectl drover migrate web --to hv1; kubectl drover migrate web --to hv2");
    lab.patch("hv/hv2", &json!({"spec": {"replaceCertificate": false}}));
    issue("hv1", 30);
    refusal("not valid for name");
    issue("hv2", -1);
    refusal("xpired");
    let on_disk = "openssl x509 -in $DROVER_LAB/hv2/etc/pki/qemu/server-cert.pem -noout -serial";
    assert_eq!([served(), sh!("{on_disk}")], [first.clone(), first]);

    let second = issue("hv2", 30);
    becomes(&second, served);
    assert_eq!(sh!("{on_disk}"), second);
    assert_eq!(sh!("find -L $DROVER_LAB/hv2/etc/pki -name '*key.pem' -perm /o=rwx"), "");
    sh!("kubectl drover migrate web --to hv1; kubectl drover migrate web --to hv2");
    assert_unharmed(&guests);
    sh!("kubectl --namespace drover-system delete secret tls-libvirt-hv2");
}

#[test]
fn a_certificate_is_requested_for_the_hosts_names_only_while_it_is_wanted() {
    let (lab, certificate) = (Lab::clean(), "--namespace drover-system certificate/libvirt-hv1");
    let want = |is_wanted: bool| lab.patch("hv/hv1", &json!({"spec": {"createCertManagerCertificate": is_wanted}}));
    want(true);
    becomes("cert-manager is not installed", || lab.condition("hv/hv1", "CertificateRequested")["message"].clone());
    want(false);
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    lab.apply(&json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "metadata": {"name": "certificates.cert-manager.io"},
        "spec": {
            "group": "cert-manager.io", "scope": "Namespaced", "names": {"kind": "Certificate", "plural": "certificates"},
            "versions": [{"name": "v1", "served": true, "storage": true, "schema": schema}],
        },
    }));
    let metadata = json!({"name": "libvirt-hv1", "namespace": "drover-system"});
    lab.apply(&json!({"apiVersion": "cert-manager.io/v1", "kind": "Certificate", "metadata": metadata}));
    let (foreign, request) = (lab.get(certificate), || lab.condition("hv/hv1", "CertificateRequested"));
    want(true);
    until("it is refused", || request()["message"].to_string().contains("someone else's"));
    want(false);
    until("the request is dropped", || request().is_null());
    assert_eq!(lab.get(certificate), foreign);
    sh!("kubectl delete {certificate}");

    want(true);
    lab.await_reason("hv/hv1", "CertificateRequested", "Requested");
    let spec = &lab.get(certificate)["spec"];
    assert_eq!([&spec["dnsNames"], &spec["ipAddresses"]], [&json!(["hv1"]), &json!(["10.77.0.1"])]);
    assert_eq!(spec["secretName"], "tls-libvirt-hv1");
    want(false);
    until("it is deleted", || lab.get(certificate).is_null());
    sh!("kubectl delete crd certificates.cert-manager.io");
}
