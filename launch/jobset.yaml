# One stage on a v4-32 node pool of a GKE cluster that has JobSet. Replace IMAGE (see Dockerfile) and BUCKET,
# then: kubectl apply -f launch/jobset.yaml
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: audiolm-coarse
  annotations:
    alpha.jobset.sigs.k8s.io/exclusive-topology: cloud.google.com/gke-nodepool
spec:
  failurePolicy:
    maxRestarts: 100 # preemptions and crashes
    rules:
      - action: FailJobSet
        onJobFailureReasons: [PodFailurePolicy]
  replicatedJobs:
    - name: slice
      replicas: 1
      template:
        spec:
          parallelism: 4 # hosts
          completions: 4
          backoffLimit: 0 # one lost host restarts them all
          podFailurePolicy:
            rules:
              - action: FailJob # bad input, which no restart mends
                onExitCodes: { operator: In, values: [2] }
          template:
            spec:
              restartPolicy: Never
              terminationGracePeriodSeconds: 120 # to save in
              hostNetwork: true
              dnsPolicy: ClusterFirstWithHostNet
              nodeSelector:
                cloud.google.com/gke-tpu-accelerator: tpu-v4-podslice
                cloud.google.com/gke-tpu-topology: 2x2x4
              containers:
                - name: audiolm
                  image: IMAGE
                  command:
                    - sh
                    - -c
                    - audiolm check --platform=tpu --devices=16 --writable=gs://BUCKET && exec audiolm "$@"
                    - sh
                  args:
                    - train
                    - --gin_file=recipes/paper_coarse.gin
                    - --gin.RECORDS_DIR=gs://BUCKET/records
                    - --gin.MODEL_DIR=gs://BUCKET/models/coarse
                  env:
                    - { name: AUDIOLM_MULTIHOST, value: "1" }
                    - { name: JAX_PLATFORMS, value: "tpu,cpu" } # no falling back to the CPU
                  ports:
                    - containerPort: 8471 # between the TPU hosts
                    - containerPort: 8476 # JAX's coordinator
                  resources:
                    limits:
                      google.com/tpu: 4
