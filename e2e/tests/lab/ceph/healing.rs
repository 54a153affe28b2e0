//! Faults around a running arbiter.

use std::collections::HashSet;
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use drover_e2e::ceph::{self, ROOK, SITE, arbiter, listed_ids, monmap, path, quorum, remote_pods};
use drover_e2e::{becomes, sh, until};
use serde_json::{Value, json};

use super::{await_joined, await_removed};

const JOINED: &str = "a b c d ext-a";

#[test]
fn it_heals_at_the_same_address_and_restarts_only_for_its_own_changes() {
    let (lab, object) = (ceph::clean(), path("hardy"));
    lab.apply(&arbiter("hardy", &json!({})));
    await_joined(&lab, "hardy", JOINED);
    let address = || sh!("{SITE} get services -o 'jsonpath={{..clusterIP}}'");
    let (first_address, first_pod) = (address(), remote_pods());
    let replaced_by = |fault: &str| {
        let old = remote_pods();
        sh!("{fault}");
        until("another pod", || Some(remote_pods()).is_some_and(|pods| !pods.is_empty() && !pods.contains(&old)));
        let new = remote_pods().replace("pod/", "");
        until("the status follows it", || lab.condition(&object, "ArbiterDeploymentReady").to_string().contains(&new));
        await_joined(&lab, "hardy", JOINED);
    };
    let overrides = |lines: &str| {
        format!(
            "{{ cat $DROVER_LAB/ceph/overrides; printf '{lines}'; }} |
                 {ROOK} create configmap rook-config-override --from-file config=/dev/stdin --dry-run=client -o json | {ROOK} replace -f -"
        )
    };

    // Rook's list of monitors changes when the arbiter joins.
    until("the new list is sent", || sh!("{SITE} get configmaps -o json").contains(&first_address));
    sh!("{}; {ROOK} annotate deployments --all --overwrite edited=$RANDOM", overrides("# why\n[osd]\ndebug_osd = 2"));
    // A check by Rook while the ID is unlisted would remove the monitor, which is the last fault below.
    sh!("lab kill rook");
    lab.patch("--namespace rook-ceph cephcluster/my-cluster", &json!({"spec": {"mon": {"externalMonIDs": []}}}));
    becomes("ext-a", listed_ids);
    sh!("lab start rook");
    assert_eq!(remote_pods(), first_pod);

    replaced_by(&overrides("[mon]\nmon max osd = 1234"));
    assert!(sh!("ceph tell mon.ext-a config get mon_max_osd").contains("1234"));
    replaced_by(&format!("{SITE} delete pods --all"));
    replaced_by(&format!("{SITE} delete services,deployments,secrets,configmaps --selector ceph.c5c3.io/monitor"));
    replaced_by("ceph mon remove ext-a");
    assert_eq!(address(), first_address);
}

#[test]
fn the_status_is_true_through_outages_and_a_lost_site_can_be_given_up() {
    let (lab, object) = (ceph::clean(), path("remote"));
    lab.apply(&arbiter("remote", &json!({})));
    await_joined(&lab, "remote", JOINED);
    let (pod, holds) = (remote_pods(), |type_| lab.condition(&object, type_)["status"].clone());

    // Only new connections are refused, so the other monitors keep theirs.
    let address = lab.get(&object)["status"]["address"].as_str().unwrap().replace(":3300", "");
    let rule = format!("OUTPUT --destination {address} --protocol tcp --syn --jump REJECT");
    sh!("iptables --append {rule}");
    becomes("False", || holds("AddressReachable"));
    assert_eq!((holds("InQuorum"), holds("Ready")), ("True".into(), "False".into()));
    sh!("iptables --delete {rule}");

    sh!("for name in a b c; do lab kill mon-$name; done");
    becomes("False", || holds("InQuorum"));
    sh!("for name in a b c; do lab start mon-$name; done");
    await_joined(&lab, "remote", JOINED);

    sh!("lab kill site/apiserver");
    lab.await_reason(&object, "Ready", "RemoteClusterFailing");
    assert_eq!((holds("InQuorum"), holds("AddressReachable")), ("Unknown".into(), "True".into()));
    sh!("lab start site/apiserver");
    await_joined(&lab, "remote", JOINED);
    assert_eq!(remote_pods(), pod);

    sh!("lab kill site/apiserver; kubectl delete {object} --wait=false");
    lab.await_reason(&object, "Ready", "SiteUnreachable");
    assert_eq!((listed_ids(), quorum()), ("ext-a".into(), JOINED.into()));
    sh!(
        "kubectl annotate {object} ceph.c5c3.io/site-lost=true; kubectl delete {object} --ignore-not-found --timeout 2m"
    );
    becomes("a b c d", monmap);
    assert!(sh!("{ROOK} get cephcluster my-cluster -o yaml").contains("arbiter.ceph.c5c3.io/ext-a: lost"));
    sh!(
        "lab start site/apiserver; {SITE} delete deployments,pods,services,secrets,configmaps --selector ceph.c5c3.io/monitor"
    );
}

/// Follows the controller's writes in the audit logs of both clusters.
struct Writes {
    logs: [(File, Vec<u8>); 2],
    distinct: HashSet<String>,
}

impl Writes {
    fn from_now(lab: &Path) -> Self {
        let logs = ["audit.log", "site/audit.log"].map(|log| (File::open(lab.join(log)).unwrap(), Vec::new()));
        let mut writes = Self { logs, distinct: HashSet::new() };
        writes.count();
        writes.distinct.clear();
        writes
    }

    /// Each start applies the site's objects again. Dying for that too, it would never get any further.
    fn count(&mut self) -> usize {
        for (file, unread) in &mut self.logs {
            file.read_to_end(unread).unwrap();
            while let Some(end) = unread.iter().position(|byte| *byte == b'\n') {
                let event: Value = serde_json::from_slice(&unread[..end]).unwrap();
                unread.drain(..=end);
                let identity = match event["verb"].as_str() {
                    Some("patch") if event["objectRef"]["namespace"] == "external-arbiter" => "requestURI",
                    Some("patch" | "delete") => "auditID",
                    _ => continue,
                };
                self.distinct.insert(event[identity].to_string());
            }
        }
        self.distinct.len()
    }
}

#[test]
fn the_controller_may_die_whenever_it_has_written() {
    let (lab, object) = (ceph::clean(), path("patient"));
    let limp_until = |what: &str, is_done: &dyn Fn() -> bool| {
        let mut writes = Writes::from_now(&lab.folder);
        until(what, || {
            let (before, start) = (writes.count(), Instant::now());
            let pid = sh!("lab start arbiter-controller; until lab pid arbiter-controller; do :; done");
            while writes.count() == before && start.elapsed() < Duration::from_secs(15) {
                sleep(Duration::from_millis(2));
            }
            sh!("kill -KILL {pid}; while lab pid arbiter-controller; do :; done");
            is_done()
        });
    };
    sh!("lab kill arbiter-controller");
    lab.apply(&arbiter("patient", &json!({})));
    limp_until("it is ready", &|| lab.get(&object)["status"]["state"] == "Ready");
    becomes(JOINED, quorum);
    assert_eq!((listed_ids(), remote_pods().lines().count()), ("ext-a".into(), 1));
    sh!("kubectl delete {object} --wait=false");
    limp_until("it is gone", &|| lab.get(&object).is_null());
    await_removed(&lab, &object);
}
