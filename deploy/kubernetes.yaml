# Qwen3-TTS on one GPU. See docs/guide/deployment.md. It needs a Secret first:
#   kubectl create secret generic omni --from-literal=api-key=KEY
apiVersion: apps/v1
kind: Deployment
metadata:
  name: omni
spec:
  replicas: 1
  strategy:
    type: Recreate # A new pod needs the old one's GPU and volumes.
  selector:
    matchLabels: {app: omni}
  template:
    metadata:
      labels: {app: omni}
    spec:
      # preStop, then --drain-timeout, then 4 s for the last replies and the workers.
      terminationGracePeriodSeconds: 45
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
      containers:
        - name: omni
          image: omni:0.2.0 # Your build of the Dockerfile.
          args:
            - serve
            - Qwen/Qwen3-TTS-12Hz-1.7B-CustomVoice
            - --host=0.0.0.0
            - --port=8000
            - --api-key=$(API_KEY)
            - --drain-timeout=25
          env:
            - name: API_KEY
              valueFrom:
                secretKeyRef: {name: omni, key: api-key}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {memory: 16Gi, nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          # The port refuses connections until the engine is ready: allow for a download and --init-timeout.
          startupProbe:
            httpGet: {path: /health/live, port: http}
            periodSeconds: 5
            failureThreshold: 360
          # 503 in a drain, and while a stage has no worker.
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          # 503 only once a stage has been given up. Omni restarts its workers itself.
          livenessProbe:
            httpGet: {path: /health/live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          # SIGTERM refuses new requests at once, so let the Service stop sending them first.
          lifecycle:
            preStop:
              exec: {command: [sleep, "5"]}
          volumeMounts:
            - {name: voices, mountPath: /data/voices}
            - {name: cache, mountPath: /data/models, subPath: models}
            - {name: cache, mountPath: /data/compiled, subPath: compiled}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: voices
          persistentVolumeClaim: {claimName: omni-voices}
        - name: cache
          persistentVolumeClaim: {claimName: omni-cache}
        # For NCCL and vLLM. Omni's own shared memory does not use it.
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: omni
spec:
  selector: {app: omni}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: omni-voices
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 5Gi}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: omni-cache
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 20Gi}
