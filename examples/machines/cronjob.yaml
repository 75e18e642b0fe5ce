# The Job of job.yaml, which explains it, every night. Each run has a new budget.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: gbfleet
spec:
  schedule: "0 1 * * *"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  # A night that was missed is not made up for by day.
  startingDeadlineSeconds: 3600
  # A run that ends at its budget counts as failed, and its pods' logs hold the report.
  failedJobsHistoryLimit: 3
  jobTemplate:
    spec:
      parallelism: 4
      backoffLimit: 3
      activeDeadlineSeconds: 19800
      podFailurePolicy:
        rules:
          - action: FailJob
            onExitCodes: { operator: In, values: [2] }
          - action: Ignore
            onPodConditions: [{ type: DisruptionTarget }]
      template:
        spec:
          restartPolicy: Never
          terminationGracePeriodSeconds: 120
          automountServiceAccountToken: false
          enableServiceLinks: false
          securityContext:
            runAsNonRoot: true
            seccompProfile: { type: RuntimeDefault }
          containers:
            - name: gbfleet
              image: gbfleet:0.19.0
              args: [until, --wave=team, --round=$(JOB), --budget=20M, --deadline=5h, --max-workers=2]
              env:
                - name: JOB
                  valueFrom: { fieldRef: { fieldPath: "metadata.labels['batch.kubernetes.io/controller-uid']" } }
                - { name: REPO_URL, value: "https://git.example.com/acme/widgets.git" }
                - { name: GIT_AUTHOR_NAME, value: gbfleet }
                - { name: GIT_AUTHOR_EMAIL, value: gbfleet@example.com }
                - name: GBFLEET_LEDGER
                  valueFrom: { secretKeyRef: { name: gbfleet, key: GBFLEET_LEDGER } }
                - name: GH_TOKEN
                  valueFrom: { secretKeyRef: { name: gbfleet, key: GH_TOKEN } }
                - name: ANTHROPIC_API_KEY
                  valueFrom: { secretKeyRef: { name: gbfleet, key: ANTHROPIC_API_KEY } }
              resources:
                requests: { cpu: "2", memory: 6Gi, ephemeral-storage: 10Gi }
                limits: { memory: 6Gi }
              securityContext:
                allowPrivilegeEscalation: false
                readOnlyRootFilesystem: true
                capabilities: { drop: [ALL] }
              volumeMounts:
                - { name: home, mountPath: /home/node }
                - { name: tmp, mountPath: /tmp }
          volumes:
            - { name: home, emptyDir: {} }
            - { name: tmp, emptyDir: {} }
