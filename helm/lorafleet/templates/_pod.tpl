{{- define "lorafleet.podSecurity" -}}
runAsNonRoot: true
runAsUser: 10001
runAsGroup: 10001
fsGroup: 10001
fsGroupChangePolicy: OnRootMismatch
seccompProfile: {type: RuntimeDefault}
{{- end -}}

{{- define "lorafleet.containerSecurity" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
{{- end -}}

{{/* Ray's own ports are set here, since by default one is ours and another is ephemeral. */}}
{{- define "lorafleet.rayStartParams" -}}
metrics-export-port: "8267"
dashboard-agent-listen-port: "8266"
object-store-memory: "209715200"
{{- end -}}

{{/*
Takes `root` and `group`. KubeRay adds the command, and gives its init container and its clean-up
job this container's environment, mounts and security context.
*/}}
{{- define "lorafleet.pod" -}}
{{- $root := .root -}}
{{- $values := $root.Values -}}
{{- $group := .group -}}
{{- $pod := $group.pod -}}
{{- $isHead := eq $group.role "head" -}}
{{- $isGateway := eq $group.role "gateway" -}}
{{- $volumes := include "lorafleet.volumes" . | fromYamlArray -}}
metadata:
  labels: {{- include "lorafleet.selector" (list $root $group.role) | nindent 4 }}
  annotations:
    # KubeRay would otherwise ignore a change of tolerations.
    lorafleet/tolerations: {{ $pod.tolerations | default list | toJson | sha256sum | trunc 16 | quote }}
    {{- with $pod.annotations }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  serviceAccountName: {{ $root.Release.Name | quote }}
  automountServiceAccountToken: {{ $isHead }}  # for Ray's autoscaler
  enableServiceLinks: false  # a Service named vllm would set VLLM_PORT
  terminationGracePeriodSeconds: {{ add $group.drainSeconds 15 }}
  securityContext: {{- include "lorafleet.podSecurity" . | nindent 4 }}
  {{- with $values.image.pullSecrets }}
  imagePullSecrets: {{- toYaml . | nindent 4 }}
  {{- end }}
  {{- with pick $pod "nodeSelector" "tolerations" "affinity" "priorityClassName" "runtimeClassName" }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
  {{- if $isGateway }}
  topologySpreadConstraints:
    - topologyKey: kubernetes.io/hostname
      maxSkew: 1
      whenUnsatisfiable: ScheduleAnyway
      labelSelector:
        matchLabels: {{- include "lorafleet.selector" (list $root "gateway") | nindent 10 }}
  {{- end }}
  containers:
    - name: ray
      image: {{ include "lorafleet.image" (list $root $group.hardware) | quote }}
      imagePullPolicy: {{ $values.image.pullPolicy }}
      securityContext: {{- include "lorafleet.containerSecurity" . | nindent 8 }}
      resources: {{- toYaml $group.resources | nindent 8 }}
      env: {{- include "lorafleet.environment" . | nindent 8 }}
      {{- with $values.envFrom }}
      envFrom: {{- toYaml . | nindent 8 }}
      {{- end }}
      ports:
        - {name: metrics, containerPort: 8267}  # or KubeRay declares 8080 under this name
        - {name: ray-agent, containerPort: 8266}
        {{- if $isHead }}
        - {name: gcs-server, containerPort: 6379}
        - {name: dashboard, containerPort: 8265}
        {{- else if $isGateway }}
        {{- $ports := include "lorafleet.ports" . | fromYaml }}
        - {name: grpc, containerPort: {{ $ports.grpc_port }}}
        - {name: http, containerPort: {{ $ports.http_port }}}
        - {name: fleet-metrics, containerPort: {{ $ports.metrics_port }}}
        {{- end }}
      # KubeRay's own readiness probe asks Serve's proxy, which does not run. A model loads after
      # its pod has started, so no probe waits for one. The raylet's check passes without the head.
      startupProbe:
        httpGet: {path: /api/local_raylet_healthz, port: ray-agent}
        periodSeconds: 5
        timeoutSeconds: 5
        failureThreshold: 72  # longer than the clean-up job may run, which keeps this probe
      livenessProbe:
        httpGet: {path: /api/local_raylet_healthz, port: ray-agent}
        periodSeconds: 10
        timeoutSeconds: 5
        failureThreshold: 12
      readinessProbe:
        {{- if $isGateway }}
        httpGet: {path: /readyz, port: http, scheme: {{ if $values.secrets.tls }}HTTPS{{ else }}HTTP{{ end }}}
        {{- else }}
        httpGet: {path: /api/healthz, port: ray-agent}
        {{- end }}
        periodSeconds: 4  # three failures fit in the default `notice_s`
        timeoutSeconds: 3
        failureThreshold: 3
      volumeMounts:
        {{- range $volumes }}
        - {{ set .mount "name" .name | toJson }}
        {{- end }}
        {{- range $values.volumeMounts }}
        - {{ toJson . }}
        {{- end }}
  volumes:
    {{- range $volumes }}
    - {{ omit . "mount" | toJson }}
    {{- end }}
    {{- range $values.volumes }}
    - {{ toJson . }}
    {{- end }}
{{- end -}}
