# Runs a command, as root, under which the tests that replay a journal first record it again.
# `cargo xtask test --record` calls this from the top of the checkout.
#
# A journal names the job's files and its host. So the workloads run from a copy outside the
# checkout, under a host name of their own.
set -eu

# On a disk, since some workloads read and evict files, and /tmp may be memory.
copy=$(mktemp -d /var/tmp/stormlog.XXXXXX)
trap 'rm -rf "$copy"; chown -R --reference=tests/sessions tests/sessions/variants' EXIT
cp -r tests "$copy"
make --silent --directory "$copy/tests" OUT="$copy/sim"

export STORMLOG_TEST_RECORD="$copy" STORMLOG_TEST_SIM="$copy/sim"
# The system's Python, and not one in a home directory.
export PATH="/usr/bin:$PATH"
unshare --uts sh -c 'hostname node1 && exec "$@"' sh "$@"
