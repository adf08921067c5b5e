#!/bin/sh
# What `ampgate install` runs for a release: install-release.sh FILE. It takes the file through the
# trial of upgrade.sh, and prints the outcome for the job's result.
set -eu
. cross/installer/lib.sh

log=/run/ampgate-upgrade.log

if [ "$(head -c 7 "$1")" = '!<arch>' ]; then
  command -v dpkg >/dev/null || fail "this board has no dpkg; send the .tar.gz"
  name=ampgate.deb
else
  [ ! -e /var/lib/dpkg/info/ampgate.list ] || fail "dpkg manages ampgate here; send the .deb"
  name=ampgate.tar.gz
fi

stage=$(mktemp -d /usr/lib/ampgate-trial.XXXXXX)
trap 'rm -rf "$stage"' EXIT
chmod 755 "$stage"
cp "$1" "$stage/$name"
cp "${0%/*}/upgrade.sh" "$stage"

# The unit's name is that of cross/deploy, so the two cannot run at once.
status=0
systemd-run --quiet --collect --unit ampgate-upgrade --service-type oneshot \
  --property "WorkingDirectory=$stage" \
  /bin/sh -c "exec sh upgrade.sh ${WATCH_SECONDS:-40} >$log 2>&1" 2>/dev/null || status=$?
# upgrade.sh removes the stage at its end.
[ ! -d "$stage" ] || fail "another upgrade is under way"
grep -E '^(error: |It has stopped|Rolled back)|installed and healthy' $log || tail -n 3 $log
exit $status
