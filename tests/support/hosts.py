"""Several hosts on one machine: each has its own network, name, mounts, processes, /tmp and sshd.

    with start_cluster(tmp_path) as cluster:
        cluster["node1"].run(["deepspeed", "--hostfile", cluster.hostfile(), "train.py"], cwd=tmp_path)

The hosts hang off a bridge inside one more such host, `cluster.desk`, which is where a user's editor
would be. The machine's own network is not touched, so clusters cannot meet, whatever their names and
addresses. Everything on a host ends with it, also when the test's process is killed.
"""

import os
import pwd
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).resolve().parents[2]
DEADLINE = 120
PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin", "/sbin"])
# Hosts have their own home, where torch would compile DeepSpeed's ops all over again.
CACHE = os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache")
FORWARDED = ("TORCH_EXTENSIONS_DIR", "LANG", "LC_ALL")
PACKAGES = {"ip": "iproute2", "sshd": "openssh-server", "ssh": "openssh-client", "pdsh": "pdsh"}


def require(programs):
    """Skips the test unless we are root with namespaces and `programs` ({name: package}). In CI, fails it."""
    missing = sorted({package for name, package in programs.items() if not shutil.which(name, path=PATH)})
    if os.geteuid() != 0:
        reason = "needs root, to make namespaces"
    elif missing:
        reason = f"needs: apt-get install {' '.join(missing)}"
    elif subprocess.run(["unshare", "--net", "--mount", "--pid", "--fork", "true"]).returncode:
        reason = "needs namespaces, which this container does not allow"
    else:
        return
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def wait_until(condition, what):
    deadline = time.monotonic() + DEADLINE
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)


def _entry(folder, environ):
    """Like `docker exec`, this starts at / and passes on none of the caller's environment."""
    spaces = {"net": "net", "uts": "uts", "ipc": "ipc", "mount": "mnt", "pid": "pid_for_children"}
    options = [f"--{option}={folder}/ns/{name}" for option, name in spaces.items()]
    variables = [f"{name}={value}" for name, value in {**environ, "HOME": f"{folder}/home"}.items()]
    return ("nsenter", *options, "env", "-i", *variables)


class Host:
    def __init__(self, name, address, folder, environ):
        self.name = name
        self.address = address
        self.folder = folder
        self.environ = environ
        self.home = folder / "home"
        self.tmp = folder / "tmp"  # what the host sees as /tmp
        self.pid = None  # of the process that holds the namespaces

    @property
    def via(self):
        """A prefix that runs a command here, with no ssh."""
        return _entry(self.folder, self.environ)

    def command(self, argv, *, cwd="/", env=None):
        """The whole command line that runs `argv` here. `env` adds to the host's own variables."""
        variables = [f"{name}={value}" for name, value in (env or {}).items()]
        return [*self.via, "env", f"--chdir={cwd}", *variables, *map(str, argv)]

    def run(self, argv, *, cwd="/", env=None, check=True, **options):
        options = {"capture_output": True, "text": True, "timeout": 4 * DEADLINE, **options}
        if "input" not in options:
            options.setdefault("stdin", subprocess.DEVNULL)
        result = subprocess.run(self.command(argv, cwd=cwd, env=env), **options)
        assert not check or result.returncode == 0, (
            f"{argv} on {self.name}:\n{result.stdout}\n{result.stderr}"
        )
        return result

    def popen(self, argv, *, cwd="/", env=None, **options):
        """The process is nsenter, which passes no signal on: signal the command with `run(["kill", ...])`."""
        return subprocess.Popen(self.command(argv, cwd=cwd, env=env), **options)

    def bind(self, source, target):
        """Shows the folder `source` at `target`, on this host alone."""
        assert str(target).startswith(("/tmp/", "/run/")), "anywhere else, the mount point would outlive us"
        self.run(["mount", "--bind", "--mkdir", source, target])

    def ip(self, *commands):
        self.run(["ip", "-batch", "-"], input="\n".join(commands) + "\n")


class Cluster:
    def __init__(self, folder, desk, hosts):
        self.folder = folder
        self.desk = desk
        self.hosts = hosts

    def __getitem__(self, name):
        return next(host for host in self.hosts if host.name == name)

    @property
    def nsenter_via(self):
        """A `via` for a debugger outside the cluster, standing in for `docker exec`."""
        return _entry(self.folder / "{host}", self.desk.environ)

    @property
    def ssh_via(self):
        """A `via` for a debugger outside the cluster: real ssh, from the desk."""
        return (*self.desk.via, "ssh", "{host}")

    def hostfile(self, slots=1):
        path = self.folder / f"hostfile-{slots}"
        path.write_text("".join(f"{host.name} slots={slots}\n" for host in self.hosts))
        return str(path)

    @contextmanager
    def cut_link(self, name):
        """Packets between the desk and this host are silently lost. The hosts still reach each other."""
        host = self[name]
        # An address that nobody has: a route that failed would tell the sender.
        lost = "lladdr 02:00:00:00:00:00 nud permanent"
        host.ip(f"neigh replace {self.desk.address} dev eth0 {lost}")
        self.desk.ip(f"neigh replace {host.address} dev switch {lost}")
        try:
            yield
        finally:
            host.ip(f"neigh del {self.desk.address} dev eth0")
            self.desk.ip(f"neigh del {host.address} dev switch")

    def unplug(self, name):
        """Takes this host off the network altogether."""
        self.desk.ip(f"link set port{self.hosts.index(self[name])} down")


