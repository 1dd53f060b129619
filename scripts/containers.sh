#!/usr/bin/env bash
# Containers are tested with the real buildah, bubblewrap and pasta, on a base image that needs no registry.
# Installs Debian's packages where that is possible without asking. Further packages may be named as arguments.
set -euo pipefail
cd "$(dirname "$0")/.."
packages=(bubblewrap buildah catatonit debootstrap passt uidmap "$@")
base=.tools/base.tar

dpkg --status "${packages[@]}" >/dev/null 2>&1 && [ -f $base ] && exit 0
if [ "$(id -u)" != 0 ] || ! command -v apt-get >/dev/null; then
  echo "error: the tests need a base image, and ${packages[*]}. On Debian: sudo $0 $*" >&2
  exit 1
fi
apt-get update -qq
DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${packages[@]}" >/dev/null
[ -f $base ] && exit 0

files=$(mktemp -d)
trap 'rm -rf --one-file-system "$files"' EXIT
# In a namespace, so that none of its mounts outlasts it.
unshare --mount debootstrap --variant=minbase --include=ca-certificates,python3-pip,python3-venv,python-is-python3 \
  bookworm "$files" >/dev/null
.venv/bin/python -m tests.sandbox.container.base "$files" $base
