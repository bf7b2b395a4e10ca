# For KubeRay. Build the image with EXTRAS=ray, and put the models in the volume claim `models`.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: tensorgate
spec:
  serveConfigV2: |
    applications:
      - name: tensorgate
        route_prefix: /
        import_path: tensorgate.ray_serve:build
        args:
          arguments: /models --replicas 1 --max-replicas 8 --replica-cpus 1 --host 0.0.0.0 --grpc-port 9001
        deployments:
          - name: front
            num_replicas: 2 # one on each pod of the group `fronts`
            ray_actor_options:
              num_cpus: 0
              resources: {front: 1}
  rayClusterConfig:
    rayVersion: "2.61.0" # the one in the image
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # so that no model runs here
        disable-usage-stats: "true"
      template:
        spec:
          containers:
            - name: ray
              image: &image tensorgate:ray
              resources:
                limits: {cpu: "2", memory: 4Gi}
    workerGroupSpecs:
      - groupName: fronts
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams:
          num-cpus: "0"
          resources: '"{\"front\": 1}"'
        template:
          metadata:
            labels: {app.kubernetes.io/name: tensorgate, app.kubernetes.io/component: front}
          spec:
            containers:
              - name: ray
                image: *image
                ports:
                  - {name: serve, containerPort: 8000}
                  - {name: grpc, containerPort: 9001}
                # A pod is ready once its front has loaded the models and opened this port.
                readinessProbe:
                  tcpSocket: {port: 9001}
                resources:
                  limits: {cpu: "2", memory: 4Gi}
                volumeMounts: &mounts
                  - {name: models, mountPath: /models, readOnly: true}
                  - {name: state, mountPath: /state}
            volumes: &volumes
              - name: models
                persistentVolumeClaim: {claimName: models}
              # A ReadWriteMany claim in its place lets all fronts share holds and rollbacks.
              - {name: state, emptyDir: {}}
      - groupName: models
        replicas: 1
        minReplicas: 1
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: ray
                image: *image
                resources:
                  limits: {cpu: "8", memory: 16Gi}
                volumeMounts: *mounts
            volumes: *volumes
---
# KubeRay makes tensorgate-serve-svc for REST. gRPC does not pass through Ray's proxy, so it has its own.
apiVersion: v1
kind: Service
metadata:
  name: tensorgate-grpc
spec:
  selector: {app.kubernetes.io/name: tensorgate, app.kubernetes.io/component: front}
  ports:
    - {name: grpc, port: 9001, appProtocol: grpc}
