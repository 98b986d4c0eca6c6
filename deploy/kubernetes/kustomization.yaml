apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: warmslot
resources: [gateway.yaml, worker.yaml, redis.yaml]
images:
  - name: warmslot
    newName: registry.example.com/warmslot # where you pushed the image
    newTag: 0.1.0
