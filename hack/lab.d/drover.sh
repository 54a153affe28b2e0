# shellcheck shell=bash disable=SC2154
# Drover's programs as plain processes, each under the chart's RBAC, with certificates from files in pki/.

# Their admin ports are 8081 and up, in this order.
controllers=(hypervisor-controller eviction-controller keystone-controller arbiter-controller machine-controller cluster-controller)

install_programs() {
    local program from=${DROVER_BIN:-$target/debug}
    mkdir "$lab/bin"
    for program in drover-agent "${controllers[@]/#/drover-}" kubectl-drover; do
        [[ -x $from/$program ]] || die "there is no $from/$program; run cargo build --workspace"
        cp "$from/$program" "$lab/bin"
    done
}

start_agent() {
    spawn "$1" "$1/agent" "$lab/bin/drover-agent" --tls-ca "$lab/pki/ca.crt" --tls-cert "$lab/pki/$1.crt" --tls-key "$lab/pki/$1.key" \
        --emulate --update-program "$repo/hack/lab.d/sysupdate" "${@:2}"
}

start_controller() {
    local program=${1%%.*} index port=0 flags=()
    for index in "${!controllers[@]}"; do [[ ${controllers[index]} != "$1" ]] || port=$((8081 + index)); done
    if [[ $program == @(hypervisor|eviction|machine)-* ]]; then
        flags=(--tls-ca "$lab/pki/ca.crt" --tls-cert "$lab/pki/client.crt" --tls-key "$lab/pki/client.key")
        if has nova && [[ $program != machine-* ]]; then flags+=(--openstack-clouds "$lab/nova/clouds.yaml" --openstack-ca "$lab/keystone/ca.crt"); fi
    fi
    if [[ $program == cluster-* ]]; then
        flags=(--shared-ip-range 10.78.0.0/24 --member-range 10.77.0.0/26 --backup-root "$lab/backups")
    fi
    # A copy may have been given a kubeconfig of its own.
    [[ -e $lab/$1.conf ]] || cp "$lab/$program.conf" "$lab/$1.conf"
    spawn hub "$1" env KUBECONFIG="$lab/$1.conf" "$lab/bin/drover-$program" --replica lab \
        --admin-address "127.0.0.1:$port" "${flags[@]}" "${@:2}"
}

# With no kubelet, a Node is only an object.
add_node() {
    k create -f - >/dev/null <<END
apiVersion: v1
kind: Node
metadata: {name: $1, labels: {node-role.kubernetes.io/hypervisor: ""}}
status: {addresses: [{type: InternalIP, address: 10.77.0.${1#hv}}]}
END
}

start_drover() {
    local name
    mkdir "$lab/pki"
    certificate drover-ca "$lab/pki/ca"
    certificate client "$lab/pki/client" "$lab/pki/ca" DNS:client.drover.internal
    in_hub helm template drover "$repo/deploy/chart" --namespace drover-system --show-only 'templates/*rbac.yaml' \
        --set controllers.machine.localKubevirt=true,openstack.secret="$(! has nova || echo clouds)" |
        k apply --server-side -f - >/dev/null
    if has nova; then
        k --namespace drover-system create configmap drover-hypervisor-config >/dev/null \
            --from-literal default='{testFlavor: tiny, testImage: guest, resync: 3s}'
    fi
    if has hypervisors; then
        for name in "${hosts[@]}"; do
            certificate "$name" "$lab/pki/$name" "$lab/pki/ca" "DNS:$name"
            start_agent "$name"
            add_node "$name"
            if has nova; then start_heartbeat "$name"; fi
        done
    fi
    for name in "${controllers[@]}"; do
        write_kubeconfig "$lab/$name.conf" "$(k --namespace drover-system create token "drover-$name" --duration 8760h)"
        case $name in
        hypervisor-* | eviction-*) has hypervisors || has kubernetes || continue ;;
        keystone-*) has keystone || continue ;;
        arbiter-*) has ceph || continue ;;
        machine-*) has machines || continue ;;
        cluster-*) has clusters || continue ;;
        esac
        start_controller "$name"
    done
}
