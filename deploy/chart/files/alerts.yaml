groups:
  - name: drover
    rules:
      - alert: DroverHasNoLeader
        expr: max by (namespace, controller) (drover_leader) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No replica of the {{ $labels.controller }} controller holds the lease, so nothing acts.
      - alert: DroverIsAbsent
        expr: absent(drover_leader)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No Drover controller is being scraped.
      - alert: DroverHostUnreachable
        expr: max by (hypervisor, state) (drover_hypervisor_state{state=~"AgentUnreachable|LibvirtUnreachable|NoAgentAddress"})
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.hypervisor }} is {{ $labels.state }}; see kubectl drover status {{ $labels.hypervisor }}."
      - alert: DroverDrainBlocked
        expr: max by (hypervisor) (drover_eviction_blocked_instances) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} guests cannot leave {{ $labels.hypervisor }}; see kubectl drover status {{ $labels.hypervisor }}."
      - alert: DroverMigrationStuck
        expr: max by (migration, state) (drover_migration_active{state!="InProgress"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Migration {{ $labels.migration }} is {{ $labels.state }}, and its guest may be frozen.
      - alert: DroverMigrationsFailing
        expr: sum(increase(drover_migrations_total{result="failed"}[30m])) >= 3
        labels: {severity: warning}
        annotations:
          summary: Several moves have failed in half an hour; see kubectl get migrations -o wide.
      - alert: DroverArbiterNotReady
        expr: max by (arbiter) (drover_arbiter_ready) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Arbiter {{ $labels.arbiter }} is not ready, so Ceph may not survive the loss of a data centre.
      - alert: DroverReconcilesFailing
        expr: sum by (kind, result) (rate(drover_reconcile_duration_seconds_count{result!~"ok|Conflict"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Reconciles of {{ $labels.kind }} objects keep failing with {{ $labels.result }}.
      - alert: DroverHostNotFenced
        expr: max by (hypervisor, state) (drover_hypervisor_fence{state=~"NoWayToFence|FenceFailed|MassOutage|StillAnswering"})
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.hypervisor }} may be dead and nothing is restarted ({{ $labels.state }}); see kubectl drover status {{ $labels.hypervisor }}."
      - alert: DroverHostFenced
        expr: max by (hypervisor) (drover_hypervisor_state{state="Fenced"})
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.hypervisor }} was fenced, and stays closed until kubectl drover unfence {{ $labels.hypervisor }}."
      - alert: DroverGuestsDown
        expr: max by (hypervisor) (drover_hypervisor_guests_down) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Guests of the fenced host {{ $labels.hypervisor }} were not restarted elsewhere; see kubectl drover status {{ $labels.hypervisor }}."
      - alert: DroverBmcUnusable
        expr: max by (hypervisor) (drover_hypervisor_bmc{state="Unusable"})
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.hypervisor }} could not be fenced if it died; see its condition BmcReachable."
      - alert: DroverUpdateFailed
        expr: max by (hypervisor) (drover_hypervisor_update{state="Failed"})
        labels: {severity: warning}
        annotations:
          summary: "The update of {{ $labels.hypervisor }} failed, which halts the roll; see kubectl drover upgrade."
      - alert: DroverUpdateStalled
        expr: max by (hypervisor) (drover_hypervisor_update{state=~"Waiting|Blocked"})
        for: 3h
        labels: {severity: warning}
        annotations:
          summary: "The update of {{ $labels.hypervisor }} cannot begin; see kubectl drover upgrade."
      - alert: DroverCertificateExpiring
        expr: max by (hypervisor) (drover_hypervisor_certificate_expiry_seconds) - time() < 7 * 86400
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "libvirt's certificate on {{ $labels.hypervisor }} expires within a week, and then no guest can move."
      - alert: DroverGuestIncident
        expr: sum by (kind) (increase(drover_guest_incidents_total[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "A guest reported {{ $labels.kind }}; see kubectl get events --field-selector reason={{ $labels.kind }}."
      - alert: DroverBackupFailing
        expr: max by (backup) (drover_etcd_backup_failing) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The EtcdBackup {{ $labels.backup }} keeps failing.
