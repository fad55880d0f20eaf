{{- if .Values.nodes.enabled }}
{{- $nodes := .Values.nodes }}
# Its one right is in node-label.yaml. The gateway itself uses its token only for Vault's Kubernetes login.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: cellgate
  namespace: {{ .Release.Namespace }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: cellgate
  namespace: {{ .Release.Namespace }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: cellgate
  updateStrategy:
    type: {{ $nodes.updateStrategy }}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: cellgate
    spec:
      serviceAccountName: cellgate
      priorityClassName: system-node-critical
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ merge (dict "kubernetes.io/os" "linux") $nodes.nodeSelector | toJson }}
      tolerations: {{ toJson $nodes.tolerations }}
      # To cut pods' links at the node's end, and to inspect their programs.
      hostNetwork: true
      hostPID: true
      dnsPolicy: ClusterFirstWithHostNet
      # A name in a policy is tried as it is written, before any service that it might abbreviate.
      dnsConfig:
        options: [{name: ndots, value: "1"}]
      initContainers:
        - name: prepare-node
          image: {{ include "cellgate.image" . }}
          command: [prepare-node, /node/plugins, /node/networks]
          env:
            - name: REQUIRED_NAMESPACES
              value: {{ join " " $nodes.requiredNamespaces | quote }}
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            {{- range $nodes.env }}
            - {{ toJson . }}
            {{- end }}
          volumeMounts:
            - {name: plugins, mountPath: /node/plugins}
            - {name: networks, mountPath: /node/networks}
      containers:
        - name: gateway
          image: {{ include "cellgate.image" . }}
          args:
            {{- include "cellgate.args" . | nindent 12 }}
            {{- range $nodes.args }}
            - {{ quote . }}
            {{- end }}
          env:
            # The plugin and the runtime name this, and the namespaces, by their paths on the node.
            - {name: CELLGATE_HOME, value: /var/lib/cellgate}
            {{- include "cellgate.env" . | nindent 12 }}
            {{- range $nodes.env }}
            - {{ toJson . }}
            {{- end }}
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
          resources: {{ toJson $nodes.resources }}
          {{- include "cellgate.probes" "/var/lib/cellgate" | nindent 10 }}
          volumeMounts:
            {{- include "cellgate.mounts" . | nindent 12 }}
            - {name: namespaces, mountPath: /run/netns, mountPropagation: HostToContainer}
      volumes:
        {{- include "cellgate.volumes" . | nindent 8 }}
        - name: plugins
          hostPath: {path: {{ quote $nodes.cni.plugins }}, type: DirectoryOrCreate}
        - name: networks
          hostPath: {path: {{ quote $nodes.cni.networks }}, type: DirectoryOrCreate}
        - name: state
          hostPath: {path: /var/lib/cellgate, type: DirectoryOrCreate}
        - name: namespaces
          hostPath: {path: /run/netns, type: DirectoryOrCreate}
{{- end }}
