# shellcheck shell=bash disable=SC2154
# Nova, Placement, Glance and RabbitMQ in the hub, and nova-compute on each host. Nova calls hv3 by a full name.
#
# The hosts use Nova's fake driver. For the real one: hack/lab start hv1/nova --config-file $DROVER_LAB/nova/libvirt.conf

# In a process namespace of its own, so that its workers die with it.
openstack_service=(unshare --pid --fork --kill-child env PYTHONWARNINGS=ignore PYTHONDONTWRITEBYTECODE=1)
nova_app=(/usr/bin/python3 "$repo/hack/lab.d/nova_app.py")

configure_nova() {
    local dir=$lab/nova login clients
    login="auth_type = password
auth_url = $keystone_url
cafile = $lab/keystone/ca.crt
username = admin
password = $(admin_password)
project_name = admin
user_domain_id = default
project_domain_id = default"
    clients="[keystone_authtoken]
www_authenticate_uri = $keystone_url
$login
[oslo_concurrency]
lock_path = /run"
    database() { printf '[%s]\nconnection = mysql+pymysql://root@localhost/%s?unix_socket=%s&charset=utf8\n' "$@" "$lab/keystone/db.sock"; }
    { echo "$clients" && database placement_database placement; } >"$dir/placement.conf"
    { database api_database nova_api && database database nova; } >"$dir/databases.conf"
    cp "$repo/hack/lab.d/paste.ini" "$dir/glance-api-paste.ini"
    cat >"$dir/glance-api.conf" <<END
$clients
$(database database glance)
[glance_store]
stores = file
filesystem_store_datadir = $dir/images
[paste_deploy]
config_file = $dir/glance-api-paste.ini
END
    cat >"$dir/nova.conf" <<END
[DEFAULT]
transport_url = rabbit://guest:guest@$hub_address/
state_path = /var/lib/nova
compute_driver = fake.Scripted
enable_new_services = false
max_concurrent_live_migrations = 4
osapi_compute_workers = 1
report_interval = 4
service_down_time = 15
my_ip = $hub_address
logging_user_identity_format = %(user_name)s
[wsgi]
api_paste_config = $repo/hack/lab.d/paste.ini
[conductor]
workers = 1
[scheduler]
workers = 1
discover_hosts_in_cells_interval = 2
[filter_scheduler]
enabled_filters = ComputeFilter,AggregateMultiTenancyIsolation,ServerGroupAntiAffinityFilter
[compute]
consecutive_build_service_disable_threshold = 0
[quota]
driver = nova.quota.NoopQuotaDriver
[vnc]
enabled = false
[oslo_messaging_notifications]
driver = noop
[glance]
endpoint_override = http://$hub_address:9292
[placement]
$login
[neutron]
endpoint_override = http://$hub_address:9696
$login
$clients
END
    cat >"$dir/libvirt.conf" <<END
[DEFAULT]
compute_driver = libvirt.LibvirtDriver
[libvirt]
virt_type = qemu
cpu_mode = none
live_migration_scheme = tls
live_migration_with_native_tls = true
[nova_sys_admin]
helper_command = privsep-helper
END
}

serve_wsgi() {
    spawn hub "$1" "${openstack_service[@]}" OS_{PLACEMENT,GLANCE}_CONFIG_DIR="$lab/nova" \
        gunicorn --config "$repo/hack/lab.d/gunicorn_settings.py" --bind "$hub_address:$2" --pythonpath "$repo/hack/lab.d" "$3"
}

# start_nova_service NAME COMMAND [FLAG...]
start_nova_service() {
    spawn hub "$1" "${openstack_service[@]}" "${nova_app[@]}" "$2" --config-file="$lab"/nova/{nova,databases}.conf "${@:3}"
}

# shellcheck disable=SC2120
start_nova_api() {
    start_nova_service nova-api api_os_compute "$@"
    await on hub curl --fail "http://$hub_address:8774"
}

start_nova() {
    mkdir -p "$lab/$1/var/lib/nova/instances"
    printf '%s\n' '[DEFAULT]' "host = ${1/hv3/hv3.lab}" "my_ip = 10.77.0.${1#hv}" >"$lab/$1/nova.conf"
    spawn "$1" "$1/nova" "${openstack_service[@]}" "${nova_app[@]}" compute --config-file="$lab"/{nova,"$1"}/nova.conf "${@:2}"
}

create_nova_schemas() {
    local name dir=$lab/nova
    for name in placement glance nova nova_api nova_cell0; do
        mariadb --no-defaults --socket "$lab/keystone/db.sock" --execute "create database $name character set utf8"
    done
    {
        on hub placement-manage --config-file "$dir/placement.conf" db sync
        on hub /usr/bin/python3 -m glance.cmd.manage --config-file "$dir/glance-api.conf" db sync
    } &
    local others=$! manage=(on hub "${nova_app[@]}" manage --config-file="$dir"/{nova,databases}.conf)
    "${manage[@]}" api_db sync
    "${manage[@]}" cell_v2 map_cell0
    "${manage[@]}" cell_v2 create_cell
    "${manage[@]}" db sync
    wait $others
}

has_three_hypervisors() { (($(in_hub openstack hypervisor list --format value | wc -l) == 3)); }

# Drover logs in as a user of its own, with nova/clouds.yaml. The hosts start out in service, as in a running cloud.
install_nova() {
    local dir=$lab/nova host
    mkdir "$dir"
    configure_nova
    echo 'loopback_users = none' >"$dir/rabbitmq.conf"
    spawn hub rabbitmq "${openstack_service[@]}" HOME="$dir" RABBITMQ_{CONF_ENV_FILE=/dev/null,LOGS=-,LOG_BASE="$dir"} \
        RABBITMQ_{CONFIG_FILE="$dir/rabbitmq.conf",MNESIA_BASE="$dir/queues",ENABLED_PLUGINS_FILE="$dir/plugins"} \
        RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS='+S 1 +sbwt none' /usr/lib/rabbitmq/bin/rabbitmq-server
    # One process for all, because each takes seconds to start.
    in_hub openstack &>>"$lab/nova-setup.log" <<END
service create --name nova compute
service create --name placement placement
service create --name glance image
$(for interface in public internal; do
        printf "endpoint create --region RegionOne %s $interface http://$hub_address:%s\n" compute 8774/v2.1 placement 8778 image 9292
    done)
project create drover
user create --password $(admin_password) drover
role add --user drover --project drover admin
END
    sed -E 's/(username|project_name): admin/\1: drover/g' "$lab/keystone/clouds.yaml" >"$dir/clouds.yaml"
    create_nova_schemas &>>"$lab/nova-setup.log"

    serve_wsgi placement 8778 'placement.wsgi:init_application()'
    serve_wsgi glance 9292 'glance.common.wsgi_app:init_app()'
    serve_wsgi neutron 9696 nova_app:neutron
    await on hub curl --fail "http://$hub_address:8778"
    start_nova_service nova-conductor conductor
    start_nova_service nova-scheduler scheduler
    for host in "${hosts[@]}"; do start_nova "$host"; done
    start_nova_api
    await has_three_hypervisors
    assemble_guest "$dir/guest.img" 16 1
    in_hub openstack &>>"$lab/nova-setup.log" <<END
flavor create --id tiny --ram 64 --disk 1 --vcpus 1 tiny
image create --public --disk-format raw --container-format bare --file $dir/guest.img guest
$(printf 'compute service set --enable %s nova-compute\n' hv1 hv2 hv3.lab)
END
}
