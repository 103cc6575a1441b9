{{/* The same switches as lorafleet_cluster/environment.py. */}}
{{- define "lorafleet.quiet" -}}
- {name: RAY_USAGE_STATS_ENABLED, value: "0"}
- {name: RAY_USAGE_STATS_REPORT_URL, value: "http://127.0.0.1:1/"}
- {name: RAY_ENABLE_AUTO_CONNECT, value: "0"}
- {name: RAY_ENABLE_UV_RUN_RUNTIME_ENV, value: "0"}
- {name: HF_HUB_DISABLE_TELEMETRY, value: "1"}
- {name: VLLM_NO_USAGE_STATS, value: "1"}
- {name: DO_NOT_TRACK, value: "1"}
- {name: RAY_ROTATION_MAX_BYTES, value: "16777216"}
- {name: RAY_ROTATION_BACKUP_COUNT, value: "2"}
- {name: HOME, value: /home/lorafleet}
{{- end -}}

{{- define "lorafleet.adminKey" -}}
secretKeyRef: {name: {{ .Values.secrets.adminKey | default .Release.Name | quote }}, key: admin-key}
{{- end -}}

{{- define "lorafleet.redisPassword" -}}
secretKeyRef: {name: {{ .Values.secrets.redisPassword | default .Release.Name | quote }}, key: redis-password}
{{- end -}}

{{- define "lorafleet.redisAddress" -}}
{{- $external := .Values.redis.external -}}
{{- if $external.host -}}
{{ $external.host }}:{{ $external.port }}
{{- else -}}
{{ .Release.Name }}-redis:6379
{{- end -}}
{{- end -}}

{{- define "lorafleet.redisEnvironment" -}}
{{- $redis := .Values.redis.external -}}
{{- if and $redis.caSecret (not $redis.tls) -}}
{{- fail "redis.external.caSecret is for TLS. Set redis.external.tls, or leave it out." -}}
{{- else if and (not $redis.host) (or $redis.tls $redis.username) -}}
{{- fail "The chart's own Redis has no TLS and no user names. Set redis.external.host, or leave those out." -}}
{{- end -}}
- name: LORAFLEET_REDIS_PASSWORD
  valueFrom: {{- include "lorafleet.redisPassword" . | nindent 4 }}
- name: LORAFLEET_REDIS_URL
  value: {{ ternary "rediss" "redis" $redis.tls }}://{{ $redis.username }}:$(LORAFLEET_REDIS_PASSWORD)@
    {{- include "lorafleet.redisAddress" . }}{{ if $redis.caSecret }}?ssl_ca_certs=/etc/lorafleet/redis/ca.crt{{ end }}
{{- end -}}

{{/* Takes `root` and `group`. */}}
{{- define "lorafleet.environment" -}}
{{- $root := .root -}}
{{- $values := $root.Values -}}
{{ include "lorafleet.quiet" $root }}
- {name: HF_HOME, value: /models}
{{- if or $values.modelCache.existingClaim $values.modelCache.size }}
- {name: LORAFLEET_STARTUP_CACHE, value: /models/lorafleet}
{{- end }}
- {name: HF_HUB_DISABLE_PROGRESS_BARS, value: "1"}
- {name: LORAFLEET_LOG_FILE, value: /proc/1/fd/1}
- {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: {{ quote .group.drainSeconds }}}
{{ include "lorafleet.redisEnvironment" $root }}
{{- with $values.monitoring.otlpEndpoint }}
- {name: OTEL_EXPORTER_OTLP_ENDPOINT, value: {{ quote . }}}
{{- end }}
{{- if eq .group.role "head" }}
- {name: RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS, value: "1"}
- name: LORAFLEET_ADMIN_KEY
  valueFrom: {{- include "lorafleet.adminKey" $root | nindent 4 }}
{{- if $values.redis.external.caSecret }}
- {name: RAY_REDIS_CA_CERT, value: /etc/lorafleet/redis/ca.crt}
{{- else if $values.redis.external.tls }}
- {name: RAY_REDIS_CA_CERT, value: /etc/ssl/certs/ca-certificates.crt}
{{- end }}
{{- $tokens := list }}
{{- range $values.fleet.bases }}{{ $tokens = append $tokens .token_env }}{{ end }}
{{- range $tokens | compact | uniq | sortAlpha }}
{{- $secret := required (printf "A base has `token_env: %s`. Set secrets.hubTokens to a Secret with that key." .) $values.secrets.hubTokens }}
- name: {{ quote . }}
  valueFrom:
    secretKeyRef: {name: {{ quote $secret }}, key: {{ quote . }}}
{{- end }}
{{- end }}
{{- with $values.env }}
{{ toYaml . }}
{{- end }}
{{- end -}}
