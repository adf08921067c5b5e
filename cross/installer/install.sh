#!/bin/sh
# Installs ampgate on a system without dpkg, from the folder that this file is in.
set -eu
umask 022

usage() {
  cat <<END
usage: install.sh [--root FOLDER] [--config FOLDER] [--remove | --purge]

Installs or upgrades ampgate, and starts it.

  --root FOLDER    install into that root file system, enabled for its first boot
  --config FOLDER  copy its files, ampgate.toml among them, to /etc/ampgate
  --remove         remove the program, and keep the configuration and the data
  --purge          remove the configuration and the data too
END
}

root='' new_config='' action=install
while [ $# -gt 0 ]; do
  case $1:${2:+value} in
    --root:value) root=$(CDPATH='' cd -P -- "$2" && pwd) && root=${root%/} || exit 2; shift ;;
    --config:value) new_config=$(CDPATH='' cd -- "$2" && pwd) || exit 2; shift ;;
    --remove:* | --purge:*) action=${1#--} ;;
    --help:* | -h:*) usage; exit ;;
    *) usage >&2; exit 2 ;;
  esac
  shift
done
CDPATH='' cd -- "$(dirname -- "$0")"

. cross/installer/lib.sh

files=$(cut -d ' ' -f 3 SHA256SUMS)

# In an image, a link to /data means the image's /data, but here it would lead to this machine's.
check_stays_in_root() {
  path=$1
  until [ -e "$path" ] || [ -L "$path" ]; do path=${path%/*}; done
  case $(readlink -f "$path")/ in
    "$root"/*) ;;
    *) fail "$path is a link that leads out of $root; make it relative" ;;
  esac
}

check_system() {
  [ "$(id -u)" = 0 ] || fail "this needs root: run it with sudo"
  if [ ! -f "$root/etc/passwd" ] || [ ! -f "$root/etc/group" ]; then
    fail "this is no root file system: it lacks /etc/passwd or /etc/group"
  fi
  [ ! -e "$root/var/lib/dpkg/info/ampgate.list" ] || fail "dpkg manages ampgate here; use the .deb"
  [ -n "$root" ] || return 0
  for file in $files etc/passwd etc/group etc/shadow etc/gshadow etc/ampgate/ampgate.toml var/lib \
    etc/systemd/system/multi-user.target.wants; do
    check_stays_in_root "$root/$file"
  done
}

check_release() {
  sha256sum -c SHA256SUMS >/dev/null || fail "this copy of ampgate is damaged"
  if [ -n "$new_config" ]; then
    [ -f "$new_config/ampgate.toml" ] || fail "$new_config has no ampgate.toml"
    dead=$(find -L "$new_config" -type l | head -n 1)
    [ -z "$dead" ] || fail "$dead is a link that leads nowhere"
  fi
  [ -n "$root" ] || usr/bin/ampgate --version || fail "the program does not run on this $(uname -m)"
}

# Nothing is replaced until all is on the disk, so a full disk or a power cut leaves whole files.
install_files() {
  trap 'for file in $files; do rm -f "$root/$file.new"; done' EXIT
  for file in $files; do
    mkdir -p "$root/${file%/*}"
    cp "$file" "$root/$file.new"
    chmod 644 "$root/$file.new"
  done
  chmod 755 "$root/usr/bin/ampgate.new"
  flush
  for file in $files; do mv "$root/$file.new" "$root/$file"; done
  trap - EXIT
}

check_system
if [ "$action" = install ]; then
  check_release
  # An upgrade respects a `systemctl disable`.
  if [ -n "$root" ] || [ ! -e /usr/bin/ampgate ]; then enable_service; fi
  install_files
  set_up
  [ -z "$new_config" ] || copy_config "$new_config" "$config_dir"
  flush
  restart_service
  [ -n "$root" ] || runs_systemd || echo "systemd is not running: have your init run 'ampgate run'."
else
  [ ! -e "$root/usr/lib/systemd/system/ampgate.service" ] || stop_service
  for file in $files; do rm -f "$root/$file"; done
  rm -rf "$enabling_link" "$root/usr/share/ampgate" "$root/usr/share/doc/ampgate" \
    "$root/usr/libexec/ampgate"
  [ "$action" != purge ] || purge
  reload_systemd
fi
