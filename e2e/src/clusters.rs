//! The etcd that is backed up, and the part that a load balancer plays.

use serde_json::{Value, json};

use crate::lab::Lab;
use crate::machines::object;
use crate::nova::text;
use crate::sh;
use crate::shell::until;

pub const ETCDCTL: &str = "etcdctl --endpoints https://10.77.0.62:22379 --cacert $DROVER_LAB/etcd/ca.crt --cert $DROVER_LAB/etcd/tls.crt --key $DROVER_LAB/etcd/tls.key";

pub fn clean() -> Lab {
    sh!("for name in cluster-controller minio; do lab signal CONT $name || lab start $name; done
         kubectl delete --all vitistacks,kubernetesclusters,etcdbackups,cpvip,kubernetesproviders,netconf --timeout 1m
         kubectl create secret generic s3 --dry-run=client -o json --from-literal AWS_ENDPOINT_URL=http://10.77.0.62:9000 \
             --from-literal={{AWS_ACCESS_KEY_ID,AWS_SECRET_ACCESS_KEY}}=$'drover-lab\\r\\n' | kubectl apply -f -");
    Lab::running()
}

/// Adds a key of one MiB for each number.
pub fn fill(numbers: std::ops::Range<u32>) {
    sh!(
        "for n in $(seq {} {}); do head -c 1M /dev/urandom | {ETCDCTL} put key$n; done",
        numbers.start,
        numbers.end - 1
    );
}

pub fn backup(name: &str, is_local: bool, more: &Value) -> Value {
    let place = if is_local {
        json!({"type": "local", "path": "/kept"})
    } else {
        json!({"type": "s3", "bucket": "backups", "path": "kept/", "secretRef": "s3"})
    };
    let mut spec = json!({"clusterName": "source", "storageLocation": place});
    spec.as_object_mut().unwrap().extend(more.as_object().cloned().unwrap_or_default());
    object("EtcdBackup", name, &spec)
}

/// Gives a shared IP's Service the address that it asks for, and returns that.
pub fn announce(lab: &Lab, name: &str) -> String {
    let address = || text(&lab.get(&format!("service/shared-{name}"))["spec"]["loadBalancerIP"]);
    until("there is a Service", || !address().is_empty());
    lab.patch(
        &format!("service/shared-{name} --subresource status"),
        &json!({"status": {"loadBalancer": {"ingress": [{"ip": address()}]}}}),
    );
    address()
}
