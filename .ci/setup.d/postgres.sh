# A throwaway PostgreSQL server on loopback, and a PgBouncer in transaction mode in front of it. Exports:
#   TOOLNEXUS_TEST_POSTGRES      its URL
#   TOOLNEXUS_TEST_POSTGRES_CTL  a pg_ctl command for it, to which a test adds "stop" or "start"
#   TOOLNEXUS_TEST_PGBOUNCER     the URL of the same database through PgBouncer, which serves all the others too
#   CASES_POSTGRES, CASES_POSTGRES_POOLED  the server and an empty database behind PgBouncer, for outside checks

free_port() {
  python3 -c 'import socket; s = socket.socket(); s.bind(("127.0.0.1", 0)); print(s.getsockname()[1])'
}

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

  port=$(free_port)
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
  export CASES_POSTGRES="$TOOLNEXUS_TEST_POSTGRES?connect_timeout=10"
  start_pgbouncer
}

# It uses the variables of start_postgres.
start_pgbouncer() {
  local program=/usr/sbin/pgbouncer listen_port
  if [[ ! -x $program ]]; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes pgbouncer
  fi

  listen_port=$(free_port)
  echo "\"toolnexus\" \"$password\"" >"$home/users.txt"
  printf '%s\n' "[databases]" "* = host=127.0.0.1 port=$port" \
    "[pgbouncer]" "listen_addr = 127.0.0.1" "listen_port = $listen_port" "unix_socket_dir =" \
    "pool_mode = transaction" "server_round_robin = 1" "server_login_retry = 1" \
    "auth_type = scram-sha-256" "auth_file = $home/users.txt" \
    "logfile = $home/pgbouncer.log" "pidfile = $home/pgbouncer.pid" >"$home/pgbouncer.ini"
  "${as_owner[@]}" "$program" --quiet --daemon "$home/pgbouncer.ini"
  at_exit=("kill \$(cat $home/pgbouncer.pid)" "${at_exit[@]}") # before its folder goes

  "$bin/psql" --quiet --command 'CREATE DATABASE pooled' "$TOOLNEXUS_TEST_POSTGRES"
  export TOOLNEXUS_TEST_PGBOUNCER="postgresql://toolnexus:$password@127.0.0.1:$listen_port/postgres"
  export CASES_POSTGRES_POOLED="${TOOLNEXUS_TEST_PGBOUNCER%/*}/pooled"
}

start_postgres
