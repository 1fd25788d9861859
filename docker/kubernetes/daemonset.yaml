# One daemon on each node. Pods reach their node's through /run/tensorlend: see client.yaml.
# This file has not run on a cluster; docs/deployment.md says how it was checked.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: tensorlend
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: tensorlend}
  updateStrategy:
    # Replacing a daemon loses its values, so you choose when.
    type: OnDelete
  template:
    metadata:
      labels: {app.kubernetes.io/name: tensorlend}
    spec:
      automountServiceAccountToken: false
      # Else a Service named tensorlend would set TENSORLEND_* variables.
      enableServiceLinks: false
      nodeSelector: {kubernetes.io/os: linux, kubernetes.io/arch: amd64}
      securityContext:
        runAsNonRoot: true
        runAsUser: 7070
        runAsGroup: 7070
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        # The kubelet makes the folder for root, and fsGroup does not apply to a hostPath.
        - name: own-folder
          image: tensorlend:0.1.0
          command: [chown, "7070:7070", /run/tensorlend]
          securityContext:
            runAsNonRoot: false
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [CHOWN]}
          volumeMounts:
            - {name: socket, mountPath: /run/tensorlend}
      containers:
        - name: daemon
          image: tensorlend:0.1.0
          args: [serve, --group, "7070", --memory-limit, 1GiB]
          resources:
            # Shared tensors are charged to this container.
            requests: {cpu: 250m, memory: 2Gi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          readinessProbe:
            exec: {command: [tensorlend, health]}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            exec: {command: [tensorlend, health]}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          volumeMounts:
            - {name: socket, mountPath: /run/tensorlend}
      volumes:
        - name: socket
          hostPath: {path: /run/tensorlend, type: DirectoryOrCreate}
