{{/*
Takes a list: a pod's default resources, and then the entries of the values that are laid over them.

Kubernetes refuses a request above its limit, and a device's request that differs from its limit. So
where an entry states only one of the two, the other gives way. A null removes an amount, and in
place of all the requests or limits it leaves only a pool's devices.
*/}}
{{- define "lorafleet.resources" -}}
{{- $merged := merge (deepCopy (first .)) (dict "requests" dict "limits" dict) -}}
{{- range rest . -}}
  {{- $stated := .resources | default dict -}}
  {{- range $side, $amounts := $stated -}}
    {{- if kindIs "invalid" $amounts -}}
      {{- $_ := set $merged $side (omit (get $merged $side) "cpu" "memory" "ephemeral-storage") -}}
    {{- end -}}
    {{- range $name, $amount := $amounts -}}
      {{- $_ := set (get $merged $side) $name $amount -}}
      {{- if kindIs "invalid" $amount }}{{ $_ := unset (get $merged $side) $name }}{{ end -}}
    {{- end -}}
  {{- end -}}

  {{- range $name, $request := $merged.requests -}}
    {{- if hasKey $merged.limits $name -}}
      {{- $limit := get $merged.limits $name -}}
      {{- $excess := subf (include "lorafleet.quantity" $request) (include "lorafleet.quantity" $limit) -}}
      {{- if or (gt $excess 0.0) (and (lt $excess 0.0) (contains "/" $name)) -}}
        {{- if not (hasKey ($stated.limits | default dict) $name) -}}
          {{- $_ := set $merged.limits $name $request -}}
        {{- else if not (hasKey ($stated.requests | default dict) $name) -}}
          {{- $_ := set $merged.requests $name $limit -}}
        {{- else -}}
          {{- fail (printf "A pod has a request of %v and a limit of %v for %s, which Kubernetes refuses. Change one of them." $request $limit $name) -}}
        {{- end -}}
      {{- end -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- toJson $merged -}}
{{- end -}}

{{/*
Takes a role other than a pool's, and its entry in the values. The defaults are not in values.yaml,
since Helm would merge them in, and they could then not be told from what the user states.

A gateway's disk holds the uploads that are under way. Intake's holds a push's files, and what they
are converted to.
*/}}
{{- define "lorafleet.roleResources" -}}
{{- $defaults := `
head: {requests: {cpu: 1, ephemeral-storage: 1Gi}, limits: {memory: 4Gi}}
gateway: {requests: {cpu: 1, ephemeral-storage: 5Gi}, limits: {memory: 4Gi}}
intake: {requests: {cpu: 1, ephemeral-storage: 13Gi}, limits: {memory: 16Gi}}
redis: {requests: {cpu: 250m}, limits: {memory: 3Gi}}
` | fromYaml -}}
{{- include "lorafleet.resources" (list (get $defaults (first .)) (last .)) -}}
{{- end -}}

{{/*
Takes `root` and `pool`. The memory and disk of a pool's pod, unless `pods` gives its own.

Helm cannot read a model, so `sizes` has room for one that is usual on so many devices, in GiB.
lorafleet_cluster/chart_values.py repeats this, so that `lorafleet plan` can say when it is too little.
*/}}
{{- define "lorafleet.poolResources" -}}
{{- $sizes := dict
  "cpu" (dict "pod" 3 "rank" 2 "scratch" 1 "weights" 2)
  "cuda" (dict "pod" 24 "rank" 24 "scratch" 4 "weights" 40)
  "hpu" (dict "pod" 32 "rank" 64 "scratch" 4 "weights" 40) -}}
{{- $pool := .pool -}}
{{- $kind := $pool.hardware | default "cpu" -}}
{{- $size := get $sizes $kind -}}
{{- $ranks := $pool.tensor_parallel | default 1 | int -}}
{{- $models := .root.Values.modelCache -}}

{{- $memory := add $size.pod (mul $size.rank $ranks) -}}
{{- if or (eq $kind "cpu") (eq (toString $pool.engine) "builtin") -}}
{{- $memory = add $memory (include "lorafleet.gibibytes" ($pool.host_cache | default "2Gi")) -}}
{{- end -}}
{{- if eq $kind "cpu" -}}
{{- $memory = add $memory (mul $ranks (include "lorafleet.gibibytes" ($pool.kv_cache | default "1Gi"))) -}}
{{- end -}}

{{- $disk := add $size.scratch (include "lorafleet.gibibytes" ($pool.disk_cache | default "16Gi")) -}}
{{- if not (or $models.existingClaim $models.size) -}}
{{- $disk = add $disk (mul $size.weights $ranks) -}}
{{- end -}}
requests: {ephemeral-storage: {{ $disk }}Gi}
limits: {memory: {{ $memory }}Gi}
{{- end -}}

{{/* Takes a quantity as Kubernetes writes it, such as 250m, 1e9 or 2Gi, and gives the plain number. */}}
{{- define "lorafleet.quantity" -}}
{{- $units := dict "" 1 "n" 1e-9 "u" 1e-6 "m" 1e-3 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "P" 1e15 "E" 1e18
  "Ki" 0x1p10 "Mi" 0x1p20 "Gi" 0x1p30 "Ti" 0x1p40 "Pi" 0x1p50 "Ei" 0x1p60 -}}
{{- $text := toString . -}}
{{- $number := regexFind "^[+]?[0-9.]+([eE][-+]?[0-9]+)?" $text -}}
{{- $unit := get $units (trimPrefix $number $text) -}}
{{- if not (and $number $unit) -}}
{{- fail (printf "A pod's resources have %q, which is no quantity. Write one such as 500m or 2Gi." $text) -}}
{{- end -}}
{{- mulf $number $unit -}}
{{- end -}}

{{/* Takes a size as the fleet's configuration writes it, such as 1500MB or 2GiB, and rounds it up. */}}
{{- define "lorafleet.gibibytes" -}}
{{- $bytes := . -}}
{{- if kindIs "string" . -}}
{{- $units := dict "" 1 "k" 1e3 "m" 1e6 "g" 1e9 "t" 1e12 "ki" 1024 "mi" 1048576 "gi" 1073741824 "ti" 1099511627776 -}}
{{- $bytes = mulf (regexFind "^[0-9.]+" .) (get $units (regexFind "[kmgt]i?" (lower .))) -}}
{{- end -}}
{{- divf $bytes 1073741824 | ceil | int64 -}}
{{- end -}}
