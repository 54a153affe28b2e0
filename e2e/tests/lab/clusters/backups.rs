//! Backups of a real etcd, restored with its own tool.

use drover_e2e::clusters::{ETCDCTL, backup, clean, fill};
use drover_e2e::nova::text;
use drover_e2e::{Lab, attempt, becomes, sh, until};
use serde_json::{Value, json};

const CURL: &str = "curl --silent --fail --aws-sigv4 aws:amz:us-east-1:s3 --user drover-lab:drover-lab \
                    --header x-amz-content-sha256:UNSIGNED-PAYLOAD";

fn status(lab: &Lab, name: &str) -> Value {
    lab.get(&format!("etcdbackup/{name}"))["status"].take()
}

/// Restores it into a new etcd, and returns a digest of that one's keys and values.
fn restored(name: &Value, is_local: bool) -> String {
    let name = text(name);
    let fetch = if is_local {
        format!("cat $DROVER_LAB/backups/default/{name}")
    } else {
        format!("{CURL} http://10.77.0.62:9000/backups/{name}")
    };
    sh!("cd $(mktemp -d -p $DROVER_LAB); {fetch} >snapshot; etcdctl snapshot restore snapshot --data-dir data &>/dev/null
         etcd --data-dir data --listen-peer-urls http://127.0.0.1:32380 --{{listen,advertise}}-client-urls=http://127.0.0.1:32379 &>/dev/null &
         trap \"kill $!; wait\" EXIT
         etcdctl --endpoints 127.0.0.1:32379 --dial-timeout 1m --command-timeout 1m get --prefix '' | sha256sum")
}

/// Makes the next run of a daily schedule due, as if days had been missed.
fn skip_days(lab: &Lab, name: &str) {
    lab.patch(
        &format!("etcdbackup/{name} --subresource status"),
        &json!({"status": {"lastAttemptTime": "2020-01-01T00:00:00Z"}}),
    );
}

#[test]
fn a_backup_restores_and_outlives_failures_retention_and_its_object() {
    let lab = clean();
    fill(0..24);
    let keys = sh!("{ETCDCTL} get --prefix '' | sha256sum");
    sh!("mkdir -p $DROVER_LAB/backups/default/kept; touch $DROVER_LAB/backups/default/kept/20200101T000000Z.db");
    for (name, is_local) in [("local", true), ("remote", false)] {
        lab.apply(&backup(name, is_local, &json!({"schedule": "0 3 1 1 *", "retention": 2})));
        let (object, newest) = (format!("etcdbackup/{name}"), || status(&lab, name)["lastBackup"].clone());
        let mut names = vec![Value::Null];
        for _ in 0..3 {
            until("another backup", || !names.contains(&newest()));
            names.push(newest());
            if names.len() < 4 {
                sh!("sleep 1");
                skip_days(&lab, name);
            }
        }
        let good = status(&lab, name);
        assert_eq!(
            (&good["backupCount"], &good["phase"], restored(&names[2], is_local)),
            (&json!(2), &json!("Completed"), keys.clone())
        );
        assert!(text(&good["nextBackupTime"]).ends_with("01-01T03:00:00Z") && good["backupSize"].is_string());
        assert!(text(&good["lastBackupTime"]) >= text(&lab.get(&object)["metadata"]["creationTimestamp"]));

        // The storage fails in the middle of the next one.
        let folder = format!("$DROVER_LAB/backups/default/$(dirname {})", text(&names[3]));
        if is_local {
            sh!("mv {folder} $DROVER_LAB/aside; mkdir {folder}; mount -t tmpfs -o size=$(($(du -sk $DROVER_LAB/aside | cut -f1) + 9000))k full {folder}
                 mv $DROVER_LAB/aside/* {folder}; rmdir $DROVER_LAB/aside; sleep 1");
        } else {
            sh!("tc qdisc replace dev lo root tbf rate 40mbit burst 256kb latency 100ms; sleep 1");
        }
        skip_days(&lab, name);
        if !is_local {
            until("a part is there", || {
                !attempt!(
                    "find $DROVER_LAB/minio/.minio.sys/{{multipart,tmp}} -name 'part.*' -size +1M ! -path '*trash*'"
                )
                .stdout
                .is_empty()
            });
            sh!(
                "lab kill cluster-controller; lab kill minio; tc qdisc delete dev lo root; lab start cluster-controller"
            );
        }
        lab.await_reason(&object, "Ready", "StorageFailed");
        sh!("lab pid minio || lab start minio");
        assert_eq!([2, 3].map(|index| restored(&names[index], is_local)), [keys.clone(), keys.clone()]);

        if is_local {
            sh!("mount -o remount,size=200m {folder}");
        }
        lab.await_reason(&object, "Ready", "ResourceReady");
        let last = newest();
        sh!("kubectl delete {object}");
        assert_eq!(restored(&last, is_local), keys);
    }
    assert_eq!(
        sh!("find $DROVER_LAB/backups/default/kept -type f | wc -l"),
        "3",
        "two of ours, and the one that is not"
    );
}

#[test]
fn bad_specs_are_named() {
    let lab = clean();
    let place = |place: Value| backup("bad", true, &json!({"storageLocation": place}));
    drover_e2e::shell::run("kubectl apply -f -", &place(json!({"type": "gcs"})).to_string())
        .fails_with("need bucket and secretRef");
    for (object, words) in [
        (place(json!({"type": "local", "path": "../other"})), "no .."),
        (backup("bad", true, &json!({"schedule": "0 25 * * *"})), "cron line"),
        (backup("bad", true, &json!({"clusterName": "none"})), "no Secret none-etcd"),
    ] {
        lab.apply(&object);
        becomes(&true, || text(&lab.condition("etcdbackup/bad", "Ready")["message"]).contains(words));
    }
}
