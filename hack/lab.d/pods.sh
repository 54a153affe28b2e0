# shellcheck shell=bash disable=SC2154
# Kubelets on the hosts, and Drover installed on them by Helm. There is no cluster DNS and no registry.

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
  "ipam": {"type": "host-local", "subnet": "10.100.${1#hv}.0/24"}}]}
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

start_kubelet() {
    local host=$1 other archive credentials=$lab/kubernetes/kubernetes.conf
    configure_kubelet "$host"
    mount_cgroups "$host"
    vacate_cgroup_root "$host"
    shield_sysctls "$host"
    on "$host" mount --make-rshared /
    on "$host" sysctl -qw net.ipv4.ip_forward=1
    # Services need some route before they are translated. The hub forwards nothing.
    on "$host" ip route add 10.96.0.0/16 via "$hub_address"
    for other in "${hosts[@]}"; do
        [[ $other == "$host" ]] || on "$host" ip route add "10.100.${other#hv}.0/24" via "10.77.0.${other#hv}"
    done
    on hub ip route replace "10.100.${host#hv}.0/24" via "10.77.0.${host#hv}"

    spawn_in_cgroup "$host" containerd containerd
    await on "$host" ctr version
    for archive in "$lab"/images/*.tar; do on "$host" ctr --namespace k8s.io images import "$archive" >/dev/null; done
    spawn_in_cgroup "$host" kubelet kubelet --config /etc/kubelet.yaml --kubeconfig "$credentials" --node-ip "10.77.0.${host#hv}"
    spawn_in_cgroup "$host" kube-proxy kube-proxy --kubeconfig "$credentials" --cluster-cidr 10.100.0.0/16 --conntrack-max-per-core 0
    await k label --overwrite node "$host" node-role.kubernetes.io/hypervisor=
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

build_images() {
    local name container buildah=(buildah --root "$lab/images/storage" --runroot "$lab/images/run" --storage-driver vfs)
    [[ -e $tools/base.tar ]] || die "the part pods needs hack/setup all"
    mkdir "$lab/images"
    container=$("${buildah[@]}" from scratch)
    "${buildah[@]}" add --quiet "$container" "$tools/base.tar" /
    "${buildah[@]}" commit --quiet --rm "$container" localhost/base:lab

    container=$("${buildah[@]}" from scratch)
    "${buildah[@]}" copy --quiet "$container" /bin/busybox /sleep
    "${buildah[@]}" config --entrypoint '["/sleep", "2147483647"]' "$container"
    "${buildah[@]}" commit --quiet --rm "$container" "docker-archive:$lab/images/pause.tar:localhost/pause:lab"

    for name in agent "${controllers[@]}"; do
        "${buildah[@]}" build --quiet --pull-never --isolation chroot --file "$repo/deploy/Containerfile" \
            --build-arg BASE=localhost/base:lab --build-arg "PROGRAM=drover-$name" --tag "localhost/drover/$name:lab" "$lab/bin"
        "${buildah[@]}" push --quiet "localhost/drover/$name:lab" "docker-archive:$lab/images/$name.tar:localhost/drover/$name:lab"
    done
}

start_drover_in_pods() {
    local host
    step "Building the images"
    build_images >/dev/null
    for host in "${hosts[@]}"; do start_kubelet "$host"; done
    step "Installing the chart"
    in_hub helm install drover "$repo/deploy/chart" --namespace drover-system --wait --timeout 4m \
        --set image.repository=localhost/drover,image.tag=lab,image.pullPolicy=Never,enrolment.clusterIP=10.96.0.77 >/dev/null
}
