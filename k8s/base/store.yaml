# Checkpoints, models and data: the one disk that the API, the head and the workers share.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: store
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 50Gi}
