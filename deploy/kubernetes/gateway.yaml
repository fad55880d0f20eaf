apiVersion: v1
kind: Namespace
metadata:
  name: cellgate
  labels:
    pod-security.kubernetes.io/enforce: privileged
---
# Its one right is in node-label.yaml. The gateway itself uses its token only for Vault's Kubernetes login.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: cellgate
  namespace: cellgate
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: cellgate
  namespace: cellgate
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: cellgate
  # A restart interrupts the node's cells, so the operator chooses when.
  updateStrategy:
    type: OnDelete
  template:
    metadata:
      labels:
        app.kubernetes.io/name: cellgate
    spec:
      serviceAccountName: cellgate
      priorityClassName: system-node-critical
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      # To cut pods' links at the node's end, and to inspect their programs.
      hostNetwork: true
      hostPID: true
      dnsPolicy: ClusterFirstWithHostNet
      # A name in a policy is tried as it is written, before any service that it might abbreviate.
      dnsConfig:
        options: [{name: ndots, value: "1"}]
      initContainers:
        - name: prepare-node
          image: cellgate:0.1.0
          command: [prepare-node, /node/plugins, /node/networks]
          env:
            - name: REQUIRED_NAMESPACES
              value: agents
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
          volumeMounts:
            - {name: plugins, mountPath: /node/plugins}
            - {name: networks, mountPath: /node/networks}
      containers:
        - name: gateway
          image: cellgate:0.1.0
          args: [serve]
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
          resources:
            requests: {cpu: 100m, memory: 128Mi}
          readinessProbe:
            exec:
              command: [sh, -c, "cellgate status --json | jq .serving | grep -x true"]
          volumeMounts:
            # The plugin and the runtime name these by their paths on the node.
            - {name: state, mountPath: /var/lib/cellgate}
            - {name: namespaces, mountPath: /run/netns, mountPropagation: HostToContainer}
            - {name: policies, mountPath: /etc/cellgate/policies, readOnly: true}
            - {name: secrets, mountPath: /etc/cellgate/secrets, readOnly: true}
      volumes:
        - name: plugins
          hostPath: {path: /opt/cni/bin, type: DirectoryOrCreate}
        - name: networks
          hostPath: {path: /etc/cni/net.d, type: DirectoryOrCreate}
        - name: state
          hostPath: {path: /var/lib/cellgate, type: DirectoryOrCreate}
        - name: namespaces
          hostPath: {path: /run/netns, type: DirectoryOrCreate}
        - name: policies
          configMap: {name: policies}
        - name: secrets
          secret: {secretName: secrets, defaultMode: 0400, optional: true}
