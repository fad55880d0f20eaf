{{- if .Values.nodes.enabled }}
# Lets the DaemonSet say that its node has the plugin, and change nothing else of any node.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: cellgate-node-label
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: cellgate-node-label
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: cellgate-node-label}
subjects:
  - {kind: ServiceAccount, name: cellgate, namespace: {{ .Release.Namespace }} }
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: cellgate-node-label
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes]}
  matchConditions:
    - name: by-the-gateway
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:cellgate'
  variables:
    - {name: old, expression: "oldObject.metadata.?labels.orValue({})"}
    - {name: new, expression: "object.metadata.?labels.orValue({})"}
  validations:
    - expression: >-
        object.metadata.name in request.userInfo.extra[?'authentication.kubernetes.io/node-name'].orValue([])
        && object.spec == oldObject.spec
        && object.metadata.?annotations == oldObject.metadata.?annotations
        && object.metadata.?finalizers == oldObject.metadata.?finalizers
        && object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences
        && variables.old.all(key, key in variables.new)
        && variables.new.all(key, key == 'cellgate.plugin' || variables.old[?key] == variables.new[?key])
      message: the gateway may set only the label cellgate.plugin, on its own node
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: cellgate-node-label
spec:
  policyName: cellgate-node-label
  validationActions: [Deny]
{{- end }}
