apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: paceline
spec:
  rayVersion: 2.61.0
  authOptions: {mode: token, secretName: paceline-secrets} # reads its key auth_token
  upgradeStrategy: {type: Recreate}
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    idleTimeoutSeconds: 300
    resources:
      requests: {cpu: 100m, memory: 512Mi}
      limits: {cpu: 500m, memory: 512Mi}
    securityContext:
      allowPrivilegeEscalation: false
      capabilities: {drop: [ALL]}
  headGroupSpec:
    rayStartParams:
      num-cpus: "0" # it runs the drivers, and no trials
      num-gpus: "0"
      dashboard-host: 0.0.0.0
      object-store-memory: "2000000000"
    template:
      spec:
        restartPolicy: Never # the autoscaler needs every Ray node to be a new pod
        enableServiceLinks: false
        securityContext: &pod-security
          runAsNonRoot: true
          runAsUser: 10001
          runAsGroup: 10001
          fsGroup: 10001
          fsGroupChangePolicy: OnRootMismatch
          seccompProfile: {type: RuntimeDefault}
        containers:
          - name: head
            image: paceline:0.1.0-cpu
            envFrom:
              - configMapRef: {name: paceline}
            env:
              - name: PGPASSWORD
                valueFrom:
                  secretKeyRef: {name: paceline-secrets, key: postgres_password}
            ports:
              - {name: gcs-server, containerPort: 6379}
              - {name: dashboard, containerPort: 8265}
            readinessProbe: &probe
              httpGet: {path: /api/healthz, port: 52365}
              timeoutSeconds: 5
              failureThreshold: 6
            livenessProbe: {<<: *probe, failureThreshold: 30}
            resources:
              requests: {cpu: "2", memory: 8Gi}
              limits: {cpu: "4", memory: 8Gi}
            securityContext: &container-security
              allowPrivilegeEscalation: false
              readOnlyRootFilesystem: true
              capabilities: {drop: [ALL]}
            volumeMounts: &mounts
              - {name: store, mountPath: /srv/store}
              - {name: tmp, mountPath: /tmp}
              - {name: shared-mem, mountPath: /dev/shm}
        volumes: &volumes
          - {name: store, persistentVolumeClaim: {claimName: store}}
          - {name: tmp, emptyDir: {}}
          - {name: shared-mem, emptyDir: {medium: Memory, sizeLimit: 2Gi}}
  workerGroupSpecs:
    - groupName: cpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 8
      rayStartParams:
        object-store-memory: "2000000000"
      template:
        spec:
          restartPolicy: Never
          automountServiceAccountToken: false
          enableServiceLinks: false
          securityContext: *pod-security
          containers:
            - name: worker
              image: paceline:0.1.0-cpu
              readinessProbe: *probe
              livenessProbe: {<<: *probe, failureThreshold: 30}
              resources:
                requests: {cpu: "4", memory: 8Gi}
                limits: {cpu: "4", memory: 8Gi}
              securityContext: *container-security
              volumeMounts: *mounts
          volumes: *volumes
