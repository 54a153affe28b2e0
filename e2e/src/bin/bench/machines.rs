//! From a manifest to running guests, with the image cached, against bare virsh and a loop of virt-install.

use drover_e2e::machines::{Machines, PROVIDER, object, tiny};
use drover_e2e::shell::run as shell;
use drover_e2e::{HOSTS, sh};
use serde_json::{Value, json};

use crate::Row;
use crate::measure::{api_writes, memory_mib, percentile, row, timed};

const MANY: usize = 50;
const FOLDER: &str = "/var/lib/libvirt/images/machines";

/// Ends when the last guest is reported running. kubectl's own start is counted.
fn create(count: usize) -> f64 {
    let spec = tiny(&json!({"network": {"interfaces": [{"name": "eth0"}]}, "stopTimeout": "0s"}));
    let items: Vec<Value> = (0..count).map(|number| object("Machine", &format!("m{number}"), &spec)).collect();
    let script = format!(
        "exec 3< <(exec kubectl get machines --watch --no-headers -o custom-columns=:.metadata.name,:.status.phase); watch=$!
         kubectl create --validate=false -f - >/dev/null
         python3 -c 'import sys; up = set(); any(up.add(l.split()[0]) or len(up) == {count} for l in sys.stdin if \"Running\" in l and l[0] == \"m\")' <&3
         kill $watch"
    );
    timed(|| _ = shell(&script, &json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string()).success())
}

pub fn run() -> Vec<Row> {
    let (m, rounds) = (Machines::clean(), std::env::var("ROUNDS").map_or(5, |rounds| rounds.parse().unwrap()));
    // It keeps the image on every host, and its XML is what virsh gets.
    m.lab.patch(PROVIDER, &json!({"spec": {"hosts": ["hv1"]}}));
    m.create("keeper", &json!({"powerState": "Stopped", "network": {"interfaces": [{"name": "eth0"}]}}));
    m.await_ready("keeper");
    m.lab.patch(PROVIDER, &json!({"spec": {"hosts": []}}));
    sh!("virsh -c hv1 dumpxml keeper | sed '/<uuid>/d; s/<name>keeper/<name>bare/' >$DROVER_LAB/bare.xml");
    let remove = || sh!("kubectl get machines -o name | grep -v keeper | xargs kubectl delete");
    let (mut ours, mut bare) = (Vec::new(), Vec::new());
    for _ in 0..rounds {
        bare.push(timed(|| _ = sh!("virsh -c hv1 define $DROVER_LAB/bare.xml; virsh -c hv1 start bare")));
        sh!("virsh -c hv1 'destroy bare; undefine bare'");
        ours.push(create(1));
        remove();
    }
    let (ours, bare, writes) = (percentile(ours, 50), percentile(bare, 50), api_writes());
    let many = create(MANY);
    sh!("sleep 5");
    let (writes, memory) = ((api_writes() - writes) as f64 / MANY as f64, memory_mib("machine-controller", "VmHWM"));
    remove();

    let image = sh!("basename $DROVER_LAB/hv1{FOLDER}/images/*.img");
    let install = |number: usize| {
        sh!(
            "lab on {} virt-install --name v{number} --memory 32 --import --osinfo generic --machine q35 --noautoconsole \
             --graphics none --network bridge=br-phy,virtualport.type=openvswitch,model=virtio \
             --disk {FOLDER}/v{number}.qcow2,size=0.001,bus=virtio,backing_store={FOLDER}/images/{image},backing_format=raw",
            HOSTS[number % 3]
        );
    };
    let looped = timed(|| (0..MANY).for_each(install));
    vec![
        row("one Machine, seconds", ours),
        row("virsh define and start, seconds", bare),
        row("difference, seconds", ours - bare),
        row("50 Machines, seconds", many),
        row("50 virt-installs, seconds", looped),
        row("times sooner", looped / many),
        row("API writes for each Machine", writes),
        row("controller's peak MiB", memory),
    ]
}
