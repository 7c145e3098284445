# Everything is denied but DNS and what the policies below allow. `kubectl port-forward` is not subject to them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: default
spec:
  podSelector: {}
  policyTypes: [Ingress, Egress]
  egress:
    - to: [{podSelector: {}}] # within the namespace the receiver's policy decides
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: ray
spec:
  podSelector:
    matchLabels: {ray.io/cluster: paceline}
  ingress:
    - from:
        - podSelector: {matchLabels: {ray.io/cluster: paceline}}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: head
spec:
  podSelector:
    matchLabels: {ray.io/cluster: paceline, ray.io/node-type: head}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector: {matchLabels: {app.kubernetes.io/name: api}}
        - namespaceSelector: {}
          podSelector: {matchLabels: {app.kubernetes.io/component: kuberay-operator}}
      ports: [{port: 8265}]
  egress:
    # The autoscaler calls Kubernetes, and drivers download built-in data. A policy sees the API server's own port,
    # not its Service's, and each distribution has another: 6443, 8443, 16443 and more. So only low ports stay shut.
    - ports: [{port: 443}, {port: 1024, endPort: 65535}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: postgres
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: postgres}
  ingress:
    - from:
        - podSelector: {matchLabels: {app.kubernetes.io/name: api}}
        - podSelector: {matchLabels: {app.kubernetes.io/name: mlflow}}
        - podSelector: {matchLabels: {ray.io/cluster: paceline, ray.io/node-type: head}}
      ports: [{port: 5432}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: mlflow
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: mlflow}
  ingress:
    - from:
        - podSelector: {matchLabels: {app.kubernetes.io/name: api}}
        - podSelector: {matchLabels: {ray.io/cluster: paceline, ray.io/node-type: head}}
        - namespaceSelector: {matchLabels: {paceline/reaches-mlflow: "true"}}
      ports: [{port: 5000}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: api
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: api}
  ingress:
    - from:
        - namespaceSelector: {matchLabels: {paceline/reaches-api: "true"}}
      ports: [{port: 8000}]
