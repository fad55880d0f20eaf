# A key is NAMESPACE.NAME.toml. Only a pod in that namespace can name it.
apiVersion: v1
kind: ConfigMap
metadata:
  name: policies
  namespace: cellgate
data:
  agents.model.toml: |
    version = 1

    [log]
    otlp = "http://collector.monitoring.svc.cluster.local:4318"

    [secret.openai]
    from = "file:/etc/cellgate/secrets/openai"
    inject = "bearer"
    env = "OPENAI_API_KEY"

    [[allow]]
    programs = ["*"]
    hosts = ["api.openai.com"]
    secret = "openai"

    [[allow]]
    programs = ["*"]
    hosts = ["search.tools.svc.cluster.local"]
    ports = [8080]
    addresses = ["10.96.0.0/12"]
