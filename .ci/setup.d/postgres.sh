# A throwaway PostgreSQL server on loopback. Exports:
#   TOOLNEXUS_TEST_POSTGRES      its URL
#   TOOLNEXUS_TEST_POSTGRES_CTL  a pg_ctl command for it, to which a test adds "stop" or "start"

start_postgres() {
  local home bin port password as_owner=()
  home=$(mktemp -d /tmp/toolnexus-postgres.XXXXXX)

  if ! compgen -G '/usr/lib/postgresql/*/bin/initdb' >/dev/null; then
    if command -v micromamba >/dev/null; then
      micromamba create --quiet --yes --always-copy --prefix "$home/env" --channel conda-forge postgresql
      bin=$home/env/bin
    else
      apt-get update -qq
      DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes postgresql
    fi
  fi
  bin=${bin:-$(printf '%s\n' /usr/lib/postgresql/*/bin | sort -V | tail -n 1)}

  port=$(python3 -c 'import socket; s = socket.socket(); s.bind(("127.0.0.1", 0)); print(s.getsockname()[1])')
  password=$(python3 -c 'import secrets; print(secrets.token_hex(12))')
  echo "$password" >"$home/password"
  if ((EUID == 0)); then # PostgreSQL refuses to run as root
    chown -R nobody "$home"
    as_owner=(setpriv --reuid nobody --regid "$(id -g nobody)" --clear-groups)
  fi
  as_owner+=(env --chdir "$home")

  "${as_owner[@]}" "$bin/initdb" --pgdata "$home/data" --username toolnexus --pwfile "$home/password" \
    --auth scram-sha-256 --encoding UTF8 --no-locale --no-sync >/dev/null
  printf '%s\n' "listen_addresses = '127.0.0.1'" "port = $port" "unix_socket_directories = ''" \
    >>"$home/data/postgresql.conf"

  export TOOLNEXUS_TEST_POSTGRES="postgresql://toolnexus:$password@127.0.0.1:$port/postgres"
  export TOOLNEXUS_TEST_POSTGRES_CTL="${as_owner[*]} $bin/pg_ctl --silent --wait --pgdata $home/data --log $home/log"
  at_exit+=("$TOOLNEXUS_TEST_POSTGRES_CTL stop --mode immediate; rm -rf $home")
  $TOOLNEXUS_TEST_POSTGRES_CTL start
}

start_postgres
