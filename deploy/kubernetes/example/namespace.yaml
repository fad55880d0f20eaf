# A namespace whose pods are all cells. List it in the chart's nodes.requiredNamespaces.
apiVersion: v1
kind: Namespace
metadata:
  name: agents
  labels:
    pod-security.kubernetes.io/enforce: baseline
---
# Cells do not use the pod network. This also closes a pod that names no policy, on a node with no plugin yet.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: only-through-cellgate
  namespace: agents
spec:
  podSelector: {}
  policyTypes: [Ingress, Egress]
