# shellcheck shell=bash disable=SC2154
# What updates and fencing need: systemd and logind on a host, a Node's heartbeat, and the BMCs.

# The host's own bus. Nothing here can reach the machine's, because each host has its own /run.
start_systemd() {
    local etc=$lab/$1/etc
    mkdir -p "$lab/$1/run/dbus" "$etc/systemd/logind.conf.d"
    printf '%s\n' '[Login]' NAutoVTs=0 ReserveVT=0 >"$etc/systemd/logind.conf.d/lab.conf"
    pid_of "$1/dbus" >/dev/null || spawn "$1" "$1/dbus" dbus-daemon --system --nofork --nopidfile --nosyslog
    await test -e "$lab/$1/run/dbus/system_bus_socket"
    launch "$1/systemd" "$repo/hack/lab.d/own-cgroup" "$lab" "$1/systemd" "${enter[@]}" --pid --target "$(pid_of "$1")" \
        unshare --mount --uts --cgroup --pid --fork --kill-child "$repo/hack/lab.d/systemd"
    await on "$1" systemd-inhibit --list
    touch "$lab/$1/has-systemd"
}

# What a boot loader does: the host runs the version that was installed last.
boot_installed_version() {
    local root=$lab/$1
    rm -f "$root/powered-off"
    [[ -e $root/var/lib/installed-version ]] || return 0
    rm "$root/etc/os-release"
    { cat /etc/os-release && echo "IMAGE_VERSION=$(<"$root/var/lib/installed-version")"; } >"$root/etc/os-release"
}

# Renews the Node's Lease as often as a kubelet would.
start_heartbeat() {
    # shellcheck disable=SC2016
    spawn "$1" "$1/heartbeat" env KUBECONFIG="$lab/kubeconfig" KUBECACHEDIR=/var/cache/kube bash -c 'while true; do
        echo "{apiVersion: coordination.k8s.io/v1, kind: Lease, metadata: {name: $0, namespace: kube-node-lease},
               spec: {renewTime: \"$(date --utc +%FT%T.%6NZ)\"}}" | sed "1i ---" | kubectl apply --server-side --validate=false -f -
        sleep 10
    done' "$1"
}

# One Redfish service for all hosts. It stays outside the hub's processes, so that it can end a host.
start_bmc() {
    launch bmc setsid --fork --wait nsenter --net --target "$(pid_of hub)" "$tools/python/bin/python" -B "$repo/hack/lab.d/bmc.py" \
        --fake --interface "$hub_address" --port 8443 --ssl-certificate "$lab/keystone/server.crt" --ssl-key "$lab/keystone/server.key"
    await on hub curl --fail --cacert "$lab/keystone/ca.crt" "https://$hub_address:8443/redfish/v1/"
}
