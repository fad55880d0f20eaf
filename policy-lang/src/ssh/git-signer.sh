#!/bin/sh
# Git's `gpg.ssh.program` in a cell. cellgate signs the object with a key that it keeps outside.
[ "$1 $2" = "-Y sign" ] || exec ssh-keygen "$@"
for object; do :; done
# Nothing but cellgate answers for this name, and nothing secret is sent, so its key needs no check.
exec ssh -F /dev/null -T -o BatchMode=yes -o LogLevel=ERROR -o StrictHostKeyChecking=no \
    -o UserKnownHostsFile=/dev/null -o GlobalKnownHostsFile=/dev/null \
    git@cellgate.internal sign <"$object" >"$object.sig"
