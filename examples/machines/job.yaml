# Four supervisors drain one backlog under one budget. Set the image and REPO_URL, and then:
#   kubectl create secret generic gbfleet --from-env-file=FILE
#   kubectl create -f job.yaml
# FILE sets GBFLEET_LEDGER, GH_TOKEN (which may push and open pull requests) and the agent's key.
apiVersion: batch/v1
kind: Job
metadata:
  generateName: gbfleet-
spec:
  # With no `completions`, no pod is replaced once one has found that nothing is left.
  parallelism: 4
  # For a crash or a lost lease. With --round, a pod that starts late gets no new budget.
  backoffLimit: 3
  # Longer than --deadline, so that the wave ends by itself.
  activeDeadlineSeconds: 19800
  podFailurePolicy:
    rules:
      # The wave was refused, which no retry mends.
      - action: FailJob
        onExitCodes: { operator: In, values: [2] }
      - action: Ignore
        onPodConditions: [{ type: DisruptionTarget }]
  template:
    spec:
      restartPolicy: Never
      # Agents get 10 seconds to stop. The rest is for saving and pushing their work.
      terminationGracePeriodSeconds: 120
      automountServiceAccountToken: false
      # A Service named gbfleet would set GBFLEET_* variables.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        # It allows Landlock, which needs no capability. The report's "confinement" says if the node has it.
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
          # For two agents and their builds. gbfleet starts no further job near the memory limit.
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
