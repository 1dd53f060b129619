#!/usr/bin/env bash
# The status page is tested in a real browser. Installs Debian's where that is possible without asking.
set -euo pipefail
command -v chromedriver >/dev/null && exit 0
if [ "$(id -u)" != 0 ] || ! command -v apt-get >/dev/null; then
  echo "error: the tests need chromium and chromedriver. On Debian: sudo apt-get install chromium chromium-driver" >&2
  exit 1
fi
apt-get update -qq
DEBIAN_FRONTEND=noninteractive apt-get install -y -qq chromium chromium-driver >/dev/null
