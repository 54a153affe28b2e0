image:
  # Each program's image is REPOSITORY/NAME:TAG. `just images REPOSITORY` builds and pushes them.
  repository: localhost/drover
  # Defaults to the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# text or json
logFormat: text

# To split a fleet between installations, give each its own namespace and instance, and label its Nodes and objects
# c5c3.io/controller-instance=INSTANCE.
instance: ""

agent:
  enabled: true
  # The Nodes with this label, whatever its value, are the hypervisors.
  nodeLabel: node-role.kubernetes.io/hypervisor
  port: 16510
  # The folders that hold guests' disks, CDs and NVRAM. A guest with a file anywhere else is blocked.
  storageRoots: [/var/lib/libvirt]
  # Mounts /dev read-only, which guests with block devices need for the proof that those are shared.
  blockDevices: false
  # Where libvirt's and QEMU's certificates go. Empty keeps the agent out of it.
  pkiDir: /etc/pki
  # Memory that is never promised to guests.
  reservedMemory: 2Gi
  # A host that is tainted for maintenance still has to be drained.
  tolerations: [{operator: Exists}]
  priorityClassName: system-node-critical
  resources:
    requests: {cpu: 20m, memory: 64Mi}
    limits: {memory: 256Mi}
  extraArgs: []

enrolment:
  # The Secret with the CA, in tls.crt and tls.key. It is created if it does not exist.
  caSecret: drover-ca
  certificateLifetime: 720h
  # Fixes the Service's address and uses that, for hosts that cannot use cluster DNS.
  clusterIP: ""
  # With the hypervisor controller off, nothing enrols. Then name a Secret with ca.crt, tls.crt and tls.key for the
  # other controllers, and a folder on each host with the same three files for its agent.
  clientSecret: ""
  agentHostPath: ""

openstack:
  # A Secret in the release's namespace with an administrator's clouds.yaml. Without one, Nova is left alone.
  secret: ""
  cloud: openstack
  # The key in that Secret with the cloud's private CA, if it has one.
  caKey: ""

# Each controller's own values override these.
controllerDefaults:
  enabled: true
  replicas: 2
  priorityClassName: ""
  nodeSelector: {}
  tolerations: []
  resources:
    requests: {cpu: 20m, memory: 32Mi}
    limits: {memory: 512Mi}
  extraArgs: []

controllers:
  hypervisor:
    # Where OVSNodes are kept. It must exist, and defaults to the release's namespace.
    ovsNamespace: ""
    # As in docs/nova.md, updates.md, certificates.md and ha.md.
    settings: {}
  eviction:
    # As in docs/draining.md. While this is empty, the ConfigMap is left for you to manage.
    settings: {}
  machine:
    # The namespaces whose libvirt providers count, besides the release's. Whoever writes one can use the hosts.
    providerNamespaces: []
    # Grants what a KubeVirt provider needs to run VMs in this same cluster.
    localKubevirt: false
  cluster:
    # The CIDRs that shared addresses come from, and those that they may lead to. Without both, there are none.
    sharedIPRanges: []
    memberRanges: []
    # The namespaces whose KubernetesProviders other namespaces may use, besides the release's.
    providerNamespaces: []
    # A PersistentVolumeClaim for local backups, which every replica must be able to mount.
    backupClaim: ""
    # As in docs/clusters.md.
    settings: {}
  keystone:
    # Look after this namespace alone, with no cluster-wide rights. Empty is all namespaces.
    watchNamespace: ""
    # As in docs/keystone.md.
    settings: {}
  arbiter:
    # As above. The CephCluster must then be in that namespace too.
    watchNamespace: ""

monitoring:
  # Creates a PodMonitor and a PrometheusRule. Without it, the pods still have prometheus.io annotations.
  prometheusOperator: false
  # Creates a ConfigMap that Grafana's sidecar picks up.
  grafanaDashboard: false
  labels: {}
