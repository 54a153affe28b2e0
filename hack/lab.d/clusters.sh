# shellcheck shell=bash disable=SC2154
# For backups and shared IPs: an etcd to back up, MinIO, and kube-proxy in the hub. Also nodes for kubeadm.

start_minio() {
    spawn hub minio env MINIO_ROOT_{USER,PASSWORD}=drover-lab MINIO_{BROWSER,UPDATE}=off minio --quiet \
        --certs-dir "$lab/minio-certs" server --address "$hub_address:9000" "$lab/minio"
    await on hub curl --fail "http://$hub_address:9000/minio/health/ready"
}

install_clusters() {
    local dir=$lab/etcd url=https://$hub_address:22379
    mkdir -p "$dir" "$lab"/{minio/backups,backups}
    certificate etcd-ca "$dir/ca"
    certificate etcd "$dir/tls" "$dir/ca" "IP:$hub_address"
    spawn hub source-etcd etcd --data-dir "$dir/data" --listen-client-urls "$url" --advertise-client-urls "$url" \
        --listen-peer-urls http://127.0.0.1:22380 --client-cert-auth --trusted-ca-file "$dir/ca.crt" \
        --cert-file "$dir/tls.crt" --key-file "$dir/tls.key"
    k create secret generic source-etcd --from-literal "endpoints=$url" --from-file="$dir"/{ca.crt,tls.crt,tls.key} >/dev/null
    start_minio
    # Shared addresses need some route before they are translated.
    on hub ip route add 10.78.0.0/24 dev mgmt
    on hub sysctl -qw net.ipv4.ip_forward=1
    spawn hub kube-proxy kube-proxy --kubeconfig "$lab/kubeconfig" --conntrack-max-per-core 0 --iptables-min-sync-period 0
}

# Every image is this one. It is empty, and its containers are given the machine's /usr and the lab's programs.
build_node_image() {
    local container root
    mkdir -p "$lab"/{images,node-bin}
    ln -s "$tools"/conda/bin/kube-{apiserver,controller-manager,scheduler,proxy} "$lab/node-bin"
    ln -s "$tools/etcd-3.6" "$lab/node-bin/etcd"
    container=$(build from scratch)
    root=$(build mount "$container")
    cp -P /{bin,sbin,lib,lib64} "$root"
    cp /bin/busybox "$root/sleep"
    build config --env PATH=/usr/local/bin:/usr/sbin:/usr/bin --entrypoint '["/sleep", "2147483647"]' "$container"
    build commit --quiet --rm "$container" "docker-archive:$lab/images/node.tar:localhost/pause:lab" >/dev/null
}

# node NAME N: a set of namespaces at 10.77.0.N that does what the user data on standard input says, as cloud-init would.
node() {
    local name=$1 data path image words
    data=$(tail -n +2)
    [[ -e $tools/etcd-3.6 ]] || die "nodes need hack/setup nodes"
    [[ -e $lab/images/node.tar ]] || build_node_image
    prepare_node "$name"
    echo "$name" >>"$lab/nodes"
    echo "10.77.0.$2 $name" >>"$lab/$name/etc/hosts"
    start_node "$name" "$repo/hack/lab.d/own-cgroup" "$lab" "$name"
    await in_hub ip link add "node$2" master mgmt up type veth peer eth0 netns "$(pid_of "$name")"
    # A node reaches itself through the shared address.
    in_hub bridge link set dev "node$2" hairpin on
    printf '%s\n' 'link set eth0 up' "address add 10.77.0.$2/26 dev eth0" "route add default via $hub_address" | on "$name" ip -batch -
    for path in $(jq -r '.write_files[].path' <<<"$data"); do
        jq -j --arg path "$path" '.write_files[] | select(.path == $path).content' <<<"$data" | install -Dm 600 /dev/stdin "$lab/$name$path"
    done

    configure_kubelet "$name" "$2"
    ctr oci spec | jq --arg tools "$tools" --arg bin "$lab/node-bin" 'del(.process.rlimits) | .mounts += (
        [["/usr"], [$tools], ["/etc/alternatives"], [$bin, "/usr/local/bin"]] |
        map({source: first, destination: last, type: "bind", options: ["rbind", "ro"]}))' >"$lab/$name/etc/containerd/base.json"
    echo 'containerd.runtimes.runc = {runtime_type = "io.containerd.runc.v2", base_runtime_spec = "/etc/containerd/base.json"}' \
        >>"$lab/$name/etc/containerd/config.toml"
    start_containerd "$name"
    on "$name" ctr --namespace k8s.io images import "$lab/images/node.tar" >/dev/null
    for image in $(for version in 2 3; do kubeadm config images list --image-repository localhost/k8s --kubernetes-version "1.34.$version"; done); do
        on "$name" ctr --namespace k8s.io images tag --force localhost/pause:lab "$image" >/dev/null
    done
    # What kubeadm's unit for the kubelet does.
    # shellcheck disable=SC2016
    spawn_in_cgroup "$name" kubelet bash -c 'while sleep 1; do
        source /var/lib/kubelet/kubeadm-flags.env && kubelet $KUBELET_KUBEADM_ARGS --config /var/lib/kubelet/config.yaml \
            --kubeconfig /etc/kubernetes/kubelet.conf --bootstrap-kubeconfig /etc/kubernetes/bootstrap-kubelet.conf \
            --cgroup-driver cgroupfs --fail-swap-on=false --fail-cgroupv1=false --eviction-hard "memory.available<0%" \
            --image-gc-high-threshold 100 --volume-plugin-dir /var/lib/flex --resolv-conf ""
    done'
    mapfile -t words < <(jq -r '.runcmd[0][]' <<<"$data")
    spawn "$name" "$name/kubeadm" "${words[@]}" --ignore-preflight-errors all
}
