apiVersion: v1
kind: Service
metadata:
  name: api
spec:
  selector: {app.kubernetes.io/name: api}
  ports:
    - {name: http, port: 8000}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: api
spec:
  strategy: {type: Recreate} # one process works the queue
  selector:
    matchLabels: {app.kubernetes.io/name: api}
  template:
    metadata:
      labels: {app.kubernetes.io/name: api}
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
      initContainers:
        - name: check-store # so that a volume which ignores fsGroup shows at once, and not in the first study
          image: paceline:0.1.0-cpu
          command:
            - sh
            - -c
            - >-
              touch /srv/store/.writable && rm /srv/store/.writable ||
              { echo "User 10001 cannot write the volume store, whose driver ignores fsGroup. See docs/deploy.md."; exit 1; }
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            requests: {cpu: 10m, memory: 32Mi}
            limits: {cpu: 100m, memory: 32Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: store, mountPath: /srv/store}
      containers:
        - name: api
          image: paceline:0.1.0-cpu
          command: [paceline, serve, --host, 0.0.0.0, --port, "8000"]
          envFrom:
            - configMapRef: {name: paceline}
          env:
            - {name: RAY_ADDRESS, value: "http://paceline-head-svc:8265"}
            - {name: RAY_AUTH_MODE, value: token}
            - name: RAY_AUTH_TOKEN
              valueFrom:
                secretKeyRef: {name: paceline-secrets, key: auth_token}
            - name: PACELINE_TOKEN
              valueFrom:
                secretKeyRef: {name: paceline-secrets, key: api_token}
            - name: PGPASSWORD
              valueFrom:
                secretKeyRef: {name: paceline-secrets, key: postgres_password}
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe: &probe
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          startupProbe: {<<: *probe, failureThreshold: 30}
          livenessProbe: {<<: *probe, failureThreshold: 6}
          resources:
            requests: {cpu: 500m, memory: 1Gi}
            limits: {cpu: "2", memory: 6Gi} # an upload is checked in memory
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: store, mountPath: /srv/store}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: store, persistentVolumeClaim: {claimName: store}}
        - {name: tmp, emptyDir: {}}
