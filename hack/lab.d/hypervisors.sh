# shellcheck shell=bash disable=SC2154
# Three hosts with libvirt, Open vSwitch and OVN. Host N is at 10.77.0.N.

ovs_daemon=(-vconsole:warn --pidfile --overwrite-pidfile)

start_ovn_central() {
    local db
    for db in nb:6641 sb:6642; do
        on hub ovsdb-tool create "/var/lib/${db%:*}.db" "/usr/share/ovn/ovn-${db%:*}.ovsschema"
        spawn hub "ovn-${db%:*}" ovsdb-server "/var/lib/${db%:*}.db" --remote "punix:/run/ovn/${db%:*}.sock" --remote "ptcp:${db#*:}"
    done
    spawn hub ovn-northd ovn-northd --ovnnb-db unix:/run/ovn/nb.sock --ovnsb-db unix:/run/ovn/sb.sock
}

host_uuid() { echo "77000000-0000-4000-8000-00000000000${1#hv}"; }

# libvirt and QEMU use TLS, with their certificates at the usual paths.
configure_libvirt() {
    local etc=$lab/$1/etc role
    certificate "$1" "$lab/$1/libvirt" "$lab/libvirt-ca" "DNS:$1,IP:10.77.0.${1#hv}"
    install -D "$lab/libvirt-ca.crt" "$etc/pki/CA/cacert.pem"
    install -D "$lab/libvirt-ca.crt" "$etc/pki/qemu/ca-cert.pem"
    # Without these, each QEMU spends up to a second making its own.
    openssl genpkey -genparam -algorithm DH -pkeyopt group:ffdhe2048 -out "$etc/pki/qemu/dh-params.pem"
    for role in server client; do
        install -D "$lab/$1/libvirt.crt" "$etc/pki/libvirt/${role}cert.pem"
        install -Dm 600 "$lab/$1/libvirt.key" "$etc/pki/libvirt/private/${role}key.pem"
        install "$lab/$1/libvirt.crt" "$etc/pki/qemu/$role-cert.pem"
        install -m 600 "$lab/$1/libvirt.key" "$etc/pki/qemu/$role-key.pem"
    done
    printf '%s\n' "host_uuid = \"$(host_uuid "$1")\"" 'listen_tls = 1' 'auth_unix_rw = "none"' 'auth_unix_ro = "none"' \
        'unix_sock_rw_perms = "0700"' 'log_outputs = "3:stderr"' >"$etc/libvirt/libvirtd.conf"
    printf '%s\n' 'user = "root"' 'group = "root"' 'security_driver = "none"' 'dynamic_ownership = 0' 'namespaces = []' \
        'cgroup_controllers = []' 'stdio_handler = "file"' 'migrate_tls_x509_verify = 1' 'swtpm_user = "root"' \
        'swtpm_group = "root"' >"$etc/libvirt/qemu.conf"
    # Debian's QEMU driver does not load unless these names exist, whatever qemu.conf says.
    echo 'libvirt-qemu:x:64055:64055::/:/bin/false' >>"$etc/passwd"
    echo 'libvirt-qemu:x:64055:' >>"$etc/group"
}

start_libvirtd() {
    spawn "$1" "$1/libvirtd" libvirtd --listen
    await on "$1" virsh version
}

start_ovsdb() {
    spawn "$1" "$1/ovsdb" ovsdb-server /var/lib/conf.db --remote punix:/run/openvswitch/db.sock "${ovs_daemon[@]}"
    await on "$1" ovs-vsctl --no-wait init
}

start_vswitchd() { spawn "$1" "$1/vswitchd" ovs-vswitchd "${ovs_daemon[@]}"; }
start_ovn() { spawn "$1" "$1/ovn" ovn-controller "${ovs_daemon[@]}"; }

# cable HOST LINK BRIDGE: the hub's end is called HOST-LINK.
cable() {
    # Connections that could not be closed keep a dead host's links alive for minutes.
    in_hub ip link delete "$1-$2" 2>/dev/null || true
    await in_hub ip link add "$1-$2" master "$3" up type veth peer "$2" netns "$(pid_of "$1")"
    on "$1" ip link set "$2" up
}

boot_host() {
    local host=$1 n=${1#hv}
    if has pods; then start_node "$host" "$repo/hack/lab.d/own-cgroup" "$lab" "$host"; else start_node "$host"; fi
    on "$host" sysctl -qw net.ipv6.conf.default.disable_ipv6=1 net.ipv4.conf.all.arp_ignore=1
    cable "$host" eth0 mgmt
    cable "$host" eth1 data
    cable "$host" eth2 data
    on "$host" ip address add "10.77.0.$n/26" dev eth0

    # The userspace datapath needs no kernel module. Geneve's address must be on one of its bridges.
    start_ovsdb "$host"
    start_vswitchd "$host"
    on "$host" ovs-vsctl --timeout 60 set Open_vSwitch . \
        external_ids:{system-id="$(host_uuid "$host")",hostname="$host",ovn-remote="tcp:$hub_address:6642"} \
        external_ids:ovn-{encap-type=geneve,encap-ip="10.77.0.$((64 + n))",bridge-datapath-type=netdev} \
        -- --may-exist add-br br-int -- set Bridge br-int datapath_type=netdev fail_mode=secure \
        -- --may-exist add-br br-phy -- set Bridge br-phy datapath_type=netdev \
        -- --may-exist add-bond br-phy bond0 eth1 eth2 bond_mode=active-backup
    await on "$host" ip address replace "10.77.0.$((64 + n))/26" dev br-phy
    on "$host" ip link set br-phy up
    start_ovn "$host"
    start_libvirtd "$host"
}

restart_host() {
    boot_installed_version "$1"
    boot_host "$1"
    if [[ -e $lab/$1/has-systemd ]]; then start_systemd "$1"; fi
    if has nova; then start_heartbeat "$1"; fi
    if has pods; then join_as_node "$1"; else start_agent "$1"; fi
}

start_hypervisors() {
    local host job jobs=()
    certificate libvirt-ca "$lab/libvirt-ca"
    start_ovn_central
    for host in "${hosts[@]}"; do
        {
            prepare_node "$host"
            configure_libvirt "$host"
            ovsdb-tool create "$lab/$host/var/lib/conf.db" /usr/share/openvswitch/vswitch.ovsschema
            boot_host "$host"
        } &
        jobs+=($!)
    done
    for job in "${jobs[@]}"; do wait "$job"; done
}
