# A client of its node's daemon. It needs the group, the volume and the address.
apiVersion: v1
kind: Pod
metadata:
  name: tensorlend-client
spec:
  restartPolicy: OnFailure
  automountServiceAccountToken: false
  enableServiceLinks: false
  nodeSelector: {kubernetes.io/os: linux, kubernetes.io/arch: amd64}
  securityContext:
    runAsNonRoot: true
    runAsUser: 1001
    runAsGroup: 1001
    supplementalGroups: [7070]
    seccompProfile: {type: RuntimeDefault}
  containers:
    - name: client
      image: tensorlend:0.1.0
      command:
        - python
        - -c
        - |
          import tensorlend as tl

          with tl.connect(name="sample", timeout=60) as client:
              ref = client.put(client.empty((1080, 1920, 3), "uint8"), scoped=True)
              print(client.get(ref).nbytes, "bytes shared,", client.copied_bytes, "copied")
      env:
        - {name: TENSORLEND_ADDRESS, value: "unix:///run/tensorlend/tensorlend.sock"}
      resources:
        requests: {cpu: 100m, memory: 128Mi}
        limits: {memory: 128Mi}
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
      volumeMounts:
        # The folder, not the socket: a restarted daemon makes a new one.
        - {name: socket, mountPath: /run/tensorlend, readOnly: true}
  volumes:
    - name: socket
      hostPath: {path: /run/tensorlend, type: DirectoryOrCreate}
