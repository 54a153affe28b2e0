# shellcheck shell=bash disable=SC2154
# Keystone on MariaDB, in the hub. Its Secret-ready files are keystone/clouds.yaml and keystone/ca.crt.

keystone_url=https://$hub_address:5000/v3

admin_password() { grep -oP 'password: "\K\w+' "$lab/keystone/clouds.yaml"; }

start_keystone() {
    local dir=$lab/keystone
    # Its cache lives in the process, hence one worker. Its own process namespace makes that die with its master.
    spawn hub keystone unshare --pid --fork --kill-child env OS_KEYSTONE_CONFIG_DIR="$dir" PYTHONWARNINGS=ignore \
        PYTHONDONTWRITEBYTECODE=1 gunicorn --config "$repo/hack/lab.d/gunicorn_settings.py" --bind "$hub_address:5000" --keep-alive 60 \
        --access-logfile "$dir/access.log" --certfile "$dir/server.crt" --keyfile "$dir/server.key" \
        --pythonpath "$repo/hack/lab.d" 'keystone_app:create()'
    await on hub curl --fail --cacert "$dir/ca.crt" "$keystone_url"
}

install_keystone() {
    local dir=$lab/keystone password
    local database=(--no-defaults --datadir="$dir/db" --user=root --innodb-flush-log-at-trx-commit=0 --innodb-log-file-size=16M)
    password=$(openssl rand -hex 16)
    mkdir -p "$dir/keys"
    certificate keystone-ca "$dir/ca"
    certificate keystone "$dir/server" "$dir/ca" "IP:$hub_address"
    openssl rand 32 | basenc --base64url | tr -d '\n' | tee "$dir/keys/0" >"$dir/keys/1"
    cat >"$dir/keystone.conf" <<END
[database]
connection = mysql+pymysql://root@localhost/keystone?unix_socket=$dir/db.sock&charset=utf8
[identity]
password_hash_rounds = 4
[cache]
enabled = true
backend = dogpile.cache.memory_pickle
END
    printf "[%s]\nkey_repository = $dir/keys\n" fernet_tokens fernet_receipts credential >>"$dir/keystone.conf"
    cat >"$dir/clouds.yaml" <<END
clouds:
  openstack: &admin
    region_name: RegionOne
    cacert: $dir/ca.crt
    auth: {auth_url: "$keystone_url", username: admin, password: "$password", project_name: admin,
           user_domain_id: default, project_domain_id: default}
  openstack-admin: *admin
END

    mkdir "$dir/db"
    spawn hub mariadb mariadbd "${database[@]}" --socket="$dir/db.sock" --skip-networking --skip-grant-tables
    await mariadb --no-defaults --socket "$dir/db.sock" --execute 'create database keystone character set utf8'
    {
        on hub keystone-manage --config-file "$dir/keystone.conf" db_sync
        on hub keystone-manage --config-file "$dir/keystone.conf" bootstrap --bootstrap-password "$password" \
            --bootstrap-region-id RegionOne --bootstrap-{public,internal}-url="$keystone_url"
    } &>>"$lab/keystone.log"
    start_keystone
}
