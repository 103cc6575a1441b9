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

{{/* Takes a size as the fleet's configuration writes it, such as 1500MB or 2GiB, and rounds it up. */}}
{{- define "lorafleet.gibibytes" -}}
{{- $bytes := . -}}
{{- if kindIs "string" . -}}
{{- $units := dict "" 1 "k" 1e3 "m" 1e6 "g" 1e9 "t" 1e12 "ki" 1024 "mi" 1048576 "gi" 1073741824 "ti" 1099511627776 -}}
{{- $bytes = mulf (regexFind "^[0-9.]+" .) (get $units (regexFind "[kmgt]i?" (lower .))) -}}
{{- end -}}
{{- divf $bytes 1073741824 | ceil | int64 -}}
{{- end -}}
