image:
  # Build deploy/Containerfile, and push it where the nodes can pull it.
  repository: cellgate
  # By default, the chart's appVersion.
  tag: ""
  pullSecrets: []

# The text of each file in /etc/cellgate/policies. A pod's is named NAMESPACE.NAME.toml.
# With none here, the ConfigMap `policies` is yours to make.
policies: {}
# The Secret whose keys are the files in /etc/cellgate/secrets. It need not exist.
secrets: secrets

database:
  # The Secret that makes a fleet of the gateways. It has the keys `url` and `fleet-key`.
  # Each of its keys is also a file in /etc/cellgate/database, for `sslrootcert`.
  secret: ""
  # How long cells go on while the database is out of reach.
  grace: 1m
  # How long it keeps records and usage.
  keepRecords: 7d

# A gateway on each node, which makes a cell of each pod that names a policy.
nodes:
  enabled: true
  # Where every pod must name a policy.
  requiredNamespaces: []
  # Offer the RuntimeClass `cellgate`. Each node's containerd needs deploy/containerd.toml for it.
  runtimeClass: true
  cni:
    plugins: /opt/cni/bin
    networks: /etc/cni/net.d
  # A restart interrupts the node's cells, so by default you choose when.
  updateStrategy: OnDelete
  args: []
  env: []
  nodeSelector: {}
  tolerations:
    - operator: Exists
  resources:
    requests: {cpu: 100m, memory: 128Mi}

# Gateways for paired machines, behind one Service. More than one needs the database.
pairing:
  enabled: false
  replicas: 3
  service:
    # It must pass TCP through.
    type: ClusterIP
    port: 7443
    annotations: {}
  api:
    # A Secret of the type kubernetes.io/tls. With one, the Service offers the API too.
    tlsSecret: ""
    port: 7070
  # Each gateway's own logs, which hold a record until the database has it.
  storage:
    enabled: true
    size: 20Gi
    className: ""
  securityContext:
    runAsNonRoot: true
    runAsUser: 65532
    runAsGroup: 65532
    fsGroup: 65532
    fsGroupChangePolicy: OnRootMismatch
    seccompProfile: {type: RuntimeDefault}
  args: []
  env: []
  nodeSelector: {}
  tolerations: []
  resources:
    requests: {cpu: 250m, memory: 256Mi}
