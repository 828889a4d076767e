# The kubectl plugin for krew. `cargo xtask dist` fills in the values of the tarball that it builds.
apiVersion: krew.googlecontainertools.github.com/v1alpha2
kind: Plugin
metadata:
  name: viptrace
spec:
  version: v@VERSION@
  shortDescription: Say why a pod's or a service's connections fail
  description: |
    Traces a pod's or a service's packets on the nodes that they cross, shows
    each packet's path, and names the cause of a failure.
  caveats: |
    It starts a privileged pod on each traced node, and deletes it at the end.
  platforms:
    - selector:
        matchLabels:
          os: linux
          arch: @ARCHITECTURE@
      uri: "@URI@"
      sha256: "@SHA256@"
      # The plugin sends the viptrace that lies beside it to the nodes.
      files:
        - from: "@NAME@/bin/*"
          to: .
        - from: "@NAME@/share/doc/viptrace/LICENSE-*"
          to: .
      bin: kubectl-viptrace
