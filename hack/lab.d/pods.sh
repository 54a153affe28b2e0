# shellcheck shell=bash disable=SC2154
# Kubelets on the hosts, and Drover installed on them by Helm.

join_as_node() {
    local other
    start_kubelet "$1" "${1#hv}" agent "${controllers[@]}"
    for other in "${hosts[@]}"; do
        [[ $other == "$1" ]] || on "$1" ip route add "10.100.${other#hv}.0/24" via "10.77.0.${other#hv}"
    done
    await k label --overwrite node "$1" node-role.kubernetes.io/hypervisor=
}

build_images() {
    local name container
    [[ -e $tools/base.tar ]] || die "the part pods needs hack/setup all"
    container=$(build from scratch)
    build add --quiet "$container" "$tools/base.tar" /
    build commit --quiet --rm "$container" localhost/base:lab
    for name in agent "${controllers[@]}"; do
        build build --quiet --pull-never --isolation chroot --file "$repo/deploy/Containerfile" \
            --build-arg BASE=localhost/base:lab --build-arg "PROGRAM=drover-$name" --tag "localhost/drover/$name:lab" "$lab/bin"
        build push --quiet "localhost/drover/$name:lab" "docker-archive:$lab/images/$name.tar:localhost/drover/$name:lab"
    done
}

start_drover_in_pods() {
    local host
    step "Building the images"
    build_images >/dev/null
    for host in "${hosts[@]}"; do join_as_node "$host"; done
    step "Installing the chart"
    in_hub helm install drover "$repo/deploy/chart" --namespace drover-system --wait --timeout 4m \
        --set image.repository=localhost/drover,image.tag=lab,image.pullPolicy=Never,enrolment.clusterIP=10.96.0.77 >/dev/null
}