@contextmanager
def start_cluster(shared, names=("node1", "node2"), env=None, also_shared=()):
    """Every host sees the folder `shared` at its own path, as on a network file system.

    `env` is added to the environment of every command and ssh session.
    """
    require(PACKAGES)
    # A short path, because sockets are made in it.
    folder = Path(tempfile.mkdtemp(prefix="hosts-"))
    forwarded = {name: os.environ[name] for name in FORWARDED if name in os.environ}
    environ = {"PATH": PATH, "XDG_CACHE_HOME": CACHE, **forwarded, **(env or {})}
    desk, *hosts = everyone = [
        Host(name, f"10.77.0.{number}", folder / name, environ)
        for number, name in enumerate(("desk", *names), start=1)
    ]
    visible = {
        folder,
        shared,
        *also_shared,
        REPOSITORY,
        sys.prefix,
        sys.base_prefix,
        CACHE,
        *forwarded.values(),
    }
    with ExitStack() as cleanup:
        cleanup.callback(shutil.rmtree, folder)
        _write_shared_files(folder, everyone)
        for host in everyone:
            _write_host_files(host, folder)
            cleanup.enter_context(_booted(host, folder, visible))
        _connect(desk, hosts)
        for host in everyone:
            wait_until((host.folder / "sshd.pid").exists, f"sshd on {host.name}")
        yield Cluster(folder, desk, hosts)


def _write_shared_files(folder, hosts):
    names = "".join(f"{host.address} {host.name}\n" for host in hosts)
    (folder / "hosts").write_text(f"127.0.0.1 localhost\n{names}")
    for key in ("host_key", "user_key"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
    (folder / "known_hosts").write_text(f"* {(folder / 'host_key.pub').read_text()}")


def _write_host_files(host, folder):
    (host.home / ".ssh").mkdir(parents=True)
    host.tmp.mkdir()
    host.tmp.chmod(0o1777)
    (host.home / ".ssh" / "config").write_text(
        f"IdentityFile {folder}/user_key\nIdentitiesOnly yes\nUserKnownHostsFile {folder}/known_hosts\n"
        # The default key exchange costs a tenth of a second for each connection.
        "BatchMode yes\nKexAlgorithms curve25519-sha256\n"
    )
    (host.home / ".ssh" / "config").chmod(0o600)
    variables = " ".join(shlex.quote(f"{name}={value}") for name, value in host.environ.items())
    (host.folder / "sshd_config").write_text(
        f"HostKey {folder}/host_key\nAuthorizedKeysFile {folder}/user_key.pub\n"
        f"PidFile {host.folder}/sshd.pid\n"
        f"AuthenticationMethods publickey\nStrictModes no\nUsePAM no\nSetEnv {variables}\n"
    )
    # ssh takes the home folder from the account, not from HOME.
    accounts = [f"root:*:0:0::{host.home}:/bin/bash\n"]
    accounts += [
        f"{user.pw_name}:*:{user.pw_uid}:{user.pw_gid}::{user.pw_dir}:{user.pw_shell}\n"
        for user in pwd.getpwall()
        if user.pw_uid != 0
    ]
    (host.folder / "passwd").write_text("".join(accounts))


@contextmanager
def _booted(host, folder, visible):
    under_tmp = sorted(str(path) for path in visible if str(path).startswith("/tmp/") and os.path.isdir(path))
    steps = [
        ["hostname", host.name],
        ["ip", "link", "set", "lo", "up"],
        ["mount", "--bind", folder / "hosts", "/etc/hosts"],
        ["mount", "--bind", host.folder / "passwd", "/etc/passwd"],
        ["mount", "-t", "tmpfs", "shm", "/dev/shm"],
        ["mount", "-t", "tmpfs", "-o", "mode=755", "run", "/run"],
        ["mkdir", "/run/sshd"],
        *(["mount", "--bind", "--mkdir", path, host.tmp / path.removeprefix("/tmp/")] for path in under_tmp),
        ["mount", "--rbind", host.tmp, "/tmp"],
        [shutil.which("sshd", path=PATH), "-f", host.folder / "sshd_config", "-E", host.folder / "sshd.log"],
        ["echo", "up"],
        # The shell is the host's init: it reaps orphans until our end of this pipe closes.
        ["cat"],
        ["exit"],
    ]
    script = "\n".join(shlex.join(map(str, step)) for step in steps)
    unshare = ["unshare", "--net", "--uts", "--ipc", "--mount", "--pid", "--fork", "--mount-proc"]
    with subprocess.Popen(
        [*unshare, "bash", "-ec", script],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={"PATH": PATH},
        start_new_session=True,
    ) as holder:
        assert holder.stdout.readline() == b"up\n", f"{host.name} did not start"
        host.pid = holder.pid
        (host.folder / "ns").symlink_to(f"/proc/{holder.pid}/ns")
        yield


def _connect(desk, hosts):
    desk.ip("link add switch type bridge", f"addr add {desk.address}/24 dev switch", "link set switch up")
    for number, host in enumerate(hosts):
        port = f"port{number}"
        # Run from outside the hosts' PID namespaces, where the holders' process ids have a meaning.
        pair = ["ip", "link", "add", port, "type", "veth", "peer", "name", "eth0", "netns", str(host.pid)]
        subprocess.run(["nsenter", f"--net={desk.folder}/ns/net", *pair], check=True, env={"PATH": PATH})
        desk.ip(f"link set {port} master switch up")
        host.ip(f"addr add {host.address}/24 dev eth0", "link set eth0 up")
