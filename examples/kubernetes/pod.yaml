# Builds a repository's Dockerfile and pushes it, in a pod that is not privileged.
# Write your own addresses, and make the secret with `kubectl create secret docker-registry registry-login`.
apiVersion: v1
kind: Pod
metadata:
  name: mlimg-build
spec:
  restartPolicy: Never
  automountServiceAccountToken: false
  containers:
    - name: main
      image: registry.example/mlimg
      command: [mlimg, buildx, build, --push, --tag, registry.example/app, "https://git.example/app.git"]
      env:
        - {name: MLIMG_CACHE_DIR, value: /store}
        - {name: DOCKER_CONFIG, value: /login}
      securityContext:
        seccompProfile: {type: Unconfined}
        appArmorProfile: {type: Unconfined}
      volumeMounts:
        - {name: store, mountPath: /store}
        - {name: login, mountPath: /login}
  volumes:
    - {name: store, emptyDir: {}}
    - name: login
      secret:
        secretName: registry-login
        items: [{key: .dockerconfigjson, path: config.json}]
