apiVersion: v1
kind: Service
metadata:
  name: gateway
spec:
  selector: {app: gateway}
  ports: [{name: http, port: 8080, targetPort: http}]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gateway
spec:
  replicas: 2
  selector:
    matchLabels: {app: gateway}
  template:
    metadata:
      labels: {app: gateway}
    spec:
      terminationGracePeriodSeconds: 45 # the pause below, and 30 s for streams to end
      automountServiceAccountToken: false
      # A Service named warmslot would otherwise set WARMSLOT_PORT to a URL.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: gateway}
      containers:
        - name: gateway
          image: warmslot
          args: [serve, --upstream, "http://workers:8080", --config, /etc/warmslot/warmslot.toml]
          env:
            - name: WARMSLOT_UPSTREAM_KEY
              valueFrom:
                secretKeyRef: {name: internal, key: worker-key}
            - name: REDIS_PASSWORD
              valueFrom:
                secretKeyRef: {name: internal, key: redis-password}
            - name: WARMSLOT_REDIS
              value: redis://:$(REDIS_PASSWORD)@redis:6379
          ports: [{name: http, containerPort: 8080}]
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          # Not /health, which fails while no worker is up. A restart would not help with that.
          livenessProbe:
            httpGet: {path: /, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop: # until the Service has stopped sending new connections here
              sleep: {seconds: 5}
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            # The whole folder, since a file mounted by subPath never sees new keys.
            - {name: keys, mountPath: /etc/warmslot, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: keys
          secret: {secretName: keys}
        - name: tmp
          emptyDir: {}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: gateway
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: gateway}
