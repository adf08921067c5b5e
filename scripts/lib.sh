# shellcheck shell=bash
# Installs what the scripts need, if it is missing. Source it from the repository's root.

cache=${XDG_CACHE_HOME:-$HOME/.cache}/ampgate
# Debian keeps mosquitto there.
PATH=$PATH:/usr/sbin

# need_packages COMMAND:PACKAGE...  installs the Debian package of each command that is missing.
need_packages() {
  local pair missing=() sudo=()
  for pair in "$@"; do
    command -v "${pair%%:*}" >/dev/null || missing+=("${pair#*:}")
  done
  ((${#missing[@]})) || return 0
  if ! command -v apt-get >/dev/null; then
    echo "Please install: ${missing[*]}" >&2
    return 1
  fi
  ((EUID == 0)) || sudo=(sudo)
  "${sudo[@]}" apt-get update -qq
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "${missing[@]}"
}

# need_python REQUIREMENTS  makes the virtual environment $venv, and installs that file there.
venv=$cache/venv
need_python() {
  local installed
  installed=$venv/$(basename "$1")
  cmp -s "$1" "$installed" && return 0
  python3 -c 'import ensurepip' 2>/dev/null || need_packages no-ensurepip:python3-venv
  python3 -m venv "$venv"
  "$venv/bin/pip" install --quiet --requirement "$1"
  cp "$1" "$installed"
}
