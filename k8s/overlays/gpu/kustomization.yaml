apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: paceline
resources: [../../base]
configMapGenerator:
  - name: paceline
    behavior: merge
    literals: [PACELINE_DEVICE=gpu]
    options: {disableNameSuffixHash: true}
patches:
  - target: {kind: RayCluster}
    patch: |-
      - {op: replace, path: /spec/workerGroupSpecs/0/groupName, value: gpu}
      - {op: replace, path: /spec/workerGroupSpecs/0/template/spec/containers/0/image, value: "paceline:0.1.0-cuda"}
      - op: replace
        path: /spec/workerGroupSpecs/0/template/spec/containers/0/resources
        value:
          requests: {cpu: "2", memory: 12Gi, nvidia.com/gpu: 1}
          limits: {cpu: "4", memory: 12Gi, nvidia.com/gpu: 1}
      - op: add
        path: /spec/workerGroupSpecs/0/template/spec/tolerations
        value: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
