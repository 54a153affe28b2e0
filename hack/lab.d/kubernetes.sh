# shellcheck shell=bash disable=SC2154
# A Kubernetes control plane, made of plain processes in the hub.

k() { in_hub kubectl "$@"; }

# write_kubeconfig FILE TOKEN
write_kubeconfig() {
    cat >"$1" <<END
apiVersion: v1
kind: Config
current-context: lab
contexts: [{name: lab, context: {cluster: lab, user: lab}}]
users: [{name: lab, user: {token: "$2"}}]
clusters: [{name: lab, cluster: {server: "https://$hub_address:6443", certificate-authority: "$lab/kubernetes/ca.crt"}}]
END
}

start_apiserver() {
    local dir=$lab/kubernetes
    # Without kubelets, nothing would ever take the not-ready taint off a Node.
    spawn hub apiserver kube-apiserver --etcd-servers http://127.0.0.1:2379 --cert-dir "$dir" \
        --tls-cert-file "$dir/server.crt" --tls-private-key-file "$dir/server.key" \
        --bind-address "$hub_address" --advertise-address "$hub_address" --service-cluster-ip-range 10.96.0.0/16 \
        --token-auth-file "$dir/tokens.csv" --authorization-mode RBAC --allow-privileged \
        --service-account-issuer https://kubernetes.default.svc --service-account-key-file "$dir/accounts.key" \
        --service-account-signing-key-file "$dir/accounts.key" --kubelet-preferred-address-types InternalIP \
        --enable-admission-plugins OwnerReferencesPermissionEnforcement --disable-admission-plugins TaintNodesByCondition \
        --audit-policy-file "$dir/audit.yaml" --audit-log-path "$lab/audit.log"
    await k get --raw /readyz
}

start_kubernetes() {
    local dir=$lab/kubernetes user token controllers=garbagecollector,namespace,serviceaccount,clusterrole-aggregation
    mkdir "$dir"
    certificate kubernetes-ca "$dir/ca"
    certificate kubernetes "$dir/server" "$dir/ca" "IP:$hub_address,IP:10.96.0.1,DNS:kubernetes.default.svc"
    openssl ecparam -name prime256v1 -genkey -noout -out "$dir/accounts.key"
    for user in admin kubernetes; do
        token=$(openssl rand -hex 16)
        echo "$token,$user,$user,system:masters" >>"$dir/tokens.csv"
        write_kubeconfig "$dir/$user.conf" "$token"
    done
    mv "$dir/admin.conf" "$lab/kubeconfig"
    # One line for each request of Drover's, which is how the benchmarks count them.
    cat >"$dir/audit.yaml" <<END
apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [RequestReceived]
rules: [{level: Metadata, userGroups: ["system:serviceaccounts:drover-system"]}]
END

    spawn hub etcd etcd --data-dir "$dir/etcd" --listen-client-urls http://127.0.0.1:2379 \
        --advertise-client-urls http://127.0.0.1:2379 --listen-peer-urls http://127.0.0.1:2380
    start_apiserver
    k apply --server-side -f "$repo/deploy/chart/crds" >/dev/null
    k wait --for condition=Established crd --all >/dev/null
    if has pods; then
        controllers='*'
        spawn hub scheduler kube-scheduler --kubeconfig "$dir/kubernetes.conf" --leader-elect=false --secure-port 0
    fi
    spawn hub controller-manager kube-controller-manager --kubeconfig "$dir/kubernetes.conf" --controllers "$controllers" \
        --leader-elect=false --secure-port 0 --root-ca-file "$dir/ca.crt" --flex-volume-plugin-dir "$dir/flex" \
        --service-account-private-key-file "$dir/accounts.key"
    k create namespace drover-system >/dev/null
}
