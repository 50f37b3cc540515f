# One run, on a cluster that the Dask operator starts for it and removes afterwards.
# Set the image, put the faces on the volume of volume.yaml, then:
#   ../make-credentials && kubectl create secret generic distlbp-tls --from-file=tls.pem
#   kubectl apply -f job.yaml && kubectl logs -f distlbp-runner
# To resume a failed run: kubectl delete -f job.yaml && kubectl apply -f job.yaml
apiVersion: kubernetes.dask.org/v1
kind: DaskJob
metadata:
  name: distlbp
spec:
  job:
    spec:
      # The operator removes the workers once this pod has succeeded or failed, and a pod that
      # restarts never fails.
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext: &owner {runAsUser: 1000, runAsGroup: 1000, fsGroup: 1000}
      volumes: &volumes
        - {name: data, persistentVolumeClaim: {claimName: distlbp-data}}
        - {name: tls, secret: {secretName: distlbp-tls}}
      containers:
        - name: driver
          image: &image distlbp:0.3.0
          args: [distlbp, run, faces, --out, results, --scheduler, "tls://distlbp-scheduler:8786"]
          volumeMounts: &mounts
            - {name: data, mountPath: /data}
            - {name: tls, mountPath: /run/secrets/dask, readOnly: true}
          resources:
            requests: {cpu: "1", memory: 4Gi}
  cluster:
    spec:
      worker:
        replicas: 8
        spec:
          automountServiceAccountToken: false
          securityContext: *owner
          volumes: *volumes
          containers:
            - name: worker
              image: *image
              args:
                - dask
                - worker
                - tls://distlbp-scheduler:8786
                - --name=$(DASK_WORKER_NAME)
                - --nthreads=1
                - --memory-limit=2GiB
                - --no-dashboard
                - --dashboard-address=127.0.0.1:0
              volumeMounts: *mounts
              resources:
                requests: {cpu: "1", memory: 2Gi}
                limits: {memory: 2304Mi}
      scheduler:
        spec:
          automountServiceAccountToken: false
          securityContext: *owner
          volumes: *volumes
          containers:
            - name: scheduler
              image: *image
              args: [dask, scheduler, --protocol=tls, --port=8786, "--dashboard-address=127.0.0.1:8787"]
              volumeMounts: *mounts
              ports:
                - {name: tcp-comm, containerPort: 8786, protocol: TCP}
        service:
          type: ClusterIP
          selector: {dask.org/cluster-name: distlbp, dask.org/component: scheduler}
          ports:
            - {name: tcp-comm, port: 8786, targetPort: tcp-comm, protocol: TCP}
