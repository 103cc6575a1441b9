{{/*
The RayService's serveConfigV2. The builder takes the secrets from the head's environment.

Serve's proxy is off, since gateways have their own sockets. KubeRay would ask it in two checks, so
every worker group needs its own readiness probe, and the head must be left out of the Service.
*/}}
{{- define "lorafleet.serveConfig" -}}
proxy_location: Disabled
applications:
  - name: lorafleet
    import_path: lorafleet_cluster.serve.builder:build
    route_prefix: null
    args: {{- include "lorafleet.fleetConfig" . | nindent 6 }}
{{- end -}}
