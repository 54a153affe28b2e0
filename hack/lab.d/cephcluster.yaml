apiVersion: ceph.rook.io/v1
kind: CephCluster
metadata: {name: my-cluster, namespace: rook-ceph}
spec:
  cephVersion: {image: "localhost/ceph:lab"}
  dataDirHostPath: /var/lib/rook
  mon: {count: 4}
