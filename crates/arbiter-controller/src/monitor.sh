#!/usr/bin/env bash
# Starts the monitor in its pod. STORE is NAME.VERSION, and the arguments are ceph-mon's.
set -euo pipefail

if [[ ! -d $STORE ]]; then
    # A new store joins by itself, also after Rook has removed the monitor.
    if [[ -e /etc/ceph/leaving ]] && timeout 30 ceph --name mon. --keyring /etc/ceph/keyring quorum_status >/dev/null; then
        echo "This monitor is being removed, and Ceph has quorum without it."
        exit 1
    fi
    rm -rf "${STORE%.*}".*
    ceph-mon -d "$@" --mon-data "$STORE.new" --mkfs --keyring /etc/ceph/keyring
    mv "$STORE.new" "$STORE"
fi
cp /etc/ceph/keyring "$STORE/keyring"
exec ceph-mon -d "$@" --mon-data "$STORE"
