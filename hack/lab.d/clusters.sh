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

# empty_image OUT: every image that kubeadm wants is this one. Its containers are given their node's /usr.
empty_image() (
    cd "$(mktemp -d)" || exit
    mkdir root
    cp -P /{bin,sbin,lib,lib64} root
    cp /bin/busybox root/sleep
    tar --create --directory root --file layer.tar .
    jq -n --arg layer "sha256:$(sha256sum layer.tar | cut -c -64)" '{os: "linux", architecture: "amd64", rootfs: {type: "layers", diff_ids: [$layer]},
        config: {Env: ["PATH=/usr/local/bin:/usr/sbin:/usr/bin"], Entrypoint: ["/sleep", "2147483647"]}}' >config.json
    for version in 2 3; do kubeadm config images list --image-repository localhost/k8s --kubernetes-version "1.34.$version"; done |
        jq -Rn '[{Config: "config.json", Layers: ["layer.tar"], RepoTags: ([inputs, "localhost/pause:lab"] | unique)}]' >manifest.json
    tar --create --file "$1" {config,manifest}.json layer.tar
    rm -r "$PWD"
)

# lend_folders NODE FROM:TO...: mounts each in all of the node's containers.
lend_folders() {
    ctr oci spec | jq 'del(.process.rlimits) | .mounts += ($ARGS.positional | map(split(":") |
        {source: first, destination: last, type: "bind", options: ["rbind", "ro"]}))' --args "${@:2}" >"$lab/$1/etc/containerd/base.json"
    echo 'containerd.runtimes.runc = {runtime_type = "io.containerd.runc.v2", base_runtime_spec = "/etc/containerd/base.json"}' \
        >>"$lab/$1/etc/containerd/config.toml"
}

# node_programs FOLDER
node_programs() {
    install -Dt "$1" "$tools"/conda/bin/kube{adm,let,-apiserver,-controller-manager,-scheduler}
    install "$tools/etcd-3.6" "$1/etcd"
}

# node NAME N: a set of namespaces at 10.77.0.N that does what the user data on standard input says, as cloud-init would.
node() {
    local name=$1 data path words
    data=$(tail -n +2)
    [[ -e $tools/etcd-3.6 ]] || die "nodes need hack/setup nodes"
    [[ -e $lab/node.tar ]] || { empty_image "$lab/node.tar" && node_programs "$lab/node-bin"; }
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
    lend_folders "$name" /usr "$lab/node-bin:/usr/local/bin"
    start_containerd "$name"
    on "$name" ctr --namespace k8s.io images import "$lab/node.tar" >/dev/null
    spawn_in_cgroup "$name" kubelet "$repo/hack/lab.d/kubelet-loop"
    mapfile -t words < <(jq -r '.runcmd[0][]' <<<"$data")
    spawn "$name" "$name/kubeadm" "${words[@]}" --ignore-preflight-errors all
}
