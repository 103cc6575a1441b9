{{- if .Values.restorePod }}
{{- $values := .Values }}
{{- if not $values.suspend }}
{{- fail "A restore needs a stopped fleet. Set suspend, or leave out restorePod." }}
{{- end }}
{{- $asHead := dict "root" . "group" (dict "role" "head" "drainSeconds" 0 "pod" $values.pods.head) }}
{{- $volumes := include "lorafleet.volumes" $asHead | fromYamlArray }}
# Somewhere to run `lorafleet restore`, with the head's settings, volumes and credentials.
apiVersion: v1
kind: Pod
metadata:
  name: {{ include "lorafleet.name" . }}-restore
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "lorafleet.selector" (list . "restore") | nindent 4 }}
  annotations: {{ $values.pods.head.annotations | default dict | toJson }}
spec:
  serviceAccountName: {{ quote .Release.Name }}
  automountServiceAccountToken: false
  enableServiceLinks: false
  terminationGracePeriodSeconds: 0
  securityContext: {{- include "lorafleet.podSecurity" . | nindent 4 }}
  imagePullSecrets: {{ toJson $values.image.pullSecrets }}
  {{- with pick $values.pods.head "nodeSelector" "tolerations" "affinity" "priorityClassName" "runtimeClassName" }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
  containers:
    - name: restore
      image: {{ include "lorafleet.image" (list . "cpu") | quote }}
      imagePullPolicy: {{ $values.image.pullPolicy }}
      command: [sleep, infinity]
      securityContext: {{- include "lorafleet.containerSecurity" . | nindent 8 }}
      resources: {{ include "lorafleet.roleResources" (list "head" $values.pods.head) }}
      env: {{- include "lorafleet.environment" $asHead | nindent 8 }}
      envFrom: {{ toJson $values.envFrom }}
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
{{- end }}
