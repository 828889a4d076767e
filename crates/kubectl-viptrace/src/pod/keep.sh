# Lives while the client sends heartbeats. $1: seconds until the first, $2: between the others.
# The pod shares the node's process ids, so that of a tracer which has ended may be anybody's by now.
is_ours() { [ "/proc/$1/cwd" -ef . ]; }
finish() {
  if [ -e pid ] && read -r pid <pid && is_ours "$pid" && kill "$pid" 2>/dev/null; then
    for _ in 1 2 3 4 5; do kill -0 "$pid" 2>/dev/null && sleep 1; done
  fi
  exit 0
}
trap finish TERM
left=$1
while [ "$left" -gt 0 ] && [ ! -e gone ]; do
  sleep 1
  left=$((left - 1))
  if [ -s beat ]; then : >beat; left=$2; fi
done
finish
