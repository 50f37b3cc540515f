# Faces and results. Every pod mounts it, so its storage class must allow ReadWriteMany.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: distlbp-data
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 100Gi}
