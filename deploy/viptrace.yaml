# `viptrace watch` on every Linux node. docs/watch.md says how to use it.
apiVersion: v1
kind: Namespace
metadata:
  name: viptrace
  labels:
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: viptrace-watch
  namespace: viptrace
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: viptrace-watch
rules:
  # These give the names in findings.
  - apiGroups: [""]
    resources: [nodes, pods, services]
    verbs: [list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  # These give what the network policies say. Without them, that is unknown.
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [list, watch]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [list, watch]
  - apiGroups: [policy.networking.k8s.io]
    resources: [adminnetworkpolicies, baselineadminnetworkpolicies, clusternetworkpolicies]
    verbs: [list, watch]
  # Of a CNI's own policies, viptrace reads only the names.
  - apiGroups: [crd.projectcalico.org, projectcalico.org]
    resources: [networkpolicies, globalnetworkpolicies]
    verbs: [list, watch]
  - apiGroups: [cilium.io]
    resources: [ciliumnetworkpolicies, ciliumclusterwidenetworkpolicies]
    verbs: [list, watch]
  - apiGroups: [crd.antrea.io]
    resources: [networkpolicies, clusternetworkpolicies]
    verbs: [list, watch]
  - apiGroups: [k8s.ovn.org]
    resources: [egressfirewalls]
    verbs: [list, watch]
  # Only --events needs this.
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: viptrace-watch
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: viptrace-watch
subjects:
  - kind: ServiceAccount
    name: viptrace-watch
    namespace: viptrace
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: viptrace-watch
  namespace: viptrace
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: viptrace-watch
  template:
    metadata:
      labels:
        # The kubectl plugin finds the pods by this label.
        app.kubernetes.io/name: viptrace-watch
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9753"
    spec:
      serviceAccountName: viptrace-watch
      nodeSelector:
        kubernetes.io/os: linux
      # A node whose network is broken is tainted, and is the one to watch.
      tolerations:
        - operator: Exists
      hostNetwork: true
      # Pods' namespaces and the owners of sockets are found through the node's processes.
      hostPID: true
      containers:
        - name: viptrace
          # `cargo xtask dist` builds it. Import it on each node, or push it and put its name here.
          image: localhost/viptrace:0.1.0
          imagePullPolicy: IfNotPresent
          args:
            - watch
            - --dir=/var/lib/viptrace
            - --max-size=100M
            - --metrics=$(POD_IP):9753
            - --events
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            - name: POD_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
          ports:
            - name: metrics
              containerPort: 9753
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 30
            timeoutSeconds: 10
          resources:
            requests: {cpu: 20m, memory: 64Mi}
            # The rules of a cluster with thousands of services take most of this.
            limits: {cpu: 500m, memory: 256Mi}
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
          volumeMounts:
            - name: findings
              mountPath: /var/lib/viptrace
            # It says which pod is behind each veth.
            - name: cni
              mountPath: /var/lib/cni
              readOnly: true
      volumes:
        - name: findings
          hostPath: {path: /var/lib/viptrace, type: DirectoryOrCreate}
        - name: cni
          hostPath: {path: /var/lib/cni}
