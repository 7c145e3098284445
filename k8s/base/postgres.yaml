apiVersion: v1
kind: Service
metadata:
  name: postgres
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: postgres}
  ports:
    - {name: postgres, port: 5432}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: postgres
spec:
  serviceName: postgres
  selector:
    matchLabels: {app.kubernetes.io/name: postgres}
  template:
    metadata:
      labels: {app.kubernetes.io/name: postgres}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999 # the image's postgres user
        runAsGroup: 999
        fsGroup: 999
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: postgres
          image: postgres:17.10-bookworm
          env:
            - {name: POSTGRES_USER, value: paceline}
            - {name: PGDATA, value: /var/lib/postgresql/data/pgdata} # a volume's top folder belongs to root
            - name: POSTGRES_PASSWORD
              valueFrom:
                secretKeyRef: {name: paceline-secrets, key: postgres_password}
            - name: MLFLOW_DB_PASSWORD
              valueFrom:
                secretKeyRef: {name: paceline-secrets, key: mlflow_db_password}
          ports:
            - {name: postgres, containerPort: 5432}
          readinessProbe: &probe
            exec:
              command: [pg_isready, --host=127.0.0.1, --username=paceline]
            timeoutSeconds: 5
          startupProbe: {<<: *probe, failureThreshold: 60}
          livenessProbe: {<<: *probe, failureThreshold: 12}
          resources:
            requests: {cpu: 500m, memory: 1Gi}
            limits: {cpu: "2", memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /var/lib/postgresql/data}
            - {name: init, mountPath: /docker-entrypoint-initdb.d}
            - {name: run, mountPath: /var/run/postgresql}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: init, configMap: {name: postgres-init}}
        - {name: run, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 256Mi}}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}
