# A weekly split in one pod, whose Dask cluster listens on loopback only. It needs no operator.
# Each continues the last, and s3://splits/latest.json names the current one.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: kinsplit-weekly
  namespace: kinsplit
spec:
  schedule: 0 3 * * 1
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      activeDeadlineSeconds: 86400
      backoffLimit: 4
      podFailurePolicy:
        rules:
          # An eviction or a preemption uses up no attempt.
          - action: Ignore
            onPodConditions:
              - {type: DisruptionTarget, status: "True"}
          # Only "worth a retry", SIGKILL and SIGTERM are tried again.
          - action: FailJob
            onExitCodes: {operator: NotIn, values: [75, 137, 143]}
      template:
        metadata:
          labels:
            app.kubernetes.io/name: kinsplit
        spec:
          restartPolicy: Never
          automountServiceAccountToken: false
          securityContext:
            runAsNonRoot: true
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: kinsplit
              image: registry.example.com/kinsplit:0.2.0.dev0
              command: [kinsplit, run, /etc/kinsplit/job.toml]
              args:
                - --series=s3://splits
                # The Job's name is new each week and the same for each attempt, as the clock is not.
                - --output=s3://splits/$(JOB_NAME)
                - --workers=4
                - --worker-memory=3.5GiB
                - --log-format=json
              env:
                - name: JOB_NAME
                  valueFrom:
                    fieldRef:
                      fieldPath: metadata.labels['batch.kubernetes.io/job-name']
              envFrom:
                - secretRef: {name: kinsplit-storage}
              resources:
                requests: {cpu: "4", memory: 16Gi}
                limits: {memory: 16Gi}
              securityContext:
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
                readOnlyRootFilesystem: true
              terminationMessagePolicy: FallbackToLogsOnError
              volumeMounts:
                - {name: tmp, mountPath: /tmp}
                - {name: job, mountPath: /etc/kinsplit}
          volumes:
            - {name: tmp, emptyDir: {}}
            - {name: job, configMap: {name: kinsplit-job}}
