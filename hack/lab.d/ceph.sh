# shellcheck shell=bash disable=SC2154
# Four Ceph monitors in the hub with a stand-in for Rook, and a second Kubernetes cluster of one node, called site.

monitors=(a b c d)

at_site() {
    # shellcheck disable=SC2034
    local plane_node=site plane_address=10.77.0.20 plane=site/ services=10.97
    "$@"
}

start_monitor() { spawn hub "mon-$1" ceph-mon --conf "$lab/ceph/ceph.conf" -d --id "$1"; }

start_rook() {
    spawn hub rook env KUBECONFIG="$lab/kubeconfig" CEPH_CONF="$lab/ceph/ceph.conf" "$tools/python/bin/python" -u "$repo/hack/lab.d/rook.py"
}

start_monitors() {
    local dir=$lab/ceph name port=3300 address members=() seeds=
    mkdir "$dir"
    for name in "${monitors[@]}"; do
        address="[v2:$hub_address:$port,v1:$hub_address:$((port++ + 3489))]"
        members+=(--addv "$name" "$address")
        seeds+=${seeds:+,}$address
    done
    printf '%s\n' '[global]' 'mon data avail warn = 1' 'mon data avail crit = 1' >"$dir/overrides"
    cat "$dir/overrides" - >"$dir/ceph.conf" <<END
fsid = $(</proc/sys/kernel/random/uuid)
mon_host = $seeds
run_dir = $dir
mon_data = $dir/mon-\$id
log_to_file = false
mon_cluster_log_to_file = false
[client]
keyring = $dir/keyring
END
    ceph-authtool --create-keyring "$dir/keyring" --gen-key --name mon. --cap mon 'allow *' >/dev/null
    ceph-authtool "$dir/keyring" --gen-key --name client.admin --cap mon 'allow *' --cap mgr 'allow *'
    monmaptool --conf "$dir/ceph.conf" --create --fsid "$(sed -n 's/^fsid = //p' "$dir/ceph.conf")" --enable-all-features \
        "${members[@]}" "$dir/monmap" >/dev/null
    for name in "${monitors[@]}"; do
        on hub ceph-mon --conf "$dir/ceph.conf" --id "$name" --mkfs --monmap "$dir/monmap" --keyring "$dir/keyring"
        start_monitor "$name"
    done
}

# This machine's Ceph, with the Python that its command needs and the few tools that the arbiter's pod uses.
build_ceph_image() {
    local root=$lab/images/ceph container modules=/usr/lib/python3/dist-packages
    local files=(/usr/bin/{bash,ceph,ceph-mon,cp,env,mv,python3,python3.*[0-9],rm,sleep,timeout} /usr/lib/python3.*[0-9]
        /usr/lib/*/ceph/{erasure-code,compressor} "$modules"/{ceph_argparse.py,ceph_daemon.py,prettytable*,rados*,wcwidth*})
    mkdir "$root"
    cp --recursive --no-dereference --parents --target-directory "$root" "${files[@]}"
    rm -rf "$root"/usr/lib/python3.*/{config-*,test}
    # The loader's cache goes too, since it may name libraries outside the usual folders.
    find "$root" -type f \( -name '*.so' -o -path '*/bin/*' \) ! -name ceph -exec ldd {} + | grep -oP '\s\K/\S+' | sort -u |
        xargs cp --dereference --parents --target-directory "$root" /etc/ld.so.cache
    container=$(build from scratch)
    build copy --quiet "$container" "$root" /
    build commit --quiet --rm "$container" "docker-archive:$lab/images/ceph.tar:localhost/ceph:lab" >/dev/null
}

start_site() {
    prepare_node site
    start_node site "$repo/hack/lab.d/own-cgroup" "$lab" site
    cable site eth0 mgmt
    on site ip address add "$plane_address/26" dev eth0
    # The second range is for load balancers, whose addresses you assign by hand.
    on hub ip route add "$services.0.0/16" via "$plane_address"
    on hub ip route add 10.78.0.0/24 via "$plane_address"
    start_control_plane pods
    build_ceph_image
    start_kubelet site 20 ceph
    k apply -f "$repo/deploy/arbiter-site.yaml" >/dev/null
    write_kubeconfig "$lab/site/arbiter.conf" "$(k --namespace external-arbiter create token drover-arbiter --duration 8760h)"
    await k label node site node-role=arbiter
    await k --namespace external-arbiter get serviceaccount default
}

# What Rook's operator would have made, less all that Drover does not read.
install_rook() {
    local name rook=(k --namespace rook-ceph)
    k apply -f "$repo/hack/lab.d/cephcluster-crd.yaml" >/dev/null
    k create namespace rook-ceph
    await "${rook[@]}" apply -f "$repo/hack/lab.d/cephcluster.yaml"
    "${rook[@]}" create secret generic rook-ceph-mons-keyring --from-file "$lab/ceph/keyring"
    "${rook[@]}" create configmap rook-config-override --from-file "config=$lab/ceph/overrides"
    "${rook[@]}" create secret generic arbiter-kubeconfig --from-file "kubeconfig.yaml=$lab/site/arbiter.conf"
    for name in "${monitors[@]}"; do
        "${rook[@]}" create -f - <<END
apiVersion: apps/v1
kind: Deployment
metadata: {name: rook-ceph-mon-$name, labels: {ceph_daemon_type: mon, app.kubernetes.io/part-of: my-cluster}}
spec:
  paused: true
  selector: {matchLabels: {mon: $name}}
  template:
    metadata: {labels: {mon: $name}}
    spec:
      containers: [{name: mon, image: "localhost/ceph:lab", args: [--fsid=$(sed -n 's/^fsid = //p' "$lab/ceph/ceph.conf")]}]
END
    done
    start_rook
    await "${rook[@]}" get secret rook-ceph-config
}
