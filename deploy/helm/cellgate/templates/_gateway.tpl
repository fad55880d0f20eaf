{{/* What both kinds of gateway have. */}}

{{- define "cellgate.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{- define "cellgate.args" -}}
- serve
{{- with .Values.database }}{{ if .secret }}
- --database-grace={{ .grace }}
- --keep-records={{ .keepRecords }}
{{- end }}{{ end }}
{{- end }}

{{/* The URL is a variable, so that its password is in no list of processes. */}}
{{- define "cellgate.env" -}}
{{- with .Values.database.secret -}}
- name: CELLGATE_DATABASE
  valueFrom: {secretKeyRef: {name: {{ quote . }}, key: url}}
- name: CELLGATE_FLEET_KEY
  valueFrom: {secretKeyRef: {name: {{ quote . }}, key: fleet-key}}
{{- end }}
{{- end }}

{{/* It is given the state directory. The control socket needs no port and no token. */}}
{{- define "cellgate.probes" -}}
{{- $ask := printf "curl, --silent, --fail, --unix-socket, %s/control/serve.sock" . -}}
startupProbe:
  exec: {command: [{{ $ask }}, "http://cellgate/healthz"]}
  periodSeconds: 2
  timeoutSeconds: 5
  failureThreshold: 150
livenessProbe:
  exec: {command: [{{ $ask }}, "http://cellgate/healthz"]}
  periodSeconds: 20
  timeoutSeconds: 10
  failureThreshold: 6
readinessProbe:
  exec: {command: [{{ $ask }}, "http://cellgate/readyz"]}
  periodSeconds: 3
  timeoutSeconds: 5
  failureThreshold: 2
{{- end }}

{{- define "cellgate.mounts" -}}
- {name: state, mountPath: /var/lib/cellgate}
- {name: policies, mountPath: /etc/cellgate/policies, readOnly: true}
- {name: secrets, mountPath: /etc/cellgate/secrets, readOnly: true}
{{- if .Values.database.secret }}
- {name: database, mountPath: /etc/cellgate/database, readOnly: true}
{{- end }}
{{- end }}

{{- define "cellgate.volumes" -}}
- name: policies
  configMap: {name: policies, optional: true}
- name: secrets
  secret: {secretName: {{ quote .Values.secrets }}, defaultMode: 256, optional: true}
{{- with .Values.database.secret }}
- name: database
  secret: {secretName: {{ quote . }}, defaultMode: 256}
{{- end }}
{{- end }}
