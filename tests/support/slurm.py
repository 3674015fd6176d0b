"""A real Slurm of one node, on a host of its own, so its ports, keys and daemons are private to the test.

    with start_slurm(tmp_path) as slurm:
        slurm.node.run(["srun", "-n2", "python", "train.py"], cwd=tmp_path)

Slurm's commands work on the node and on `slurm.cluster.desk`.
"""

import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

from support.hosts import require, start_cluster, wait_until

PACKAGES = {"slurmctld": "slurmctld", "slurmd": "slurmd", "srun": "slurm-client", "munged": "munge"}
NODE = "node1"

CONFIG = """\
ClusterName=test
SlurmctldHost={node}
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd.log
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0
SlurmdParameters=config_overrides
ReturnToService=2
NodeName={node} CPUs={cpus}
PartitionName=test Nodes={node} Default=YES State=UP
"""


class Slurm:
    def __init__(self, cluster):
        self.cluster = cluster
        self.node = cluster[NODE]

    def submit(self, script, *options, cwd="/"):
        """Submits a shell script, and returns the job's id once it runs."""
        submitted = self.node.run(
            ["sbatch", "--parsable", *options], input=f"#!/bin/bash\n{script}\n", cwd=cwd
        )
        job_id = submitted.stdout.strip()
        wait_until(lambda: self.state(job_id) not in ("PENDING", "CONFIGURING"), f"job {job_id} to start")
        return job_id

    def state(self, job_id):
        return self.node.run(
            ["squeue", "--noheader", "--states=all", "--format=%T", "-j", job_id]
        ).stdout.strip()

    def via(self, job_id):
        """A `via` for a debugger outside the cluster: srun into the running job, from the desk."""
        overlap = ("srun", "--jobid", job_id, "--overlap", "-N1", "-n1", "-u", "-w", "{host}")
        return (*self.cluster.desk.via, *overlap)


@contextmanager
def start_slurm(shared, cpus=4, env=None):
    """`cpus` is what Slurm is told, whatever the machine has."""
    require(PACKAGES)
    with tempfile.TemporaryDirectory(prefix="slurm-") as name:
        folder = Path(name)
        (folder / "slurm.conf").write_text(CONFIG.format(node=NODE, folder=folder, cpus=cpus))
        # With v2, slurmd would ask systemd for a scope. No plug-in that is in use touches cgroups.
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "munge.key").chmod(0o600)
        (folder / "spool").mkdir()
        environ = {"SLURM_CONF": str(folder / "slurm.conf"), **(env or {})}
        with start_cluster(shared, [NODE], environ, also_shared=[folder]) as cluster:
            node = cluster[NODE]
            files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "log", "pid", "seed")]
            # --force: munged otherwise wants its folder open to all users.
            node.run(["munged", "--force", f"--socket={folder}/munge.socket", *files])
            node.run(["slurmctld"])
            node.run(["slurmd"])
            state = ["sinfo", "--noheader", "--format=%T"]
            wait_until(
                lambda: node.run(state, check=False).stdout.strip() == "idle", "the node to join Slurm"
            )
            yield Slurm(cluster)
