apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      containers:
        - name: train
          image: your-image
          command: [sh, -ec]
          args:
            - |
              compile-once doctor --alone
              exec torchrun --nnodes 4 --nproc-per-node 8 --node-rank "$JOB_COMPLETION_INDEX" \
                --master-addr train-0.train --master-port 29400 train.py
          env:
            - {name: COMPILE_ONCE_AUTO, value: "1"}
            - {name: COMPILE_ONCE_CACHE_DIR, value: /kernels}
            - {name: COMPILE_ONCE_ARCHIVE, value: /shared/kernel-archive}
          resources:
            limits: {nvidia.com/gpu: 8}
          volumeMounts:
            - {name: kernels, mountPath: /kernels}
            - {name: shm, mountPath: /dev/shm}
            - {name: shared, mountPath: /shared}
      volumes:
        - {name: kernels, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 16Gi}}
        - {name: shared, persistentVolumeClaim: {claimName: shared}}
