# A throwaway Temporal server on loopback. Exports:
#   TOOLNEXUS_TEST_TEMPORAL  its address
#
# Its limits on a history and on a payload are a fiftieth of the usual or less, so a job of 200 items meets them.

start_temporal() {
  local home temporal port
  home=$(mktemp -d /tmp/toolnexus-temporal.XXXXXX)

  if ! temporal=$(command -v temporal); then
    micromamba create --quiet --yes --prefix "$home/env" --channel conda-forge temporalio-cli
    temporal=$home/env/bin/temporal
  fi

  port=$(python3 -c 'import socket; s = socket.socket(); s.bind(("127.0.0.1", 0)); print(s.getsockname()[1])')
  "$temporal" server start-dev --headless --ip 127.0.0.1 --port "$port" \
    --dynamic-config-value limit.historyCount.suggestContinueAsNew=300 \
    --dynamic-config-value limit.historyCount.error=800 \
    --dynamic-config-value limit.blobSize.error=20000 \
    --dynamic-config-value limit.blobSize.warn=10000 >"$home/log" 2>&1 &
  at_exit+=("kill $!; rm -rf $home")

  export TOOLNEXUS_TEST_TEMPORAL="127.0.0.1:$port"
  for _ in {1..120}; do
    "$temporal" operator namespace describe --namespace default --address "$TOOLNEXUS_TEST_TEMPORAL" &>/dev/null && return
    sleep 0.5
  done
  cat "$home/log" >&2
  return 1
}

start_temporal
