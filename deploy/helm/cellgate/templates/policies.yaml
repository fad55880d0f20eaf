{{- with .Values.policies }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: policies
  namespace: {{ $.Release.Namespace }}
data:
  {{- toYaml . | nindent 2 }}
{{- end }}
