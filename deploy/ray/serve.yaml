# For a Ray cluster that is running: serve deploy deploy/ray/serve.yaml
http_options:
  host: 0.0.0.0
  port: 8000 # REST, through Ray's proxy on every node that has a replica
applications:
  - name: tensorgate
    route_prefix: /
    import_path: tensorgate.ray_serve:build
    args:
      # What would follow `tensorgate serve`. Every node must have /models. gRPC goes to port 9001 of a front's node.
      arguments: /models --replicas 1 --max-replicas 8 --replica-cpus 1 --host 0.0.0.0 --grpc-port 9001
    deployments:
      - name: front
        num_replicas: 1
