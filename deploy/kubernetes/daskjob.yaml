# One split, on a cluster that the Dask operator starts for it and removes afterwards.
apiVersion: kubernetes.dask.org/v1
kind: DaskJob
metadata:
  name: kinsplit
  namespace: kinsplit
  labels:
    # The operator copies this to every pod, where the network policy looks for it.
    app.kubernetes.io/name: kinsplit
spec:
  job:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext: &pod-security
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: driver
          image: &image registry.example.com/kinsplit:0.2.0.dev0
          # Up to five attempts, 10 s apart. The operator sets DASK_SCHEDULER_ADDRESS.
          command: [retry, "5", "10"]
          args:
            - kinsplit
            - run
            - /etc/kinsplit/job.toml
            - --output=s3://splits/once/v1
            - --log-format=json
          envFrom: &storage
            - secretRef: {name: kinsplit-storage}
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 2Gi}
          securityContext: &container-security
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - &tmp-mount {name: tmp, mountPath: /tmp}
            - {name: job, mountPath: /etc/kinsplit}
      volumes:
        - &tmp {name: tmp, emptyDir: {}}
        - {name: job, configMap: {name: kinsplit-job}}
  cluster:
    spec:
      scheduler:
        spec:
          automountServiceAccountToken: false
          securityContext: *pod-security
          containers:
            - name: scheduler
              image: *image
              command: [dask, scheduler]
              args:
                - --host=$(POD_IP)
                - --port=8786
                - --no-dashboard
                - --dashboard-address=127.0.0.1:0 # Dask serves HTTP even without a dashboard
              env:
                - &pod-ip {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
              ports:
                - {name: tcp-comm, containerPort: 8786, protocol: TCP}
              resources:
                requests: {cpu: "1", memory: 2Gi}
                limits: {memory: 2Gi}
              securityContext: *container-security
              volumeMounts: [*tmp-mount]
          volumes: [*tmp]
        service:
          type: ClusterIP
          selector:
            dask.org/cluster-name: kinsplit # the DaskJob's name
            dask.org/component: scheduler
          ports:
            - {name: tcp-comm, port: 8786, targetPort: tcp-comm, protocol: TCP}
      worker:
        replicas: 8
        spec:
          automountServiceAccountToken: false
          securityContext: *pod-security
          containers:
            - name: worker
              image: *image
              command: [dask, worker]
              args:
                - --name=$(DASK_WORKER_NAME)
                - --host=$(POD_IP)
                - --nthreads=1
                - --memory-limit=3.5GiB # the rest of the pod's is for the supervising process
                - --no-dashboard
                - --dashboard-address=127.0.0.1:0
              env: [*pod-ip]
              envFrom: *storage
              resources:
                requests: {cpu: "1", memory: 4Gi}
                limits: {memory: 4Gi}
              securityContext: *container-security
              volumeMounts: [*tmp-mount]
          volumes: [*tmp]
