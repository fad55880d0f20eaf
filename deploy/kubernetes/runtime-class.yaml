# Gives pods per-program rules. Each node's containerd needs the handler in ../containerd.toml.
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: cellgate
handler: cellgate
