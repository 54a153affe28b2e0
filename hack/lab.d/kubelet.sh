# shellcheck shell=bash disable=SC2154
# A kubelet on a node, for the current control plane. There is no cluster DNS and no registry.

mount_cgroups() {
    local name
    if [[ -e /sys/fs/cgroup/cgroup.controllers ]]; then
        on "$1" mount -t cgroup2 cgroup2 /sys/fs/cgroup
        return
    fi
    on "$1" mount -t tmpfs tmpfs /sys/fs/cgroup
    cut -d/ -f5 "$lab/cgroups" | sort -u | while read -r name; do
        on "$1" mkdir "/sys/fs/cgroup/$name"
        case $name in
        unified) on "$1" mount -t cgroup2 cgroup2 /sys/fs/cgroup/unified ;;
        systemd) on "$1" mount -t cgroup -o none,name=systemd cgroup /sys/fs/cgroup/systemd ;;
        *) on "$1" mount -t cgroup -o "$name" cgroup "/sys/fs/cgroup/$name" ;;
        esac
    done
}

# In version 2 the host's own processes must leave the top of its tree before the kubelet can divide that.
vacate_cgroup_root() {
    [[ -e /sys/fs/cgroup/cgroup.controllers ]] || return 0
    local pid group
    group=/sys/fs/cgroup/drover-lab-$(launcher_of "$1")
    mkdir "$group/system"
    while read -r pid; do echo "$pid" >"$group/system/cgroup.procs" || true; done <<<"$(<"$group/cgroup.procs")"
    echo '+cpu +cpuset +memory +pids' >"$group/cgroup.subtree_control"
}

# A kubelet insists on six machine-wide settings, so it is shown files that hold the values it wants.
shield_sysctls() {
    # shellcheck disable=SC2016
    on "$1" bash -ec '
        mount --bind /proc/sys /proc/sys; mount --bind /proc/sys/net /proc/sys/net; mount -o remount,bind,ro /proc/sys
        for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
            kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
            file=$(mktemp -p /run); echo "${setting#*=}" >"$file"; mount --bind "$file" "/proc/sys/${setting%=*}"
        done'
}

configure_kubelet() {
    local etc=$lab/$1/etc
    rm -rf "$etc"/{cni,containerd}
    mkdir -p "$etc"/{cni/net.d,containerd}
    cat >"$etc/containerd/config.toml" <<END
version = 2
plugins."io.containerd.internal.v1.opt".path = "/var/lib/opt"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/pause:lab"
restrict_oom_score_adj = true # Lowering it takes a capability that we may not have.
cni.bin_dir = "/usr/lib/cni"
END
    cat >"$etc/cni/net.d/lab.conflist" <<END
{"cniVersion": "0.4.0", "name": "lab", "plugins": [{"type": "bridge", "isDefaultGateway": true, "hairpinMode": true,
  "ipam": {"type": "host-local", "subnet": "10.100.$2.0/24"}}]}
END
    cat >"$etc/kubelet.yaml" <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}} # It is reachable only inside the lab.
authorization: {mode: AlwaysAllow}
evictionHard: {memory.available: "0%", nodefs.available: "0%", imagefs.available: "0%"}
imageGCHighThresholdPercent: 100
failSwapOn: false
failCgroupV1: false
resolvConf: ""
volumePluginDir: /var/lib/flex
END
}

start_containerd() {
    mount_cgroups "$1"
    vacate_cgroup_root "$1"
    shield_sysctls "$1"
    on "$1" mount --make-rshared /
    on "$1" sysctl -qw net.ipv4.ip_forward=1
    spawn_in_cgroup "$1" containerd containerd
    await on "$1" ctr version
}

# start_kubelet NODE N IMAGE...: the node is at 10.77.0.N, and its pods in 10.100.N.0/24.
start_kubelet() {
    local node=$1 n=$2 image credentials=$lab/${plane}kubernetes/kubernetes.conf
    configure_kubelet "$node" "$n"
    # Services need some route before they are translated. The hub forwards nothing.
    on "$node" ip route add "$services.0.0/16" via "$hub_address"
    on hub ip route replace "10.100.$n.0/24" via "10.77.0.$n"

    start_containerd "$node"
    for image in pause "${@:3}"; do on "$node" ctr --namespace k8s.io images import "$lab/images/$image.tar" >/dev/null; done
    spawn_in_cgroup "$node" kubelet kubelet --config /etc/kubelet.yaml --kubeconfig "$credentials" --node-ip "10.77.0.$n"
    spawn_in_cgroup "$node" kube-proxy kube-proxy --kubeconfig "$credentials" --cluster-cidr 10.100.0.0/16 --conntrack-max-per-core 0
}

# Entering a cgroup namespace does not move a process into its groups, so the launcher joins them first.
spawn_in_cgroup() (
    local name path
    while IFS=: read -r _ name path; do
        name=${name#name=}
        [[ -e /sys/fs/cgroup/cgroup.controllers ]] || path=/${name:-unified}$path
        [[ ! -e /sys/fs/cgroup$path/cgroup.procs ]] || echo $BASHPID >"/sys/fs/cgroup$path/cgroup.procs"
    done <"/proc/$(pid_of "$1")/cgroup"
    spawn "$1" "$1/$2" "${@:3}"
)

remove_cgroups() {
    local group
    [[ -e $lab/cgroups ]] || return 0
    while read -r group; do
        [[ ! -d $group ]] || await find "$group" -depth -type d -delete
    done <"$lab/cgroups"
}

build() { buildah --root "$lab/images/storage" --runroot "$lab/images/run" --storage-driver vfs "$@"; }

build_pause_image() {
    local container
    mkdir "$lab/images"
    container=$(build from scratch)
    build copy --quiet "$container" /bin/busybox /sleep
    build config --entrypoint '["/sleep", "2147483647"]' "$container"
    build commit --quiet --rm "$container" "docker-archive:$lab/images/pause.tar:localhost/pause:lab" >/dev/null
}
