apiVersion: v1
kind: Service
metadata:
  name: mlflow
spec:
  selector: {app.kubernetes.io/name: mlflow}
  ports:
    - {name: http, port: 5000}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: mlflow
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 20Gi}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: mlflow
spec:
  strategy: {type: Recreate} # its volume attaches to one node
  selector:
    matchLabels: {app.kubernetes.io/name: mlflow}
  template:
    metadata:
      labels: {app.kubernetes.io/name: mlflow}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: mlflow
          image: paceline:0.1.0-cpu
          command: [mlflow, server, --host, 0.0.0.0, --port, "5000", --workers, "1", --artifacts-destination, /srv/mlflow]
          env:
            - {name: MLFLOW_BACKEND_STORE_URI, value: "postgresql+psycopg://mlflow@postgres:5432/mlflow"}
            - {name: MLFLOW_SERVER_ENABLE_JOB_EXECUTION, value: "false"}
            - {name: MLFLOW_ENABLE_AI_GATEWAY, value: "false"}
            - name: MLFLOW_SERVER_ALLOWED_HOSTS
              valueFrom:
                configMapKeyRef: {name: paceline, key: MLFLOW_SERVER_ALLOWED_HOSTS}
            - name: MLFLOW_SERVER_CORS_ALLOWED_ORIGINS
              valueFrom:
                configMapKeyRef: {name: paceline, key: MLFLOW_SERVER_CORS_ALLOWED_ORIGINS}
            - name: PGPASSWORD
              valueFrom:
                secretKeyRef: {name: paceline-secrets, key: mlflow_db_password}
          ports:
            - {name: http, containerPort: 5000}
          readinessProbe: &probe
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          startupProbe: {<<: *probe, failureThreshold: 30}
          livenessProbe: {<<: *probe, failureThreshold: 6}
          resources:
            requests: {cpu: 500m, memory: 1Gi}
            limits: {cpu: "2", memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: artifacts, mountPath: /srv/mlflow}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: artifacts, persistentVolumeClaim: {claimName: mlflow}}
        - {name: tmp, emptyDir: {}}
