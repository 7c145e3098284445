# Runs a preset on the deployed cluster. The study shows in the API's page like any other.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: digits
  namespace: paceline
spec:
  clusterSelector: {ray.io/cluster: paceline}
  submissionMode: HTTPMode # the operator submits it, so there is no submitter pod
  entrypoint: paceline run digits --set name=digits-rayjob
