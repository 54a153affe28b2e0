# shellcheck shell=bash disable=SC2154
# Nodes, which are sets of namespaces, and the programs in them. The hub is the node that holds the switch, Kubernetes
# and the controllers. When a node's first process dies, the kernel ends the rest and removes its mounts and links.

hub_address=10.77.0.62

await() {
    local deadline=$((SECONDS + 120))
    until "$@" &>/dev/null; do
        ((SECONDS < deadline)) || { "$@" && return; } || die "timed out: $* (the logs are in $lab)"
        sleep 0.1
    done
}

# launch NAME COMMAND...: COMMAND must fork the real program. It carries a title, so that a recycled process ID
# is never taken for ours.
launch() {
    # shellcheck disable=SC2016
    setsid bash -c 'exec -a "$0" "$@"' "$lab/$1" "${@:2}" </dev/null >>"$lab/$1.log" 2>&1 &
    echo $! >"$lab/$1.pid"
}

launcher_of() {
    local pid title
    { read -r pid <"$lab/$1.pid" && read -rd '' title <"/proc/$pid/cmdline"; } 2>/dev/null && [[ $title == "$lab/$1" ]] && echo "$pid"
}

pid_of() {
    local launcher
    launcher=$(launcher_of "$1") && pgrep -P "$launcher"
}

# The launcher stops and continues with its child, and must be running to reap it.
send() {
    local pid
    pid=$(pid_of "$2") || die "$2 is not running"
    kill "-$1" "$pid"
    [[ $1 != CONT ]] || kill -CONT "$(launcher_of "$2")"
}

is_gone() { ! launcher_of "$1"; }

stop() {
    local pid file
    pid=$(pid_of "$1") || return 0
    kill -KILL "$pid"
    for file in "$lab/$1.pid" "$lab/$1"/*.pid; do
        file=${file#"$lab/"}
        if pid=$(launcher_of "${file%.pid}"); then kill -CONT "$pid" 2>/dev/null || true; fi
    done
    await is_gone "$1"
}

enter=(nsenter --mount --net --uts --ipc --cgroup)

on() {
    local pid
    pid=$(pid_of "$1") || die "$1 is not running"
    "${enter[@]}" --pid --target "$pid" "${@:2}"
}

# spawn NODE NAME COMMAND...
spawn() {
    local pid
    pid=$(pid_of "$1") || die "$1 is not running"
    launch "$2" "${enter[@]}" --pid --target "$pid" "${@:3}"
}

# Stays in the caller's process namespace and folder, so that COMMAND can use hack/lab too.
in_hub() {
    local pid clusters=$lab/kubeconfig
    pid=$(pid_of hub) || die "the lab is not running; run hack/lab down and up"
    [[ ! -e $lab/site/kubeconfig ]] || clusters+=:$lab/site/kubeconfig
    PATH=$lab/bin:$PATH KUBECONFIG=$clusters KUBECACHEDIR=$lab/hub/cache HELM_CACHE_HOME=$lab/hub/cache \
        OS_CLIENT_CONFIG_FILE=$lab/keystone/clouds.yaml OS_CLOUD=openstack CEPH_CONF=$lab/ceph/ceph.conf \
        nsenter --mount --net --target "$pid" env --chdir "$PWD" "$@"
}

# Each node gets a copy of /etc, so that its configuration sits at the usual paths.
prepare_node() {
    local root=$lab/$1
    mkdir -p "$root"/{run,var/{lib/libvirt/{images,shared},cache,log/{openvswitch,ovn}}} "$lab/shared"
    cp -a /etc "$root"
    rm -rf "$root"/etc/{libvirt,pki,hosts}
    mkdir "$root/etc/libvirt"
    printf '%s\n' '127.0.0.1 localhost' 10.77.0.{'1 hv1','2 hv2','3 hv3'} "$hub_address hub" >"$root/etc/hosts"
}

start_node() {
    rm -rf "${lab:?}/$1/run"
    mkdir -p "$lab/$1"/run/{openvswitch,ovn}
    launch "$1" "${@:2}" unshare --mount --net --uts --ipc --cgroup --pid --fork "$repo/hack/lab.d/init" "$lab" "$1"
    await test -e "$lab/$1/run/booted"
}

start_hub() {
    prepare_node hub
    local host aliases=()
    for host in "${hosts[@]}"; do aliases+=("\"$host=qemu:///system?socket=$lab/$host/run/libvirt/libvirt-sock\","); done
    echo "uri_aliases = [${aliases[*]}]" >"$lab/hub/etc/libvirt/libvirt.conf"
    start_node hub
    printf '%s\n' 'link add mgmt address 02:00:0a:4d:00:3e up type bridge' 'link add data up type bridge' \
        "address add $hub_address/26 dev mgmt" | on hub ip -batch -
}

# certificate NAME PATH [AUTHORITY ALTERNATIVE_NAMES]: writes PATH.crt and PATH.key. Without AUTHORITY, it is one.
certificate() {
    local signed=()
    (($# == 2)) || signed=(-CA "$3.crt" -CAkey "$3.key" -addext basicConstraints=CA:FALSE -addext "subjectAltName=$4")
    openssl req -x509 -noenc -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj "/CN=$1" -days 365 \
        -keyout "$2.key" -out "$2.crt" "${signed[@]}" 2>/dev/null
}
