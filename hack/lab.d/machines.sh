# shellcheck shell=bash disable=SC2154
# A web server for images, and a provider for the three hosts. Guests' VLANs run over br-phy and the hub's switch.
# Also stand-ins for Proxmox and KubeVirt.

images_url=http://$hub_address:8000

start_images() { spawn hub images busybox httpd -f -vv -p "$hub_address:8000" -h "$lab/images.d"; }

start_proxmox() {
    spawn hub proxmox "$tools/python/bin/python" -B "$repo/hack/lab.d/proxmox.py" "$hub_address" "$lab/proxmox"
    await on hub curl --cacert "$lab/proxmox/ca.crt" "https://$hub_address:8006"
}

# KubeVirt's kinds under its own schemas, with none of its controllers.
install_kubevirt() {
    local kind
    for kind in VirtualMachine VirtualMachineInstance; do
        cat <<END
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: ${kind,,}s.kubevirt.io}
spec:
  group: kubevirt.io
  scope: Namespaced
  names: {kind: $kind, plural: ${kind,,}s}
  versions:
    - name: v1
      served: true
      storage: true
      subresources: {status: {}}
      schema:
$(sed 's/^/        /' "$tools/kubevirt/${kind,,}.yaml")
END
    done | k apply --server-side -f - >/dev/null
}

install_machines() {
    [[ -e $tools/linux.qcow2 ]] || die "the part machines needs hack/setup all"
    mkdir "$lab/images.d"
    assemble_guest "$lab/images.d/tiny.img" 4 1
    ln -s "$tools/linux.qcow2" "$lab/images.d"
    start_images
    mkdir "$lab/proxmox"
    certificate proxmox-ca "$lab/proxmox/ca"
    certificate proxmox "$lab/proxmox/server" "$lab/proxmox/ca" "IP:$hub_address"
    start_proxmox
    cat >"$lab/provider.yaml" <<END
apiVersion: vitistack.io/v1alpha1
kind: MachineProvider
metadata: {name: default, namespace: drover-system}
spec:
  type: libvirt
  allowedNamespaces: ["*"]
  # The tiny guest has no power button.
  stopTimeout: 1s
  storage:
    availableStorage:
      - {name: local, path: /var/lib/libvirt/images/machines}
      - {name: shared, path: /var/lib/libvirt/shared/machines}
    allowedPaths: [/var/lib/libvirt/images, /var/lib/libvirt/shared]
  bridges: [{name: br-phy, vlans: "0,100-199"}]
  images:
    - {os: {distribution: tiny}, image: {url: "$images_url/tiny.img"}}
    - {os: {type: linux, distribution: debian}, image: {url: "$images_url/linux.qcow2"}}
END
    k apply -f "$lab/provider.yaml" >/dev/null
}
