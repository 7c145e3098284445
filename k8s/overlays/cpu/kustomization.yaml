apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: paceline
resources: [../../base]
configMapGenerator:
  - name: paceline
    behavior: merge
    literals: [PACELINE_DEVICE=cpu]
    options: {disableNameSuffixHash: true}
patches:
  - target: {kind: RayCluster}
    patch: |-
      - {op: replace, path: /spec/workerGroupSpecs/0/minReplicas, value: 1}
      - {op: replace, path: /spec/workerGroupSpecs/0/replicas, value: 1}
