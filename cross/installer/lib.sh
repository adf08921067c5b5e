# shellcheck shell=sh
# What the Debian package, the installer and an upgrade all do to a system. It runs on busybox.
# $root is the system's folder, or empty for the running one.

root=${root:-}
config_dir=$root/etc/ampgate
data_dir=$root/var/lib/ampgate
enabling_link=$root/etc/systemd/system/multi-user.target.wants/ampgate.service
# While this exists, upgrade.sh is trying a new gateway out, and decides when to restart.
trial_override=/run/systemd/system/ampgate.service.d/zz-trial.conf

fail() {
  echo "error: $1" >&2
  exit 1
}

# number_of NAME passwd|group  prints nothing if there is no such name.
number_of() { sed -n "s/^$1:[^:]*:\([0-9]*\):.*/\1/p" "$root/etc/$2"; }

# The highest number of a system account that no user and no group has.
free_number() {
  number=999
  while grep -q "^[^:]*:[^:]*:$number:" "$root/etc/passwd" "$root/etc/group"; do
    number=$((number - 1))
  done
  echo $number
}

# add_line FILE LINE  replaces that file of /etc whole, so that a power cut cannot tear it.
add_line() {
  [ -f "$root/etc/$1" ] || return 0
  cp -p "$root/etc/$1" "$root/etc/$1+"
  { grep -v "^${2%%:*}:" "$root/etc/$1" || [ $? = 1 ]; echo "$2"; } >"$root/etc/$1+"
  flush
  mv "$root/etc/$1+" "$root/etc/$1"
}

flush() { [ -n "$root" ] || sync; }

has_account_tools() { [ -z "$root" ] && command -v useradd >/dev/null; }

add_group() {
  if [ -n "$(number_of "$1" group)" ]; then
    return
  elif has_account_tools; then
    groupadd --system "$1"
  else
    add_line gshadow "$1:!::"
    add_line group "$1:x:$(free_number):"
  fi
}

# The user is made now and not at boot, when the root may be read-only.
add_user() {
  add_group dialout
  add_group ampgate
  gid=$(number_of ampgate group)
  if [ -n "$(number_of ampgate passwd)" ]; then
    return
  elif has_account_tools; then
    useradd --system --gid ampgate --home-dir /var/lib/ampgate --shell /bin/false ampgate
  else
    add_line shadow 'ampgate:!:::::::'
    add_line passwd "ampgate:x:$(free_number):$gid::/var/lib/ampgate:/bin/false"
  fi
}

# copy_config FROM TO  adds the files of one folder to another. They may hold keys, so only root
# and the gateway can read them.
copy_config() {
  gid=$(number_of ampgate group)
  (cd "$1" && find -L . -type d) | while IFS= read -r path; do
    mkdir -p "$2/$path"
    chown "0:$gid" "$2/$path"
    chmod 750 "$2/$path"
  done
  # The file that names the others comes last, so a power cut leaves none of them missing.
  (cd "$1" && find -L . -type f ! -path ./ampgate.toml && find -L . -path ./ampgate.toml) |
    while IFS= read -r path; do
      # Not .new, which a user may have taken.
      new=$2/$path.ampgate-new
      (umask 077 && cat "$1/$path" >"$new")
      chown "0:$gid" "$new"
      # A consumer's program may be among them.
      if [ -x "$1/$path" ]; then chmod 750 "$new"; else chmod 640 "$new"; fi
      flush
      mv "$new" "$2/$path"
    done
  flush
}

# Makes the user, a first configuration and the data folder, and changes none that is there.
set_up() {
  add_user
  [ -e "$config_dir/ampgate.toml" ] || [ -L "$config_dir/ampgate.toml" ] ||
    copy_config "$root/usr/share/ampgate" "$config_dir"
  if [ ! -e "$data_dir" ] && [ ! -L "$data_dir" ]; then
    mkdir -p "$data_dir"
    chmod 750 "$data_dir"
    chown "$(number_of ampgate passwd):$(number_of ampgate group)" "$data_dir"
  fi
}

# The user stays: files elsewhere may carry its number.
purge() {
  # An upgrade that lost power has left a copy of the configuration.
  rm -rf "$enabling_link" "$root"/usr/lib/ampgate-trial.* "$data_dir-install"
  for folder in "$config_dir" "$data_dir"; do
    # A mount point can only be emptied.
    rm -rf "$folder" 2>/dev/null || [ -z "$(ls -A "$folder")" ] || fail "cannot remove $folder"
  done
}

runs_systemd() { [ -z "$root" ] && [ -d /run/systemd/system ]; }

reload_systemd() { ! runs_systemd || systemctl daemon-reload; }

enable_service() {
  mkdir -p "${enabling_link%/*}"
  ln -sf /usr/lib/systemd/system/ampgate.service "$enabling_link"
}

stop_service() {
  runs_systemd || return 0
  systemctl stop ampgate
  systemctl stop ampgate-install.path 2>/dev/null || true
}

# A gateway that cannot start does not fail the installation, which may be half of the cure.
restart_service() {
  runs_systemd && [ ! -e "$trial_override" ] || return 0
  systemctl daemon-reload
  if systemctl --quiet is-enabled ampgate || systemctl --quiet is-active ampgate; then
    systemctl restart ampgate || echo "warning: ampgate does not start; try 'ampgate check'" >&2
  fi
}
