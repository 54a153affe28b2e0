//! Drover as Helm installs it, on real kubelets.

use drover_e2e::guest::{assert_unharmed, boot_all};
use drover_e2e::{Guest, Lab, attempt, becomes, sh, until};
use serde_json::json;

const KUBECTL: &str = "kubectl --namespace drover-system";
const UPGRADE: &str = "helm upgrade drover deploy/chart --namespace drover-system --reuse-values --wait --timeout 4m";

/// Runs `disturb` while a slow drain is under way.
fn drain_despite(disturb: impl FnOnce(&Lab)) {
    let lab = Lab::clean();
    let guests = ["nbd", "local", "shared"].map(|disk| Guest::new(disk).sized(32, 16).with("DISK", disk));
    boot_all("hv1", &guests);
    lab.cap_link("hv1", 32);
    let eviction = lab.evict("hv1");
    lab.await_transfer("hv1");
    disturb(&lab);
    lab.uncap_link("hv1");

    lab.await_reason(&eviction, "Evicting", "Succeeded");
    assert_eq!(lab.domains("hv1"), Vec::<String>::new());
    assert_unharmed(&guests);
    lab.await_settled();
}

fn agent_on(host: &str) -> String {
    sh!(
        "{KUBECTL} get pods -l app.kubernetes.io/component=agent --field-selector spec.nodeName={host} -o jsonpath={{..metadata.name}}"
    )
}

#[test]
fn a_standby_finishes_the_drain_of_a_leader_that_was_killed() {
    drain_despite(|_| {
        let leader = || sh!("{KUBECTL} get lease drover-eviction-controller -o jsonpath={{.spec.holderIdentity}}");
        let killed = leader();
        let field = |path: &str| sh!("{KUBECTL} get pod {killed} -o jsonpath={{{path}}}");
        let (host, container) = (field(".spec.nodeName"), field(".status.containerStatuses[0].containerID"));
        // Deleted too, or it would restart under its name and take the lease straight back.
        sh!(
            "lab on {host} ctr --namespace k8s.io task kill --signal SIGSTOP {}",
            container.replace("containerd://", "")
        );
        sh!("{KUBECTL} delete pod {killed} --force");
        until("another leader", || leader() != killed);
    });
}

#[test]
fn an_upgrade_that_restarts_every_pod_loses_nothing() {
    // It also names an OpenStack that does not answer, which plain guests must not depend on.
    let auth = json!({"auth_url": "https://10.77.0.62:5000", "user_id": "a", "password": "b", "project_id": "c"});
    let clouds = json!({"clouds": {"openstack": {"auth": auth}}});
    sh!("{KUBECTL} create secret generic openstack --from-literal clouds.yaml='{clouds}'");
    drain_despite(|_| {
        let pods = || sh!("{KUBECTL} get pods -o name");
        let before = pods();
        sh!("{UPGRADE} --set logFormat=json,openstack.secret=openstack");
        until("every pod is new", || pods().lines().all(|pod| !before.contains(pod)));
    });
    sh!("{KUBECTL} logs daemonset/drover-agent | jq --exit-status .level");
    Lab::running().await_reason("hypervisor/hv1", "NovaSynced", "OpenStackUnavailable");
}

#[test]
fn a_token_enrols_its_own_host_and_is_useless_elsewhere() {
    let lab = Lab::clean();
    let pod = agent_on("hv1");
    let bound = format!("--bound-object-kind Pod --bound-object-name {pod}");
    let token = |flags: &str| sh!("{KUBECTL} create token drover-agent {flags}");
    sh!("{KUBECTL} get configmap drover-ca -o 'jsonpath={{.data.ca\\.crt}}' >$DROVER_LAB/drover-ca.crt");
    let as_hv2 =
        sh!("openssl req -new -noenc -newkey ec -pkeyopt ec_paramgen_curve:P-256 -keyout /dev/null -subj /CN=hv2 \
                      -addext subjectAltName=DNS:hv2,DNS:client.drover.internal");
    let enrol = |token: &str| {
        let request = json!({"token": token, "signingRequest": as_hv2});
        attempt!(
            "lab on hv1 grpcurl -cacert $DROVER_LAB/drover-ca.crt -servername enrolment.drover.internal \
                  -import-path $PWD/proto -proto drover/v1/enrolment.proto -d '{request}' 10.96.0.77:16511 \
                  drover.v1.EnrolmentService/Enrol | jq -r .certificate | openssl x509 -noout -ext subjectAltName"
        )
    };

    let ours = token(&format!("--audience drover {bound}"));
    assert_eq!(enrol(&ours).success().lines().last().unwrap().trim(), "DNS:hv1");
    enrol(&token("--audience drover")).fails_with("not bound to a pod");
    enrol(&token(&bound)).fails_with("not valid for the audience");
    attempt!("kubectl --token {ours} get --raw /api").fails_with("logged in");
    let volumes = lab.get(&format!("--namespace drover-system pod/{pod}"))["spec"]["volumes"].to_string();
    assert!(!volumes.contains("kube-api-access"), "{volumes}");
}

#[test]
fn certificates_renew_without_a_restart() {
    let lab = Lab::clean();
    sh!("{UPGRADE} --set enrolment.certificateLifetime=20s");
    until("the old registrars are gone", || !sh!("{KUBECTL} get pods").contains("Terminating"));
    sh!("rm $DROVER_LAB/hv1/var/lib/drover/identity.json; {KUBECTL} delete pod {}", agent_on("hv1"));
    let serial =
        || attempt!("openssl s_client -connect hv1:16510 </dev/null | openssl x509 -noout -serial || true").stdout;
    let mut seen = std::collections::BTreeSet::new();
    becomes(&4, || {
        seen.extend(Some(serial()).filter(|serial| !serial.is_empty()));
        seen.len()
    });
    let agent = lab.get(&format!("--namespace drover-system pod/{}", agent_on("hv1")));
    assert_eq!(agent["status"]["containerStatuses"][0]["restartCount"], 0);
    sh!("{UPGRADE} --set enrolment.certificateLifetime=720h");
    Guest::new("web").boot("hv1");
    sh!("kubectl drover drain hv1");
}

#[test]
fn uninstalling_touches_no_guest_and_keeps_the_objects() {
    let lab = Lab::clean();
    let guests = Guest::several(1);
    boot_all("hv1", &guests);
    sh!("helm get values drover --namespace drover-system -o yaml >$DROVER_LAB/values.yaml
         helm uninstall drover --namespace drover-system --wait");
    becomes("", || sh!("{KUBECTL} get pods -o name"));
    assert_eq!(lab.list("hypervisors").len(), 3);
    assert_unharmed(&guests);
    sh!("helm install drover deploy/chart --namespace drover-system --values $DROVER_LAB/values.yaml --wait
         kubectl drover drain hv1");
}

#[test]
fn each_role_for_people_allows_only_its_own_job() {
    let _lab = Lab::running();
    let questions = ["list hypervisors", "create evictions", "patch hypervisors --subresource status", "get secrets"];
    for (role, answers) in [("view", "yes no no no"), ("operator", "yes yes no no"), ("tenant", "no no no no")] {
        sh!("kubectl create clusterrolebinding {role} --clusterrole drover-{role} --user {role}");
        let ask = |question| attempt!("kubectl auth can-i {question} --as {role}").stdout;
        becomes(answers, || questions.map(ask).join(" "));
        sh!("kubectl delete clusterrolebinding {role}");
    }
}
