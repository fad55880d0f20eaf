{{- if .Values.pairing.enabled }}
{{- $pairing := .Values.pairing }}
{{- if and (not .Values.database.secret) (or (gt (int $pairing.replicas) 1) (not $pairing.storage.enabled)) }}
{{- fail "without a database, each pairing gateway would have a key and machines of its own. Set database.secret, or have one replica with storage" }}
{{- end }}
# It has no right. Its token is only for Vault's Kubernetes login.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: cellgate-pairing
  namespace: {{ .Release.Namespace }}
---
apiVersion: v1
kind: Service
metadata:
  name: cellgate-pairing
  namespace: {{ .Release.Namespace }}
  annotations: {{ toJson $pairing.service.annotations }}
spec:
  type: {{ $pairing.service.type }}
  selector:
    app.kubernetes.io/name: cellgate-pairing
  ports:
    - {name: pairing, port: {{ $pairing.service.port }}, targetPort: pairing}
    {{- if $pairing.api.tlsSecret }}
    - {name: api, port: {{ $pairing.api.port }}, targetPort: api}
    {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: cellgate-pairing
  namespace: {{ .Release.Namespace }}
spec:
  maxUnavailable: 1
  # None is ready while the database is away, which must not keep a node from being drained.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: cellgate-pairing
---
# A StatefulSet, so that a gateway that was killed comes back to its logs, and ships the rest of them.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: cellgate-pairing
  namespace: {{ .Release.Namespace }}
spec:
  serviceName: cellgate-pairing
  replicas: {{ $pairing.replicas }}
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app.kubernetes.io/name: cellgate-pairing
  template:
    metadata:
      labels:
        app.kubernetes.io/name: cellgate-pairing
    spec:
      serviceAccountName: cellgate-pairing
      enableServiceLinks: false
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ merge (dict "kubernetes.io/os" "linux") $pairing.nodeSelector | toJson }}
      tolerations: {{ toJson $pairing.tolerations }}
      securityContext: {{ toJson $pairing.securityContext }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: cellgate-pairing
      dnsConfig:
        options: [{name: ndots, value: "1"}]
      containers:
        - name: gateway
          image: {{ include "cellgate.image" . }}
          args:
            {{- include "cellgate.args" . | nindent 12 }}
            - --pairing=0.0.0.0:7443
            {{- if $pairing.api.tlsSecret }}
            - --api=0.0.0.0:7070
            - --api-cert=/etc/cellgate/api/tls.crt
            - --api-key=/etc/cellgate/api/tls.key
            {{- end }}
            {{- range $pairing.args }}
            - {{ quote . }}
            {{- end }}
          env:
            # The volume's own folder is root's.
            - {name: CELLGATE_HOME, value: /var/lib/cellgate/state}
            {{- include "cellgate.env" . | nindent 12 }}
            {{- range $pairing.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: pairing, containerPort: 7443}
            {{- if $pairing.api.tlsSecret }}
            - {name: api, containerPort: 7070}
            {{- end }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources: {{ toJson $pairing.resources }}
          {{- include "cellgate.probes" "/var/lib/cellgate/state" | nindent 10 }}
          volumeMounts:
            {{- include "cellgate.mounts" . | nindent 12 }}
            {{- if $pairing.api.tlsSecret }}
            - {name: api, mountPath: /etc/cellgate/api, readOnly: true}
            {{- end }}
      volumes:
        {{- include "cellgate.volumes" . | nindent 8 }}
        {{- with $pairing.api.tlsSecret }}
        - name: api
          secret: {secretName: {{ quote . }}, defaultMode: 256}
        {{- end }}
        {{- if not $pairing.storage.enabled }}
        - name: state
          emptyDir: {}
        {{- end }}
  {{- if $pairing.storage.enabled }}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $pairing.storage.className }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ quote $pairing.storage.size }} }
  {{- end }}
{{- end }}
