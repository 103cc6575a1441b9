{{/*
Ray's worker groups, as plain data under `groups`. Pools come last and in their order, since KubeRay
adds a group in place only at the end. The defaults repeat those of the fleet's configuration.

On SIGTERM, Ray drains a node for `drainSeconds`, and Serve stops its replica in time for that.
A gateway stops at once. The others go on for 90 s, in which a successor can start, and in which a
stopping gateway's last connections end.
*/}}
{{- define "lorafleet.groups" -}}
{{- $hardware := dict
  "cpu" (dict "cpus" 2)
  "cuda" (dict "cpus" 4 "ray" "GPU" "kubernetes" "nvidia.com/gpu")
  "hpu" (dict "cpus" 4 "ray" "HPU" "kubernetes" "habana.ai/gaudi") -}}
{{- $pods := .Values.pods -}}
{{- $gateway := .Values.fleet.gateway -}}
{{- $gatewayDrain := add ($gateway.drain_s | default 600) 20 -}}
{{- $names := list -}}
groups:
  - name: gateway
    role: gateway
    hardware: cpu
    {{- include "lorafleet.size" $gateway | nindent 4 }}
    drainSeconds: {{ add ($gateway.notice_s | default 15 | ceil) $gatewayDrain }}
    rayResources: {CPU: "0"}
    pod: {{ toJson $pods.gateway }}
    resources: {{ include "lorafleet.roleResources" (list "gateway" $pods.gateway) }}
  - name: intake
    role: intake
    hardware: cpu
    {{- include "lorafleet.size" dict | nindent 4 }}
    drainSeconds: {{ add 90 $gatewayDrain }}
    rayResources: {CPU: "0"}
    pod: {{ toJson $pods.intake }}
    resources: {{ include "lorafleet.roleResources" (list "intake" $pods.intake) }}
{{- range .Values.fleet.bases }}
{{- range .pools }}
  {{- if has .name $names }}
  {{- fail (printf "Two pools have the name %q. Give each its own." .name) }}
  {{- end }}
  {{- $names = append $names .name }}
  {{- $kind := .hardware | default "cpu" }}
  {{- $device := get $hardware $kind }}
  {{- $ranks := .tensor_parallel | default 1 | int }}
  {{- $cpus := .cpus | default (mul $device.cpus $ranks) | int }}
  {{- $asked := include "lorafleet.poolResources" (dict "root" $ "pool" .) | fromYaml }}
  {{- $_ := set $asked.requests "cpu" $cpus }}
  {{- with $device.kubernetes }}{{ $_ := set $asked.limits . $ranks }}{{ end }}
  {{- $own := get $pods.pools .name | default dict }}
  - name: {{ include "lorafleet.poolGroup" .name }}
    role: pool
    hardware: {{ $kind }}
    {{- include "lorafleet.size" . | nindent 4 }}
    drainSeconds: {{ add 90 (.drain_s | default 600) 20 }}
    rayResources:
      CPU: {{ quote $cpus }}
      {{- with $device.ray }}
      {{ . }}: {{ quote $ranks }}
      {{- end }}
    pod: {{ mergeOverwrite (deepCopy (get $pods $kind)) (deepCopy $own) | toJson }}
    resources: {{ include "lorafleet.resources" (list $asked (get $pods $kind) $own) }}
{{- end }}
{{- end }}
{{- range keys $pods.pools }}
{{- if not (has . $names) }}
{{- fail (printf "pods.pools has %q, which is no pool's name. The pools are: %s." . (join ", " $names)) }}
{{- end }}
{{- end }}
{{- end -}}

{{/* Takes a pool's or the gateways' settings. */}}
{{- define "lorafleet.size" -}}
{{- $start := .replicas | default .min_replicas | default 1 | int -}}
start: {{ $start }}
least: {{ ternary .min_replicas $start (hasKey . "min_replicas") | int }}
{{- end -}}
