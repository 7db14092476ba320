# A pod that waits for kubernetes.sh to run normctl in it.
apiVersion: v1
kind: Pod
metadata: {name: NAME}
spec:
  enableServiceLinks: false
  securityContext: {runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}
  containers:
    - name: caller
      image: normd:VERSION
      command: [sleep, "3600"]
      securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
      volumeMounts: [{name: tls, mountPath: /tls}]
  volumes: [{name: tls, secret: {secretName: tls, items: [{key: tls.crt, path: tls.crt}]}}]
