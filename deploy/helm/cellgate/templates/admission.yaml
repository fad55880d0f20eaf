{{- if .Values.nodes.enabled }}
# No CNI plugin is called for a pod on the host's network, and a privileged pod could undo its wiring.
# Pod Security's baseline level forbids both, so a pod may name a policy only where that is enforced.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: cellgate
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
  matchConditions:
    - name: names-a-policy
      expression: has(object.metadata.annotations) && 'cellgate.policy' in object.metadata.annotations
  validations:
    - expression: >-
        namespaceObject.metadata.?labels[?'pod-security.kubernetes.io/enforce'].orValue('')
        in ['baseline', 'restricted']
      message: >-
        a pod that names a cellgate policy must be unable to leave its cell.
        Label its namespace pod-security.kubernetes.io/enforce=baseline
    # A new node has no plugin at first. Under the RuntimeClass, a pod cannot start without cellgate anyway.
    - expression: >-
        object.spec.?nodeSelector[?'cellgate.plugin'].orValue('') == 'installed'
        || object.spec.?runtimeClassName.orValue('') == 'cellgate'
      message: >-
        a pod that names a cellgate policy must wait for a node that can confine it.
        Give it the nodeSelector cellgate.plugin: installed
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: cellgate
spec:
  policyName: cellgate
  validationActions: [Deny]
{{- end }}
