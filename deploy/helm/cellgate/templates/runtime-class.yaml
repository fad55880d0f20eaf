{{- if and .Values.nodes.enabled .Values.nodes.runtimeClass }}
# Gives pods per-program rules. Each node's containerd needs the handler in deploy/containerd.toml.
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: cellgate
handler: cellgate
{{- end }}
