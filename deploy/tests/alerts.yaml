# For `promtool test rules`. Each alert is quiet at the first time and fires at the second.
rule_files: [../chart/files/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'drover_leader{controller="eviction", pod="a"}', values: 1x4 0x10}
      - {series: 'drover_leader{controller="eviction", pod="b"}', values: 0x15}
      - {series: 'drover_leader{controller="hypervisor"}', values: 1x15}
    alert_rule_test:
      - {eval_time: 4m, alertname: DroverHasNoLeader}
      - eval_time: 8m
        alertname: DroverHasNoLeader
        exp_alerts:
          - exp_labels: {severity: critical, controller: eviction}
            exp_annotations: {summary: "No replica of the eviction controller holds the lease, so nothing acts."}
  - interval: 1m
    input_series:
      - {series: 'drover_leader', values: 1x2 stale}
    alert_rule_test:
      - {eval_time: 2m, alertname: DroverIsAbsent}
      - eval_time: 9m
        alertname: DroverIsAbsent
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "No Drover controller is being scraped."}
  - interval: 1m
    input_series:
      - {series: 'drover_hypervisor_state{hypervisor="hv1", state="AgentUnreachable"}', values: 1x10}
      - {series: 'drover_hypervisor_state{hypervisor="hv2", state="Evicted"}', values: 1x10}
    alert_rule_test:
      - {eval_time: 4m, alertname: DroverHostUnreachable}
      - eval_time: 6m
        alertname: DroverHostUnreachable
        exp_alerts:
          - exp_labels: {severity: warning, hypervisor: hv1, state: AgentUnreachable}
            exp_annotations: {summary: "hv1 is AgentUnreachable; see kubectl drover status hv1."}
  - interval: 1m
    input_series:
      - {series: 'drover_eviction_blocked_instances{hypervisor="hv1"}', values: 2x12}
      - {series: 'drover_eviction_blocked_instances{hypervisor="hv2"}', values: 0x12}
    alert_rule_test:
      - {eval_time: 9m, alertname: DroverDrainBlocked}
      - eval_time: 11m
        alertname: DroverDrainBlocked
        exp_alerts:
          - exp_labels: {severity: warning, hypervisor: hv1}
            exp_annotations: {summary: "2 guests cannot leave hv1; see kubectl drover status hv1."}
  - interval: 1m
    input_series:
      - {series: 'drover_migration_active{migration="a", state="NeedsAttention"}', values: 1x10}
      - {series: 'drover_migration_active{migration="b", state="InProgress"}', values: 1x10}
    alert_rule_test:
      - {eval_time: 4m, alertname: DroverMigrationStuck}
      - eval_time: 6m
        alertname: DroverMigrationStuck
        exp_alerts:
          - exp_labels: {severity: critical, migration: a, state: NeedsAttention}
            exp_annotations: {summary: "Migration a is NeedsAttention, and its guest may be frozen."}
  - interval: 1m
    input_series:
      - {series: 'drover_migrations_total{result="failed"}', values: 0x30 1x5 4x5}
      - {series: 'drover_migrations_total{result="completed"}', values: 0+9x42}
    alert_rule_test:
      - {eval_time: 35m, alertname: DroverMigrationsFailing}
      - eval_time: 40m
        alertname: DroverMigrationsFailing
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "Several moves have failed in half an hour; see kubectl get migrations -o wide."}
  - interval: 1m
    input_series:
      - {series: 'drover_reconcile_duration_seconds_count{kind="Eviction", result="KubernetesError"}', values: 0+4x20}
      - {series: 'drover_reconcile_duration_seconds_count{kind="Eviction", result="Conflict"}', values: 0+4x20}
    alert_rule_test:
      - {eval_time: 10m, alertname: DroverReconcilesFailing}
      - eval_time: 18m
        alertname: DroverReconcilesFailing
        exp_alerts:
          - exp_labels: {severity: warning, kind: Eviction, result: KubernetesError}
            exp_annotations: {summary: "Reconciles of Eviction objects keep failing with KubernetesError."}
  - interval: 1m
    input_series:
      - {series: 'drover_arbiter_ready{arbiter="rook-ceph/a"}', values: 1x5 0x15}
    alert_rule_test:
      - {eval_time: 12m, alertname: DroverArbiterNotReady}
      - eval_time: 18m
        alertname: DroverArbiterNotReady
        exp_alerts:
          - exp_labels: {severity: warning, arbiter: rook-ceph/a}
            exp_annotations: {summary: "Arbiter rook-ceph/a is not ready, so Ceph may not survive the loss of a data centre."}
  - interval: 1m
    input_series:
      - {series: 'drover_hypervisor_fence{hypervisor="hv1", state="NoWayToFence"}', values: 1x30}
    alert_rule_test:
      - eval_time: 20m
        alertname: DroverHostNotFenced
        exp_alerts:
          - exp_labels: {severity: critical, hypervisor: hv1, state: NoWayToFence}
            exp_annotations: {summary: "hv1 may be dead and nothing is restarted (NoWayToFence); see kubectl drover status hv1."}
  - interval: 1m
    input_series:
      - {series: 'drover_hypervisor_state{hypervisor="hv1", state="Fenced"}', values: 1x30}
    alert_rule_test:
      - eval_time: 20m
        alertname: DroverHostFenced
        exp_alerts:
          - exp_labels: {severity: warning, hypervisor: hv1}
            exp_annotations: {summary: "hv1 was fenced, and stays closed until kubectl drover unfence hv1."}
  - interval: 1m
    input_series:
      - {series: 'drover_hypervisor_guests_down{hypervisor="hv1"}', values: 2x30}
    alert_rule_test:
      - eval_time: 20m
        alertname: DroverGuestsDown
        exp_alerts:
          - exp_labels: {severity: critical, hypervisor: hv1}
            exp_annotations: {summary: "Guests of the fenced host hv1 were not restarted elsewhere; see kubectl drover status hv1."}
  - interval: 1m
    input_series:
      - {series: 'drover_hypervisor_bmc{hypervisor="hv1", state="Unusable"}', values: 1x30}
    alert_rule_test:
      - eval_time: 20m
        alertname: DroverBmcUnusable
        exp_alerts:
          - exp_labels: {severity: warning, hypervisor: hv1}
            exp_annotations: {summary: "hv1 could not be fenced if it died; see its condition BmcReachable."}
  - interval: 1m
    input_series:
      - {series: 'drover_hypervisor_update{hypervisor="hv1", state="Failed"}', values: 1x30}
    alert_rule_test:
      - eval_time: 20m
        alertname: DroverUpdateFailed
        exp_alerts:
          - exp_labels: {severity: warning, hypervisor: hv1}
            exp_annotations: {summary: "The update of hv1 failed, which halts the roll; see kubectl drover upgrade."}
  - interval: 1m
    input_series:
      - {series: 'drover_hypervisor_certificate_expiry_seconds{hypervisor="hv1"}', values: 86400x30}
    alert_rule_test:
      - eval_time: 20m
        alertname: DroverCertificateExpiring
        exp_alerts:
          - exp_labels: {severity: warning, hypervisor: hv1}
            exp_annotations: {summary: "libvirt's certificate on hv1 expires within a week, and then no guest can move."}
  - interval: 1m
    input_series:
      - {series: 'drover_guest_incidents_total{kind="GuestCrashed"}', values: 0x15 1x15}
    alert_rule_test:
      - eval_time: 20m
        alertname: DroverGuestIncident
        exp_alerts:
          - exp_labels: {severity: warning, kind: GuestCrashed}
            exp_annotations: {summary: "A guest reported GuestCrashed; see kubectl get events --field-selector reason=GuestCrashed."}
  - interval: 1m
    input_series:
      - {series: 'drover_etcd_backup_failing{backup="a/b"}', values: 1x30}
    alert_rule_test:
      - eval_time: 20m
        alertname: DroverBackupFailing
        exp_alerts:
          - exp_labels: {severity: warning, backup: a/b}
            exp_annotations: {summary: "The EtcdBackup a/b keeps failing."}
  - interval: 1m
    input_series:
      - {series: 'drover_hypervisor_update{hypervisor="hv1", state="Waiting"}', values: 1x200}
    alert_rule_test:
      - {eval_time: 2h, alertname: DroverUpdateStalled}
      - eval_time: 190m
        alertname: DroverUpdateStalled
        exp_alerts:
          - exp_labels: {severity: warning, hypervisor: hv1}
            exp_annotations: {summary: "The update of hv1 cannot begin; see kubectl drover upgrade."}
