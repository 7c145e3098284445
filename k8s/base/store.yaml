# Checkpoints, models and data: the one disk that the API, the head and the workers share.
# Most drivers apply no fsGroup to a ReadWriteMany volume, so its class must let user 10001 write: see docs/deploy.md.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: store
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 50Gi}
