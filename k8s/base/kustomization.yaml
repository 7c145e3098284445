# Needs the KubeRay 1.7 operator, and the Secret that docs/deploy.md describes.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: paceline
resources:
  - namespace.yaml
  - store.yaml
  - postgres.yaml
  - mlflow.yaml
  - raycluster.yaml
  - api.yaml
  - network.yaml
generatorOptions:
  disableNameSuffixHash: true # a new name would replace the Ray head, and interrupt its studies
configMapGenerator:
  - name: paceline
    literals:
      - PACELINE_STORAGE=postgresql://paceline@postgres:5432/paceline
      - PACELINE_STORE=/srv/store
      - PACELINE_DATA_DIR=/srv/store/data
      - MLFLOW_TRACKING_URI=http://mlflow:5000
      # Where browsers reach MLflow, here through `kubectl port-forward`. Change the three together.
      - PACELINE_MLFLOW_URL=http://127.0.0.1:5000
      - MLFLOW_SERVER_CORS_ALLOWED_ORIGINS=http://127.0.0.1:5000
      - MLFLOW_SERVER_ALLOWED_HOSTS=mlflow:5000,127.0.0.1:5000,localhost:5000
  - name: postgres-init
    files: [mlflow.sql]
