apiVersion: v2
name: drover
description: A control plane for KVM hosts that drains them by live migration
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.32.0-0"
