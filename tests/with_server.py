"""Run a command against a real Milvus server: python tests/with_server.py pytest -m milvus

The server, from the `milvus` package, opens nine ports on every interface regardless of its config. The server and the
command therefore run in a network namespace that has only loopback, which requires Linux. The command receives the
server's address and token in PHH_TEST_URI and PHH_TEST_TOKEN. The server's data is temporary, unless
PHH_SERVER_DIRECTORY names a directory for it.
"""

import os
import socket
import subprocess
import sys
import tempfile

if [name for _, name in socket.if_nameindex()] != ["lo"] and sys.argv[1] != "--isolated":
    unshare_command = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
    os.execvp("unshare", [*unshare_command, sys.executable, __file__, "--isolated", *sys.argv[1:]])

import milvus

subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
with tempfile.TemporaryDirectory() as temporary_directory:
    server = milvus.MilvusServer(data_dir=os.environ.get("PHH_SERVER_DIRECTORY", temporary_directory))
    server.config.set("authorization_enabled", True)
    with server:
        # This is the default token of every new Milvus server.
        server_environment = {"PHH_TEST_URI": f"http://127.0.0.1:{server.listen_port}", "PHH_TEST_TOKEN": "root:Milvus"}
        command = [argument for argument in sys.argv[1:] if argument != "--isolated"]
        exit_code = subprocess.run(command, env=os.environ | server_environment, check=False).returncode
        server.server_proc.kill()  # `server.stop` fails if the process takes over 3 s to exit, as on a busy machine
        server.server_proc.wait()
sys.exit(exit_code)
