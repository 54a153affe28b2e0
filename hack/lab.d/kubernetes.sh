# shellcheck shell=bash disable=SC2154
# A Kubernetes control plane, made of plain processes.

# The one that these functions mean: its node, its address, how its files and programs begin, and its Services' range.
plane_node=hub plane_address=$hub_address plane="" services=10.96

k() { in_hub kubectl --kubeconfig "$lab/${plane}kubeconfig" "$@"; }

# write_kubeconfig FILE TOKEN
write_kubeconfig() {
    local name=$plane_node ca
    ca=$(base64 --wrap 0 "$lab/${plane}kubernetes/ca.crt")
    cat >"$1" <<END
apiVersion: v1
kind: Config
current-context: $name
contexts: [{name: $name, context: {cluster: $name, user: $name}}]
users: [{name: $name, user: {token: "$2"}}]
clusters: [{name: $name, cluster: {server: "https://$plane_address:6443", certificate-authority-data: "$ca"}}]
END
}

start_apiserver() {
    local dir=$lab/${plane}kubernetes
    # Without kubelets, nothing would ever take the not-ready taint off a Node.
    spawn "$plane_node" "${plane}apiserver" kube-apiserver --etcd-servers http://127.0.0.1:2379 --cert-dir "$dir" \
        --tls-cert-file "$dir/server.crt" --tls-private-key-file "$dir/server.key" \
        --bind-address "$plane_address" --advertise-address "$plane_address" --service-cluster-ip-range "$services.0.0/16" \
        --token-auth-file "$dir/tokens.csv" --authorization-mode RBAC --allow-privileged \
        --service-account-issuer https://kubernetes.default.svc --service-account-key-file "$dir/accounts.key" \
        --service-account-signing-key-file "$dir/accounts.key" --kubelet-preferred-address-types InternalIP \
        --enable-admission-plugins OwnerReferencesPermissionEnforcement --disable-admission-plugins TaintNodesByCondition \
        --audit-policy-file "$dir/audit.yaml" --audit-log-path "$lab/${plane}audit.log"
    await k get --raw /readyz
}

# start_control_plane [pods]
start_control_plane() {
    local dir=$lab/${plane}kubernetes user token
    mkdir "$dir"
    certificate kubernetes-ca "$dir/ca"
    certificate kubernetes "$dir/server" "$dir/ca" "IP:$plane_address,IP:$services.0.1,DNS:kubernetes.default.svc"
    openssl ecparam -name prime256v1 -genkey -noout -out "$dir/accounts.key"
    for user in admin kubernetes; do
        token=$(openssl rand -hex 16)
        echo "$token,$user,$user,system:masters" >>"$dir/tokens.csv"
        write_kubeconfig "$dir/$user.conf" "$token"
    done
    mv "$dir/admin.conf" "$lab/${plane}kubeconfig"
    # One line for each request of Drover's, which is how the benchmarks count them.
    cat >"$dir/audit.yaml" <<END
apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [RequestReceived]
rules: [{level: Metadata, userGroups: ["system:serviceaccounts:drover-system", "system:serviceaccounts:external-arbiter"]}]
END

    spawn "$plane_node" "${plane}etcd" etcd --data-dir "$dir/etcd" --listen-client-urls http://127.0.0.1:2379 \
        --advertise-client-urls http://127.0.0.1:2379 --listen-peer-urls http://127.0.0.1:2380
    start_apiserver
    # The garbage collector looks for new kinds only twice a minute.
    if [[ $plane_node == hub ]]; then install_crds; fi
    if (($#)); then
        spawn "$plane_node" "${plane}scheduler" kube-scheduler --kubeconfig "$dir/kubernetes.conf" --leader-elect=false --secure-port 0
    fi
    start_controller_manager
}

start_controller_manager() {
    local dir=$lab/${plane}kubernetes loops=garbagecollector,namespace,serviceaccount,clusterrole-aggregation
    [[ ! -e $lab/${plane}scheduler.pid ]] || loops='*'
    spawn "$plane_node" "${plane}controller-manager" kube-controller-manager --kubeconfig "$dir/kubernetes.conf" \
        --controllers "$loops" --leader-elect=false --secure-port 0 --root-ca-file "$dir/ca.crt" \
        --flex-volume-plugin-dir "$dir/flex" --service-account-private-key-file "$dir/accounts.key"
}

# After an outage, the garbage collector can go for minutes without one of its watches.
restart_apiserver() {
    start_apiserver
    stop "${plane}controller-manager"
    start_controller_manager
}

install_crds() {
    k apply --server-side -f "$repo/deploy/chart/crds" >/dev/null
    if has machines; then install_kubevirt; fi
    await k wait --for condition=Established crd --all
}

start_kubernetes() {
    if has pods; then start_control_plane pods; else start_control_plane; fi
    k create namespace drover-system >/dev/null
}
