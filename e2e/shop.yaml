# A three-tier Kraken application, for the lab's tiny guest.
type: Application
version: "1.0.0"
metadata:
  name: shop
  labels: ["team:sales"]
spec:
  assets:
    - {name: base_disk, type: virtual_disk, format: raw, url: "{{ images }}/tiny.img"}
    - {name: tools, type: virtual_disk, format: iso, url: "{{ images }}/tiny.img"}
  resources:
    - type: virdomain
      name: web-{{ environment }}
      spec:
        description: Front of {{ clusterName }}
        cpu: 1
        memory: 100 MiB
        machine_type: bios
        state: running
        tags: [web, "env:{{ environment }}"]
        storage_devices:
          - {name: root, type: virtio_disk, source: base_disk, boot: 1}
        network_devices:
          - {name: eth0, type: INTEL_E1000, vlan: 110}
        cloud_init_data:
          user_data: |
            #cloud-config
            final_message: {{ environment }} in {{ v1.region }}
    - type: virdomain
      name: app
      spec:
        cpu: {{ cpus }}
        memory: "104857600"
        machine_type: uefi
        state: shutoff
        storage_devices:
          - {name: install, type: ide_cdrom, source: tools, boot: 1}
          - {name: spare, type: ide_cdrom}
          - {name: root, capacity: 1 GB, boot: 2}
    - type: virdomain
      name: data
      spec:
        cpu: 1
        memory: 100MB
        machine_type: tpm
        state: running
        storage_devices:
          - {name: root, source: base_disk, capacity: 2GiB, boot: 1}
