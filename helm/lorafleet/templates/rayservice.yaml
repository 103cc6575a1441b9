{{- $redis := .Values.redis.external -}}
apiVersion: ray.io/v1
kind: RayService
metadata: {{- include "lorafleet.metadata" (list . "") | nindent 2 }}
spec:
  suspend: {{ .Values.suspend }}
  serveConfigV2: | {{- include "lorafleet.serveConfig" . | nindent 4 }}
  upgradeStrategy: {type: NewCluster}
  rayClusterDeletionDelaySeconds: {{ .Values.fleet.gateway.drain_s | default 600 | int }}

  # KubeRay points this at one cluster's workers, and moves it once all of the next is running.
  # Only the gateways' pods have ports of these names, so only they get traffic.
  excludeHeadPodFromServeSvc: true
  serveService:
    metadata:
      name: {{ .Release.Name | quote }}
      annotations: {{ toJson .Values.service.annotations }}
    spec:
      type: {{ .Values.service.type }}
      ports:
        - name: grpc
          port: {{ .Values.service.grpcPort }}
          targetPort: grpc
          appProtocol: {{ if .Values.secrets.tls }}https{{ else }}kubernetes.io/h2c{{ end }}
        - name: http
          port: {{ .Values.service.httpPort }}
          targetPort: http
          appProtocol: {{ if .Values.secrets.tls }}https{{ else }}http{{ end }}

  rayClusterConfig:
    rayVersion: 2.61.0
    authOptions: {mode: token}  # KubeRay makes a token for each cluster
    gcsFaultToleranceOptions:
      redisAddress: {{ if $redis.tls }}rediss://{{ end }}{{ include "lorafleet.redisAddress" . }}
      {{- with $redis.username }}
      redisUsername: {value: {{ quote . }}}
      {{- end }}
      redisPassword:
        valueFrom: {{- include "lorafleet.redisPassword" . | nindent 10 }}
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2  # the first takes no notice of labels
      idleTimeoutSeconds: {{ int .Values.idlePodSeconds }}
      imagePullPolicy: {{ .Values.image.pullPolicy }}
      securityContext: {{- include "lorafleet.containerSecurity" . | nindent 8 }}
      env: {{- include "lorafleet.quiet" . | nindent 8 }}
      volumeMounts:
        - {name: tmp, mountPath: /tmp}
        - {name: home, mountPath: /home/lorafleet}

    headGroupSpec:
      {{- /* When a cluster is deleted, its controller stays until it has stopped the replicas. */}}
      {{- $head := dict "role" "head" "hardware" "cpu" "drainSeconds" 150 "pod" .Values.pods.head }}
      {{- $_ := set $head "resources" (include "lorafleet.roleResources" (list "head" $head.pod) | fromJson) }}
      resources: {CPU: "0"}
      rayStartParams: {{- include "lorafleet.rayStartParams" . | nindent 8 }}
      template: {{- include "lorafleet.pod" (dict "root" . "group" $head) | nindent 8 }}

    # KubeRay passes no later change of these bounds to a running cluster. So they are wide, and
    # the autoscaler makes a pod for each replica that Serve wants.
    workerGroupSpecs:
      {{- range (include "lorafleet.groups" . | fromYaml).groups }}
      - groupName: {{ .name }}
        replicas: {{ .start }}
        minReplicas: {{ if eq .role "pool" }}0{{ else }}1{{ end }}
        maxReplicas: 1000
        labels: {lorafleet/{{ .role }}: {{ .name }}}
        resources: {{ toJson .rayResources }}
        rayStartParams: {{- include "lorafleet.rayStartParams" $ | nindent 10 }}
        template: {{- include "lorafleet.pod" (dict "root" $ "group" .) | nindent 10 }}
      {{- end }}
