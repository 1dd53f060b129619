#!/usr/bin/env bash
# The chaos run makes hosts with `ip`. Installs Debian's where that is possible without asking.
set -euo pipefail
PATH="$PATH:/usr/sbin" command -v ip >/dev/null && exit 0
if [ "$(id -u)" != 0 ] || ! command -v apt-get >/dev/null; then
  echo "error: the chaos run needs ip and ss. On Debian: sudo apt-get install iproute2" >&2
  exit 1
fi
apt-get update -qq
DEBIAN_FRONTEND=noninteractive apt-get install -y -qq iproute2 >/dev/null
