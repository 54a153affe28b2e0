{{- with .Values.agent }}
{{- if .enabled }}
{{- $this := list $ "agent" }}
# It is bound to no role. Its only token is for enrolment.
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "drover.metadata" $this | nindent 2 }}
automountServiceAccountToken: false
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "drover.metadata" $this | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "drover.selector" $this | nindent 6 }}
  # Restarting an agent disturbs no guest and no move.
  updateStrategy: {type: RollingUpdate, rollingUpdate: {maxUnavailable: 25%}}
  template:
    metadata:
      labels:
        {{- include "drover.selector" $this | nindent 8 }}
    spec:
      serviceAccountName: drover-agent
      automountServiceAccountToken: false
      imagePullSecrets: {{ toJson $.Values.image.pullSecrets }}
      priorityClassName: {{ quote .priorityClassName }}
      tolerations: {{ toJson .tolerations }}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: {{ .nodeLabel }}, operator: Exists}
                  {{- if $.Values.instance }}
                  - {key: c5c3.io/controller-instance, operator: In, values: [{{ quote $.Values.instance }}]}
                  {{- else }}
                  - {key: c5c3.io/controller-instance, operator: DoesNotExist}
                  {{- end }}
      # It checks the host's own bridges, and is reached at the host's address.
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      securityContext: {runAsUser: 0, runAsGroup: 0, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: agent
          {{- include "drover.image" $this | nindent 10 }}
          args:
            - --log-format={{ $.Values.logFormat }}
            - --listen=0.0.0.0:{{ .port }}
            - --reserved-memory={{ .reservedMemory }}
            - --os-release=/host/os-release
            - --pki-dir=/host/pki
            {{- range .storageRoots }}
            - {{ printf "--storage-root=%s" . | quote }}
            {{- end }}
            {{- include (ternary "drover.enrolArgs" "drover.fileArgs" (empty $.Values.enrolment.agentHostPath)) $ | nindent 12 }}
            {{- range .extraArgs }}
            - {{ quote . }}
            {{- end }}
          env: [{name: DBUS_SYSTEM_BUS_ADDRESS, value: "unix:path=/run/dbus/system_bus_socket"}]
          ports: [{name: grpc, containerPort: {{ .port }}}]
          # The port opens once it has a certificate.
          readinessProbe: {tcpSocket: {port: grpc}, periodSeconds: 3}
          resources: {{ toJson .resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            # Enough to create and set aside disks that belong to QEMU's user.
            capabilities: {drop: [ALL], add: [CHOWN, DAC_OVERRIDE, FOWNER]}
          volumeMounts:
            - {name: identity, mountPath: /run/drover-token, readOnly: true}
            - {name: os-release, mountPath: /host/os-release, readOnly: true}
            - {name: libvirt, mountPath: /run/libvirt, readOnly: true}
            - {name: openvswitch, mountPath: /run/openvswitch, readOnly: true}
            - {name: ovn, mountPath: /run/ovn, readOnly: true}
            - {name: dbus, mountPath: /run/dbus, readOnly: true}
            {{- if .pkiDir }}
            - {name: pki, mountPath: /host/pki}
            {{- end }}
            - {name: socket, mountPath: /run/drover}
            - {name: state, mountPath: /var/lib/drover}
            {{- range $index, $root := .storageRoots }}
            - {name: storage-{{ $index }}, mountPath: {{ quote $root }}, mountPropagation: HostToContainer}
            {{- end }}
            {{- if .blockDevices }}
            - {name: devices, mountPath: /dev, readOnly: true}
          terminationMessagePath: /run/termination-log
            {{- end }}
      volumes:
        - name: identity
          {{- if $.Values.enrolment.agentHostPath }}
          hostPath: {path: {{ quote $.Values.enrolment.agentHostPath }}, type: Directory}
          {{- else if include "drover.enrols" $ }}
          {{- include "drover.enrolVolume" $ | nindent 10 }}
          {{- else }}
          {{- fail "with the hypervisor controller off, set enrolment.agentHostPath" }}
          {{- end }}
        - {name: os-release, hostPath: {path: /etc/os-release, type: File}}
        - {name: libvirt, hostPath: {path: /run/libvirt, type: DirectoryOrCreate}}
        - {name: openvswitch, hostPath: {path: /run/openvswitch, type: DirectoryOrCreate}}
        - {name: ovn, hostPath: {path: /run/ovn, type: DirectoryOrCreate}}
        - {name: dbus, hostPath: {path: /run/dbus, type: DirectoryOrCreate}}
        {{- with .pkiDir }}
        - {name: pki, hostPath: {path: {{ quote . }}, type: DirectoryOrCreate}}
        {{- end }}
        - {name: socket, hostPath: {path: /run/drover, type: DirectoryOrCreate}}
        - {name: state, hostPath: {path: /var/lib/drover, type: DirectoryOrCreate}}
        {{- range $index, $root := .storageRoots }}
        - {name: storage-{{ $index }}, hostPath: {path: {{ quote $root }}, type: Directory}}
        {{- end }}
        {{- if .blockDevices }}
        - {name: devices, hostPath: {path: /dev, type: Directory}}
        {{- end }}
{{- end }}
{{- end }}
