apiVersion: apps/v1
kind: Deployment
metadata:
  name: worker
spec:
  # No `replicas`: every apply would undo the autoscaler's choice.
  strategy:
    # An extra pod would wait for a spare GPU. So one worker drains, and its successor takes its card.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  minReadySeconds: 30
  progressDeadlineSeconds: 3600 # a new model is downloaded and built first
  selector:
    matchLabels: {app: worker, track: stable}
  template:
    metadata:
      labels: {app: worker, track: stable}
    spec:
      terminationGracePeriodSeconds: 40 # above NIMBLE_DRAIN_GRACE_SECONDS
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: worker}
      containers:
        - name: worker
          image: nimble-worker
          args: [agent]
          env:
            - {name: NIMBLE_MANAGEMENT_ADDR, value: "paddler:8060"}
            - {name: NIMBLE_MODEL, value: nimble}
            - {name: NIMBLE_DEVICE, value: cuda}
            - {name: NIMBLE_ALLOW_MODEL, value: "bespokelabs/*,/models/*,/models/catalogues/*"}
            - {name: NIMBLE_WATCH_QUESTIONS, value: "triage,moderation,sentiment"}
            - {name: NIMBLE_JOB_DEADLINE_SECONDS, value: "60"}
            - {name: NIMBLE_DRAIN_GRACE_SECONDS, value: "25"}
            - name: NIMBLE_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
          envFrom:
            - secretRef: {name: hugging-face, optional: true} # HF_TOKEN for a private model, HF_ENDPOINT for a mirror
          ports:
            - {name: metrics, containerPort: 8071}
          # /health is 200 while the model downloads and loads, so no probe cuts a first start short.
          startupProbe:
            httpGet: {path: /health, port: metrics}
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /ready, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
          # Slow to fire: a worker that fails has withdrawn its slots, and tries to recover by itself.
          livenessProbe:
            httpGet: {path: /health, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 18
          resources:
            requests: {cpu: "2", memory: 12Gi}
            limits: {nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /models}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: models}
        - name: tmp
          emptyDir: {}
