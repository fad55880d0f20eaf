# Wired by the CNI plugin alone, which puts the CA and the placeholders in the volume named `cellgate`.
apiVersion: v1
kind: Pod
metadata:
  name: with-the-plugin
  namespace: agents
  annotations:
    cellgate.policy: model
spec:
  nodeSelector:
    cellgate.plugin: installed
  restartPolicy: Never
  containers:
    - name: agent
      image: buildpack-deps:bookworm-curl
      command: [sh, -c, ". /run/cellgate/env && exec curl -sS https://api.openai.com/v1/models"]
      volumeMounts:
        - {name: cellgate, mountPath: /run/cellgate, readOnly: true}
  volumes:
    - name: cellgate
      emptyDir: {}
---
# Under the RuntimeClass, which sets the variables itself, and tells programs apart.
apiVersion: v1
kind: Pod
metadata:
  name: with-the-runtime
  namespace: agents
  annotations:
    cellgate.policy: model
spec:
  runtimeClassName: cellgate
  restartPolicy: Never
  containers:
    - name: agent
      image: buildpack-deps:bookworm-curl
      command: [curl, -sS, "https://api.openai.com/v1/models"]
      securityContext:
        readOnlyRootFilesystem: true
