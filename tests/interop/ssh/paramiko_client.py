"""A command and a file over Paramiko, which trusts only the hosts in ~/.ssh/known_hosts."""

import io
import sys

import paramiko

client = paramiko.SSHClient()
client.load_system_host_keys()
client.connect("forge.test", username="deploy", password=sys.argv[1], look_for_keys=False)

channel = client.get_transport().open_session()
channel.sendall(b"sent early, ")
channel.exec_command("tr a-z A-Z; exit 3")
# A channel that is refused may have been closed by now.
if sys.argv[1] != "hunter2":
    channel.sendall(b"sent late")
channel.shutdown_write()
print(channel.makefile().read().decode(), channel.recv_exit_status(), channel.makefile_stderr().read().decode())

if sys.argv[1] == "":
    sftp = client.open_sftp()
    sftp.putfo(io.BytesIO(b"x" * 100_000), "from-paramiko")
    print(sftp.stat("from-paramiko").st_size)

    # A channel that is closed at once still delivers what was sent on it.
    channel = client.get_transport().open_session()
    channel.exec_command("wc -c >counted")
    channel.sendall(b"y" * 300_000)
    channel.close()
    print(client.exec_command("until [ -s counted ]; do sleep 0.1; done; cat counted")[1].read().decode().strip())
client.close()
