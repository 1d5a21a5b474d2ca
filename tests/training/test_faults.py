import json
import os
import re
import signal
import subprocess
import time

import pytest
import torch
from helpers import (
    ROOT,
    command,
    documents,
    exported_weights,
    launch,
    losses,
    refusal,
    run_main,
    write_jsonl,
)
from stand_in_hub import TOKEN

import finetune
import prepare
import train_mlm
from lmsprint.errors import InputError
from lmsprint.shards import MOVING_IN, open_shard


def attempts(fault, script, *words, tmp_path):
    env = {"LMSPRINT_CACHE": str(tmp_path / "cache"), "OMP_NUM_THREADS": "1"}
    done = launch("tests/faulty_machine.py", fault, script.__name__, *words, env=env)
    *failed, last = json.loads(done.stdout)
    assert last[0] == 0 and "Traceback" not in done.stderr, done.stderr[-3000:]
    return [file for _, file in failed], done.stderr


def assert_same_run(folder, other):
    torch.testing.assert_close(exported_weights(folder), exported_weights(other), atol=0, rtol=0)
    assert losses(folder) == losses(other)


@pytest.fixture(params=["pretraining", "decoder"])
def job(request, tmp_path, llama):
    """From raw text, so that it tokenizes too."""
    text = write_jsonl(tmp_path / "text.jsonl", documents(100))
    flags = ["--preset", "smoke", "--train_data", text, "--batch_size", 128, "--save_every", 2]
    if request.param == "decoder":
        return finetune, [*flags, "--task", "gpt", "--base_model", llama]
    return train_mlm, [*flags, "--train_bpe", 300]


@pytest.mark.slow
def test_killed_at_twenty_random_moments_it_ends_as_if_left_alone(job, tmp_path):
    script, flags = job[0], [*job[1], "--num_steps", 50, "--output_dir"]
    files, _ = attempts("kill", script, *flags, tmp_path / "killed", tmp_path=tmp_path)
    assert len(files) >= 20
    for moment in ("/cache", "/checkpoints", "metrics.jsonl"):
        assert any(moment in file for file in files), moment
    run_main(script, *flags, tmp_path / "alone")
    assert_same_run(tmp_path / "killed", tmp_path / "alone")


@pytest.mark.slow
def test_a_full_disk_gets_a_message_and_loses_nothing(job, tmp_path):
    script, flags = job[0], [*job[1], "--num_steps", 4, "--output_dir"]
    failed, said = attempts("full", script, *flags, tmp_path / "full", tmp_path=tmp_path)
    assert (
        len(re.findall(r"(?m)^error: ", said)) == said.count("free some space") == len(failed) > 3
    )
    run_main(script, *flags, tmp_path / "alone")
    assert_same_run(tmp_path / "full", tmp_path / "alone")


@pytest.mark.slow
def test_a_killed_prepare_never_leaves_shards_that_look_whole(tmp_path, shard_folder):
    text = write_jsonl(tmp_path / "text.jsonl", documents(100))
    flags = text, "--tokenizer", shard_folder, "--shard_tokens", 1000, "--overwrite_output_dir"
    files, _ = attempts("kill", prepare, *flags, "--output_dir", tmp_path / "a", tmp_path=tmp_path)
    run_main(prepare, *flags, "--output_dir", tmp_path / "b")
    a, b = ({path.name: path.read_bytes() for path in (tmp_path / x).iterdir()} for x in "ab")
    assert a == b and len(files) > 5
    (tmp_path / "b" / MOVING_IN).mkdir()
    with pytest.raises(InputError, match="did not finish"):
        open_shard(tmp_path / "b/shard_000000.bin")
    run_main(prepare, *flags[:-1], "--output_dir", tmp_path / "b")
    assert open_shard(tmp_path / "b/shard_000000.bin").length == 1000


def wait_for_a_step(process, folder):
    while process.poll() is None and not any(
        p.stat().st_size for p in folder.glob("metrics.jsonl")
    ):
        time.sleep(0.05)


@pytest.mark.slow
def test_when_a_rank_dies_the_other_ends(tmp_path, smoke):
    """Started by hand, as on two nodes: torchrun would end the ranks of its own."""
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    env = os.environ | dict(
        WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(store.port),
        TORCHELASTIC_USE_AGENT_STORE="True",
    )  # fmt: skip
    words = command("train_mlm.py", *smoke, "--num_steps", 100_000, "--output_dir", tmp_path)
    ranks = [subprocess.Popen(words, env=env | {"RANK": rank}) for rank in "01"]
    try:
        wait_for_a_step(ranks[0], tmp_path)
        ranks[1].kill()
        assert ranks[0].wait(120) != 0
    finally:
        for rank in ranks:
            rank.kill()
    assert "\nstopped: " in (tmp_path / "run.log").read_text()


@pytest.mark.slow
def test_a_download_that_breaks_off_is_never_used(hub_server, tmp_path, shard_folder):
    text = write_jsonl(tmp_path / "a.jsonl", documents(50))
    hub_server.files["datasets/some/texts/a.jsonl"], hub_server.breaks_off = text.read_bytes(), True
    words = (
        "hf://datasets/some/texts/a.jsonl", "--tokenizer", shard_folder,
        "--output_dir", tmp_path / "out",
    )  # fmt: skip
    assert (
        "cannot fetch a.jsonl" in launch("prepare.py", *words, env=hub_server.env, status=2).stderr
    )
    hub_server.breaks_off = False
    assert json.loads(launch("prepare.py", *words, env=hub_server.env).stdout)["documents"] == 50


def test_no_access_token_reaches_a_file_or_a_message(tmp_path, smoke, monkeypatch, capsys):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    pasted = "hf_" + "Ab1" * 11
    monkeypatch.setattr("sys.argv", ["train_mlm.py", pasted, f"https://me:{TOKEN}x@example.org"])
    run_main(train_mlm, *smoke, "--num_steps", 1, "--output_dir", tmp_path)
    written = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert TOKEN.encode() not in written and pasted.encode() not in written
    assert TOKEN not in refusal(capsys, train_mlm, *smoke, f"--token={TOKEN}", "--seed", TOKEN)


@pytest.mark.slow
def test_the_slurm_script_saves_and_requeues_and_the_same_job_resumes(tmp_path, smoke):
    """Against stand-ins for Slurm's three commands, on one node."""
    stand_ins = {
        "srun": f'echo $$ > {tmp_path}/step; exec "$@"',
        "scancel": f'kill -s "${{1#--signal=}}" $(cat {tmp_path}/step)',
        "scontrol": f'echo "$@" > {tmp_path}/asked',
    }
    for name, body in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    env = os.environ | dict(
        PATH=f"{tmp_path}:{os.environ['PATH']}", PYTHON=command("")[0], RANKS_PER_NODE="1",
        SLURM_JOB_ID="7", SLURM_JOB_NUM_NODES="1", SLURMD_NODENAME="127.0.0.1", PORT="0",
    )  # fmt: skip
    flags = [*map(str, smoke), "--num_steps", "100000"]
    with subprocess.Popen(
        [ROOT / "slurm.sh", ROOT / "train_mlm.py", *flags], env=env, cwd=tmp_path
    ) as job:
        wait_for_a_step(job, tmp_path / "runs/7")
        job.send_signal(signal.SIGUSR1)
    assert (tmp_path / "asked").read_text() == "requeue 7\n"
    saved = losses(tmp_path / "runs/7")[-1][0]
    run_main(train_mlm, *flags, "--output_dir", tmp_path / "runs/7", "--exit_steps", saved + 1)
    assert f"from step {saved}\n" in (tmp_path / "runs/7/run.log").read_text()
