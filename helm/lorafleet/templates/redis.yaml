{{- define "lorafleet.redisConfig" -}}
# A push is acknowledged only when it is on disk, and nothing here may be dropped to make room.
appendonly yes
appendfsync always
maxmemory {{ .Values.redis.maxmemory }}
maxmemory-policy noeviction
save ""
{{- end -}}

{{- if not .Values.redis.external.host }}
{{- $redis := .Values.redis }}
{{- $selector := include "lorafleet.selector" (list . "redis") }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "lorafleet.metadata" (list . "-redis") | nindent 2 }}
data:
  redis.conf: | {{- include "lorafleet.redisConfig" . | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata: {{- include "lorafleet.metadata" (list . "-redis") | nindent 2 }}
spec:
  selector: {{- $selector | nindent 4 }}
  ports:
    - {name: redis, port: 6379}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "lorafleet.metadata" (list . "-redis") | nindent 2 }}
spec:
  replicas: 1
  serviceName: {{ .Release.Name }}-redis
  selector:
    matchLabels: {{- $selector | nindent 6 }}
  template:
    metadata:
      labels: {{- $selector | nindent 8 }}
      annotations:
        checksum/config: {{ include "lorafleet.redisConfig" . | sha256sum | quote }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {{- include "lorafleet.podSecurity" . | nindent 8 }}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson $redis.nodeSelector }}
      tolerations: {{ toJson $redis.tolerations }}
      containers:
        - name: redis
          image: {{ quote $redis.image }}
          command: [redis-server, /etc/redis/redis.conf, --requirepass, $(REDISCLI_AUTH)]
          workingDir: /data
          env:
            - name: REDISCLI_AUTH
              valueFrom: {{- include "lorafleet.redisPassword" . | nindent 16 }}
          ports:
            - {name: redis, containerPort: 6379}
          securityContext: {{- include "lorafleet.containerSecurity" . | nindent 12 }}
          resources: {{ include "lorafleet.roleResources" (list "redis" $redis) }}
          # It listens while it loads its file, however long that takes, but answers no ping.
          startupProbe:
            tcpSocket: {port: redis}
            periodSeconds: 2
            failureThreshold: 30
          livenessProbe:
            tcpSocket: {port: redis}
            failureThreshold: 6
          readinessProbe:
            exec:
              command: [sh, -c, 'test "$(redis-cli ping)" = PONG']
            periodSeconds: 5
            timeoutSeconds: 5
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: config, mountPath: /etc/redis, readOnly: true}
      volumes:
        - name: config
          configMap: {name: {{ .Release.Name }}-redis}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $redis.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ quote $redis.size }}}
{{- end }}
