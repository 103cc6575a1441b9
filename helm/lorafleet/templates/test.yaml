{{- $values := .Values -}}
{{- $trustsOwn := and $values.secrets.tls (not $values.test.address) -}}
apiVersion: v1
kind: Pod
metadata:
  name: {{ include "lorafleet.name" . }}-test
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "lorafleet.selector" (list . "test") | nindent 4 }}
  annotations: {helm.sh/hook: test}
spec:
  restartPolicy: Never
  automountServiceAccountToken: false
  enableServiceLinks: false
  securityContext: {{- include "lorafleet.podSecurity" . | nindent 4 }}
  imagePullSecrets: {{ toJson $values.image.pullSecrets }}
  {{- with pick $values.pods.gateway "nodeSelector" "tolerations" }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
  containers:
    - name: test
      image: {{ include "lorafleet.image" (list . "cpu") | quote }}
      imagePullPolicy: {{ $values.image.pullPolicy }}
      command: [python, -P, -m, lorafleet_cluster.commands.smoke_test]
      securityContext: {{- include "lorafleet.containerSecurity" . | nindent 8 }}
      resources: {requests: {cpu: 100m}, limits: {memory: 1Gi}}
      env:
        - name: LORAFLEET_ADDRESS
          value: {{ $values.test.address | default (printf "%s.%s.svc:%v" .Release.Name .Release.Namespace $values.service.grpcPort) | quote }}
        - name: LORAFLEET_TLS
          value: {{ if $trustsOwn }}/etc/lorafleet/tls/ca.crt{{ else }}{{ not (empty $values.test.address) | quote }}{{ end }}
        - name: LORAFLEET_API_KEY
          valueFrom: {{- include "lorafleet.adminKey" . | nindent 12 }}
        {{- include "lorafleet.redisEnvironment" . | nindent 8 }}
      volumeMounts:
        - {name: tmp, mountPath: /tmp}
        {{- if $trustsOwn }}
        - {name: tls, mountPath: /etc/lorafleet/tls, readOnly: true}
        {{- end }}
        {{- if $values.redis.external.caSecret }}
        - {name: redis-ca, mountPath: /etc/lorafleet/redis, readOnly: true}
        {{- end }}
  volumes:
    - {name: tmp, emptyDir: {}}
    {{- if $trustsOwn }}
    - name: tls
      secret: {secretName: {{ quote $values.secrets.tls }}, optional: true, items: [{key: ca.crt, path: ca.crt}]}
    {{- end }}
    {{- with $values.redis.external.caSecret }}
    - name: redis-ca
      secret: {secretName: {{ quote . }}, items: [{key: ca.crt, path: ca.crt}]}
    {{- end }}
