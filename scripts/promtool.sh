#!/usr/bin/env bash
# The alert rules are tested with Prometheus's promtool. Unpacks it from Debian's package, since installing that would
# start a server.
set -euo pipefail
cd "$(dirname "$0")/.."
PATH="$PATH:.venv/bin" command -v promtool >/dev/null && exit 0
if ! command -v apt-get >/dev/null; then
  echo "error: the tests need promtool on PATH. It comes with Prometheus." >&2
  exit 1
fi
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
if [ "$(id -u)" = 0 ]; then
  apt-get update -qq
  chown _apt "$folder" # the user that apt downloads as
fi
# Later releases of Debian have it in a package of its own.
package=promtool
[ -n "$(apt-cache show promtool 2>/dev/null)" ] || package=prometheus
(cd "$folder" && apt-get download -qq "$package" && dpkg-deb --extract ./*.deb .)
cp "$folder/usr/bin/promtool" .venv/bin/
