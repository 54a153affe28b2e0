//! The slowest suite: a cluster on real Machines, which are emulated.

use std::thread::sleep;
use std::time::{Duration, Instant};

use drover_e2e::clusters::announce;
use drover_e2e::machines::{IMAGES, Machines, PROVIDER};
use drover_e2e::{attempt, sh};
use serde_json::json;

const PATIENCE: Duration = Duration::from_mins(40);

#[test]
fn a_control_plane_and_a_worker_become_ready() {
    let m = Machines::clean();
    // The hub is the guests' gateway, and so carries their traffic to the shared address.
    sh!("ip address replace 10.4.0.1/24 dev data; ethtool --offload data tx off; sysctl net.bridge.bridge-nf-call-iptables=0
         ln -sf $PWD/.tools/node.qcow2 $DROVER_LAB/images.d; rm -f $DROVER_LAB/ssh-key*; ssh-keygen -q -t ed25519 -N '' -f $DROVER_LAB/ssh-key
         lab kill cluster-controller; lab start cluster-controller --member-range 10.4.0.0/24");
    let image = json!({"os": {"distribution": "kubernetes", "version": "1.34.3"}, "image": {"url": format!("{IMAGES}/node.qcow2")}});
    m.lab.patch(PROVIDER, &json!({"spec": {"images": [image]}}));
    m.apply("MachineClass", "node", &json!({"cpu": {"cores": 2}, "memory": {"quantity": "2Gi"}}));
    m.apply("NetworkConfiguration", "net", &json!({"cidr": "10.4.0.0/24", "gateway": "10.4.0.1"}));
    m.apply(
        "KubernetesProvider",
        "kubeadm",
        &json!({"type": "kubeadm", "version": "1.34.3", "cluster": {"imageRepository": "localhost/k8s"}}),
    );
    let nodes = json!({"name": "work", "replicas": 1, "machineClass": "node"});
    let topology = json!({"controlPlane": {"replicas": 1, "machineClass": "node"}, "workers": {"nodePools": [nodes]}});
    m.apply("KubernetesCluster", "k", &json!({"sshKeys": [sh!("cat $DROVER_LAB/ssh-key.pub")], "topology": topology}));
    announce(&m.lab, "k");

    let start = Instant::now();
    let listed = || {
        attempt!("kubectl --kubeconfig <(kubectl get secret k-kubeconfig -o jsonpath={{.data.kubeconfig}} | base64 -d) get nodes --request-timeout 20s").stdout
    };
    while listed().matches(" Ready ").count() < 2 {
        assert!(start.elapsed() < PATIENCE, "{}", m.lab.condition("kc/k", "Ready"));
        sleep(Duration::from_secs(5));
    }
    m.lab.await_reason("kc/k", "Ready", "ResourceReady");
    sh!("kubectl delete kc k");
    assert_eq!(sh!("for host in hv1 hv2 hv3; do virsh -c $host list --all --name; done"), "");
}
