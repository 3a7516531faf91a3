"""What the manual advises for clusters, under the real Slurm and torchrun, and a name that resolves late."""

import json
import os
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import pytest
from test_launchers import curve, expected, free_port, launch, machines, train  # noqa: F401


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def steps_of(run):
    file = run / "metrics.jsonl"
    return [json.loads(line)["step"] for line in file.read_text().split("\n")[:-1]] if file.exists() else []


def assert_saved_its_last_step(run):
    steps = steps_of(run)
    assert steps == list(range(1, len(steps) + 1))
    assert (run / "checkpoints" / f"step-{steps[-1]:08}" / "manifest.json").exists()


ENDLESS = ["--steps", "10000000", "--save-every", "0", "--val-every", "0", "--threads", "1"]


@pytest.fixture(scope="module")
def slurm(binary):
    """slurm(*words) runs a command against a cluster of one node on loopback, and returns its output."""
    if os.geteuid() != 0 or not all(map(shutil.which, ("munged", "slurmctld", "slurmd", "sbatch"))):
        pytest.skip("needs root, and the packages slurmctld, slurmd and slurm-client")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        folder.chmod(0o755)
        (folder / "key").write_bytes(os.urandom(64))
        (folder / "key").chmod(0o600)
        (folder / "slurm.conf").write_text(f"""
            ClusterName=trial
            SlurmctldHost=localhost(127.0.0.1)
            SlurmctldPort={free_port()}
            SlurmdPort={free_port()}
            CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
            AuthInfo=socket={folder}/munge,cred_expire=5
            StateSaveLocation={folder}/state
            SlurmdSpoolDir={folder}/spool
            SlurmctldPidFile={folder}/slurmctld.pid
            SlurmdPidFile={folder}/slurmd.pid
            ProctrackType=proctrack/linuxproc
            SlurmdParameters=config_overrides
            MpiDefault=none
            NodeName=localhost NodeAddr=127.0.0.1 CPUs=4 State=IDLE
            PartitionName=all Nodes=ALL Default=YES State=UP
            """)
        path = f"{binary.parent}:{os.environ['PATH']}"
        environment = os.environ | {"SLURM_CONF": f"{folder}/slurm.conf", "PATH": path}

        def call(*words):
            return subprocess.run([str(word) for word in words], env=environment, cwd=folder, text=True, timeout=300,
                                  stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT).stdout

        munge = ["munged", "--foreground", "--force", f"--socket={folder}/munge", f"--key-file={folder}/key",
                 f"--pid-file={folder}/munge.pid", f"--seed-file={folder}/seed"]
        daemons = [subprocess.Popen(munge)]
        try:
            eventually((folder / "munge").exists)
            for command in (["slurmctld", "-D"], ["slurmd", "-D", "-N", "localhost"]):
                daemons.append(subprocess.Popen(command, env=environment))
            eventually(lambda: call("sinfo", "-h", "-o", "%t").strip() == "idle")
            yield call
            call("scancel", "--partition", "all")
            eventually(lambda: call("squeue", "-h") == "")
        finally:
            for daemon in reversed(daemons):
                daemon.terminate()
                daemon.wait()


def test_srun_and_sbatch(slurm, repository, train, expected, tmp_path):  # noqa: F811
    slurm("srun", "-n", 3, *train(tmp_path / "srun"))
    assert curve(tmp_path / "srun") == expected
    script = repository / "apps" / "cluster" / "train.sbatch"
    slurm("sbatch", "--wait", "-n", 2, "--time", 60, "-o", tmp_path / "log", script, *train(tmp_path / "batch")[2:])
    assert "2 ranks" in (tmp_path / "log").read_text()
    assert curve(tmp_path / "batch") == expected
    report = slurm("srun", "-n", 2, "widegrad", "doctor", "--device", "cpu", "--folder", tmp_path)
    assert "None of 5 checks failed" in report, report


def test_a_shell_from_srun(slurm, train, expected, tmp_path):  # noqa: F811
    """The shell is task 0 of 2, and the other task does nothing."""
    def in_shell(*words):
        return slurm("srun", "-n", 2, "sh", "-c", '[ "$SLURM_PROCID" != 0 ] || "$@"', "sh", *words)

    assert "still waiting for rank 1" in in_shell("env", "WIDEGRAD_TIMEOUT=7", *train(tmp_path / "stuck"))
    assert "2 ranks" in in_shell("srun", "--overlap", *train(tmp_path / "two"))
    in_shell("env", "--unset=SLURM_PROCID", *train(tmp_path / "one"))
    assert curve(tmp_path / "two") == expected and curve(tmp_path / "one") == expected


def test_the_signal_before_the_time_limit_and_a_requeue(slurm, repository, train, tmp_path):  # noqa: F811
    script, log = repository / "apps" / "cluster" / "train.sbatch", tmp_path / "log"
    job = slurm("sbatch", "--parsable", "-n", 2, "--time", 4, "-o", log, script, *train(tmp_path / "run")[2:], *ENDLESS)
    eventually(lambda: log.exists() and "resumed" in log.read_text(), 300)
    slurm("scancel", job.strip())
    eventually(lambda: slurm("squeue", "-h") == "")
    assert log.read_text().count("stopped at step") >= 1
    assert_saved_its_last_step(tmp_path / "run")


def test_torchrun_passes_on_the_signal(train, tmp_path):  # noqa: F811
    torchrun = ["torchrun", "--no-python", "--signals-to-handle", "SIGTERM,SIGINT,SIGUSR1", "--nproc-per-node", "2",
                "--master-addr", "127.0.0.1", "--master-port", free_port()]
    with subprocess.Popen(torchrun + train(tmp_path / "run") + ENDLESS) as process:
        try:
            eventually(lambda: steps_of(tmp_path / "run"))
        finally:
            process.send_signal(signal.SIGUSR1)
    assert_saved_its_last_step(tmp_path / "run")


def test_a_name_that_resolves_late(machines, train, expected, tmp_path):  # noqa: F811
    def rank(index):
        hosts = tmp_path / f"hosts{index}"
        hosts.write_text("")
        late = 'mount --bind "$0" /etc/hosts && { (sleep 3; echo 10.77.0.1 head >> "$0") & exec "$@"; }'
        variables = ["env", f"RANK={index}", "WORLD_SIZE=2", "LOCAL_RANK=0", "MASTER_ADDR=head", "MASTER_PORT=29500"]
        return machines[index] + ["sh", "-c", late, str(hosts)] + variables + train(tmp_path / "run")

    assert launch(rank(0), rank(1)) == 2
    assert curve(tmp_path / "run") == expected
