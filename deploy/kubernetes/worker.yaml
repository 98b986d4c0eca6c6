# Headless, so that its name lists every worker and the gateways choose among them.
apiVersion: v1
kind: Service
metadata:
  name: workers
spec:
  clusterIP: None
  selector: {app: worker}
  ports: [{name: http, port: 8080, targetPort: http}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: worker
spec:
  serviceName: workers
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: worker}
  template:
    metadata:
      labels: {app: worker}
    spec:
      terminationGracePeriodSeconds: 135 # the pause below, the drain, and 60 s to save the cache
      automountServiceAccountToken: false
      # A Service named warmslot would otherwise set WARMSLOT_PORT to a URL.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: warmslot
          # The default disk budget goes by free space, which some volumes report for a whole node.
          args: [worker, --model, HuggingFaceTB/SmolLM2-135M-Instruct, --cache-disk, 16GiB]
          env:
            - name: WARMSLOT_API_KEY
              valueFrom:
                secretKeyRef: {name: internal, key: worker-key}
          ports: [{name: http, containerPort: 8080}]
          startupProbe: # the first start downloads the model
            httpGet: &health {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: *health
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: *health
            timeoutSeconds: 5
            failureThreshold: 12
          lifecycle:
            preStop: # until it has left DNS caches and the gateways' lists
              sleep: {seconds: 35}
          resources: # the threads, the pool and the RAM tier are fitted to these limits
            limits: {cpu: "4", memory: 8Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cache, mountPath: /var/lib/warmslot}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: tmp
          emptyDir: {}
  volumeClaimTemplates:
    - metadata:
        name: cache
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 50Gi}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: worker
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: worker}
---
# Whoever calls a worker names the cache scope, so only gateways may.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: worker
spec:
  podSelector:
    matchLabels: {app: worker}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: gateway}
