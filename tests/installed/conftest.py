import getpass
import os
import shutil
import socket
import subprocess
import time
from pathlib import Path

import pytest
from own_runs import outside_xdist  # noqa: F401

LOOPBACK = "127.0.0.1"
SERVER = """
ListenAddress {address}:{port}
HostKey {folder}/host
AuthorizedKeysFile {folder}/user.pub
AllowUsers {user}
AuthenticationMethods publickey
DisableForwarding yes
PermitUserRC no
PidFile none
# The keys lie under the temporary folder, to which everyone may write.
StrictModes no
"""
CLIENT = """
HostName {address}
Port {port}
User {user}
IdentityFile {folder}/user
IdentitiesOnly yes
IdentityAgent none
UserKnownHostsFile {folder}/known_hosts
BatchMode yes
"""


def free_port():
    with socket.create_server((LOOPBACK, 0)) as probe:
        return probe.getsockname()[1]


@pytest.fixture
def ssh_config(tmp_path_factory):
    """A file for `ssh -F`, in which every host is an sshd of this test's own. `sshd.log` lies beside it."""
    sshd = shutil.which("sshd", path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin"])) or pytest.skip("needs sshd")
    folder, port = tmp_path_factory.mktemp("ssh"), free_port()
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
    (folder / "known_hosts").write_text(f"[{LOOPBACK}]:{port} {(folder / 'host.pub').read_text()}")
    for name, text in (("sshd_config", SERVER), ("ssh_config", CLIENT)):
        (folder / name).write_text(text.format(address=LOOPBACK, port=port, folder=folder, user=getpass.getuser()))
    if os.geteuid() == 0:
        # As root, Debian's sshd needs this empty folder, which only its service makes.
        Path("/run/sshd").mkdir(mode=0o755, exist_ok=True)

    log = folder / "sshd.log"
    with log.open("w") as errors:
        server = subprocess.Popen([sshd, "-D", "-e", "-f", folder / "sshd_config"], stderr=errors)
    try:
        while "Server listening" not in log.read_text():
            assert server.poll() is None, log.read_text()
            time.sleep(0.05)
        yield folder / "ssh_config"
    finally:
        server.terminate()
        server.wait()
